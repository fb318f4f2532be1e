"""Quantiles and histograms of durations, in memory that does not grow with the load."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Sequence
from itertools import accumulate

_SLICE_NS = 10 * 10**9
_SLICES = 6
_SIGNIFICANT_BITS = 8  # values are then at most 0.8% too low


class Summary:
    """A Prometheus summary: the count and sum of all time, and quantiles of the last minute."""

    def __init__(self) -> None:
        self.count = self.total_ns = 0
        self._slices: deque[tuple[int, Counter[int]]] = deque(maxlen=_SLICES)

    def observe(self, duration_ns: int, now_ns: int) -> None:
        self.count += 1
        self.total_ns += duration_ns
        number = now_ns // _SLICE_NS
        if not self._slices or self._slices[-1][0] < number:
            self._slices.append((number, Counter()))
        microseconds = duration_ns // 1000
        dropped = max(microseconds.bit_length() - _SIGNIFICANT_BITS, 0)
        self._slices[-1][1][microseconds >> dropped << dropped] += 1

    def quantiles_us(self, quantiles: Sequence[float], now_ns: int) -> list[tuple[float, float]]:
        counts: Counter[int] = Counter()
        for number, part in self._slices:
            if number > now_ns // _SLICE_NS - _SLICES:
                counts.update(part)
        if not counts:
            return [(quantile, math.nan) for quantile in quantiles]
        values = sorted(counts)
        ranks = list(accumulate(counts[value] for value in values))
        return [(each, values[bisect_left(ranks, each * ranks[-1])]) for each in quantiles]


class Histogram:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # one for each bound, and one for the rest
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.total += value
        self.counts[len(self.bounds) if math.isnan(value) else bisect_left(self.bounds, value)] += 1
