"""A model's latencies as counts in narrow buckets, and its traffic of the last minute.

Every total only grows. A copy of the totals is kept at the start of each five-second slice that
has traffic, so the last minute is the present totals less the copy from a minute ago.
"""

from __future__ import annotations

import math
from array import array
from collections import deque
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Fixed, so that Prometheus can add up the histograms of different servers.
HISTOGRAM_SECONDS = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0),
)
_HISTOGRAM_NS = [round(seconds * 1e9) for seconds in HISTOGRAM_SECONDS]
# From 10 µs to an hour in steps of 2%, so the middle of a bucket is within 1% of all that is in it.
_STEPS_NS = np.geomspace(1e4, 3.6e12, 1000).astype(np.int64)
_EDGES_NS = np.array(sorted({*_STEPS_NS.tolist(), *_HISTOGRAM_NS, np.iinfo(np.int64).max}))
_HISTOGRAM_EDGES = [*np.searchsorted(_EDGES_NS, _HISTOGRAM_NS), -1]
_NONE_YET = np.zeros(len(_EDGES_NS), np.int64)
_SLICE_NS, _SLICES = 5 * 10**9, 12


class Totals(NamedTuple):
    within: NDArray[np.int64]  # for each edge, the successful requests that took no longer
    errors: int
    executions: int
    executed_rows: int


class Latencies:
    """A request only appends its nanoseconds to `recent`. NumPy counts them later, many at once."""

    __slots__ = ("_total_ns", "_within", "recent")

    def __init__(self) -> None:
        self.recent = array("q")
        self._within = _NONE_YET
        self._total_ns = 0

    @property
    def total_ns(self) -> int:
        self.fold()
        return self._total_ns

    def fold(self) -> NDArray[np.int64]:
        """Counts the recent latencies, and returns `Totals.within`, which is never changed."""
        if self.recent:
            ordered = np.sort(self.recent)
            del self.recent[:]
            self._within = self._within + np.searchsorted(ordered, _EDGES_NS, "right")
            self._total_ns += int(ordered.sum())
        return self._within

    def histogram(self) -> list[int]:
        """The count for each of `HISTOGRAM_SECONDS`, and then that of all longer latencies."""
        return list(np.diff(self.fold()[_HISTOGRAM_EDGES], prepend=0).tolist())


class LastMinute:
    def __init__(self, now_ns: int) -> None:
        self._began_ns = now_ns
        self._slices: deque[tuple[int, Totals]] = deque(maxlen=_SLICES)  # by their start

    def begin_slice(self, now_ns: int, totals: Totals) -> int:
        """Call this before a slice's first event is counted. Returns when the slice ends."""
        start_ns = now_ns - now_ns % _SLICE_NS
        self._slices.append((start_ns, totals))
        return start_ns + _SLICE_NS

    def summary(self, now_ns: int, totals: Totals) -> dict[str, Any]:
        """The figures that `stubd health` shows. They cover between 55 and 60 seconds."""
        since_ns = now_ns - now_ns % _SLICE_NS - (_SLICES - 1) * _SLICE_NS
        while self._slices and self._slices[0][0] < since_ns:
            self._slices.popleft()
        if not self._slices:
            return dict(NO_TRAFFIC)
        before = self._slices[0][1]
        within, errors = totals.within - before.within, totals.errors - before.errors
        executions = totals.executions - before.executions
        rows = totals.executed_rows - before.executed_rows
        seconds = max(now_ns - max(since_ns, self._began_ns), 10**9) / 1e9
        return {
            "requests_per_second": round((int(within[-1]) + errors) / seconds, 3),
            "errors": errors,
            "p50_ms": _quantile_ms(within, 0.5),
            "p99_ms": _quantile_ms(within, 0.99),
            "mean_batch_size": round(rows / executions, 2) if executions else None,
        }


NO_TRAFFIC = {
    "requests_per_second": 0.0,
    "errors": 0,
    "p50_ms": None,
    "p99_ms": None,
    "mean_batch_size": None,
}


def _quantile_ms(within: NDArray[np.int64], quantile: float) -> float | None:
    if not within[-1]:
        return None
    index = min(int(np.searchsorted(within, math.ceil(quantile * within[-1]))), len(within) - 2)
    return round(int(_EDGES_NS[max(index - 1, 0)] + _EDGES_NS[index]) / 2e6, 4)
