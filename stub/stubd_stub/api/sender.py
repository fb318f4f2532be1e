"""Answering a request at any time, from any thread."""

from __future__ import annotations

from collections.abc import Collection

from stubd_shm import messages
from stubd_stub.api.errors import TritonModelException
from stubd_stub.api.response import InferenceResponse
from stubd_stub.context import context
from stubd_stub.responder import Responder, failure

TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1

# A stream runs at most two of these ahead of what the proxy has agreed to buffer.
_CREDIT_BYTES = 1 << 20


class InferenceResponseSender:
    """Sends one request's responses. With no server it keeps them in `responses`, for a test."""

    __slots__ = (
        "__weakref__",
        "_closed",
        "_has_sent",
        "_is_parked",
        "_key",
        "_owes_ending",
        "_requested",
        "_responder",
        "_taken",
        "_to_device",
        "_unpaced_bytes",
        "responses",
    )

    def __init__(
        self,
        responder: Responder | None,
        key: int,
        requested: Collection[str] | None,
        to_device: messages.DeviceOutputs,
    ) -> None:
        self._responder = responder
        self._key = key
        self._requested = requested
        self._to_device = to_device
        self._closed = self._taken = self._is_parked = self._has_sent = False
        self._owes_ending = True
        self._unpaced_bytes = 0
        self.responses: list[InferenceResponse] = []
        if responder is not None:
            context.open_senders.add(key)

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        """Sends the tensors as they are now. Waits while the client is far behind."""
        self._check(response, flags)
        responder, key = self._responder, self._key
        if final := bool(flags):
            self._closed = True
        if responder is None:
            self.responses += [response] if response else []
            return
        if response is None:
            if self._owes_ending:
                responder.link.send((messages.RESPONSE, key, None, None, None, True))
        else:
            final, self._has_sent = final or not responder.decoupled, True
            encoded = responder.encode(key, self._requested, self._to_device, response, final)
            responder.link.send((messages.RESPONSE, *encoded))
            self._unpaced_bytes += messages.RESPONSE_OVERHEAD_BYTES
            for tensor in response._outputs:
                self._unpaced_bytes += tensor._memory.nbytes
        if final:
            self._end()
        elif self._unpaced_bytes >= _CREDIT_BYTES:
            self._unpaced_bytes = 0
            responder.pace(key)

    def is_cancelled(self) -> bool:
        """Whether the client has cancelled, gone away or passed its deadline."""
        return is_cancelled(self._responder, self._key)

    def _check(self, response: InferenceResponse | None, flags: int) -> None:
        if response is not None and not isinstance(response, InferenceResponse):
            raise TypeError(f"response must be an InferenceResponse, not {type(response).__name__}")
        if flags not in (0, TRITONSERVER_RESPONSE_COMPLETE_FINAL):
            raise TritonModelException("Unable to send response. Unsupported flag provided.")
        if response is None and not flags:
            raise TritonModelException(
                "Inference Response object must be provided when the response flags is set to zero."
            )
        if self._responder is not None and not self._responder.decoupled:
            if response is not None and not self._owes_ending:
                raise TritonModelException(
                    "Unable to send response. Non-decoupled model cannot send more than one "
                    "response."
                )
            if response is None and self._owes_ending:
                raise TritonModelException(
                    "Unable to send response. Non-decoupled model cannot send complete final "
                    "before sending a response."
                )
        if self._closed:
            raise TritonModelException("Unable to send response. Response sender has been closed.")

    def _end(self) -> bool:
        """Marks the request as ended. Returns False if it had ended already."""
        owed, self._owes_ending = self._owes_ending, False
        context.open_senders.discard(self._key)
        return owed

    def _close(self) -> bool:
        self._closed = True
        return self._end()

    def _park(self) -> None:
        """Sets the sender aside as its request is rescheduled. The model may keep or drop it."""
        assert self._responder is not None
        self._is_parked = True
        self._responder.parked[self._key] = self

    def __del__(self) -> None:
        responder = self._responder
        if responder is None or not self._end() or self._is_parked:
            return
        if self._taken:
            mistake = (
                "dropped its response sender without ending the request. Send the last response "
                "with flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL"
            )
        elif responder.decoupled:
            mistake = "is decoupled, but never called request.get_response_sender() to answer"
        else:
            mistake = (
                "gave no response: execute() returned None for the request and took no response "
                "sender. Is `return responses` missing?"
            )
        ending = failure(self._key, f"model instance '{responder.name}' {mistake}")
        responder.link.post((messages.RESPONSE, *ending))


def sender_for(
    responder: Responder | None,
    key: int,
    requested: Collection[str] | None,
    to_device: messages.DeviceOutputs,
) -> InferenceResponseSender:
    """A rescheduled request gets its earlier sender again, if the model has kept that."""
    if responder is not None and responder.parked and (sender := responder.parked.pop(key, None)):
        sender._is_parked = False
        return sender
    return InferenceResponseSender(responder, key, requested, to_device)


def is_cancelled(responder: Responder | None, key: int) -> bool:
    if responder is None:
        return False
    responder.link.catch_up()
    return context.tell_cancelled(key)
