"""Keeps an overloaded model on the requests that it can still answer in time.

A queue that is first in, first out starts each request just before its deadline, so under overload
nearly every answer comes too late. Instead, whenever a batch ends, the queue is played forward at
the model's recent pace. For each request that would be late, one request is refused: the one with
the least time left, if that makes enough room. As many are served as could be, each with time to
spare, and the others learn early that they will not be.

The request parameter `timeout` is no deadline. As in Triton it limits only the wait in the queue,
and its client still wants an answer that comes later.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Sequence
from itertools import accumulate, islice
from typing import NamedTuple

from stubd.base.errors import Rejection
from stubd.base.schemas import ModelConfig
from stubd.inference.request import Request
from stubd.scheduling.batcher import Ending
from stubd.scheduling.run_times import Estimate, RunTimes
from stubd_shm.codes import Code

_MOST_REVIEWED = 8192  # from the front of the queue
_REST_NS = 10_000  # after a review, for each request that it looked at; a look takes about 0.4 µs
_ANSWER_NS = 2_000_000  # for an answer to reach its client
_SMALLER = 0.7  # each batch size that is tried, over the one before
_WORTH_SWAPPING = 0.1  # the share of its time left by which a request must outlast another


class Capacity(NamedTuple):
    batches: int  # that the model can run at once
    free: int  # of those, how many it can start now
    has_full_batches: bool  # batches are as large as the queue allows, and not chosen by shape


class Decision(NamedTuple):
    refused: Sequence[Ending] = ()
    most_rows: int = 0  # if above 0, larger batches would take too long


class _Queued(NamedTuple):
    """What matters of each waiting request, in their order."""

    levels: list[int]
    rows: list[int]
    time_left: list[float]


class Triage:
    def __init__(self, config: ModelConfig) -> None:
        settings = config.dynamic_batching
        self.next_review_ns = 0
        self.run_times = RunTimes()
        self._model_name = config.name
        self._max_rows: int = config.max_batch_size if config.HasField("dynamic_batching") else 0
        self._preferred: list[int] = sorted(settings.preferred_batch_size, reverse=True)

    def review(self, queue: Iterable[Request], capacity: Capacity, now_ns: int) -> Decision:
        """Call it when a batch has ended. It leaves a batch for every instance that is free."""
        waiting = list(islice(queue, _MOST_REVIEWED))
        self.next_review_ns = now_ns + _REST_NS * len(waiting)
        if not any(each.deadline_ns for each in waiting):
            return Decision()
        if (estimate := self.run_times.estimate()) is None:
            return Decision()
        time_left = [(each.deadline_ns or math.inf) - now_ns - _ANSWER_NS for each in waiting]
        queued = _Queued([each.level for each in waiting], self._rows_of(waiting), time_left)
        sizes = self._batch_sizes(sum(queued.rows), capacity)
        outcomes = []
        for size in sizes:
            batch_ns = estimate.batch_ns(size if self._max_rows else self.run_times.usual_rows)
            outcomes.append((_play_forward(queued, size, batch_ns, capacity), size))
            self.next_review_ns += _REST_NS * len(waiting)
            if not outcomes[-1][0]:
                break
        late, size = min(outcomes, key=lambda outcome: len(outcome[0]))
        if self._all_can_start(queued, late, estimate, capacity):
            return Decision()
        late -= self._best_chances(queued, late, size, capacity)
        refused = [(waiting[index], self._refusal()) for index in sorted(late)]
        return Decision(refused, 0 if size == sizes[0] else int(size))

    def _rows_of(self, waiting: list[Request]) -> list[int]:
        return [each.rows for each in waiting] if self._max_rows else [1] * len(waiting)

    def _all_can_start(
        self, queued: _Queued, late: set[int], estimate: Estimate, capacity: Capacity
    ) -> bool:
        """Whether one batch has room for the late requests too, at no cost to the others."""
        rows = sum(queued.rows)
        if rows > self._max_rows or not capacity.has_full_batches:
            return False
        in_time = (left for index, left in enumerate(queued.time_left) if index not in late)
        return estimate.batch_ns(rows) <= min(in_time, default=math.inf)

    def _best_chances(
        self, queued: _Queued, late: set[int], size: float, capacity: Capacity
    ) -> set[int]:
        """Those of the late requests that are to run anyway, on instances that would be idle."""
        kept_rows = sum(queued.rows) - sum(queued.rows[index] for index in late)
        room = (capacity.free - math.ceil(kept_rows / size)) * (self._max_rows or 1)
        ranked = sorted(late, key=lambda i: (queued.levels[i], -queued.time_left[i]))
        ahead = accumulate((queued.rows[index] for index in ranked), initial=0)
        return {index for index, rows in zip(ranked, ahead, strict=False) if rows < room}

    def _batch_sizes(self, waiting_rows: int, capacity: Capacity) -> list[float]:
        """The size that batches will have if left alone, and the smaller ones that they could."""
        if not self._max_rows:
            return [1]
        if not capacity.has_full_batches:
            return [self.run_times.usual_rows]
        if self._preferred not in ([], [self._max_rows]):  # the default is the maximum
            largest = min(waiting_rows, self._preferred[0])
            return [largest, *(size for size in self._preferred if size < largest)]
        sizes: list[float] = [min(waiting_rows, self._max_rows)]
        while sizes[-1] > 1:
            sizes.append(int(sizes[-1] * _SMALLER))
        return sizes

    def _refusal(self) -> Rejection:
        return Rejection(
            f"model '{self._model_name}' is overloaded, and cannot answer before the request's "
            "deadline",
            Code.DEADLINE_EXCEEDED,
        )


def _play_forward(queued: _Queued, size: float, batch_ns: float, capacity: Capacity) -> set[int]:
    """The indexes of the requests to refuse, so that the rest end in time in batches of `size`."""

    def ends_ns(rows_so_far: int) -> float:
        # The busy instances are taken to become free at even intervals.
        later_batches = max(math.ceil(rows_so_far / size) - capacity.free, 0)
        return batch_ns * (1 + later_batches / capacity.batches)

    levels, rows, time_left = queued
    late: set[int] = set()
    kept: list[tuple[float, int]] = []  # a heap, of those that have this priority
    level = ahead = 0
    for index, left in enumerate(time_left):
        if levels[index] != level:
            level, kept = levels[index], []
        if ends_ns(ahead + rows[index]) > left:
            least_left, other = kept[0] if kept else (math.inf, index)
            makes_room = ends_ns(ahead - rows[other] + rows[index]) <= left
            if not makes_room or least_left > left * (1 - _WORTH_SWAPPING):
                late.add(index)
                continue
            late.add(heapq.heappop(kept)[1])
            ahead -= rows[other]
        ahead += rows[index]
        heapq.heappush(kept, (left, index))
    return late
