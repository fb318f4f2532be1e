"""The metrics that need every request's times. Unless they are turned on, nothing here runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from time import monotonic_ns
from typing import Any

from stubd.base.errors import ServingError
from stubd.base.schemas import ModelConfig
from stubd.inference.request import Request, Response
from stubd.inference.statistics import COMPUTE_PHASES, Times
from stubd.metrics.distributions import Histogram, Summary
from stubd.metrics.families import FIRST_RESPONSE

Sink = Callable[[Any, Response], None]
_DEFAULT_BOUNDS_MS = (100.0, 500.0, 2000.0, 5000.0)


class Summaries:
    """A summary for each phase of one model's requests, and for its cache's hits and misses."""

    def __init__(self) -> None:
        self.by_phase: defaultdict[str, Summary] = defaultdict(Summary)

    def watch(self, request: Request) -> None:
        request.sink = partial(self._on_response, request.sink)

    def look_up(self, cache: Callable[[Request], None], request: Request) -> None:
        assert request.served_by is not None
        statistics = request.served_by.statistics
        hit_ns, miss_ns = statistics.cache_hit_ns, statistics.cache_miss_ns
        cache(request)
        if took_ns := statistics.cache_hit_ns - hit_ns:
            self.by_phase["cache_hit"].observe(took_ns, monotonic_ns())
        elif took_ns := statistics.cache_miss_ns - miss_ns:
            self.by_phase["cache_miss"].observe(took_ns, monotonic_ns())

    def on_executed(self, request: Request, times: Times) -> None:
        self.by_phase["queue"].observe(times[0] - request.received_ns, times[3])
        for phase, (start, end) in zip(COMPUTE_PHASES, pairwise(times), strict=True):
            self.by_phase[phase].observe(end - start, times[3])

    def _on_response(self, onward: Sink, request: Request, response: Response) -> None:
        if response.final and response.error is None and not request.failed:
            now_ns = monotonic_ns()
            self.by_phase["request"].observe(now_ns - request.received_ns, now_ns)
        onward(request, response)


def time_first_response(histogram: Histogram, request: Request) -> None:
    onward, is_first = request.sink, True

    def sink(request: Request, response: Response) -> None:
        nonlocal is_first
        if is_first and response.outputs is not None:
            is_first = False
            histogram.observe((monotonic_ns() - request.received_ns) / 1e6)
        onward(request, response)

    request.sink = sink


def first_response_bounds(config: ModelConfig) -> tuple[float, ...]:
    bounds = _DEFAULT_BOUNDS_MS
    for control in config.model_metrics.metric_control:
        family, bounds = control.metric_identifier.family, tuple(control.histogram_options.buckets)
        if family != FIRST_RESPONSE:
            raise ServingError(
                f"model_metrics names '{family}', but only {FIRST_RESPONSE} has buckets to set"
            )
        if not bounds or not all(lower < upper for lower, upper in pairwise(bounds)):
            raise ServingError(f"the buckets in model_metrics must increase; got {list(bounds)}")
    return bounds
