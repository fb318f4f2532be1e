"""A front end's gateway, to the models in the core. inference/gateway.py describes each method."""

from __future__ import annotations

from collections.abc import Callable, Container
from time import monotonic_ns
from typing import Any

from stubd.base.errors import ServingError
from stubd.base.faults import as_serving_error
from stubd.base.memo import Memo
from stubd.base.settings import Settings
from stubd.base.spinning import Polling
from stubd.base.tasks import once_a_turn, spawn
from stubd.front_ends import messages
from stubd.front_ends.core_link import CoreLink
from stubd.front_ends.ensemble_copies import EnsembleCopies
from stubd.front_ends.remote_regions import as_reference, cuda_outputs
from stubd.front_ends.tallies import SharedBudget, Tallies
from stubd.inference.budget import Budget
from stubd.inference.gateway import ModelInfo, Operation
from stubd.inference.request import Request, Response
from stubd.inference.signature import element_count
from stubd.memory.link import Message, places_in
from stubd.scheduling.quarantine import take_sample
from stubd_shm.messages import INLINE_BYTES, RESULTS
from stubd_shm.spinning import SPIN_NS

_MOST_ROUTES = 4096
_TRACE_HEADERS = b"traceparent", b"tracestate"

_Parcel = tuple[int, list[tuple[Any, ...]]]  # a route's number, and the rows of a PACKED message


