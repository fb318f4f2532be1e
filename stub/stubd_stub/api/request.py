"""A request: one that a model was given, or one that it makes of another model."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, overload

from stubd_shm.messages import DeviceOutputs
from stubd_stub.api.errors import TritonModelException, integer_argument, text_argument
from stubd_stub.api.iterator import ResponseIterator
from stubd_stub.api.parameters import Parameters, as_json, checked_parameters
from stubd_stub.api.placement import PreferredMemory
from stubd_stub.api.response import InferenceResponse
from stubd_stub.api.sender import InferenceResponseSender, is_cancelled, sender_for
from stubd_stub.api.tensor import Tensor, checked_tensors
from stubd_stub.calls import OutgoingCall
from stubd_stub.context import context, current_batch
from stubd_stub.responder import Responder

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 2
TRITONSERVER_REQUEST_RELEASE_ALL = 1
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = 2

Extras = tuple[int | str, int, int, Parameters | None, str | None]  # as in stubd_shm.messages
_NO_EXTRAS: Extras = (0, 0, 0, None, None)
_REQUIRED: Any = object()
_sender_lock = threading.Lock()


class InferenceTrace:
    """A request's trace. Pass it as `trace=` to make a call part of that request."""

    def __init__(self, key: int, trace_context: str | None) -> None:
        self._key = key
        self._context = trace_context

    def get_context(self) -> str | None:
        """W3C trace headers as a JSON object; None unless the request is being traced."""
        return self._context


