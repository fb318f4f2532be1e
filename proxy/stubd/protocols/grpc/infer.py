"""ModelInfer and ModelStreamInfer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from stubd.errors import ServingError, StillLoading
from stubd.faults import as_serving_error
from stubd.inference.budget import REQUEST_OVERHEAD_BYTES
from stubd.inference.counting import HEAVY_STRINGS_BYTES, count_ahead
from stubd.inference.model import Model
from stubd.inference.request import Response
from stubd.protocols.client_request import ClientRequest
from stubd.protocols.grpc.messages import (
    declared_size,
    fill_request,
    is_bare_request,
    parse_request,
    response_parts,
)
from stubd.protocols.grpc.rpc import Bytes, Rpc
from stubd.protocols.grpc.wire import guess_parts, varint
from stubd.protocols.precedents import LONGEST_KEY_BYTES, Precedent
from stubd.protocols.status import shortened
from stubd_shm.codes import Code

if TYPE_CHECKING:
    from stubd.protocols.grpc.connection import GrpcConnection
    from stubd.protocols.grpc.methods import Metadata

_ERROR_TAG, _RESPONSE_TAG = b"\x0a", b"\x12"  # in ModelStreamInferResponse


class _GrpcRequest(ClientRequest):
    __slots__ = ("model_name", "rpc")

    def __init__(self, rpc: _InferRpc) -> None:
        ClientRequest.__init__(self, rpc.connection.frontend)
        self.rpc = rpc
        self.parameters = rpc.metadata.forwarded
        self.model_name = ""

    def read(self, message: Bytes) -> Model:
        """Takes what the message asks for, and gives the model that it asks."""
        precedents, parts = self.frontend.grpc_precedents, None
        is_heavy = self.charged > HEAVY_STRINGS_BYTES
        # Forwarded headers are not in the key.
        if not (self.parameters or is_heavy) and (parts := guess_parts(message, LONGEST_KEY_BYTES)):
            key, request_id, tensors = parts
            if (precedent := precedents.get(key)) and precedent.extent == len(tensors):
                self.id = request_id
                model = self._find(*precedent.model)
                precedent.repeat(self, tensors)
                return model
        fields, raw = parse_request(message)
        self.id = fields.id
        model = self._find(fields.model_name, fields.model_version)
        if is_heavy:
            pairs = zip(fields.inputs, raw, strict=False)
            count_ahead(model.name, [data for each, data in pairs if each.datatype == "BYTES"])
        fill_request(self, fields, raw)
        is_usual = parts and len(self.inputs) == len(raw) and self.id == request_id
        if is_usual and precedents.is_worth_one(key, self) and is_bare_request(key):
            named = fields.model_name, fields.model_version
            precedents[key] = Precedent(self, range(len(raw)), len(raw), named)
        return model

    def _find(self, name: str, version: str) -> Model:
        model = self.frontend.model_to_run(name, version)
        self.model_name = name  # not before: responses cache it, and it could be any text
        if model.decoupled and not self.rpc.streams:
            raise ServingError(
                "ModelInfer RPC doesn't support models with decoupled transaction policy. Use "
                "ModelStreamInfer.",
                Code.UNSUPPORTED,
            )
        return model

    def deliver(self, response: Response) -> None:
        if response.final:
            self.rpc.requests.discard(self)
            self.frontend.budget.used -= self.charged
            self.charged = 0
        try:
            self.rpc.on_response(self, response)
        except Exception as error:
            failure = as_serving_error(error)
            try:
                self.rpc.on_response(self, Response(None, failure, None, response.final))
            except Exception:
                self.rpc.fail(failure)

    def backlog(self) -> int:
        return self.rpc.backlog()

    def headers(self) -> Mapping[bytes, bytes]:
        return self.rpc.metadata.headers

    def encode(self, response: Response, final: bool | None) -> list[Bytes]:
        if response.outputs is None or self.model is None:
            return response_parts(self.model_name, "", self.id, (), response.parameters, final)
        outputs, version = self.as_asked(response.outputs), self.model.version_text
        return response_parts(
            self.model_name, version, self.id, outputs, response.parameters, final
        )


class _InferRpc(Rpc):
    __slots__ = ("is_half_closed", "requests", "was_asked")
    streams = False

    def __init__(self, connection: GrpcConnection, stream: int, metadata: Metadata) -> None:
        Rpc.__init__(self, connection, stream, metadata)
        self.requests: set[_GrpcRequest] = set()
        self.is_half_closed = self.was_asked = False

    def on_response(self, request: _GrpcRequest, response: Response) -> None:
        raise NotImplementedError

    def on_message(self, message: Bytes) -> None:
        if self.was_asked and not self.streams:
            raise ServingError("ModelInfer takes one message; use ModelStreamInfer for more")
        request = _GrpcRequest(self)
        # What has been counted is for this message, and for any that wait behind it.
        budget, size = request.frontend.budget, len(message)
        counted = size if self.charged else 0
        self.charged -= counted
        request.charged = size + REQUEST_OVERHEAD_BYTES
        budget.used += request.charged - counted  # `model_to_run` checks the sum
        try:
            model = request.read(message)
            self.was_asked = True
            self.requests.add(request)
            model.infer(request)
        except StillLoading:
            budget.used -= request.charged - counted
            self.charged += counted
            raise
        except Exception as error:
            request.cancel(as_serving_error(error))
            if self.backlog() > request.frontend.settings.stream_buffer_bytes:
                budget.check_room(0)  # refusals that nobody reads would pile up without end

    def on_abandoned(self) -> None:
        self.connection.frontend.turns.for_each(self.requests, _GrpcRequest.cancel)

    def declared_size(self, start: memoryview) -> int:
        return declared_size(start, self.connection.frontend.most_elements)


class UnaryInfer(_InferRpc):
    __slots__ = ()

    def on_half_close(self) -> None:
        if not self.was_asked:
            raise ServingError("ModelInfer needs a message")

    def on_response(self, request: _GrpcRequest, response: Response) -> None:
        if response.error is not None:
            self.fail(response.error)
        else:
            self.send(request.encode(response, None), last=True)


class StreamInfer(_InferRpc):
    __slots__ = ()
    streams = True

    def on_half_close(self) -> None:
        self.is_half_closed = True
        if not self.requests:
            self.finish()

    def on_response(self, request: _GrpcRequest, response: Response) -> None:
        error = response.error
        if error is not None and self.metadata.errors_end_stream:
            return self.fail(error)
        if error is not None or response.outputs is not None or request.wants_empty_final:
            parts = request.encode(response, response.final)
            parts.insert(0, _RESPONSE_TAG + varint(sum(map(len, parts))))
            if error is not None:
                # Clients take an empty message for no error.
                text = shortened(error.message or error.code.name).encode(errors="replace")
                parts.insert(0, _ERROR_TAG + varint(len(text)) + text)
            self.send(parts)
        return self.finish() if self.is_half_closed and not self.requests else None
