"""Holds the metrics that models define. The proxy keeps the values, so they outlive any stub."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from dataclasses import dataclass, field

from stubd.base.errors import ServingError
from stubd.metrics.distributions import Histogram
from stubd.metrics.exposition import Page, sample_names
from stubd.metrics.families import BUILT_IN

Labels = tuple[tuple[str, str], ...]
_FAMILY_NAME = re.compile(r"[a-zA-Z_:][a-zA-Z0-9_:]*")
_LABEL_NAME = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*")


@dataclass(eq=False)
class Series:
    family: Family
    labels: Labels
    histogram: Histogram
    value: float = 0.0
    key: int = field(default_factory=itertools.count().__next__)  # by which stubs name it
    opened: Counter[Account] = field(default_factory=Counter)  # how often, by each model


@dataclass(eq=False)
class Family:
    name: str
    kind: str  # "counter", "gauge" or "histogram"
    series: dict[Labels, Series] = field(default_factory=dict)
    # Each model's first description. The oldest is shown, so a reload can change it.
    descriptions: dict[Account, str] = field(default_factory=dict)


class CustomMetrics:
    def __init__(self) -> None:
        self.families: dict[str, Family] = {}
        self._accounts: dict[object, Account] = {}

    def account_for(self, model: object) -> Account:
        if model not in self._accounts:
            self._accounts[model] = Account(self.families)
        return self._accounts[model]

    def close_account(self, model: object) -> None:
        """Drops a model's metrics. A reloaded model has opened its own by now, so values stay."""
        if account := self._accounts.pop(model, None):
            account.close_all()

    def add_to(self, page: Page) -> None:
        for name, family in self.families.items():
            if family.series:
                page.declare(name, family.kind, next(iter(family.descriptions.values())))
            for series in family.series.values():
                if family.kind == "histogram":
                    page.histogram(name, dict(series.labels), series.histogram)
                else:
                    page.value(name, dict(series.labels), series.value)


class Account:
    """The metrics that one model's stubs have opened. A dead stub's stay until the unload."""

    def __init__(self, families: dict[str, Family]) -> None:
        self._families = families
        self._series: dict[int, Series] = {}  # by key

    def open_family(self, name: str, description: str, kind: str) -> None:
        if not _FAMILY_NAME.fullmatch(name):
            raise ServingError(f"Error when creating MetricFamily: invalid metric name {name!r}")
        self._check_free(name, kind)
        family = self._families.setdefault(name, Family(name, kind))
        if family.kind != kind:
            raise ServingError(
                f"Error when creating MetricFamily: '{name}' already exists as a {family.kind}"
            )
        family.descriptions.setdefault(self, description)

    def open(self, name: str, labels: dict[str, str], bounds: tuple[float, ...]) -> int:
        family = self._families[name]
        for label in labels:
            if not _LABEL_NAME.fullmatch(label) or (label, family.kind) == ("le", "histogram"):
                raise ServingError(f"Error when creating Metric: invalid label name {label!r}")
        pairs = tuple(sorted(labels.items()))
        series = family.series.setdefault(pairs, Series(family, pairs, Histogram(bounds)))
        if series.histogram.bounds != bounds:
            # New code has chosen other buckets, which the old counts cannot be sorted into.
            series.histogram = Histogram(bounds)
        series.opened[self] += 1
        self._series[series.key] = series
        return series.key

    def update(self, key: int, operation: str, amount: float) -> None:
        # A forked worker may still use a metric that its stub has dropped.
        if series := self._series.get(key):
            if operation == "observe":
                series.histogram.observe(amount)
            else:
                series.value = amount if operation == "set" else series.value + amount

    def value(self, key: int) -> float:
        return self._series[key].value if key in self._series else 0.0

    def close(self, key: int) -> None:
        if series := self._series.get(key):
            series.opened[self] -= 1
            if not series.opened[self]:
                self._release(series)

    def close_all(self) -> None:
        for series in list(self._series.values()):
            self._release(series)
        for family in list(self._families.values()):
            family.descriptions.pop(self, None)
            if not family.descriptions:
                del self._families[family.name]

    def _check_free(self, name: str, kind: str) -> None:
        """Refuses a family whose samples would have the same name as another family's."""
        wanted = sample_names(name, kind)
        built_in = [(other, other_kind) for other, (other_kind, _) in BUILT_IN.items()]
        custom = [(each.name, each.kind) for each in self._families.values() if each.name != name]
        for other, other_kind in *built_in, *custom:
            if wanted & sample_names(other, other_kind):
                owner = "the server's" if other in BUILT_IN else "the"
                raise ServingError(
                    f"Error when creating MetricFamily: the name '{name}' clashes with {owner} "
                    f"{other_kind} '{other}'. Choose another."
                )

    def _release(self, series: Series) -> None:
        del self._series[series.key], series.opened[self]
        if not series.opened:
            del series.family.series[series.labels]