class InferenceRequest:
    __slots__ = (
        "__weakref__",
        "_callee",
        "_extras",
        "_id",
        "_inputs",
        "_key",
        "_preferred_device",
        "_requested",
        "_rescheduled",
        "_responder",
        "_sender",
        "_to_device",
    )
    _callee: tuple[str, int]
    _extras: Extras
    _id: str
    _inputs: list[Tensor]
    _key: int  # of this request; for one that a model made, of the request whose trace it has
    _preferred_device: int | None  # only one that a model made has it
    _requested: Collection[str] | None
    _rescheduled: bool
    _responder: Responder | None
    _sender: InferenceResponseSender | None
    _to_device: DeviceOutputs

    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Sequence[Tensor] = _REQUIRED,
        requested_output_names: Collection[str] = _REQUIRED,
        model_name: str | bytes = _REQUIRED,
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: Mapping[str, object] | str | None = None,
    ) -> None:
        """`inputs`, `requested_output_names` (none means all) and `model_name` are required."""
        if inputs is _REQUIRED or requested_output_names is _REQUIRED or model_name is _REQUIRED:
            raise TypeError("InferenceRequest needs inputs, requested_output_names and model_name")
        if isinstance(requested_output_names, str):
            raise TypeError("requested_output_names must be a list of names, not one name")
        if not isinstance(preferred_memory, PreferredMemory | None):
            raise TypeError("preferred_memory must be a pb_utils.PreferredMemory")
        if not isinstance(trace, InferenceTrace | None):
            raise TypeError("trace must be what request.trace() returns")
        self._id = text_argument("request_id", request_id)
        self._inputs = checked_tensors("inputs", inputs)
        self._requested = [text_argument("an output name", name) for name in requested_output_names]
        self._callee = (
            text_argument("model_name", model_name),
            integer_argument("model_version", model_version, lowest=-1),
        )
        self._extras = (
            text_argument("correlation_id", correlation_id)
            if isinstance(correlation_id, str | bytes)
            else integer_argument("correlation_id", correlation_id),
            integer_argument("flags", flags),
            integer_argument("timeout", timeout),
            checked_parameters(parameters),
            trace._context if trace else None,
        )
        self._key = trace._key if trace else 0
        self._preferred_device = preferred_memory._device if preferred_memory else None
        self._to_device = ()
        self._responder = self._sender = None
        self._rescheduled = False

    def inputs(self) -> list[Tensor]:
        return self._inputs.copy()

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._extras[0]

    def flags(self) -> int:
        return self._extras[1]

    def set_flags(self, flags: int) -> None:
        self._extras = (self._extras[0], integer_argument("flags", flags), *self._extras[2:])

    def timeout(self) -> int:
        """Returns the request's timeout in microseconds, or 0 for none."""
        return self._extras[2]

    def parameters(self) -> str:
        """Returns the request's parameters as the text of a JSON object."""
        return as_json(self._extras[3])

    def trace(self) -> InferenceTrace:
        return InferenceTrace(self._key, self._extras[4])

    def requested_output_names(self) -> set[str]:
        return set(self._requested or (self._responder and self._responder.outputs) or ())

    def get_response_sender(self) -> InferenceResponseSender:
        sender = self._own_sender()
        sender._taken = True
        return sender

    def is_cancelled(self) -> bool:
        """Whether the client has cancelled, gone away or passed its deadline."""
        return is_cancelled(self._responder, self._key)

    def set_release_flags(self, flags: int) -> None:
        self._rescheduled = flags == TRITONSERVER_REQUEST_RELEASE_RESCHEDULE

    @overload
    def exec(self, decoupled: Literal[False] = False) -> InferenceResponse: ...
    @overload
    def exec(self, decoupled: Literal[True]) -> ResponseIterator: ...
    def exec(self, decoupled: bool = False) -> InferenceResponse | ResponseIterator | None:
        """Calls the model and waits for its first response. Failure shows in `has_error()`."""
        call = self._call(decoupled)
        call.wait()
        return ResponseIterator(call) if decoupled else call.take()

    @overload
    async def async_exec(self, decoupled: Literal[False] = False) -> InferenceResponse: ...
    @overload
    async def async_exec(self, decoupled: Literal[True]) -> ResponseIterator: ...
    async def async_exec(
        self, decoupled: bool = False
    ) -> InferenceResponse | ResponseIterator | None:
        """As `exec`. Cancelling the task that awaits it cancels the call."""
        call = self._call(decoupled)
        try:
            await call.wait_async()
        except BaseException:
            call.cancel()
            call.abandon()
            raise
        return ResponseIterator(call) if decoupled else call.take()

    def _own_sender(self) -> InferenceResponseSender:
        # Made on demand, since most requests need none. A spare one would end the request.
        with _sender_lock:
            if self._sender is None:
                self._sender = sender_for(
                    self._responder, self._key, self._requested, self._to_device
                )
            return self._sender

    def _call(self, decoupled: bool) -> OutgoingCall:
        connection = context.connection("Calling another model")
        in_hook = threading.current_thread() is threading.main_thread() and not context.forked
        if in_hook and not context.serving:
            raise TritonModelException("BLS is only supported during the 'execute' function.")
        tensors = connection.transfer.describe(self._inputs, True)
        parents = [self._key] if self._key else _requests_being_served()
        if context.cancelled:
            # What a model calls once it knows of a cancellation is its cleaning up, and must run.
            parents = [key for key in parents if not context.cancelled.get(key)]
        preferred = None if self._responder else self._preferred_device
        if preferred is not None:
            connection.transfer.device.has_pool(preferred)  # the first call starts the pool
        fields = self._id, tensors, self._requested, self._extras, bool(decoupled), preferred
        return OutgoingCall(connection, parents, *self._callee, *fields)


def _requests_being_served() -> list[int]:
    """The requests that this thread may be working for. Its call is cancelled once all are."""
    batch = current_batch.get()
    if batch is not None and (keys := context.running.get(batch)):
        return keys
    if context.forked:
        return []
    if keys := _requests_in_arguments():
        return keys
    if threading.current_thread() in context.startup_threads:
        return []
    running = [key for keys in list(context.running.values()) for key in keys]
    return [*context.open_senders, *running]


def _requests_in_arguments() -> list[int]:
    """Finds the requests or senders among the arguments of the innermost function with any."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code = frame.f_code
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        arguments = map(frame.f_locals.get, names) if names else ()
        if keys := [
            each._key
            for each in arguments
            if isinstance(each, InferenceRequest | InferenceResponseSender) and each._responder
        ]:
            return keys
    return []


def received_request(responder: Responder, record: tuple[Any, ...]) -> InferenceRequest:
    request = object.__new__(InferenceRequest)
    request._key, request._id, tensors, request._requested, extras, request._to_device = record
    request._inputs = responder.transfer.receive(tensors)
    request._extras = extras or _NO_EXTRAS
    request._callee = responder.model
    request._responder = responder
    request._sender = None
    request._rescheduled = False
    return request


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    for tensor in inference_request.inputs():
        if tensor.name() == name:
            return tensor
    return None