class RemoteGateway:
    def __init__(
        self, settings: Settings, core: CoreLink, tallies: Tallies, row: int, first_key: int
    ) -> None:
        self.budget: Budget = SharedBudget(settings.max_bytes_in_flight, tallies, row)
        self._core = core
        self._first_key = first_key
        self._traces = bool(settings.trace_config)
        self._open: dict[int, Request] = {}  # by their keys in the core
        self._routes: dict[tuple[Any, ...], int] = {}  # the number of each `Route`
        self._parcels: dict[int, _Parcel] = {}  # of this turn of the loop, by model's revision
        self._flush_soon = once_a_turn(core.loop, self._flush)

        # By name and version, each with the count of changes at which the core confirmed it.
        self._described = Memo[tuple[str, str], tuple[int, ModelInfo]]()
        self._changes = tallies.model_changes
        self._told: dict[int, ModelInfo] = {}  # by slot; see MODEL_SLOTS

        self._ensembles = EnsembleCopies(core, self, core.memory)
        self._polling = Polling(core.loop)
        self._alone_since_ns = 0  # when the only request under way was sent
        self._is_quick = False  # the last such request was
        core.handlers |= {
            RESULTS: self._on_results,
            messages.RESULT: self._on_result,
            messages.RESPONSE: self._on_response,
            messages.MODEL: self._on_model,
            messages.ASK_BACKLOG: self._on_ask_backlog,
        }

    def describe(self, name: str, version: str = "", namespace: str = "") -> ModelInfo | None:
        """Asks the core, unless no model has changed since it last answered."""
        changes = self._changes[0]
        confirmed_at, known = self._described.get((name, version), (-1, None))
        if confirmed_at == changes:
            return known
        (is_same, model), _ = self._core.ask_now(
            "describe", name, version, known and known.revision
        )
        if model := known if is_same else model:
            self._described.remember((name, version), (changes, model))
        return model  # type: ignore[no-any-return]

    def problem(self, name: str, version: str = "", namespace: str = "") -> str | None:
        return self._core.ask_now("problem", name, version)[0]  # type: ignore[no-any-return]

    def submit(self, request: Request, name: str, version: str = "", namespace: str = "") -> None:
        if request.ended:
            return
        key = self._first_key + request.key
        try:
            request.model = model = self.describe(name, version)
            envelope = request.envelope
            needs_core = self._traces or envelope.wants_timings or envelope.correlation_id
            if model is None or needs_core or request.may_be_on_device or request.device_outputs:
                self._send_whole(key, request, name, version)
            elif not (model.takes_packed and self._send_packed(key, request, model, version)):
                if not envelope.classes and self._ensembles.run(request, model, version):
                    return
                self._send_whole(key, request, name, version)
        except Exception as error:
            request.cancel(as_serving_error(error))
            return
        request.holder = self
        self._open[key] = request
        if len(self._open) == 1:
            self._alone_since_ns = monotonic_ns()
            if self._is_quick:
                self._polling.expect_soon()
        elif self._alone_since_ns:
            self._alone_since_ns = 0
            self._polling.rest()

    def when_queued(self, action: Callable[[], object]) -> None:
        self._send_parcels()
        spawn(self._core.ask("nothing")).add_done_callback(lambda _: action())

    async def control(self, operation: Operation, *arguments: Any) -> Any:
        return await self._core.ask("control", operation, *arguments)

    # As the holder of its requests.

    def withdraw(self, request: Request) -> None:
        if self._open.pop(key := self._first_key + request.key, None) is not None:
            self._send_parcels()
            self._core.send((messages.CANCEL, key))

    def is_stuck(self, request: Request, stuck: Container[Any]) -> bool:
        return False  # only the core looks for deadlocks

    # Requests.

    def _send_packed(self, key: int, request: Request, model: ModelInfo, version: str) -> bool:
        """Checks and packs a request here, if the core need not look inside it."""
        envelope, core = request.envelope, self._core
        if envelope.classes or len(envelope.outputs or ()) > len(model.signature.outputs):
            return False
        if model.decoupled:
            request.check_can_take(model)
        model.signature.check(request)
        route = (
            model.name,
            version,
            model.revision,
            envelope.outputs,
            request.rows,
            request.batch_shape if model.signature.max_rows else None,
            request.refusal_of_streams,
        )
        number = self._routes.get(route) or self._add_route(route)
        inputs, large = request.inputs, None
        for tensor in inputs:
            if len(tensor[3]) > INLINE_BYTES:
                sample, inputs = take_sample(request), core.lend(inputs)
                large = places_in(inputs), sample
                break
        try:
            record = core.channel.pack(request.as_record(key, inputs))
            entry = key, record, request.deadline_ns, envelope.for_steps(), large
            parcel = self._parcels.get(model.revision)
            if parcel is None or parcel[0] != number:
                parcel = self._begin_parcel(model.revision, number)
            parcel[1].append(entry)
        except Exception:
            core.take_back(places_in(inputs))
            raise
        return True

    def _begin_parcel(self, revision: int, route: int) -> _Parcel:
        if revision in self._parcels:
            self._send_parcel(*self._parcels.pop(revision))  # a model's requests keep their order
        self._flush_soon()
        return self._parcels.setdefault(revision, (route, []))

    def _send_parcels(self) -> None:
        """Call this before sending any other message about a request, which must not overtake."""
        while self._parcels:
            self._send_parcel(*self._parcels.pop(next(iter(self._parcels))))

    def _send_parcel(self, route: int, entries: list[tuple[Any, ...]]) -> None:
        try:
            self._core.send((messages.PACKED, route, *zip(*entries, strict=True)))
        except MemoryError as fault:
            for key, *_, large in entries:
                self._core.take_back(large[0] if large else ())
                if (request := self._open.pop(key, None)) is not None:
                    request.fail(as_serving_error(fault))

    def _flush(self) -> None:
        self._send_parcels()
        self._core.flush()

    def _add_route(self, route: tuple[Any, ...]) -> int:
        if len(self._routes) == _MOST_ROUTES:
            self._send_parcels()
            self._routes.clear()
        number = len(self._routes) + 1
        self._core.send((messages.ROUTE, number, self._core.pickled(route)))
        self._routes[route] = number
        return number

    def _send_whole(self, key: int, request: Request, name: str, version: str) -> None:
        self._send_parcels()
        tensors, headers = request.inputs, None
        if request.may_be_on_device:
            tensors = list(map(as_reference, tensors))
        if self._traces:
            given = request.headers()
            headers = {each: given[each] for each in _TRACE_HEADERS if each in given}
        tensors = self._core.lend(tensors)
        try:
            self._core.send(
                (
                    messages.SUBMIT,
                    key,
                    name,
                    version,
                    request.model.revision if request.model else 0,
                    request.id,
                    tensors,
                    request.envelope,
                    request.deadline_ns,
                    request.refusal_of_streams,
                    request.has_counted_strings or request.is_step,
                    headers,
                    cuda_outputs(request) if request.device_outputs else None,
                )
            )
        except Exception:
            self._core.take_back(each for each in places_in(tensors) if len(each) == 2)
            for input_name, _, shape, _ in tensors:
                element_count(
                    input_name, shape, name
                )  # a size beyond 64 bits is the client's fault
            raise

    # Responses.

    def _on_results(self, message: Message) -> None:
        _, responses, released = message
        if released:
            self._core.take_back(zip(released))
        moved: dict[int, memoryview] = {}
        for key, outputs, _, parameters, _ in responses:
            if self._core.lent or moved:
                outputs = self._core.take_moved(outputs, moved)
            if (request := self._open.pop(key, None)) and (model := request.model):
                self._succeed(request, model.signature.as_declared(outputs), parameters)

    def _on_result(self, message: Message) -> None:
        if request := self._open.pop(message[1], None):
            self._succeed(request, message[2], message[3])

    def _succeed(self, request: Request, outputs: Any, parameters: Any) -> None:
        if self._alone_since_ns:
            self._is_quick = monotonic_ns() - self._alone_since_ns < 2 * SPIN_NS
        request.received_ns = 1  # see `was_accepted`
        request.respond(Response(outputs, None, parameters))

    def _on_response(self, message: Message) -> None:
        _, key, outputs, parameters, final, error, revision, was_accepted, classes = message
        self._is_quick = False
        try:
            outputs, error = (
                outputs and self._core.borrow(outputs),
                error and self._core.unpickled(error),
            )
        except (ServingError, MemoryError) as fault:
            outputs, error = None, as_serving_error(fault)
            if not final and key in self._open:
                self._open[key].cancel(error)
        request = self._open.pop(key, None) if final else self._open.get(key)
        if request is None:
            return
        if revision and not (request.model and request.model.revision == revision):
            request.model = self._told[revision % messages.MODEL_SLOTS]
        if request.envelope.classes:  # an upstream Triton may have classified some outputs
            request.envelope = request.envelope._replace(classes=classes)
        request.received_ns = int(was_accepted)
        request.respond(Response(outputs, error, parameters, final))

    def _on_model(self, message: Message) -> None:
        model = self._core.unpickled(message[1])
        self._told[model.revision % messages.MODEL_SLOTS] = model

    def _on_ask_backlog(self, message: Message) -> None:
        _, key, sent = message
        if (request := self._open.get(key)) is not None:
            self._core.send((messages.BACKLOG, key, sent, request.backlog()))
