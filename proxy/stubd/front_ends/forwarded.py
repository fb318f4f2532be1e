"""The requests that one front end has sent, as the core runs them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import msgpack

from stubd.base.errors import ServingError
from stubd.base.faults import as_serving_error
from stubd.front_ends import messages
from stubd.front_ends.messages import Route
from stubd.front_ends.peer import Peer
from stubd.inference.envelope import Envelope, asking_for
from stubd.inference.gateway import CoreGateway, ModelInfo
from stubd.inference.parcel import Parcel, ParcelHolder
from stubd.inference.request import Request, Response, Tensor
from stubd.memory.link import Message
from stubd.memory.tensor_memory import Zone
from stubd.protocols.regions.cuda import CudaRegion
from stubd.protocols.regions.registry import Place, Regions
from stubd_shm.messages import INLINE_BYTES


class _Backlog:
    """How far behind a stream's client is, as far as the front end has said."""

    __slots__ = ("confirmed", "is_asked", "reported", "sent")

    def __init__(self) -> None:
        self.sent = self.confirmed = 0  # bytes of responses: all, and those that `reported` covers
        self.reported = 0
        self.is_asked = False


class _Forwarded(Request):
    __slots__ = ("checked_revision", "known_revision", "origin", "refusal_of_streams", "stream")

    known_revision: int  # of the model, to the front end
    origin: Forwarding
    stream: _Backlog | None

    def deliver(self, response: Response) -> None:
        origin, outputs, model = self.origin, response.outputs, self.model
        if response.final:
            origin.open.pop(self.key, None)
            is_known = model is not None and model.revision == self.known_revision
            if is_known and outputs and response.error is None and not self.envelope.classes:
                for tensor in outputs:
                    if len(tensor[3]) > INLINE_BYTES:
                        break
                else:
                    origin.peer.send((messages.RESULT, self.key, outputs, response.parameters))
                    return
        else:
            self.stream = self.stream or _Backlog()
            self.stream.sent += response.size
        origin.send_response(self, response)

    def backlog(self) -> int:
        if (stream := self.stream) is None:
            return 0
        backlog = stream.sent - stream.confirmed + stream.reported
        if backlog and not stream.is_asked:
            stream.is_asked = True
            self.origin.peer.send((messages.ASK_BACKLOG, self.key, stream.sent))
        return backlog


_ID: Any = vars(Request)["id"]
_INPUTS: Any = vars(Request)["inputs"]


class _Packed(_Forwarded):
    """A request whose id and inputs stay packed for the stub, unless something here reads them."""

    __slots__ = ()

    def _unpack(self) -> None:
        if self.packed is not None:
            record = msgpack.unpackb(self.packed, use_list=False)
            self.id, self.packed, blocks = record[1], None, self.blocks
            self.inputs = [
                (*tensor[:3], blocks[tensor[3]]) if type(tensor[3]) is tuple else tensor
                for tensor in record[2]
            ]
            self.blocks = {}  # whoever takes the inputs away expects them to be freed

    def _unpacked_id(self) -> Any:
        self._unpack()
        return _ID.__get__(self)

    def _unpacked_inputs(self) -> Any:
        self._unpack()
        return _INPUTS.__get__(self)

    id = property(_unpacked_id, _ID.__set__)
    inputs = property(_unpacked_inputs, _INPUTS.__set__)


class _Whole(_Forwarded):
    __slots__ = ("has_counted_strings", "places", "trace_headers")

    places: dict[str, Place]  # of the outputs that go to CUDA regions
    trace_headers: Mapping[bytes, bytes] | None

    def headers(self) -> Mapping[bytes, bytes]:
        return self.trace_headers or {}

    def deliver(self, response: Response) -> None:
        if self.device_outputs and response.outputs:
            try:
                response.outputs = list(map(self._written, response.outputs))
            except ServingError as error:  # its traceback would keep the outputs in a cycle
                response = Response(None, error.with_traceback(None), None, response.final)
        _Forwarded.deliver(self, response)

    def _written(self, tensor: Tensor) -> Tensor:
        if (place := self.places.get(tensor[0])) is None:
            return tensor
        for _ in place.write(tensor[0], tensor[3]):
            pass
        return *tensor[:3], b""


class _Parcel(Parcel):
    __slots__ = ("_deadlines", "_envelope", "_inherited", "_large", "_origin", "_route")

    def __init__(
        self,
        origin: Forwarding,
        route: Route,
        envelope: Envelope,
        keys: Sequence[int],
        records: Sequence[bytes],
        deadlines: Sequence[int],
        inherited: Sequence[tuple[Any, ...]],
        large: Sequence[tuple[Sequence[tuple[int, int]], int] | None],
    ) -> None:
        self._origin, self._route, self._envelope = origin, route, envelope
        self.revision, self.rows = route.revision, route.rows
        self.keeps_order = not route.refusal_of_streams
        self.keys, self.records = keys, records
        self._deadlines, self._inherited, self._large = deadlines, inherited, large

    def request(self, index: int) -> _Packed:
        request, inherited = _Packed(), self._inherited[index]
        _, _, _, outputs, request.rows, request.batch_shape, request.refusal_of_streams = (
            self._route
        )
        request.envelope = Envelope(outputs, *inherited) if inherited else self._envelope
        request.packed, request.deadline_ns = self.records[index], self._deadlines[index]
        request.checked_revision = request.known_revision = self.revision
        request.key, request.origin, request.stream = self.keys[index], self._origin, None
        self._origin.open[request.key] = request
        if (large := self._large[index]) is not None:
            places, request.sample = large
            try:
                blocks = self._origin.peer.borrow_all(places)
                request.blocks = dict(zip(places, blocks, strict=True))
            except ServingError as error:
                request.fail(error)
        return request

    def note_holder(self, holder: ParcelHolder, requests: int) -> None:
        held = self._origin.held
        if count := held.pop(holder, 0) + requests:
            held[holder] = count

    def pass_on(self, results: Sequence[bytes]) -> None:
        self._origin.peer.outbox += results
        self._origin.peer.flush_soon()


