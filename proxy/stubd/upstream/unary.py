"""Forwards one request to a model of Triton's that is not decoupled."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from stubd.base.errors import ServingError
from stubd.base.faults import as_serving_error
from stubd.base.schemas import Message
from stubd.inference.request import Request, Response, Tensor
from stubd.protocols.grpc.rpc import Bytes
from stubd.upstream import codec
from stubd.upstream.channel import ClientCall
from stubd.upstream.sharing.call_regions import CallRegions
from stubd.upstream.sharing.large_outputs import LARGE_BYTES
from stubd_shm.codes import Code

if TYPE_CHECKING:
    from stubd.upstream.model import UpstreamModel

_OUTPUT_DOES_NOT_FIT = "shared memory size specified with the request for output"
# Triton may still be running a call that ends with one of these, which a proxy can also send.
_CUT_SHORT = Code.CANCELLED, Code.DEADLINE_EXCEEDED, Code.UNAVAILABLE


class UnaryCall(ClientCall):
    __slots__ = ("_model", "_outputs", "_regions", "_request")

    def __init__(self, model: UpstreamModel, request: Request) -> None:
        self._model = model
        self._request = request
        self._outputs = model.wanted_outputs(request)
        self._regions: CallRegions | None = None
        self.stream = 0
        request.holder = self

    def send(self, *, may_share: bool = True) -> None:
        model, request = self._model, self._request
        if request.ended:  # while it waited for its turn
            return model.on_call_over(request)
        try:
            ClientCall.__init__(self, model.upstream.channel())
            size = sum([len(tensor[3]) for tensor in request.inputs])
            placed: dict[str, codec.Extras] = {}
            outputs = self._outputs
            if may_share and (size >= LARGE_BYTES or model.large_outputs.row_bytes):
                regions = self._regions = CallRegions(model, request)
                placed, outputs = regions.place_inputs(), regions.place_outputs(outputs)
            if request.may_be_on_device:
                on_host = model.upstream.gpu.on_host
                request.inputs = [
                    tensor if tensor[0] in placed else on_host(tensor) for tensor in request.inputs
                ]
            parts = codec.request_parts(
                model.target_for(request), request, request.id, placed, outputs
            )
            return self.channel.start(self, model.upstream.unary_headers, parts)
        except Exception as error:
            return self._finish(Response(None, as_serving_error(error)), reusable=True)

    def withdraw(self, request: Request) -> None:
        if self.stream:
            self.channel.cancel(self)

    def on_end(self, error: ServingError | None, *, by_triton: bool) -> None:
        if error is None:
            try:
                response = self._response(*codec.parse_response(self.reply))
            except Exception as failure:
                response = Response(None, as_serving_error(failure))
            return self._finish(response, reusable=True)
        if by_triton and (regions := self._regions):
            if error.code == Code.NOT_FOUND and regions.is_named_in(error.message):
                # Somebody has unregistered the region. Triton notices before it runs anything.
                regions.release(reusable=False)
                self._regions = None
                return self.send(may_share=False)
            if regions.outputs and _OUTPUT_DOES_NOT_FIT in error.message:
                self._model.large_outputs.distrust()
                message = (
                    f"{error.message}. An output of model '{self._model.name}' is larger than the "
                    "dims in its config allow. The model has run, and is not run again."
                )
                error = ServingError(message, error.code)
        is_over = by_triton and error.code not in _CUT_SHORT
        return self._finish(Response(None, error), reusable=is_over)

    def _response(self, message: Message, raw: Sequence[Bytes]) -> Response:
        model, request, regions = self._model, self._request, self._regions
        outputs: list[Tensor] = []
        for index, entry in enumerate(message.outputs):
            name, datatype, shape = entry.name, entry.datatype, tuple(entry.shape)
            if regions and name in regions.outputs:
                tensor = regions.copy_out(name, datatype, shape)
            else:
                tensor = name, datatype, shape, raw[index]
            model.large_outputs.observe(name, len(tensor[3]), request.rows)
            outputs.append(tensor)
        if message.model_version != model.version_text or request.envelope.correlation_id:
            model.latest.note_version(request, message.model_version)
        parameters = codec.response_parameters(message) if message.parameters else None
        return Response(outputs, None, parameters)

    def _finish(self, response: Response, *, reusable: bool) -> None:
        if self._regions:
            self._regions.release(reusable=reusable)
        self._request.respond(response)
        self._model.on_call_over(self._request)
