"""Forwards requests to a decoupled model of Triton's.

Triton can cancel only a whole stream, so each request gets a stream of its own where it can. But
only a shared stream keeps a sequence in order. So a request joins the stream of the request before
it in its sequence, unless Triton has begun to answer that one.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from stubd.base.errors import ModelError, ServingError
from stubd.base.schemas import service_pb
from stubd.inference.backpressure import when_read
from stubd.inference.request import Request, Response
from stubd.protocols.grpc.messages import parse
from stubd.protocols.grpc.rpc import Bytes
from stubd.upstream import codec
from stubd.upstream.channel import ClientCall
from stubd_shm.codes import Code

if TYPE_CHECKING:
    from stubd.upstream.model import UpstreamModel


class StreamCall(ClientCall):
    __slots__ = ("_model", "_open", "_sequence")

    def __init__(self, model: UpstreamModel, sequence: int | str) -> None:
        super().__init__(model.upstream.channel())
        self._model = model
        self._sequence = sequence
        self._open: dict[str, Request] = {}  # by the id that Triton knows

    def send(self, model: UpstreamModel, request: Request) -> None:
        # Nothing but the id tells whose a response is.
        known_as = f"{request.id}#{request.key}" if request.id in self._open else request.id
        outputs = model.wanted_outputs(request)
        parts = codec.request_parts(model.target_for(request), request, known_as, {}, outputs)
        if self.stream:
            self.channel.send(self, parts)
        else:
            # An error's code comes only with the header `triton_grpc_error`, which ends the stream.
            # Triton 2.51 then dies of SIGSEGV if the model sends on, so the code is given up.
            self.channel.start(self, model.upstream.stream_headers, parts, last=False)
            if self._sequence:
                model.streams[self._sequence] = self
        self._open[known_as] = request
        request.holder, request.inputs = self, ()

    def withdraw(self, request: Request) -> None:
        self._cancel_if_abandoned()

    def on_message(self, message: Bytes) -> None:
        wrapper = parse(service_pb.ModelStreamInferResponse, message)
        reply = wrapper.infer_response
        error = ModelError(wrapper.error_message, Code.INTERNAL) if wrapper.error_message else None
        parameters = codec.response_parameters(reply)
        final = parameters.pop("triton_final_response", None)
        if final is None:  # Triton refused a request, and does not say which
            return self.channel.cancel(self, ServingError(wrapper.error_message))
        request = self._open.get(reply.id)
        if request is None:
            return None
        if reply.id == next(reversed(self._open)):  # so Triton has queued all of the open requests
            self._leave_sequence()
        if final:
            del self._open[reply.id]
            if not self._open:
                self.channel.half_close(self)
        outputs = [
            (entry.name, entry.datatype, tuple(entry.shape), data)
            for entry, data in zip(reply.outputs, reply.raw_output_contents, strict=True)
        ]
        has_outputs = error is None and not codec.is_flag_alone(reply)
        if has_outputs:
            self._model.latest.note_version(request, reply.model_version)
        request.respond(
            Response(outputs if has_outputs else None, error, parameters or None, bool(final))
        )
        if final:
            self._cancel_if_abandoned()
        if self.held is None and not request.ended:
            self.held = 0  # nothing more is taken from Triton while the reader is far behind
            upstream = self._model.upstream
            when_read(
                upstream.settings, upstream.budget, request, partial(self.channel.resume, self)
            )
        return None

    def on_end(self, error: ServingError | None, *, by_triton: bool) -> None:
        self._leave_sequence()
        requests, self._open = list(self._open.values()), {}
        for request in requests:
            request.fail(error or self.channel.endpoint.unavailable("it ended the stream early"))

    def _cancel_if_abandoned(self) -> None:
        """A cancelled request runs on in Triton for as long as another one needs the stream."""
        if self._open and all(request.ended for request in self._open.values()):
            self.channel.cancel(self)

    def _leave_sequence(self) -> None:
        if self._model.streams.get(self._sequence) is self:
            del self._model.streams[self._sequence]
