"""A model's own Prometheus metrics. The proxy holds the values, so they outlive a stub."""

from __future__ import annotations

import enum
import weakref
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Final, TypeAlias

from stubd_shm import messages
from stubd_stub.api.errors import TritonModelException, text_argument
from stubd_stub.context import context


class MetricKind(enum.Enum):
    COUNTER = "counter"
    GAUGE = "gauge"
    HISTOGRAM = "histogram"


class Metric:
    """One series of a family. An update is a one-way message: it waits for nothing."""

    def __init__(self, family: MetricFamily, labels: dict[str, str], buckets: list[float]) -> None:
        self._key: int | None = None
        self._family = weakref.ref(family)
        self._kind = family._kind
        self._value = 0.0  # with no server
        if context.connect is not None:
            self._key = context.connect().ask("open_metric", family._name, labels, buckets)

    def increment(self, value: float) -> None:
        if self._kind is MetricKind.COUNTER and not value >= 0:
            raise TritonModelException(f"a counter cannot be incremented by {value}")
        self._update("increment", value, MetricKind.COUNTER, MetricKind.GAUGE)
        self._value += value

    def set(self, value: float) -> None:
        self._update("set", value, MetricKind.GAUGE)
        self._value = value

    def observe(self, value: float) -> None:
        self._update("observe", value, MetricKind.HISTOGRAM)

    def value(self) -> float:
        """Returns the metric's value, which all instances share."""
        self._check("value", MetricKind.COUNTER, MetricKind.GAUGE)
        if context.connect is None:
            return float(self._value)
        return float(context.connect().ask("metric_value", self._key))

    def _update(self, operation: str, value: float, *kinds: MetricKind) -> None:
        self._check(operation, *kinds)
        if context.connect is not None:
            context.connect().tell("update_metric", self._key, operation, float(value))

    def _check(self, operation: str, *kinds: MetricKind) -> None:
        if self._family() is None:
            raise TritonModelException(
                "Invalid metric operation as the corresponding 'MetricFamily' has been deleted. "
                "Keep the family, on self for example, as long as its metrics."
            )
        if self._kind not in kinds:
            raise TritonModelException(f"a {self._kind.value} has no {operation}()")

    def __del__(self) -> None:
        # What goes because the stub does is kept for its successor.
        if self._key is not None and context.connect and context.serving and not context.forked:
            context.connect().link.post((messages.TELL, "close_metric", (self._key,)))


_Metric: TypeAlias = Metric


class MetricFamily:
    COUNTER: Final = MetricKind.COUNTER
    GAUGE: Final = MetricKind.GAUGE
    HISTOGRAM: Final = MetricKind.HISTOGRAM

    def __init__(self, name: str, description: str, kind: MetricKind) -> None:
        if not isinstance(kind, MetricKind):
            raise TypeError(f"kind must be a constant such as MetricFamily.COUNTER, not {kind!r}")
        self._name = text_argument("name", name)
        self._kind = kind
        text = text_argument("description", description)
        if context.connect is not None:
            context.connect().ask("open_metric_family", self._name, text, kind.value)

    def Metric(
        self, labels: Mapping[str, str] | None = None, buckets: Sequence[float] | None = None
    ) -> _Metric:
        """Opens a series of this family. Equal labels give one series, across instances too."""
        if not isinstance(labels, Mapping | None):
            raise TritonModelException("Failed to create metric. Labels must be a dictionary.")
        if buckets is None and self._kind is MetricKind.HISTOGRAM:
            raise TritonModelException("Failed to create metric. Missing required buckets.")
        if buckets is not None and self._kind is not MetricKind.HISTOGRAM:
            raise TritonModelException("Failed to create metric. Unexpected buckets found.")
        bounds = [] if buckets is None else [float(bound) for bound in buckets]
        if not all(lower < upper for lower, upper in pairwise(bounds)):
            raise TritonModelException("Failed to create metric. Buckets must strictly increase.")
        return _Metric(self, {str(key): str(text) for key, text in (labels or {}).items()}, bounds)
