"""Turns responses into messages: which outputs go out, and how fast a stream may send."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from stubd_shm import messages
from stubd_shm.codes import Code
from stubd_stub.api.logger import Logger
from stubd_stub.api.response import InferenceResponse
from stubd_stub.api.tensor import Tensor
from stubd_stub.connection import FOREVER, ProxyConnection
from stubd_stub.context import context
from stubd_stub.moves import Movable

if TYPE_CHECKING:
    from stubd_stub.api.sender import InferenceResponseSender

Response = tuple[int, Any, Any, Any, bool]  # as in stubd_shm.messages


def failure(key: int, message: str) -> Response:
    return key, None, (message, int(Code.INTERNAL)), None, True


class Responder:
    def __init__(
        self, connection: ProxyConnection, args: dict[str, str], options: messages.Options
    ) -> None:
        outputs = options.outputs
        self.name = args["model_instance_name"]
        self.model = args["model_name"], int(args["model_version"])
        self.decoupled = options.decoupled
        self.isolates_errors = options.isolates_errors
        self.outputs = None if outputs is None else frozenset(outputs)  # None: whatever comes
        self.has_clients = False  # not during a warm-up or a replay
        self.link = connection.link
        self.transfer = connection.transfer
        self.parked: WeakValueDictionary[int, InferenceResponseSender] = WeakValueDictionary()
        self._awaiting_credit: set[int] = set()
        self._reported: set[str] = set()
        self.link.handlers |= {
            messages.CANCEL: lambda message: context.cancelled.setdefault(message[1], False),
            messages.FORGET: lambda message: context.cancelled.pop(message[1], None),
            messages.SEATED: lambda _: setattr(self, "has_clients", True),
            messages.CREDIT: lambda message: self._awaiting_credit.discard(message[1]),
        }

    def encode(
        self,
        key: int,
        requested: Collection[str] | None,
        to_device: messages.DeviceOutputs,
        response: InferenceResponse,
        final: bool,
        movable: Movable | None = None,
    ) -> Response:
        if (error := response._error) is not None:
            self.transfer.device.stop_if_poisoned()  # the model may have caught what CUDA raised
            return key, None, (error._message, int(error._code)), response._parameters, final
        if key < 0:
            return key, None, None, None, final
        tensors = response._outputs
        wanted = requested or self.outputs
        if wanted is not None:
            for tensor in tensors:
                if tensor._name not in wanted:
                    if mistake := self._misnaming(tensors, wanted):
                        return *failure(key, mistake)[:4], final
                    tensors = [tensor for tensor in tensors if tensor._name in wanted]
                    break
        records = self.transfer.describe(tensors, to_device, movable)
        return key, records, None, response._parameters, final

    def pace(self, key: int) -> None:
        """Waits for the credit that was last asked for, and asks for the next."""
        self.link.wait(lambda: key not in self._awaiting_credit, FOREVER)
        self._awaiting_credit.add(key)
        self.link.send((messages.NEED_CREDIT, key))

    def _misnaming(self, tensors: list[Tensor], wanted: Collection[str]) -> str | None:
        """Returns an error's text if dropping undeclared outputs would hide a misspelt name."""
        made = {tensor._name for tensor in tensors}
        declared = self.outputs or frozenset(wanted)
        strangers = made - declared
        missing = {name.casefold() for name in wanted if name not in made}
        if strangers == made or any(name.casefold() in missing for name in strangers):
            source = "its config declares" if self.outputs else "the request asks for"
            return (
                f"model instance '{self.name}' returned output(s) {sorted(strangers)}, but "
                f"{source} {sorted(declared)}. Make the names agree."
            )
        if self.outputs and not strangers <= self._reported and len(self._reported) < 100:
            self._reported |= strangers
            Logger.log_warn(f"output(s) {sorted(strangers)} are dropped: not in config.pbtxt")
        return None
