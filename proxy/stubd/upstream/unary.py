"""One request to a model of Triton's that answers once."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import TYPE_CHECKING

from stubd.base.errors import ServingError
from stubd.base.faults import as_serving_error
from stubd.base.schemas import Message
from stubd.inference.request import Request, Response, Tensor
from stubd.protocols.grpc.rpc import Bytes
from stubd.upstream import codec
from stubd.upstream.channel import Call
from stubd.upstream.sharing.call_regions import Loan
from stubd.upstream.sharing.forecast import LARGE_BYTES
from stubd_shm.codes import Code

if TYPE_CHECKING:
    from stubd.upstream.model import UpstreamModel

_OUTPUT_DOES_NOT_FIT = "shared memory size specified with the request for output"
# A call that ends so, by Triton's doing or that of a proxy before it, may still be running there.
_CUT_SHORT = Code.CANCELLED, Code.DEADLINE_EXCEEDED, Code.UNAVAILABLE


class UnaryCall(Call):
    __slots__ = ("_loan", "_model", "_outputs", "_reply", "_request")

    def __init__(self, model: UpstreamModel, request: Request) -> None:
        self._model = model
        self._request = request
        self._outputs = model.wanted_outputs(request)
        self._reply: Bytes = b""
        self._loan: Loan | None = None
        self.stream = 0
        request.holder = self

    def send(self, *, may_share: bool = True) -> None:
        model, request = self._model, self._request
        if request.ended:  # while it waited for its turn
            return model.on_call_over(request)
        try:
            Call.__init__(self, model.upstream.channel())
            size = sum([len(tensor[3]) for tensor in request.inputs])
            placed: dict[str, codec.Extras] = {}
            outputs = self._outputs
            if may_share and (size >= LARGE_BYTES or model.forecast.last_sizes):
                loan = self._loan = Loan(model, request)
                placed, outputs = loan.place_inputs(), loan.place_outputs(outputs, size)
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

    def is_stuck(self, request: Request, stuck: Container[object]) -> bool:
        return False

    def on_message(self, message: Bytes) -> None:
        self._reply = message

    def on_end(self, error: ServingError | None, *, by_triton: bool) -> None:
        if error is None:
            try:
                response = self._response(*codec.parse_response(self._reply))
            except Exception as failure:
                response = Response(None, as_serving_error(failure))
            return self._finish(response, reusable=True)
        if by_triton and (loan := self._loan):
            if error.code == Code.NOT_FOUND and loan.is_named_in(error.message):
                # Somebody has unregistered it. Triton finds that out before it runs anything.
                return self._send_over_the_wire(reusable=False)
            if loan.outputs and _OUTPUT_DOES_NOT_FIT in error.message:
                return self._on_overflow(error)
        is_over = by_triton and error.code not in _CUT_SHORT
        return self._finish(Response(None, error), reusable=is_over)

    def _on_overflow(self, error: ServingError) -> None:
        forecast = self._model.forecast
        forecast.distrust()
        if forecast.may_run_twice:
            return self._send_over_the_wire(reusable=True)
        message = (
            f"{error.message}. Model '{self._model.name}' has run, and is not run again because it "
            "may keep state. An output must keep to the dims in its config, and to 2 GiB."
        )
        return self._finish(Response(None, ServingError(message, error.code)), reusable=True)

    def _send_over_the_wire(self, *, reusable: bool) -> None:
        self._end_loan(reusable=reusable)
        self.send(may_share=False)

    def _response(self, message: Message, raw: Sequence[Bytes]) -> Response:
        loan, note, rows = self._loan, self._model.forecast.note, self._request.rows
        outputs: list[Tensor] = []
        for index, entry in enumerate(message.outputs):
            name, datatype, shape = entry.name, entry.datatype, tuple(entry.shape)
            if loan and name in loan.outputs:
                tensor = loan.copy_out(name, datatype, shape)
            else:
                tensor = name, datatype, shape, raw[index]
            note(name, len(tensor[3]), rows)
            outputs.append(tensor)
        if (
            message.model_version != self._model.version_text
            or self._request.envelope.correlation_id
        ):
            self._model.latest.credit(self._request, message.model_version)
        parameters = codec.response_parameters(message) if message.parameters else None
        return Response(outputs, None, parameters)

    def _end_loan(self, *, reusable: bool) -> None:
        if loan := self._loan:
            self._loan = None
            loan.end(reusable=reusable)

    def _finish(self, response: Response, *, reusable: bool) -> None:
        self._end_loan(reusable=reusable)
        self._request.respond(response)
        self._model.on_call_over(self._request)
