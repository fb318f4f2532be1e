"""BATCH_BY_SIZE: chooses batches whose rows are of similar length, for a model that pads them.

Every batch holds the request at the front of the queue, so none starves: a request waits for at
most one batch for each request that was ahead of it.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from statistics import median_low

from stubd.base.log import log
from stubd.base.schemas import ModelConfig
from stubd.inference.request import Request
from stubd.inference.statistics import Times
from stubd.scheduling.lengths import Lengths, lengths_can_differ, lengths_of
from stubd.scheduling.padding import Cost, PaddingLearner

_SHORTEST_BATCH_NS = 1_000_000  # choosing would cost a quicker model more than it could gain
_FEWEST_FOR_TRIAL = 6  # requests
# Each of the first trials runs one such part of a batch. The last is then repeated now and again.
_TRIAL_DIVISORS = 1, 1, 4, 8, 2, 4, 8, 1, 8, 4
_BATCHES_BETWEEN_TRIALS = 256
_LEAST_PADDING_FOR_TRIAL = 1.3  # the padded size of a batch over its real one


class SizeGrouping:
    def __init__(self, model_name: str, *, is_forced: bool, keeps_order: bool) -> None:
        """With `keeps_order` no request overtakes another, and a batch can only end early."""
        self.is_on = is_forced
        self._model_name = model_name
        self._is_forced = is_forced
        self.keeps_order = keeps_order
        self._learner = PaddingLearner()
        self._known: dict[int, Lengths] = {}  # of the last candidates, by key
        self._trials = 0
        self._next_trial = 1  # after this many batches have been timed

    @property
    def wants_trial(self) -> bool:
        return self._learner.batches_seen >= self._next_trial

    def observe(self, batch: Sequence[Request], times: Times) -> None:
        if (took_ns := times[3] - times[0]) < _SHORTEST_BATCH_NS:
            return
        self._learner.observe(list(map(lengths_of, batch)), took_ns, times[3])
        if not self._is_forced and self.is_on != self._learner.pads:
            self.is_on = self._learner.pads
            news = "pads its batches" if self.is_on else "does not pad its batches after all"
            order = "by size" if self.is_on else "in their order of arrival"
            log.info(f"model '{self._model_name}' {news}, so requests are batched {order}")

    def trial(self, batch: list[Request]) -> list[Request]:
        """Part of a batch: its first request, and those nearest to that in length.

        Full batches in their order of arrival look alike. Their times alone would not show whether
        the cost comes from the padding.
        """
        seen = self._learner.batches_seen
        self._next_trial = seen + 1
        if len(batch) < _FEWEST_FOR_TRIAL:
            return batch
        lengths = list(map(lengths_of, batch))
        padded = sum(each.rows for each in lengths) * max(each.longest for each in lengths)
        if padded <= _LEAST_PADDING_FOR_TRIAL * sum(each.rows * each.longest for each in lengths):
            return batch
        count = max(len(batch) // _TRIAL_DIVISORS[min(self._trials, len(_TRIAL_DIVISORS) - 1)], 2)
        self._trials += 1
        if self._trials >= len(_TRIAL_DIVISORS):
            self._next_trial = seen + _BATCHES_BETWEEN_TRIALS
        if self.keeps_order:
            return batch[:count]
        distances = [abs(each.longest - lengths[0].longest) for each in lengths]
        nearest = sorted(range(len(batch)), key=distances.__getitem__)[:count]
        return [batch[index] for index in sorted(nearest)]

    def choose(
        self, candidates: Sequence[Request], most_rows: int, sizes: Container[int] | None
    ) -> list[Request]:
        """The batch that costs least for each row, or [] if none has one of the `sizes` in rows.

        It has the first candidate, and keeps the candidates' order.
        """
        known = self._known
        self._known = {each.key: known.get(each.key) or lengths_of(each) for each in candidates}
        cost = self._learner.cost or self._assumed_cost()
        lengths = [min(each.longest, cost.cut_off) for each in self._known.values()]
        rows = [each.rows for each in candidates]
        order: Iterable[int] = range(len(candidates))
        if not self.keeps_order:
            order = _by_least_padding(lengths, rows, most_rows)
        taken: list[int] = []
        count = best_count = 0
        longest = real = 0.0
        least = math.inf
        for index in order:
            if (count := count + rows[index]) > most_rows and taken:
                break
            taken.append(index)
            longest, real = max(longest, lengths[index]), real + rows[index] * lengths[index]
            overhead = cost.fixed + cost.per_longest * longest + count * longest - real
            if overhead / count <= least and (sizes is None or count in sizes):
                least, best_count = overhead / count, len(taken)
        return [candidates[index] for index in sorted(taken[:best_count])]

    def _assumed_cost(self) -> Cost:
        """While times tell nothing, a batch is taken to cost as much as two usual rows."""
        return Cost(2 * median_low(each.longest for each in self._known.values()), 0, math.inf)


def grouping_for(config: ModelConfig, is_wanted: bool | None) -> SizeGrouping | None:
    """`is_wanted` is BATCH_BY_SIZE, with None for auto."""
    has_batches = config.HasField("dynamic_batching") and config.max_batch_size > 1
    if not has_batches or not (lengths_can_differ(config) if is_wanted is None else is_wanted):
        return None
    keeps_order = config.dynamic_batching.preserve_ordering
    return SizeGrouping(config.name, is_forced=bool(is_wanted), keeps_order=keeps_order)


def _by_least_padding(lengths: list[float], rows: list[int], most_rows: int) -> Iterator[int]:
    """Yields 0, and then each time the index that adds the least padding to those so far."""
    first = lengths[0]
    others = range(1, len(lengths))
    # Each list ends with the nearest length, and among equals with the oldest request.
    shorter = sorted((i for i in others if lengths[i] <= first), key=lambda i: (lengths[i], -i))
    longer = sorted((i for i in others if lengths[i] > first), key=lambda i: (-lengths[i], -i))
    longest, count = first, rows[0]
    yield 0
    while (shorter or longer) and count < most_rows:
        own = (longest - lengths[shorter[-1]]) * rows[shorter[-1]] if shorter else math.inf
        of_others = (lengths[longer[-1]] - longest) * count if longer else math.inf
        index = (shorter if own <= of_others else longer).pop()
        if count + rows[index] <= most_rows:
            longest, count = max(longest, lengths[index]), count + rows[index]
            yield index
