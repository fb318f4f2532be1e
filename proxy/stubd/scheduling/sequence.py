"""The sequence batcher: a sequence keeps one slot of one instance, and runs one request at a time.

START ──▶ backlog ──▶ in a slot ──▶ END, idle too long, cancelled, or its instance lost
                       │      ▲
                       ▼      │     the request at the front waits in its seat's lane,
                        running     which forms batches by the direct or the oldest strategy
"""

from __future__ import annotations

import heapq
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path

from stubd.base.errors import ModelError, ServingError
from stubd.base.schemas import ModelConfig, config_pb
from stubd.inference.envelope import SEQUENCE_END, SEQUENCE_START
from stubd.inference.request import Request, Response, Tensor
from stubd.inference.tensors import detached
from stubd.scheduling.batcher import Batcher, Ending
from stubd.scheduling.dynamic import DynamicBatcher
from stubd.scheduling.queue import timed_out
from stubd.scheduling.sequence_inputs import ControlInputs, initial_states
from stubd.scheduling.slots import SlotBatcher
from stubd_shm.codes import Code

_REMEMBERED_ENDINGS = 10_000
_CANCELLED = "one of its requests was cancelled"


class _Sequence:
    __slots__ = ("begun", "id", "is_open", "owed", "queue", "running", "seat", "slot", "state")

    def __init__(self, correlation_id: int | str) -> None:
        self.id = correlation_id
        self.queue: deque[Request] = deque()
        self.running: Request | None = None
        self.owed = 0  # events until the running request is over: its batch's end, its new state
        self.seat: _Seat | None = None
        self.slot = 0
        self.is_open = True  # no END has come since the last START
        self.begun = False  # the model holds something of it
        self.state: dict[str, Tensor] = {}


class _Seat:
    def __init__(self, number: int, lane: Batcher) -> None:
        self.number = number
        self.lane = lane
        self.is_open = False
        self.sequences: dict[int, _Sequence] = {}  # by slot
        self.free_slots: list[int] = []  # a heap of those below the highest ever used


