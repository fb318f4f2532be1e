"""Joins a model's batcher to its stubs. It owns the one real timer, and runs once per loop turn."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Container, Iterable, Sequence
from time import monotonic_ns
from typing import TYPE_CHECKING

from stubd.config.placement import Placement
from stubd.errors import Rejection, ServingError
from stubd.inference.request import Request, fail_all
from stubd.inference.statistics import Times
from stubd.scheduling.alarm import Alarm
from stubd.scheduling.batch_inputs import batch_inputs
from stubd.scheduling.batcher import Batcher, Ending
from stubd.scheduling.dynamic import DynamicBatcher
from stubd.scheduling.limiter import Claim
from stubd.scheduling.ordering import Ordering
from stubd.scheduling.quarantine import Quarantine
from stubd.scheduling.sequence import SequenceBatcher
from stubd.tasks import once_a_turn
from stubd_shm.codes import Code

if TYPE_CHECKING:
    from stubd.inference.model import Model
    from stubd.supervision.stub import Stub

_MOST_TURNS_TO_GATHER = 4


class Seat:
    """A place at which one instance of the model works. Its stub changes; its sequences wait."""

    __slots__ = ("claim", "number", "placement", "stub")

    def __init__(self, number: int, placement: Placement) -> None:
        self.number = number
        self.placement = placement
        self.stub: Stub | None = None
        self.claim: Claim | None = None


class Dispatcher:
    def __init__(self, model: Model) -> None:
        config, services = model.config, model.services
        self._model = model
        # Dispatches once all that has arrived in this turn of the loop is queued.
        self.wake = once_a_turn(services.loop, self._gather)
        self._limiter = services.limiter
        self._most_waiting = services.settings.max_queued_requests
        self._seats: deque[Seat] = deque()  # whose turn is next comes first
        self._seats_made = 0
        self._alarm = Alarm(self.wake)
        self._quarantine = Quarantine()
        self._suspects_seen = 0
        self._calls: deque[Request] = deque()  # from other models; kept only for the limiter
        self._has_batch_inputs = bool(config.batch_input)
        self._has_sequences = config.HasField("sequence_batching")
        self.batcher: Batcher
        if self._has_sequences:
            settings = config.sequence_batching.oldest
            self.batcher = SequenceBatcher(config, model.folder, self._tell_abandoned, self.wake)
        else:
            settings = config.dynamic_batching
            batches = config.HasField("dynamic_batching")
            self.batcher = DynamicBatcher(config, settings if batches else None)
        self._ordering = Ordering() if settings.preserve_ordering else None
        self._prepares = self._has_batch_inputs or settings.preserve_ordering
        self._has_timers = self._has_sequences or config.HasField("dynamic_batching")
        self._full_batch: int = config.max_batch_size if self._has_timers else 0
        self._gathered = self._turns = 0

    @property
    def queue_depth(self) -> int:
        return self.batcher.size + len(self._quarantine.waiting)

    # Requests.

    def submit(self, request: Request) -> None:
        if self.batcher.size + len(self._quarantine.waiting) >= self._most_waiting:
            raise Rejection(
                f"model '{self._model.name}' already has {self._most_waiting} requests waiting "
                "(--max-queued-requests)",
                Code.OVERLOADED,
            )
        now_ns = request.received_ns
        if not (self._quarantine.suspects and self._quarantine.detain(request, now_ns)):
            try:
                self.batcher.add(request, now_ns)
            except Rejection:
                self._dispatch()  # what came earlier in this turn need not count against it
                self.batcher.add(request, now_ns)
        request.holder = self
        if request.from_model and any(seat.claim for seat in self._seats):
            self._calls.append(request)
        self.wake()

    def withdraw(self, request: Request) -> None:
        self._quarantine.waiting.pop(request.key, None)
        self._end(self.batcher.withdraw(request))
        self.wake()

    def is_stuck(self, request: Request, stuck: Container[Request]) -> bool:
        only = self.batcher.seat_of(request)
        stubs = [seat.stub for seat in self._seats if only in (None, seat.number)]
        return bool(stubs) and all(stub and stub.waits.blocks_everything(stuck) for stub in stubs)

    def fail_waiting(self, error: ServingError) -> None:
        waiting = [*self.batcher.waiting(), *self._quarantine.waiting.values()]
        fail_all(waiting, error)
        for request in waiting:
            self.withdraw(request)

    # What stubs report.

    def batch_done(
        self, seat: Seat, batch: Sequence[Request], again: Collection[int], times: Times
    ) -> None:
        self._model.statistics.record_batch(batch, times)
        if again or self._has_sequences:
            for request in batch:
                if request.key in again and not request.ended:
                    request.holder = self
            self._end(self.batcher.finish(batch, again, times[3]))
        if seat.claim is not None:
            self._limiter.release(seat.claim, wants_more=bool(self.queue_depth))
        if self.batcher.size or self._has_sequences or self._quarantine.waiting:
            self.wake()

    def batch_returned(self, seat: Seat, batch: Sequence[Request]) -> None:
        """Takes back a batch that its stub never started."""
        self._put_back(batch)
        if seat.claim is not None:
            self._limiter.release(seat.claim, wants_more=False)
        self.wake()

    def batch_lost(self, seat: Seat, batch: Sequence[Request]) -> None:
        """Notes that a stub died while it ran this batch."""
        if seat.claim is not None:
            self._limiter.release(seat.claim, wants_more=False)
        now_ns = monotonic_ns()
        if not self._has_sequences and self._quarantine.accuse(batch, now_ns):
            for request in self.batcher.waiting():
                if self._quarantine.detain(request, now_ns):
                    self.batcher.withdraw(request)

    # Seats.

    def add_seat(self, placement: Placement) -> Seat:
        seat = Seat(self._seats_made, placement)
        if self._model.services.settings.rate_limit != "off":
            claim = Claim(placement, self.wake)
            if claim.needs:
                self._limiter.register(claim)
                seat.claim = claim
        self._seats_made += 1
        self._seats.append(seat)
        self.batcher.set_open(seat.number, False)
        return seat

    def remove_seat(self, seat: Seat) -> None:
        self._seats.remove(seat)
        if seat.claim is not None:
            self._limiter.unregister(seat.claim)

    def occupy(self, seat: Seat, stub: Stub) -> None:
        seat.stub = stub
        stub.take_seat(self, seat)
        self._alarm.open()  # now, since later there may be no descriptor to spare
        self.batcher.set_open(seat.number, True)
        self._quarantine.postpone(monotonic_ns())
        self.wake()

    def close_seat(self, seat: Seat) -> bool:
        """Gives the seat no new sequence, and says whether its stub can leave without loss."""
        self.batcher.set_open(seat.number, False)
        self.wake()
        return not self.batcher.is_tied_to(seat.number)

    def vacate(self, seat: Seat, cause: str) -> None:
        seat.stub = None
        self.close_seat(seat)
        self._end(self.batcher.lose(seat.number, cause))

    def close(self) -> None:
        for seat in list(self._seats):
            self.remove_seat(seat)
        self._alarm.close()

    # Dispatching.

    def _gather(self) -> None:
        """While a batch grows with each turn of the loop, gives it a few turns more.

        The fuller batches take a fifth off the CPU a request of the benchmark's batching cases.
        """
        size = self.batcher.size
        if self._gathered < size < self._full_batch and self._turns < _MOST_TURNS_TO_GATHER:
            self._gathered, self._turns = size, self._turns + 1
            self.wake()
        else:
            self._gathered = self._turns = 0
            self._dispatch()

    def _dispatch(self) -> None:
        now_ns = monotonic_ns()
        batcher, seats, detained = self.batcher, self._seats, self._quarantine.waiting
        refused: list[Seat] = []
        if self._has_timers and (endings := batcher.expire(now_ns)):
            self._end(endings)
        if detained:
            self._release_cleared()
        # Idle stubs first. Only then are batches staged behind running ones.
        for staging in False, True:
            misses = 0
            while misses < len(seats) and (batcher.size or detained):
                seat = seats[0]
                seats.rotate(-1)
                misses += 1
                stub = seat.stub
                if stub is None or len(stub.batches) >= (stub.depth if staging else stub.slots):
                    continue
                if detained and not stub.batches:
                    batch = self._quarantine.take(now_ns, others_wait=bool(batcher.size))
                    batch = batch or batcher.take(seat.number, now_ns, staging)
                else:
                    batch = batcher.take(seat.number, now_ns, staging)
                if not batch:
                    continue
                if seat.claim is None or self._acquire(seat.claim):
                    if self._prepares:
                        self._prepare(batch)
                    stub.start(batch)
                    misses = 0
                else:
                    self._put_back(batch)
                    refused.append(seat)
        can_take = False  # a busy stub will wake us, and a timer costs as much as a small request
        for seat in seats:
            if (stub := seat.stub) is not None:
                stub.flush()
                can_take = can_take or len(stub.batches) < stub.slots
            if seat.claim is not None and seat not in refused:
                self._limiter.withdraw(seat.claim)
        if self._has_timers and (due_ns := batcher.next_due_ns(now_ns, can_take)) is not None:
            self._alarm.set_by(due_ns)
        if detained and self._quarantine.next_turn_ns > now_ns:
            self._alarm.set_by(self._quarantine.next_turn_ns)

    def _prepare(self, batch: list[Request]) -> None:
        if self._has_batch_inputs:
            tensors = batch_inputs(self._model.config, batch)
            for request in batch:
                controls = request.extra_inputs if self._has_sequences else None
                request.extra_inputs = [*(controls or ()), *tensors]
        if self._ordering is not None:
            self._ordering.enlist(batch)

    def _acquire(self, claim: Claim) -> bool:
        # A call may wait behind other requests, which must then be able to run too.
        while self._calls and self._calls[0].ended:
            self._calls.popleft()
        return self._limiter.acquire(claim, any(call.holder is self for call in self._calls))

    def _put_back(self, batch: Sequence[Request]) -> None:
        for request in batch:
            if not request.ended:
                request.holder = self
        if self._quarantine.suspects:
            now_ns = monotonic_ns()
            batch = [
                each for each in batch if each.ended or not self._quarantine.detain(each, now_ns)
            ]
        self.batcher.put_back(batch)

    def _release_cleared(self) -> None:
        if len(self._quarantine.suspects) != self._suspects_seen or not self._suspects_seen:
            self._suspects_seen = len(self._quarantine.suspects)
            self.batcher.put_back(self._quarantine.release_cleared())

    def _tell_abandoned(self, seat_number: int, correlation_id: int | str) -> None:
        for seat in self._seats:
            if seat.number == seat_number and seat.stub is not None:
                seat.stub.tell_sequence_expired(correlation_id)

    @staticmethod
    def _end(endings: Iterable[Ending]) -> None:
        for request, error in endings:
            request.fail(error)
