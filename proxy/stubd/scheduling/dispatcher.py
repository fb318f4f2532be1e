"""The dispatcher takes batches from a model's batcher and gives them to its stubs, once a turn."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from time import monotonic_ns
from typing import Any

from stubd.base.errors import Rejection, ServingError
from stubd.base.faults import as_serving_error
from stubd.base.settings import Settings
from stubd.base.tasks import once_a_turn
from stubd.config.limits import Limits
from stubd.config.placement import Placement
from stubd.inference.model import Model
from stubd.inference.parcel import Parcel
from stubd.inference.request import Request, fail_all
from stubd.inference.statistics import Times
from stubd.scheduling.alarm import Alarms
from stubd.scheduling.batch_inputs import batch_inputs
from stubd.scheduling.batcher import Alone, Batcher, Ending
from stubd.scheduling.dynamic import DynamicBatcher
from stubd.scheduling.grouping import grouping_for
from stubd.scheduling.limiter import Claim, RateLimiter
from stubd.scheduling.ordering import Ordering
from stubd.scheduling.parcels import share_out
from stubd.scheduling.quarantine import Quarantine
from stubd.scheduling.queue import timed_out
from stubd.scheduling.sequence import SequenceBatcher
from stubd.scheduling.triage import Capacity, Triage
from stubd.scheduling.worker import Seat, Worker
from stubd_shm.codes import Code

_MOST_TURNS_TO_GATHER = 4
# A batch is worth timing only if it ran this long, and its first request has taken this long.
_SLOW_BATCH_NS, _SLOW_ANSWER_NS = 100_000, 5_000_000
_CHECK_RESERVATION_NS = 50_000_000
_COSTLY_RESERVATION_NS = 10**9


class Dispatcher:
    def __init__(
        self,
        model: Model,
        settings: Settings,
        limiter: RateLimiter,
        alarms: Alarms,
        expects_stub: Callable[[], bool],
    ) -> None:
        """`expects_stub` says whether another stub is on its way to a seat."""
        self._expects_stub = expects_stub
        config = model.config
        self._model = model
        # Dispatches once all that has arrived in this turn of the loop is queued.
        self.wake = once_a_turn(asyncio.get_running_loop(), self._gather)
        self._limiter = limiter
        self._most_waiting = settings.max_queued_requests
        self._obeys_limiter = settings.rate_limit != "off"
        self._seats: deque[Seat] = deque()  # whose turn is next comes first
        self._seats_made = 0
        self._alarms = alarms
        self._quarantine = Quarantine(config.dynamic_batching)
        self._reserved: Seat | None = None  # for a suspect, which must run alone
        self._reserved_ns = 0
        self._suspect: Request | None = None  # that the reserved seat is running
        self._calls: deque[Request] = deque()  # from other models; kept only for the limiter
        self._is_limited = False
        self._has_batch_inputs = bool(config.batch_input)
        self._has_sequences = config.HasField("sequence_batching")
        self.batcher: Batcher
        if self._has_sequences:
            policy = config.sequence_batching.oldest
            self.batcher = SequenceBatcher(config, model.folder, self._tell_abandoned, self.wake)
        else:
            policy = config.dynamic_batching
            batches = config.HasField("dynamic_batching")
            grouping = grouping_for(config, Limits.of(config, settings).batches_by_size)
            self.batcher = DynamicBatcher(config, policy if batches else None, grouping)
        self._triage = Triage(config)
        self._ordering = Ordering() if policy.preserve_ordering else None
        self._prepares = self._has_batch_inputs or policy.preserve_ordering
        self._has_timers = self._has_sequences or config.HasField("dynamic_batching")
        self._full_batch: int = config.max_batch_size if self._has_timers else 0
        self._gathered = self._turns = 0

    @property
    def queue_depth(self) -> int:
        return self.batcher.size + self._quarantine.waiting.size

    # Requests.

    def submit(self, request: Request) -> None:
        if self.batcher.size + self._quarantine.waiting.size >= self._most_waiting:
            raise Rejection(
                f"model '{self._model.name}' already has {self._most_waiting} requests waiting "
                "(--max-queued-requests)",
                Code.OVERLOADED,
            )
        now_ns = request.received_ns
        if not (self._quarantine.suspects and self._detain(request, now_ns, is_new=True)):
            try:
                self.batcher.add(request, now_ns)
            except Rejection:
                self._dispatch()  # what came earlier in this turn need not count against it
                self.batcher.add(request, now_ns)
        request.holder = self
        if request.from_model and self._is_limited:
            self._calls.append(request)
        self.wake()

    def stage(self, parcel: Parcel) -> int:
        """Gives a parcel's first requests straight to stubs, and says how many."""
        if self._is_limited or self._prepares or self._quarantine.suspects or self._reserved:
            return 0
        parcel.batch_size = self.batcher.full_batch_of(parcel.rows)
        would_overtake = parcel.keeps_order and self.batcher.size
        if would_overtake or not 0 < parcel.batch_size <= len(parcel.keys):
            return 0
        parcel.received_ns = monotonic_ns()
        self._seats.rotate(-1)
        self.wake()
        return share_out(parcel, self._seats)

    def withdraw(self, request: Request) -> None:
        self._quarantine.waiting.remove(request)
        self._end(self.batcher.withdraw(request))
        self.wake()

    def is_stuck(self, request: Request, stuck: Container[Any]) -> bool:
        if (only := self.batcher.seat_of(request)) is not None:
            return any(seat.number == only and seat.stub in stuck for seat in self._seats)
        seats = (seat for seat in self._seats if seat.is_open)
        return all(seat.stub in stuck for seat in seats) and not self._expects_stub()

    def fail_waiting(self, error: ServingError) -> None:
        waiting = [*self.batcher.waiting(), *self._quarantine.waiting]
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
        elif (
            times[3] - times[0] > _SLOW_BATCH_NS
            and times[3] - batch[0].received_ns > _SLOW_ANSWER_NS
        ):
            self._learn_from(batch, times)
        if seat.claim is not None:
            self._limiter.release(seat.claim, wants_more=bool(self.queue_depth))
        if self.batcher.size or self._has_sequences or self._quarantine.suspects or self._reserved:
            self.wake()

    def batch_returned(self, seat: Seat, batch: Sequence[Request]) -> None:
        """Takes back a batch that its stub never started."""
        self._put_back(batch)
        self._release(seat)
        self.wake()

    def run_alone(self, requests: Sequence[Request]) -> None:
        """Takes back requests that must each have a batch to itself."""
        for request in requests:
            request.batch_shape = Alone()
        self._put_back(requests)
        self.wake()

    def batches_lost(self, seat: Seat, count: int, requests: Sequence[Request]) -> None:
        """Notes that a stub died while it ran `count` batches, with these requests open."""
        for _ in range(count if seat.claim is not None else 0):
            self._release(seat)
        now_ns = monotonic_ns()
        accused = [request for request in requests if request.key > 0]  # not the fillers
        if accused and self._quarantine.accuse(accused, now_ns):
            for request in self.batcher.waiting():
                if self._detain(request, now_ns):
                    self.batcher.withdraw(request)

    # Seats.

    def reserve(self, placement: Placement) -> Claim | None:
        """Registers what an instance needs of the rate limiter. Raises if it can never have it."""
        claim = Claim(placement, self.wake)
        if not self._obeys_limiter or not claim.needs:
            return None
        self._limiter.register(claim)
        self._is_limited = True
        return claim

    def cancel_reservation(self, claim: Claim | None) -> None:
        if claim is not None:
            self._limiter.unregister(claim)

    def add_seat(self, placement: Placement, stub: Worker) -> Seat:
        seat = Seat(self._seats_made, stub, self.reserve(placement))
        self._seats_made += 1
        self._seats.append(seat)
        self.set_open(seat, True)
        self._quarantine.postpone(monotonic_ns())
        return seat

    def set_open(self, seat: Seat, is_open: bool) -> None:
        seat.is_open = is_open
        seat.is_paused = seat is self._reserved or not (is_open or self._has_sequences)
        self.batcher.set_open(seat.number, is_open)
        self.wake()

    def remove_seat(self, seat: Seat, cause: str) -> None:
        """Removes a seat. The sequences that its stub still holds end, for this cause."""
        if seat in self._seats:
            self._seats.remove(seat)
            seat.is_open = False
            self.cancel_reservation(seat.claim)
            self._end(self.batcher.remove_seat(seat.number, cause))
            self.wake()

    def sequences_in(self, seat: Seat) -> Collection[int | str]:
        return self.batcher.sequence_ids(seat.number) if seat in self._seats else ()

    def close(self) -> None:
        for seat in list(self._seats):
            self.remove_seat(seat, f"model '{self._model.name}' was unloaded")
        self._alarms.cancel(self.wake)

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
            try:
                self._dispatch()
            except Exception as fault:  # nothing else would end the requests that are waiting
                self.fail_waiting(as_serving_error(fault))

    def _dispatch(self) -> None:
        now_ns = monotonic_ns()
        batcher, seats = self.batcher, self._seats
        refused: set[Seat] = set()
        if self._has_timers and (endings := batcher.expire(now_ns)):
            self._end(endings)
        if self._quarantine.waiting.size or self._reserved:
            self._run_suspect(now_ns, refused)
        is_plain = not (self._is_limited or self._prepares or self._quarantine.suspects)
        # Idle stubs first. Only then are batches staged behind running ones.
        for staging in False, True:
            misses = 0
            while misses < len(seats) and batcher.size:
                seat = seats[0]
                seats.rotate(-1)
                misses += 1
                stub = seat.stub
                if seat.is_paused or len(stub.batches) >= (stub.depth if staging else stub.slots):
                    continue
                if not (batch := batcher.take(seat.number, now_ns, staging)):
                    continue
                if is_plain:
                    stub.start(batch)
                elif not self._start(seat, batch):
                    refused.add(seat)
                    continue
                misses = 0
        can_take = False  # a busy stub will wake us, and a timer costs as much as a small request
        for seat in seats:
            stub = seat.stub
            stub.flush()
            can_take = can_take or (len(stub.batches) < stub.slots and not seat.is_paused)
            if seat.claim is not None and seat not in refused:
                self._limiter.withdraw(seat.claim)
        if self._has_timers:
            if (due_ns := batcher.next_due_ns(now_ns, can_take)) is not None:
                self._alarms.set_by(self.wake, due_ns)
            if self._model.progress.waiters:  # a sequence may have ended
                self._model.progress.notify()

    def _start(self, seat: Seat, batch: list[Request]) -> bool:
        """Starts a batch. Returns False if the rate limiter refuses it; it then waits again."""
        if self._has_sequences and self._quarantine.suspects and self._separate_suspects(batch):
            return True
        if seat.claim is not None and not self._acquire(seat.claim):
            self._put_back(batch)
            return False
        try:
            if self._prepares:
                self._prepare(batch)
        except Exception as fault:
            fail_all(batch, as_serving_error(fault))
            self.batch_returned(seat, batch)
        else:
            seat.stub.start(batch)
        return True

    def _release(self, seat: Seat) -> None:
        if seat.claim is not None:
            self._limiter.release(seat.claim, wants_more=False)

    def _learn_from(self, batch: Sequence[Request], times: Times) -> None:
        """Notes how long a batch took, and refuses the requests that would now be too late."""
        batcher, triage = self.batcher, self._triage
        assert isinstance(batcher, DynamicBatcher)  # a sequence cannot do without a request
        batcher.observe(batch, times)
        triage.run_times.observe(sum(request.rows for request in batch), times[3] - times[0])
        if not batcher.size or times[3] < triage.next_review_ns:
            return
        stubs = [seat.stub for seat in self._seats if not seat.is_paused]
        if free := sum(_room_in(stub) for stub in stubs):
            capacity = Capacity(sum(stub.slots for stub in stubs), free, batcher.fills_batches)
            refused, most_rows = triage.review(batcher, capacity, monotonic_ns())
            batcher.limit_rows(most_rows)
            for request, _ in refused:
                batcher.withdraw(request)
            self._end(refused)

    # Suspects. See quarantine.py.

    def _detain(self, request: Request, now_ns: int, *, is_new: bool = False) -> bool:
        """Moves a suspect into quarantine. A sequence's request instead keeps its place."""
        if self._reserved and self._suspect and request.serves(self._suspect):
            self._end_reservation(self._reserved)  # the suspect has called its own model
            return False
        return not self._has_sequences and self._quarantine.detain(request, now_ns, is_new=is_new)

    def _separate_suspects(self, batch: list[Request]) -> bool:
        """Puts a batch of sequences back if it has a new suspect, which then runs by itself."""
        quarantine, now_ns = self._quarantine, monotonic_ns()
        unseen = (each for each in batch if each.key > 0 and type(each.batch_shape) is not Alone)
        suspects = [request for request in unseen if quarantine.is_suspect(request, now_ns)]
        for request in suspects:
            request.batch_shape = Alone()
            quarantine.watch(request)
        if suspects:
            self._put_back(batch)
        return bool(suspects)

    def _run_suspect(self, now_ns: int, refused: set[Seat]) -> None:
        """Reserves a seat when it is a suspect's turn, and starts the suspect once that is idle."""
        quarantine, waiting = self._quarantine, self._quarantine.waiting
        self._end((request, timed_out()) for request in waiting.expire(now_ns))
        self.batcher.put_back(quarantine.release_cleared(now_ns))
        if self._reserved is not None:
            self._review_reservation(self._reserved, now_ns)
        if self._reserved is None and quarantine.has_turn(now_ns, bool(self.batcher.size)):
            usable = (seat for seat in self._seats if seat.is_open and seat.stub.slots)
            if seat := min(usable, key=lambda each: len(each.stub.open), default=None):
                self._reserved, self._reserved_ns, seat.is_paused = seat, now_ns, True
        seat = self._reserved
        if seat and self._suspect is None and seat.stub.slots and not seat.stub.is_busy:
            batch = quarantine.take(now_ns, others_wait=False)
            if batch and self._start(seat, batch):
                self._suspect, self._reserved_ns = batch[0], now_ns
            else:
                refused.add(seat)
                self._end_reservation(seat)
        if self._reserved is not None:
            # The end of a stream does not wake the dispatcher.
            self._alarms.set_by(self.wake, now_ns + _CHECK_RESERVATION_NS)
        for due_ns in waiting.next_deadline_ns(), quarantine.next_turn_ns:
            if waiting.size and due_ns and due_ns > now_ns:
                self._alarms.set_by(self.wake, due_ns)

    def _review_reservation(self, seat: Seat, now_ns: int) -> None:
        suspect, took_ns = self._suspect, now_ns - self._reserved_ns
        if suspect is None:
            is_over = not self._quarantine.has_turn(now_ns, bool(self.batcher.size))
        else:
            is_over = suspect.key not in seat.stub.open
        has_streams = self._model.decoupled and len(seat.stub.batches) < seat.stub.concurrency
        is_too_long = has_streams and took_ns > self._quarantine.trial_ns
        if is_over or is_too_long or not seat.is_open:
            self._end_reservation(seat)
            if is_too_long or took_ns > _COSTLY_RESERVATION_NS:
                self._quarantine.yield_for(took_ns, now_ns)

    def _end_reservation(self, seat: Seat) -> None:
        self._reserved = self._suspect = None
        seat.is_paused = not seat.is_open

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
            batch = [each for each in batch if each.ended or not self._detain(each, now_ns)]
        self.batcher.put_back(batch)

    def _tell_abandoned(self, seat_number: int, correlation_id: int | str) -> None:
        for seat in self._seats:
            if seat.number == seat_number:
                seat.stub.tell_sequence_expired(correlation_id)

    @staticmethod
    def _end(endings: Iterable[Ending]) -> None:
        for request, error in endings:
            request.fail(error)


def _room_in(stub: Worker) -> int:
    """How many batches a stub can start now. One that only has room to stage some counts as 1."""
    return max(stub.slots - len(stub.batches), int(stub.depth > len(stub.batches)))
