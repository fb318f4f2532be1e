"""The dynamic batcher. With no batching in the config it gives one request at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate, islice, takewhile

from stubd.base.log import log
from stubd.base.schemas import Message, ModelConfig
from stubd.inference.request import Request
from stubd.inference.statistics import Times
from stubd.scheduling.batcher import Alone, Batcher, Ending, ragged_inputs, ragged_shape
from stubd.scheduling.grouping import SizeGrouping
from stubd.scheduling.queue import RequestQueue, timed_out

_LONE_BATCHES_BEFORE_ADVICE = 3
_FEWEST_CANDIDATES = 128  # from the front of the queue, for a batch that is chosen by size


class DynamicBatcher(Batcher):
    def __init__(
        self, config: ModelConfig, settings: Message | None, grouping: SizeGrouping | None = None
    ) -> None:
        """`settings` is a `dynamic_batching` message, or None for no batching."""
        self._model = config.name
        self._max_rows: int = config.max_batch_size if settings is not None else 0
        settings = config.dynamic_batching if settings is None else settings
        self._queue = RequestQueue(settings)
        self._has_priorities = bool(settings.priority_levels)
        self._ragged = ragged_inputs(config)
        self._preferred = frozenset(settings.preferred_batch_size or [self._max_rows])
        self._has_preferred = self._preferred != {self._max_rows}  # which is the default
        self._smallest, self._largest = min(self._preferred), max(self._preferred)
        self._delay_ns: int = settings.max_queue_delay_microseconds * 1000
        self._rows = 0  # waiting
        # While all that waits has one shape, counting rows is enough to know that it must wait.
        self._shape: object = None
        self._mixed = False
        self._lone_batches = 0
        self._grouping = grouping
        self._most_rows = 0  # see `limit_rows`
        self._is_selective = bool(grouping and grouping.is_on)  # `_select` may change a batch
        self._released_ns = -1  # requests that came by then have been in a batch that was due

    def add(self, request: Request, now_ns: int) -> None:
        self._queue.add(request)
        self.size += 1
        if self._max_rows:
            if self._ragged:
                request.batch_shape = ragged_shape(request, self._ragged)
            self._count(request)

    def take(self, seat: int, now_ns: int, full_only: bool) -> list[Request]:
        if not self.size:
            return []
        if not self._max_rows:
            self.size -= 1
            return [self._queue.pop_first()]
        batch = self._form(now_ns, full_only)
        if batch:
            if self._is_selective:
                batch = self._select(batch)
            else:
                self._queue.remove_first(batch)
            self.size -= len(batch)
            for request in batch if self.size else ():  # `_count` starts afresh from empty
                self._rows -= request.rows
        return batch

    def put_back(self, batch: Sequence[Request]) -> None:
        for request in reversed(batch):
            if not request.ended:
                self._queue.add_first(request)
                self.size += 1
                self._count(request)

    def withdraw(self, request: Request) -> list[Ending]:
        if self._queue.remove(request):
            self.size -= 1
            self._rows -= request.rows
        return []

    def expire(self, now_ns: int) -> list[Ending]:
        late = self._queue.expire(now_ns)
        if not late:
            return []
        self.size -= len(late)
        self._rows -= sum(request.rows for request in late)
        return [(request, timed_out()) for request in late]

    def next_due_ns(self, now_ns: int, can_take: bool = True) -> int | None:
        if not self.size:
            return None
        due_ns = self._queue.next_deadline_ns()
        delayed_ns = can_take and self._delay_ns and self._queue.oldest_ns() + self._delay_ns
        return min(delayed_ns, due_ns or delayed_ns) if delayed_ns > now_ns else due_ns

    def waiting(self) -> list[Request]:
        return list(self._queue)

    def full_batch_of(self, rows: int) -> int:
        """Such a batch passes no waiting request, except those that wait for a batch to fill."""
        if self._has_priorities or self._has_preferred or self._ragged or self._is_selective:
            return 0
        if not self._max_rows:
            return 0 if self.size else 1
        is_behind = self.size and (self._mixed or self._rows >= self._max_rows)
        return 0 if is_behind or self._max_rows % rows else self._max_rows // rows

    def __iter__(self) -> Iterator[Request]:
        return iter(self._queue)

    @property
    def fills_batches(self) -> bool:
        """Whether a batch is as large as the queue allows, whatever its requests are like."""
        return not self._mixed and not (self._grouping and self._grouping.is_on)

    def observe(self, batch: Sequence[Request], times: Times) -> None:
        """Learns from a batch that has run whether requests should be grouped by size."""
        if self._grouping is not None:
            self._grouping.observe(batch, times)
            self._review_selection()

    def limit_rows(self, most_rows: int) -> None:
        """Keeps batches to this many rows until the queue is empty. 0 lifts the limit."""
        self._most_rows = most_rows
        self._review_selection()

    def _review_selection(self) -> None:
        grouping = self._grouping
        groups = grouping is not None and (grouping.is_on or grouping.wants_trial)
        self._is_selective = groups or self._most_rows > 0

    def _select(self, due: list[Request]) -> list[Request]:
        """Takes a batch from the queue in place of `due`, its front, which was ready to leave."""
        batch, grouping = due, self._grouping
        if grouping is not None and grouping.is_on:
            batch = self._similar_to_first(due, grouping)
        elif grouping is not None and grouping.wants_trial and not self._has_preferred:
            batch = grouping.trial(due)
        if self._most_rows:
            totals = accumulate(request.rows for request in batch)
            batch = batch[: max(sum(total <= self._most_rows for total in totals), 1)]
        if not self._has_preferred and batch != due:  # those left behind need not wait again
            self._released_ns = max(self._released_ns, *(each.received_ns for each in due))
        for request in batch:
            self._queue.remove(request)
        self.limit_rows(self._most_rows if self._queue.size else 0)
        return batch

    def _similar_to_first(self, due: list[Request], grouping: SizeGrouping) -> list[Request]:
        first, lane = due[0], self._queue.first_lane()
        candidates: Iterator[Request] = islice(lane, max(_FEWEST_CANDIDATES, 2 * len(due)))
        if self._mixed:
            keep = takewhile if grouping.keeps_order else filter
            candidates = keep(lambda each: each.batch_shape == first.batch_shape, candidates)
        if not self._has_preferred:
            return grouping.choose(list(candidates), self._max_rows, None)
        rows = sum(request.rows for request in due)
        return grouping.choose(list(candidates), rows, self._preferred | {rows}) or due

    def _count(self, request: Request) -> None:
        if self.size == 1:
            self._rows, self._shape, self._mixed = request.rows, request.batch_shape, False
        else:
            self._rows += request.rows
            if request.batch_shape is not self._shape and request.batch_shape != self._shape:
                self._mixed = True

    def _form(self, now_ns: int, full_only: bool) -> list[Request]:
        overdue = self._delay_ns and (
            now_ns >= (oldest_ns := self._queue.oldest_ns()) + self._delay_ns
            or oldest_ns <= self._released_ns
        )
        may_be_partial = not full_only and (overdue or not self._delay_ns)
        enough_rows = self._largest if full_only else self._smallest
        if not may_be_partial and not self._mixed and self._rows < enough_rows:
            return []
        if not self._mixed and self._rows <= self._smallest:  # so there is nothing to choose
            self._note_lone_batch(False, self.size > 1)
            return list(self._queue)
        batch: list[Request] = []
        rows = best = 0  # `best` counts the requests of the best preferred batch so far
        closed = differs = False
        for request in self._queue:
            if batch:
                differs = self._mixed and request.batch_shape != batch[0].batch_shape
                if not best and rows + request.rows > self._largest:
                    best = len(batch)
                if closed := differs or rows + request.rows > self._max_rows:
                    break
            batch.append(request)
            rows += request.rows
            if rows in self._preferred:
                best = len(batch)
        full = closed or rows >= self._largest
        if not full and not may_be_partial and (full_only or not best):
            return []
        if not (differs and Alone in (type(batch[0].batch_shape), type(request.batch_shape))):
            self._note_lone_batch(differs and len(batch) == 1, len(batch) > 1)
        return batch[:best] if best and not overdue else batch

    def _note_lone_batch(self, kept_alone: bool, shared: bool) -> None:
        if self._lone_batches < _LONE_BATCHES_BEFORE_ADVICE:
            self._lone_batches = 0 if shared else self._lone_batches + kept_alone
            if self._lone_batches == _LONE_BATCHES_BEFORE_ADVICE:
                log.warning(
                    f"model '{self._model}' gets one request at a time, because their shapes "
                    "differ. If it can take such a batch, set allow_ragged_batch: true on its "
                    "inputs."
                )