class Forwarding:
    """Submits a front end's requests to the gateway, and sends their responses back."""

    def __init__(self, peer: Peer, zone: Zone, gateway: CoreGateway, regions: Regions) -> None:
        self.peer = peer
        self._zone = zone
        self.open: dict[int, _Forwarded] = {}
        self.held: dict[ParcelHolder, int] = {}  # how many more requests each has, in parcels
        self._gateway = gateway
        self._regions = regions
        self._routes: dict[int, tuple[Route, Envelope]] = {}  # by number
        self._told: dict[int, int] = {}  # the revision in each slot; see MODEL_SLOTS
        peer.handlers |= {
            messages.ROUTE: self._on_route,
            messages.PACKED: self._on_packed,
            messages.SUBMIT: self._on_submit,
            messages.CANCEL: self._on_cancel,
            messages.BACKLOG: self._on_backlog,
        }

    @property
    def in_flight(self) -> int:
        return len(self.open) + sum(self.held.values())

    def unpack_parcels(self) -> None:
        """Puts every request in `open`."""
        for holder in list(self.held):
            holder.unpack()

    def send_response(self, request: _Forwarded, response: Response) -> None:
        peer, model = self.peer, request.model
        if peer.closed:
            return
        if model is not None and model.revision != request.known_revision:
            self._tell_of(model)
        peer.send(
            (
                messages.RESPONSE,
                request.key,
                response.outputs and peer.lend(response.outputs),
                response.parameters,
                response.final,
                response.error and peer.pickled(response.error),
                model.revision if model else 0,
                request.was_accepted,
                request.envelope.classes,
            )
        )
        request.known_revision = model.revision if model else 0

    def _tell_of(self, model: ModelInfo) -> None:
        slot = model.revision % messages.MODEL_SLOTS
        if self._told.get(slot) != model.revision:
            self.peer.send((messages.MODEL, self.peer.pickled(model)))
            self._told[slot] = model.revision

    def _on_route(self, message: Message) -> None:
        route = Route(*self.peer.unpickled(message[2]))
        self._routes[message[1]] = route, asking_for(route.outputs)

    def _on_packed(self, message: Message) -> None:
        _, number, keys, records, deadlines, inherited, large = message
        route, envelope = self._routes[number]
        parcel = _Parcel(self, route, envelope, keys, records, deadlines, inherited, large)
        name, version, submit = route.name, route.version, self._gateway.submit
        # Once a stub is reading a block, it would be too late to find that it cannot be mapped.
        places = [place for each in large if each for place in each[0]] if any(large) else ()
        is_mapped = not places or self._zone.map_up_to(max(places)[0])
        first = self._gateway.submit_parcel(parcel, name, version) if is_mapped else 0
        for index in range(first, len(keys)):
            submit(parcel.request(index), name, version)

    def _on_submit(self, message: Message) -> None:
        request = _Whole()
        (
            _,
            request.key,
            name,
            version,
            request.known_revision,
            request.id,
            tensors,
            envelope,
            request.deadline_ns,
            request.refusal_of_streams,
            request.has_counted_strings,
            request.trace_headers,
            outputs,
        ) = message
        request.envelope, request.origin, request.stream = Envelope._make(envelope), self, None
        self.open[request.key] = request
        try:
            request.inputs = inputs = self.peer.borrow(tensors)
            if outputs or any(isinstance(each[3], tuple) for each in inputs):
                self._use_cuda_regions(request, outputs or {})
        except Exception as error:
            return request.fail(as_serving_error(error))
        return self._gateway.submit(request, name, version)

    def _use_cuda_regions(self, request: _Whole, outputs: dict[str, Any]) -> None:
        inputs: Sequence[Any] = request.inputs
        request.inputs = resolved = []
        for name, datatype, shape, data in inputs:
            if type(data) is tuple:
                request.may_be_on_device = True
                data = self._cuda_region(*data).read(*data[1:])
            resolved.append((name, datatype, shape, data))
        request.places = {
            name: Place(self._cuda_region(*at), *at[1:]) for name, at in outputs.items()
        }
        request.device_outputs = list(outputs)

    def _cuda_region(self, name: str, offset: int, size: int) -> CudaRegion:
        region = self._regions.place_in(name, offset, size).region
        if not isinstance(region, CudaRegion):
            raise ServingError(f"shared memory region '{name}' was unregistered while in use")
        return region

    def _on_cancel(self, message: Message) -> None:
        if message[1] not in self.open:
            self.unpack_parcels()
        if (request := self.open.get(message[1])) is not None:
            request.cancel()

    def _on_backlog(self, message: Message) -> None:
        _, key, confirmed, reported = message
        if (request := self.open.get(key)) is not None and (stream := request.stream) is not None:
            stream.confirmed, stream.reported, stream.is_asked = confirmed, reported, False
