"""The gRPC methods that run inference: ModelInfer and ModelStreamInfer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from stubd.base.errors import ServingError
from stubd.base.faults import as_serving_error
from stubd.base.schemas import service_pb
from stubd.inference.budget import REQUEST_OVERHEAD_BYTES
from stubd.inference.request import Response
from stubd.protocols.access_log import AccessEntry
from stubd.protocols.client_request import ClientRequest
from stubd.protocols.decode_cache import LONGEST_KEY_BYTES, Decoded
from stubd.protocols.grpc.messages import (
    declared_size,
    fill_request,
    is_bare_request,
    parse,
    parse_request,
    response_parts,
    unpack_contents,
)
from stubd.protocols.grpc.rpc import Bytes, Rpc
from stubd.protocols.grpc.stream_order import StreamOrder
from stubd.protocols.grpc.wire import guess_parts, size_without_tensors, varint
from stubd.protocols.slicing import JobQueue, Steps, while_wanted
from stubd.protocols.status import shortened
from stubd_shm.messages import INLINE_BYTES

_ERROR_TAG, _RESPONSE_TAG = b"\x0a", b"\x12"  # in ModelStreamInferResponse


class _GrpcRequest(ClientRequest):
    __slots__ = ("refusal_of_streams", "rpc")

    def __init__(self, rpc: _InferRpc) -> None:
        ClientRequest.__init__(self, rpc.connection.frontend)
        self.rpc = rpc
        self.refusal_of_streams = rpc.refusal_of_streams
        if access_log := self.frontend.access_log:
            rpc.log_entry = access_log.begin("grpc", rpc.connection, self)

    def read(self, message: Bytes) -> bool:
        """Takes what the message asks for. Returns False if it needs `submit_in_steps` for that."""
        cache = self.frontend.grpc_decoded
        if parts := guess_parts(message, LONGEST_KEY_BYTES):
            key, request_id, tensors = parts
            if (decoded := cache.get(key)) and decoded.extent == len(tensors):
                self.id, (self.model_name, self.model_version) = request_id, decoded.model
                self.frontend.check_open()  # the gateway does all else that `_address` would
                decoded.fill(self, tensors)
                return True
        if len(message) > INLINE_BYTES and size_without_tensors(message) > INLINE_BYTES:
            return False
        fields, raw = parse_request(message)
        self._address(fields.id, fields.model_name, fields.model_version)
        fill_request(self, fields, raw)
        is_usual = parts and len(self.inputs) == len(raw) and self.id == request_id
        if is_usual and cache.is_worth_keeping(key, self) and is_bare_request(key):
            cache[key] = Decoded.of(self, range(len(raw)), len(raw))
        return True

    def _read_in_steps(self, message: Bytes) -> Steps[None]:
        """Reads a message that has much beside its raw tensors, which means typed `contents`."""
        rest, raw, refusal = yield from self.frontend.converter.convert(
            size_without_tensors(message), self.is_wanted, unpack_contents, memoryview(message)
        )
        fields = parse(service_pb.ModelInferRequest, rest)
        self._address(fields.id, fields.model_name, fields.model_version)
        if refusal is not None:
            raise ServingError(refusal)
        self.charge(max(0, sum(map(len, raw)) - len(message)))  # a varint of 1 byte may become 8
        fill_request(self, fields, raw)

    def submit_in_steps(self, undecoded: Bytes | None) -> Steps[None]:
        """Submits a large request. `undecoded` is its message, if `read` left that alone."""
        try:
            if undecoded is not None:
                yield from self._read_in_steps(undecoded)
            yield from self.prepare_inputs()
            self.submit(self.rpc.metadata.forwarded)
        except Exception as error:
            self.cancel(as_serving_error(error))
            error.__traceback__ = None  # a cycle through a future would keep the message

    def is_wanted(self) -> bool:
        return not self.rpc.is_finished

    def _address(self, request_id: str, name: str, version: str) -> None:
        self.id, self.model_name, self.model_version = request_id, name, version
        self.model = self.look_up_model()

    def deliver(self, response: Response, is_due: bool = False) -> None:
        """`is_due`: the response comes from the outbox, so it is as asked and next in order."""
        if (self.envelope.classes or self.places or self.rpc.outbox) and not is_due:
            if response.final:  # those before it count as backlog, which holds up their sender
                self.frontend.budget.used += response.size
                self.charged += response.size
            return self.rpc.send_in_steps(self._deliver_in_steps(response), response.size)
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
        return None

    def _deliver_in_steps(self, response: Response) -> Steps[None]:
        if response.outputs is not None:
            try:
                outputs = yield from while_wanted(self.as_asked(response.outputs), self.is_wanted)
                response = Response(outputs, None, response.parameters, response.final)
            except Exception as error:
                failure = as_serving_error(error).with_traceback(None)
                response = Response(None, failure, None, response.final)
        self.deliver(response, is_due=True)

    def backlog(self) -> int:
        return (self.rpc.outbox.size if self.rpc.outbox else 0) + self.rpc.backlog()

    def headers(self) -> Mapping[bytes, bytes]:
        return self.rpc.metadata.headers

    def encode(self, response: Response, final: bool | None) -> list[Bytes]:
        # Only a model's own name: layouts are cached, and the client's could be any text.
        name = self.model.name if self.model else ""
        version = self.model.version_text if self.model and response.outputs is not None else ""
        outputs = response.outputs or ()
        return response_parts(name, version, self.id, outputs, response.parameters, final)


@dataclass(slots=True, eq=False, repr=False)
class _InferRpc(Rpc):
    requests: set[_GrpcRequest] = field(default_factory=set)
    is_half_closed: bool = False
    order: StreamOrder | None = None  # of a call that may have several requests
    outbox: JobQueue | None = None  # from the first response that needs one
    log_entry: AccessEntry | None = None  # of its latest request
    refusal_of_streams: ClassVar[str] = (
        "ModelInfer RPC doesn't support models with decoupled transaction policy. Use "
        "ModelStreamInfer."
    )

    def on_response(self, request: _GrpcRequest, response: Response) -> None:
        raise NotImplementedError

    def on_message(self, message: Bytes) -> Steps[None] | None:
        if self.was_asked and self.refusal_of_streams:
            raise ServingError("ModelInfer takes one message; use ModelStreamInfer for more")
        request = _GrpcRequest(self)
        request.deadline_ns = self.deadline_ns
        # What has been counted is for this message, and for any that wait behind it.
        budget, size = request.frontend.budget, len(message)
        counted = size if self.charged else 0
        self.charged -= counted
        request.charged = size + REQUEST_OVERHEAD_BYTES
        budget.used += request.charged - counted  # `check_open` checks the sum
        try:
            is_read = request.read(message)
            self.was_asked = True
            self.requests.add(request)
            if self.order is not None:
                self.order.waiting[request] = []
            if not is_read:
                return request.submit_in_steps(message)
            if request.unread or (size > INLINE_BYTES and request.has_strings_to_count()):
                return request.submit_in_steps(None)
            request.submit(self.metadata.forwarded)
        except Exception as error:
            request.cancel(as_serving_error(error))
        if request.ended:
            unsent = self.backlog() + (self.order.held_bytes if self.order else 0)
            if unsent > request.frontend.settings.stream_buffer_bytes:
                budget.check_room(0)  # refusals that nobody reads would pile up without end
        return None

    def send_in_steps(self, steps: Steps[None], size: int) -> None:
        self.outbox = self.outbox or JobQueue(self.connection.frontend.slicer)
        # Even on a call that has ended: `deliver` gives back what its request holds.
        self.outbox.add(steps, size, self.fail, lambda: True)

    def refuse(self, error: ServingError) -> None:
        self._log_error(error)
        Rpc.refuse(self, error)

    def fail(self, error: ServingError) -> None:
        self._log_error(error)
        Rpc.fail(self, error)

    def _log_error(self, error: ServingError) -> None:
        if not self.is_finished and (access_log := self.connection.frontend.access_log):
            (self.log_entry or access_log.begin("grpc", self.connection)).end(error)

    def on_abandoned(self) -> None:
        self.connection.frontend.slicer.for_each(self.requests, _GrpcRequest.cancel)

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
    refusal_of_streams = ""

    def begin(self, half_closed: bool) -> None:
        self.order = StreamOrder(self.connection.frontend.budget)
        _InferRpc.begin(self, half_closed)

    def on_half_close(self) -> None:
        self.is_half_closed = True
        if not self.requests:
            self.finish()

    def on_abandoned(self) -> None:
        if self.order is not None:
            self.order.clear()
        _InferRpc.on_abandoned(self)

    def on_response(self, request: _GrpcRequest, response: Response) -> None:
        error, parts = response.error, None
        if self.is_finished or self.order is None:
            return None
        if error is not None and self.metadata.errors_end_stream:
            return self.fail(error)
        if error is not None or response.outputs is not None or request.envelope.wants_empty_final:
            parts = request.encode(response, response.final)
            parts.insert(0, _RESPONSE_TAG + varint(sum(map(len, parts))))
            if error is not None:
                # Clients take an empty message for no error.
                text = shortened(error.message or error.code.name).encode(errors="replace")
                parts.insert(0, _ERROR_TAG + varint(len(text)) + text)
        if self.order.waiting:
            self.order.send(request, parts, response.final, self.send)
        elif parts is not None:
            self.send(parts)
        return self.finish() if self.is_half_closed and not self.requests else None
