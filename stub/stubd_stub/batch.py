"""One call of `execute`: its requests on the way in, and what it returned on the way out."""

from __future__ import annotations

from collections.abc import Sequence
from time import monotonic_ns
from typing import Any

from stubd_shm import messages
from stubd_stub.api.errors import TritonModelException
from stubd_stub.api.logger import Logger
from stubd_stub.api.request import InferenceRequest, received_request
from stubd_stub.api.response import InferenceResponse
from stubd_stub.link import Message
from stubd_stub.moves import Movable, settle
from stubd_stub.responder import Responder, Response, failure
from stubd_stub.shared_errors import log_and_withhold
from stubd_stub.tracebacks import headline, model_traceback


class _WrongReturn(TritonModelException):
    """`execute` returned the wrong thing. The text quotes no request, so any client may read it."""


# Clients see an exception's name, and Triton's is this one.
_WrongReturn.__qualname__ = TritonModelException.__qualname__


class Batch:
    __slots__ = (
        "_called_ns",
        "_isolated",
        "_movable",
        "_requests",
        "_rescheduled",
        "_responder",
        "_responses",
        "_returned_ns",
        "key",
        "request_keys",
        "taken_ns",
    )

    def __init__(self, responder: Responder, key: int, records: tuple[Any, ...]) -> None:
        self.taken_ns = self._called_ns = self._returned_ns = monotonic_ns()
        self.key = key
        self.request_keys: list[int] = []
        for record in records:
            self.request_keys.append(record[0])
        self._responder = responder
        self._requests: list[InferenceRequest] = []
        self._responses: list[Response] = []
        self._rescheduled: list[int] = []
        self._isolated: Sequence[int] = ()  # the keys of requests to run again, each alone
        self._movable: Movable = {}

    def unpack(self, records: tuple[Any, ...]) -> list[InferenceRequest]:
        for record in records:
            self._requests.append(received_request(self._responder, record))
        self._called_ns = monotonic_ns()
        return self._requests.copy()  # the model may sort or empty its list

    def accept(self, returned: object) -> None:
        """Takes what `execute` returned. It keeps no response: see "move or copy"."""
        self._returned_ns = monotonic_ns()
        responses, index = self._checked(returned), 0
        for request in self._requests:
            response, index = responses[index], index + 1  # `zip` costs a small batch 0.2 µs
            if request._rescheduled:
                self._rescheduled.append(request._key)
                if request._sender is not None:
                    request._sender._park()
            elif response is None:
                request._own_sender()  # it ends the request, should the model let go of both
            elif request._sender is None or request._sender._close():
                self._responses.append(
                    self._responder.encode(
                        request._key,
                        request._requested,
                        request._to_device,
                        response,
                        True,
                        self._movable,
                    )
                )
            else:
                Logger.log_error("a response was dropped: its sender had answered the request")

    def fail(self, error: BaseException) -> None:
        self._returned_ns = monotonic_ns()
        prefix = f"Failed to process the request(s) for model '{self._responder.name}', message: "
        keys = [key for key in self.request_keys if key > 0]  # not the fillers
        is_shared = len(keys) > 1 and self._responder.has_clients
        is_shared = is_shared and not isinstance(error, _WrongReturn)
        if is_shared:
            message = log_and_withhold(error, len(keys), prefix)
        else:
            Logger.log_error(prefix + model_traceback(error))
            message = prefix + headline(error)
        self._responder.transfer.device.stop_if_poisoned()
        self._rescheduled.clear()
        ended, begun = {response[0] for response in self._responses}, set()
        for request in self._requests:
            if request._sender is not None and not request._sender._close():
                ended.add(request._key)
            elif request._sender is not None and request._sender._has_sent:
                begun.add(request._key)
        if is_shared and self._responder.isolates_errors:
            self._isolated = [key for key in keys if key not in ended and key not in begun]
            ended.update(self._isolated)
        self._responses += [failure(key, message) for key in self.request_keys if key not in ended]

    def conclude(self) -> Message:
        """Call it once nothing that `execute` returned or raised is referenced any more."""
        self._requests.clear()
        if self._movable:
            settle(self._movable)
        times = self.taken_ns, self._called_ns, self._returned_ns, monotonic_ns()
        return messages.DONE, self.key, self._responses, self._rescheduled, times, self._isolated

    def _checked(self, returned: object) -> list[InferenceResponse | None]:
        requests = self._requests
        if returned is None:
            return [None] * len(requests)
        if self._responder.decoupled:
            raise _WrongReturn(
                f"Python model '{self._responder.name}' is using the decoupled mode and the "
                "execute function must return None."
            )
        if not isinstance(returned, list):
            raise _WrongReturn(
                f"Expected a list in the execute return, found type '{type(returned)}'."
            )
        if len(returned) != len(requests):
            raise _WrongReturn(
                "Number of InferenceResponse objects do not match the number of InferenceRequest "
                f"objects: execute() was given {len(requests)} and returned {len(returned)}."
            )
        index = 0
        for request in requests:
            response, index = returned[index], index + 1
            if response is None:
                continue
            if request._rescheduled:
                raise _WrongReturn(  # the misspelling is Triton's, and is matched on
                    "Expected a None object in the execute function return list for reschduled "
                    f"request, found type '{type(response)}'."
                )
            if not isinstance(response, InferenceResponse):
                raise _WrongReturn(
                    "Expected an 'InferenceResponse' object in the execute function return list, "
                    f"found type '{type(response)}'."
                )
        return returned
