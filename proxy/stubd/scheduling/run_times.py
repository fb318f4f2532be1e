"""How long a model takes for a batch, judged by its latest ones."""

from __future__ import annotations

import math
from collections import deque
from statistics import fmean, median
from typing import NamedTuple

_FEWEST_BATCHES, _MOST_BATCHES = 3, 24
_LEAST_SPREAD = 1.5  # large batches' rows over small ones', for their times to give a slope


class Estimate(NamedTuple):
    fixed_ns: float
    row_ns: float
    most_rows: float = math.inf  # a larger batch is taken to be no slower

    def batch_ns(self, rows: float) -> float:
        return self.fixed_ns + self.row_ns * min(rows, self.most_rows)


class RunTimes:
    def __init__(self) -> None:
        self._batches: deque[tuple[int, int]] = deque(maxlen=_MOST_BATCHES)  # rows, ns
        self._line: Estimate | None = None  # from when batches last differed enough in size

    def observe(self, rows: int, took_ns: int) -> None:
        self._batches.append((rows, took_ns))

    @property
    def usual_rows(self) -> float:
        return fmean(rows for rows, _ in self._batches)

    def estimate(self) -> Estimate | None:
        """Errs on the quick side, since requests are refused on its word.

        It uses medians, which a few slow batches do not move. And it is never above the latest
        batch, so a model that has become quicker is believed at once.
        """
        if len(self._batches) < _FEWEST_BATCHES:
            return None
        usual_rows = self.usual_rows
        small = [each for each in self._batches if each[0] <= usual_rows]
        large = [each for each in self._batches if each[0] > usual_rows]
        fewer, shorter = map(median, zip(*small, strict=True))
        more, longer = map(median, zip(*large or small, strict=True))
        if more >= _LEAST_SPREAD * fewer:
            row_ns = min(max((longer - shorter) / (more - fewer), 0), longer / more)
            self._line = Estimate(longer - row_ns * more, row_ns)
        line = self._line or Estimate(0, 1, more)
        ratios = [took_ns / line.batch_ns(rows) for rows, took_ns in self._batches]
        scale = min(median(ratios), ratios[-1])
        return Estimate(line.fixed_ns * scale, line.row_ns * scale, line.most_rows)
