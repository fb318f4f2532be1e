"""Learns from the times of a model's batches whether it pads their rows to the longest.

Two explanations are fitted to the latest batches. Each is a sum of five terms: a constant, the
longest length, the rows, the sum of the rows' lengths, and the sum of their squares (attention).
In one, every row has its own length. In the other, every row has the longest.

The verdict changes only when the other explanation is far more likely. So it stands once batches
are grouped by size, and the two have little left to differ about.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stubd.scheduling.lengths import Lengths

_FEWEST_BATCHES, _MOST_BATCHES = 8, 96
_EARLY_BATCHES = 32  # until then every second batch brings a new fit
_NS_BETWEEN_FITS = 2 * 10**9  # a fit takes about 2 ms
_LOG_ODDS = 5.0  # by which an explanation must win
_LEAST_RATIO = 1.5  # of their errors, or many batches would make much of a slight misfit
_LEAST_ERROR = 0.03  # of a time: a difference within this is too small to matter
# Many models read only the start of a long input. Each fit tries these quantiles of the lengths as
# the cut-off, and these multiples of the last fit's.
_CUT_OFF_QUANTILES = 1.0, 0.92, 0.8, 0.6, 0.3
_CUT_OFF_STEPS = 0.85, 1.0, 1.18

Floats = NDArray[np.float64]


class Cost(NamedTuple):
    """What a batch costs a model that pads, in bytes of padding that would take as long."""

    fixed: float  # for each batch
    per_longest: float  # for each byte of its longest row, whatever the number of rows
    cut_off: float  # the length beyond which a row costs no more


class _Fit(NamedTuple):
    error: float  # the mean square of the relative errors
    terms: tuple[float, ...]
    cut_off: float


class PaddingLearner:
    def __init__(self) -> None:
        self.pads = False
        self.cost: Cost | None = None
        self.batches_seen = 0
        self._batches: deque[tuple[Floats, int]] = deque(maxlen=_MOST_BATCHES)
        self._next_fit_ns = 0

    def observe(self, batch: Sequence[Lengths], took_ns: int, now_ns: int) -> None:
        self._batches.append((np.array(batch, np.float64), took_ns))
        self.batches_seen = seen = self.batches_seen + 1
        is_due = seen < _EARLY_BATCHES or now_ns >= self._next_fit_ns
        if seen >= _FEWEST_BATCHES and seen % 2 == 0 and is_due:
            self._next_fit_ns = now_ns + _NS_BETWEEN_FITS
            self._learn()

    def _learn(self) -> None:
        batches, times = zip(*self._batches, strict=True)
        starts = np.cumsum([0, *map(len, batches[:-1])])
        rows, longest, mean = np.concatenate(batches).T
        batch_rows = np.add.reduceat(rows, starts)
        batch_longest = np.maximum.reduceat(longest, starts)
        padded, unpadded = [], []
        cut_offs = np.quantile(longest, _CUT_OFF_QUANTILES).tolist()
        if self.cost is not None and self.cost.cut_off < math.inf:
            cut_offs += [self.cost.cut_off * step for step in _CUT_OFF_STEPS]
        for cut_off in cut_offs:
            most = np.minimum(batch_longest, cut_off)
            own = np.minimum(mean, cut_off)
            shared = [np.ones(len(times)), most, batch_rows]
            as_padded = [batch_rows * most**power for power in (1, 2)]
            as_they_are = [np.add.reduceat(rows * own**power, starts) for power in (1, 2)]
            padded.append(_Fit(*_fit(shared + as_padded, times), cut_off))
            unpadded.append(_Fit(*_fit(shared + as_they_are, times), cut_off))
        best = min(padded)
        log_ratio = math.log(min(unpadded).error / best.error)
        # Six batches are spent on finding the five terms and the cut-off.
        log_odds = (len(times) - 6) / 2 * log_ratio
        if abs(log_odds) > _LOG_ODDS and abs(log_ratio) > math.log(_LEAST_RATIO):
            self.pads = log_ratio > 0
        fixed, per_longest, _, linear, square = best.terms
        per_byte = linear + 2 * square * min(float(np.median(longest)), best.cut_off)
        self.cost = None
        if per_byte:
            cut_off = best.cut_off if best.cut_off < batch_longest.max() else math.inf
            self.cost = Cost(fixed / per_byte, per_longest / per_byte, cut_off)


def _fit(columns: list[Floats], times: Sequence[int]) -> tuple[float, tuple[float, ...]]:
    """Least squares of the relative errors, with no negative term. The worst few do not count."""
    matrix = np.stack(columns, axis=1) / np.array(times)[:, None]
    scales = np.linalg.norm(matrix, axis=0)
    used, terms = scales > 0, np.zeros(len(columns))
    while True:
        terms[:] = 0
        terms[used] = np.linalg.lstsq(matrix[:, used] / scales[used], np.ones(len(times)), 1e-6)[0]
        if terms.min() >= 0:
            terms[used] /= scales[used]
            squares = np.sort((matrix @ terms - 1) ** 2)[: len(times) - len(times) // 10]
            return float(squares.mean()) + _LEAST_ERROR**2, tuple(terms.tolist())
        used[terms.argmin()] = False
