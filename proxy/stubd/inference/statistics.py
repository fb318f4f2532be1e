"""What a model has served, for the statistics API and the metrics."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

from stubd.inference.request import Request

# In ns: a batch taken, `execute` called, returned, outputs packed.
Times = tuple[int, int, int, int]
COMPUTE_PHASES = ("compute_input", "compute_infer", "compute_output")
FAILURE_REASONS = ("REJECTED", "CANCELED", "BACKEND", "OTHER")


class Statistics:
    def __init__(self) -> None:
        self.successes = self.success_ns = self.fail_ns = self.rows = 0
        self.failures: Counter[str] = Counter()  # by reason
        self.last_ns = 0
        self.queue_ns = 0
        self.cache_hits = self.cache_hit_ns = self.cache_misses = self.cache_miss_ns = 0
        # (rows, requests) of a batch -> executions, then the time in each of COMPUTE_PHASES
        self._batches: dict[tuple[int, int], list[int]] = {}
        # Told of each request of each batch: summaries, traces. Empty unless those are on.
        self.watchers: set[Callable[[Request, Times], None]] = set()

    def record_batch(self, requests: Sequence[Request], times: Times) -> None:
        taken, called, returned, packed = times
        rows = 0
        for request in requests:
            rows += request.rows
            self.queue_ns += taken - request.received_ns
        totals = self._batches.get((rows, len(requests)))
        if totals is None:
            totals = self._batches[rows, len(requests)] = [0, 0, 0, 0]
        totals[0] += 1
        totals[1] += called - taken
        totals[2] += returned - called
        totals[3] += packed - returned
        if self.watchers:
            for watcher, request in product(self.watchers, requests):
                watcher(request, times)

    @property
    def executions(self) -> int:
        return sum(totals[0] for totals in self._batches.values())

    def durations(self) -> dict[str, tuple[int, int]]:
        """Returns each phase's requests and total ns. A batch's time counts for every request."""
        computed, *phases = (
            sum(requests * totals[index] for (_, requests), totals in self._batches.items())
            for index in range(1 + len(COMPUTE_PHASES))
        )
        return {
            "success": (self.successes, self.success_ns),
            "fail": (self.failures.total(), self.fail_ns),
            "queue": (computed + self.cache_hits, self.queue_ns),
            **{phase: (computed, ns) for phase, ns in zip(COMPUTE_PHASES, phases, strict=True)},
            "cache_hit": (self.cache_hits, self.cache_hit_ns),
            "cache_miss": (self.cache_misses, self.cache_miss_ns),
        }

    def as_dict(self) -> dict[str, Any]:
        by_rows: dict[int, list[list[int]]] = {}
        for (rows, _), totals in sorted(self._batches.items()):
            by_rows.setdefault(rows, []).append(totals)
        batch_stats = []
        for rows, parts in by_rows.items():
            count, *phases = map(sum, zip(*parts, strict=True))
            durations = zip(COMPUTE_PHASES, phases, strict=True)
            batch_stats.append(
                {"batch_size": rows} | {name: {"count": count, "ns": ns} for name, ns in durations}
            )
        last_ns = self.last_ns and time.time_ns() - (time.monotonic_ns() - self.last_ns)
        return {
            "last_inference": last_ns // 1_000_000,
            "inference_count": self.rows,
            "execution_count": self.executions,
            "inference_stats": {
                name: {"count": count, "ns": ns} for name, (count, ns) in self.durations().items()
            },
            "response_stats": {},
            "batch_stats": batch_stats,
            "memory_usage": [],
        }