class SequenceBatcher(Batcher):
    def __init__(
        self,
        config: ModelConfig,
        folder: Path,
        abandoned: Callable[[int, int | str], None],
        wake: Callable[[], None],
    ) -> None:
        """`abandoned(seat, id)` is called for a sequence that ends without its END.

        `wake` is called when a response has left something for `expire` to do.
        """
        self._wake = wake
        self._config, self._name = config, config.name
        self._settings = settings = config.sequence_batching
        self._abandoned = abandoned
        self._controls = ControlInputs(config)
        self._initial_states = initial_states(config, folder)
        self._declared_outputs = {output.name for output in config.output}
        self._idle_ns: int = settings.max_sequence_idle_microseconds * 1000
        self._iterative: bool = settings.iterative_sequence
        self._slots: int = settings.oldest.max_candidate_sequences or max(config.max_batch_size, 1)
        self._seats: dict[int, _Seat] = {}
        self._sequences: dict[int | str, _Sequence] = {}
        self._backlog: OrderedDict[int | str, _Sequence] = OrderedDict()
        self._idle_since: OrderedDict[int | str, int] = OrderedDict()  # longest idle first
        self._deadlines: list[tuple[int, int, int | str]] = []  # a heap of (when, key, sequence id)
        self._why_ended: OrderedDict[int | str, str] = OrderedDict()
        self._endings: list[Ending] = []  # found where they could not be returned
        self._answered: list[Request] = []  # whose new state is known, but not the time
        self._now_ns = 0

    def add(self, request: Request, now_ns: int) -> None:
        self._now_ns = now_ns
        if self._iterative:
            self._make_iterative(request)
        self._enqueue(request)
        if self._initial_states:
            self._expect_state(request)

    def take(self, seat: int, now_ns: int, full_only: bool) -> list[Request]:
        batch = self._seats[seat].lane.take(seat, now_ns, full_only)
        initial, controls_of = self._initial_states, self._controls.of
        for request in batch:
            request.extra_inputs = controls = controls_of(request)
            if sequence := self._sequences.get(request.envelope.correlation_id):
                sequence.running = sequence.queue.popleft()
                sequence.owed = 2 if initial else 1
                self.size -= 1
            if initial:
                if sequence and request.envelope.flags & SEQUENCE_START:
                    sequence.state = dict(initial)
                request.extra_inputs = [
                    *controls,
                    *(sequence.state if sequence else initial).values(),
                ]
        return batch

    def put_back(self, batch: Sequence[Request]) -> None:
        for request in batch:
            if sequence := self._running(request):
                self._run_again(sequence, request)
            else:
                self._turn_away(request)

    def finish(self, batch: Sequence[Request], again: Collection[int], now_ns: int) -> list[Ending]:
        self._now_ns = now_ns
        for request in batch:
            if request.envelope.correlation_id and (sequence := self._running(request)):
                sequence.begun = True
                if request.key in again and self._iterative:
                    flags = request.envelope.flags & ~SEQUENCE_START
                    request.envelope = request.envelope._replace(flags=flags)
                    self._run_again(sequence, request)
                else:
                    self._settle(sequence)
            elif request.key in again and self._iterative:
                self._turn_away(request)
        return super().finish(batch, again, now_ns) if again and not self._iterative else []

    def withdraw(self, request: Request) -> list[Ending]:
        sequence = self._sequences.get(request.envelope.correlation_id)
        if sequence is None or request not in sequence.queue:
            return []  # it has reached the model, so the sequence has no gap
        return self._cut_short(sequence, _CANCELLED, Code.CANCELLED)

    def remove_seat(self, seat: int, cause: str) -> list[Ending]:
        self.set_open(seat, False)
        endings = []
        for sequence in list(self._seats[seat].sequences.values()):
            sequence.begun = False  # nobody is left to tell
            endings += self._cut_short(sequence, f"its state was lost: {cause}", Code.INTERNAL)
        del self._seats[seat]
        return endings

    def expire(self, now_ns: int) -> list[Ending]:
        self._now_ns = now_ns
        while self._answered:
            if sequence := self._running(self._answered.pop()):
                self._settle(sequence)
        while self._idle_since:
            correlation_id, since_ns = next(iter(self._idle_since.items()))
            if now_ns < since_ns + self._idle_ns:
                break
            reason = f"it was idle for over {self._idle_ns // 1000} microseconds"
            self._cut_short(self._sequences[correlation_id], reason, Code.INVALID_ARG)
        while self._deadlines and self._deadlines[0][0] <= now_ns:
            self._expire_in_backlog(*heapq.heappop(self._deadlines)[1:])
        endings, self._endings = self._endings, []
        return endings

    def next_due_ns(self, now_ns: int, can_take: bool = True) -> int | None:
        if self._endings:
            return now_ns
        soonest_ns = self._deadlines[0][0] if self._deadlines else None
        if self._idle_since:
            idle_ns = next(iter(self._idle_since.values())) + self._idle_ns
            soonest_ns = min(idle_ns, soonest_ns or idle_ns)
        for seat in self._seats.values() if can_take and self.size else ():
            if due_ns := seat.lane.next_due_ns(now_ns):
                soonest_ns = min(due_ns, soonest_ns or due_ns)
        return soonest_ns

    def waiting(self) -> list[Request]:
        return [request for sequence in self._sequences.values() for request in sequence.queue]

    def set_open(self, seat: int, is_open: bool) -> None:
        if seat not in self._seats:
            self._seats[seat] = _Seat(seat, self._new_lane())
        self._seats[seat].is_open = is_open
        if not is_open:
            for sequence in list(self._seats[seat].sequences.values())[::-1]:
                if not sequence.begun and not sequence.running:
                    self._unseat(sequence)
                    self._backlog[sequence.id] = sequence
                    self._backlog.move_to_end(sequence.id, last=False)
                    for request in sequence.queue:
                        self._set_deadline(request)
        self._fill_slots()

    def sequence_ids(self, seat: int | None = None) -> Collection[int | str]:
        if seat is None:
            return self._sequences.keys()
        return [sequence.id for sequence in self._seats[seat].sequences.values()]

    def seat_of(self, request: Request) -> int | None:
        sequence = self._sequences.get(request.envelope.correlation_id)
        return sequence.seat.number if sequence and sequence.seat else None

    def _make_iterative(self, request: Request) -> None:
        if not request.envelope.correlation_id:
            # Far above the ids that clients count up to, and within every CORRID type's reach.
            made_up = (1 << 30) + request.key % (1 << 30)
            request.envelope = request.envelope._replace(
                correlation_id=made_up, flags=SEQUENCE_START
            )
        request.keeps_inputs = True  # each round gets them as they came

    def _enqueue(self, request: Request) -> None:
        sequence = self._sequence_for(request)
        sequence.is_open = not request.envelope.flags & SEQUENCE_END
        sequence.queue.append(request)
        self.size += 1
        self._idle_since.pop(sequence.id, None)
        if sequence.seat is None:
            self._backlog[sequence.id] = sequence
            self._fill_slots()
            if sequence.seat is None:
                self._set_deadline(request)
        elif len(sequence.queue) == 1 and sequence.running is None:
            sequence.seat.lane.add(request, self._now_ns)

    def _set_deadline(self, request: Request) -> None:
        """As on Triton, a timeout runs only in the backlog: later it would leave a gap."""
        if not request.envelope.timeout_us:
            return
        if len(self._deadlines) > 2 * self.size + 64:
            keys = {each.key for sequence in self._backlog.values() for each in sequence.queue}
            self._deadlines = sorted({each for each in self._deadlines if each[1] in keys})
        due_ns = request.received_ns + request.envelope.timeout_us * 1000
        heapq.heappush(self._deadlines, (due_ns, request.key, request.envelope.correlation_id))

    def _expire_in_backlog(self, key: int, correlation_id: int | str) -> None:
        sequence = self._backlog.get(correlation_id)
        if sequence and any(request.key == key for request in sequence.queue):
            reason = "the timeout of the corresponding sequence has been expired"  # Triton's words
            endings = self._cut_short(sequence, reason, Code.UNAVAILABLE, late_key=key)
            self._endings += [(request, timed_out()) for request, _ in endings]

    def _sequence_for(self, request: Request) -> _Sequence:
        model, correlation_id = self._name, request.envelope.correlation_id
        if request.rows != 1:
            raise ServingError(
                f"inference request to model '{model}' must specify batch-size 1 due to "
                "requirements of sequence batcher"
            )
        if not correlation_id:
            raise ServingError(
                f"inference request to model '{model}' must specify a non-zero or non-empty "
                "correlation ID"
            )
        if self._controls.id_inputs:
            self._controls.check(correlation_id)
        sequence = self._sequences.get(correlation_id)
        if request.envelope.flags & SEQUENCE_START:
            self._why_ended.pop(correlation_id, None)
            return sequence or self._sequences.setdefault(correlation_id, _Sequence(correlation_id))
        if sequence is None or not sequence.is_open:
            reason = self._why_ended.get(correlation_id)
            raise ServingError(
                f"inference request for sequence {correlation_id} to model '{model}' must specify "
                "the START flag on the first request of the sequence"
                + (f". The sequence ended because {reason}" if reason else "")
            )
        return sequence

    def _expect_state(self, request: Request) -> None:
        hidden = self._initial_states.keys() - (request.envelope.outputs or self._declared_outputs)
        if outputs := request.envelope.outputs:
            request.envelope = request.envelope._replace(outputs=(*outputs, *hidden))
        if taken := request.device_outputs:  # state is kept on the host
            names = self._declared_outputs if taken is True else taken
            request.device_outputs = [name for name in names if name not in self._initial_states]
        request.sink = partial(self._keep_state, hidden, request.sink)

    def _keep_state(
        self,
        hidden: set[str],
        onward: Callable[[Request, Response], None],
        request: Request,
        response: Response,
    ) -> None:
        if sequence := self._running(request):
            for tensor in response.outputs or ():
                if previous := sequence.state.get(tensor[0]):
                    sequence.state[tensor[0]] = detached((previous[0], *tensor[1:]))
            if response.error and not isinstance(response.error, ModelError):
                reason = "a request was cancelled before its new state was known"
                self._endings += self._cut_short(sequence, reason, Code.CANCELLED)
            elif response.final:
                self._answered.append(request)
            self._wake()  # a model's own thread may answer long after its batch was done
        if response.outputs:
            response.outputs = [tensor for tensor in response.outputs if tensor[0] not in hidden]
        onward(request, response)

    def _running(self, request: Request) -> _Sequence | None:
        sequence = self._sequences.get(request.envelope.correlation_id)
        return sequence if sequence and sequence.running is request else None

    def _run_again(self, sequence: _Sequence, request: Request) -> None:
        assert sequence.seat is not None
        if request.ended:
            self._endings += self._cut_short(sequence, _CANCELLED, Code.CANCELLED)
        else:
            sequence.running = None
            sequence.queue.appendleft(request)
            self.size += 1
            sequence.seat.lane.put_back([request])

    def _turn_away(self, request: Request) -> None:
        """Fails a request that comes back from a stub to find its sequence gone."""
        if request.envelope.correlation_id and not request.ended:
            error = self._ended(request.envelope.correlation_id, _CANCELLED, Code.CANCELLED)
            self._endings.append((request, error))

    def _ended(self, correlation_id: int | str, reason: str, code: Code) -> ServingError:
        return ServingError(
            f"sequence {correlation_id} of model '{self._name}' ended because {reason}", code
        )

    def _settle(self, sequence: _Sequence) -> None:
        sequence.owed -= 1
        if sequence.owed or sequence.running is None or sequence.seat is None:
            return
        if sequence.running.envelope.flags & SEQUENCE_END or self._iterative:
            sequence.begun = False
        sequence.running = None
        if sequence.begun and sequence.queue:
            sequence.seat.lane.add(sequence.queue[0], self._now_ns)
        elif sequence.begun:
            self._idle_since[sequence.id] = self._now_ns
        elif sequence.queue:  # a new sequence of the same id, which takes its turn like any other
            self._unseat(sequence)
            self._backlog[sequence.id] = sequence
            self._fill_slots()
            for request in sequence.queue:
                self._set_deadline(request)
        else:
            self._remove(sequence)

    def _cut_short(
        self, sequence: _Sequence, reason: str, code: Code, late_key: int = 0
    ) -> list[Ending]:
        """Ends a sequence early. A new one of the same id that waits behind it is kept."""
        if sequence.seat is not None and (sequence.begun or sequence.running):
            self._abandoned(sequence.seat.number, sequence.id)
        self._remove(sequence)
        self.size -= len(sequence.queue)
        self._why_ended[sequence.id] = reason
        if len(self._why_ended) > _REMEMBERED_ENDINGS:
            self._why_ended.popitem(last=False)
        error = self._ended(sequence.id, reason, code)
        # Whatever precedes a cancelled or late request goes with it, its own START included.
        queue = list(sequence.queue)
        gaps = (index for index, each in enumerate(queue) if each.ended or each.key == late_key)
        last_gap = max(gaps, default=-1)
        endings: list[Ending] = []
        for index, request in enumerate(queue):
            if index > last_gap and (
                sequence.id in self._sequences or request.envelope.flags & SEQUENCE_START
            ):
                self._enqueue(request)
            elif not request.ended:
                endings.append((request, error))
        return endings

    def _remove(self, sequence: _Sequence) -> None:
        del self._sequences[sequence.id]
        self._backlog.pop(sequence.id, None)
        self._idle_since.pop(sequence.id, None)
        self._unseat(sequence)
        sequence.running = None
        self._fill_slots()

    def _unseat(self, sequence: _Sequence) -> None:
        if (seat := sequence.seat) is not None:
            if sequence.queue and sequence.running is None:
                seat.lane.withdraw(sequence.queue[0])
            del seat.sequences[sequence.slot]
            heapq.heappush(seat.free_slots, sequence.slot)
            sequence.seat = None

    def _fill_slots(self) -> None:
        while self._backlog:
            seats = [seat for seat in self._seats.values() if seat.is_open]
            seat = min(seats, key=lambda each: len(each.sequences), default=None)
            if seat is None or len(seat.sequences) == self._slots:
                return
            _, sequence = self._backlog.popitem(last=False)
            sequence.seat = seat
            sequence.slot = (
                heapq.heappop(seat.free_slots) if seat.free_slots else len(seat.sequences)
            )
            seat.sequences[sequence.slot] = sequence
            seat.lane.add(sequence.queue[0], self._now_ns)

    def _new_lane(self) -> Batcher:
        if not self._settings.HasField("oldest"):
            return SlotBatcher(
                self._config, lambda each: self._sequences[each.envelope.correlation_id].slot
            )
        oldest = self._settings.oldest
        settings = config_pb.ModelDynamicBatching(
            preferred_batch_size=oldest.preferred_batch_size,
            max_queue_delay_microseconds=oldest.max_queue_delay_microseconds,
        )
        return DynamicBatcher(self._config, settings)
