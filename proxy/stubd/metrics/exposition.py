"""Prometheus's text format, spelt as Triton spells it.

prometheus_client would add `_total` to counters and `.0` to whole numbers, which breaks dashboards.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from time import monotonic_ns

from stubd.metrics.distributions import Histogram, Summary
from stubd.metrics.families import BUILT_IN

Labels = Mapping[str, str]

_HELP_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n"})
_LABEL_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})
_SUFFIXES = {"histogram": ("_count", "_sum", "_bucket"), "summary": ("_count", "_sum")}


def sample_names(name: str, kind: str) -> set[str]:
    """Returns every name that a family takes up on the page."""
    return {name, *(name + suffix for suffix in _SUFFIXES.get(kind, ()))}


class Page:
    """One scrape's text. Samples may be added in any order, and are grouped by family."""

    def __init__(self) -> None:
        self._families: dict[str, list[str]] = {}

    def declare(self, name: str, kind: str, description: str) -> None:
        """Gives a family its type and help. A built-in family needs no such call."""
        text = description.translate(_HELP_ESCAPES)
        self._families[name] = [f"# HELP {name} {text}\n", f"# TYPE {name} {kind}\n"]

    def value(self, name: str, labels: Labels, value: float) -> None:
        self._sample(name, "", labels, value)

    def histogram(self, name: str, labels: Labels, histogram: Histogram) -> None:
        self._sample(name, "_count", labels, sum(histogram.counts))
        self._sample(name, "_sum", labels, histogram.total)
        # A dict, because the last bound may be infinity already.
        buckets = dict(
            zip([*histogram.bounds, math.inf], accumulate(histogram.counts), strict=True)
        )
        for bound, count in buckets.items():
            self._sample(name, "_bucket", labels, count, ("le", _number(bound)))

    def summary(self, name: str, labels: Labels, summary: Summary, ranks: Sequence[float]) -> None:
        """Writes a summary in microseconds, with the quantiles in `ranks`, such as 0.99."""
        self._sample(name, "_count", labels, summary.count)
        self._sample(name, "_sum", labels, summary.total_ns // 1000)
        for quantile, value in summary.quantiles_us(ranks, monotonic_ns()):
            self._sample(name, "", labels, value, ("quantile", _number(quantile)))

    def as_bytes(self) -> bytes:
        # A folder's name need not be UTF-8, and one stray byte would fail the whole scrape.
        return "".join(map("".join, self._families.values())).encode(errors="replace")

    def _sample(
        self, name: str, suffix: str, labels: Labels, value: float, *last: tuple[str, str]
    ) -> None:
        if name not in self._families:
            self.declare(name, *BUILT_IN[name])
        pairs = [*sorted(labels.items()), *last]
        written = ",".join(f'{key}="{text.translate(_LABEL_ESCAPES)}"' for key, text in pairs)
        braced = written and f"{{{written}}}"
        self._families[name].append(f"{name}{suffix}{braced} {_number(value)}\n")


def _number(value: float) -> str:
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "+Inf" if value > 0 else "-Inf"
    return repr(value).removesuffix(".0")
