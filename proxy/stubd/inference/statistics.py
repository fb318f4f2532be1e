"""What a model has served, for the statistics API and the metrics."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise, product
from operator import add
from typing import Any

from stubd.base.errors import ModelError, Rejection, ServingError
from stubd.inference.parcel import Parcel
from stubd.inference.request import Request
from stubd.inference.traffic import LastMinute, Latencies, Totals
from stubd_shm.codes import Code

# In ns: a batch taken, `execute` called, returned, outputs packed.
Times = tuple[int, int, int, int]
COMPUTE_PHASES = ("compute_input", "compute_infer", "compute_output")
FAILURE_REASONS = ("REJECTED", "CANCELED", "BACKEND", "OTHER")
_MOST_RECENT = 64
_LONGEST_ERROR = 500


class Statistics:
    def __init__(self) -> None:
        self.latencies = Latencies()  # of the requests that succeeded
        self.recent_ns = self.latencies.recent
        self.slice_end_ns = 0  # from then on, call `begin_slice` before counting anything
        self._last_minute = LastMinute(time.monotonic_ns())
        self._errors = self._executions = self._executed_rows = 0
        self._last_error: tuple[str, float] | tuple[None, None] = None, None  # its text and time
        self.rows = 0
        self.failures: Counter[str] = Counter()  # by reason
        self._failure_ns: Counter[str] = Counter()  # likewise
        self.last_ns = 0
        self.queue_ns = 0
        self.cache_hits = self.cache_hit_ns = self.cache_misses = self.cache_miss_ns = 0
        # By the rows and requests of a batch: the executions, and the sum of each of their `Times`.
        self._sums: defaultdict[tuple[int, int], list[int]] = defaultdict(lambda: [0] * 5)
        # Times that are not in those sums yet. Adding many at once costs a request less.
        self._recent: defaultdict[tuple[int, int], list[Times]] = defaultdict(list)
        # Told of each request of each batch: summaries, traces. Empty unless those are on.
        self.watchers: set[Callable[[Request, Times], None]] = set()

    def record_batch(self, requests: Sequence[Request], times: Times) -> None:
        if times[3] >= self.slice_end_ns:
            self.begin_slice(times[3])
        rows = 0
        for request in requests:
            rows += request.rows
            self.queue_ns += times[0] - request.received_ns
        (recent := self._recent[rows, len(requests)]).append(times)
        if len(recent) > _MOST_RECENT:
            self._add_up((rows, len(requests)))
        if self.watchers:
            for watcher, request in product(self.watchers, requests):
                watcher(request, times)

    def record_parcel(self, parcel: Parcel, batches: Sequence[Times], now_ns: int) -> int:
        """Counts batches of a parcel, whose requests all succeeded. Returns how long they ran."""
        self.touch(now_ns)
        each, rows, count = parcel.batch_size, parcel.batch_size * parcel.rows, len(batches)
        sums = list(map(sum, zip(*batches, strict=True)))
        self._add((rows, each), count, sums)
        self.queue_ns += (sums[0] - count * parcel.received_ns) * each
        self.rows += count * rows
        self.recent_ns.extend([now_ns - parcel.received_ns] * (count * each))
        return int(sums[-1] - sums[0])

    def record_unbatched(self, rows: int, durations: Sequence[int]) -> None:
        """Counts requests to an ensemble that have succeeded in a front end, by their times."""
        self.touch(time.monotonic_ns())
        took_ns = sum(durations)
        self._add((rows, 1), len(durations), (0, 0, took_ns, took_ns))
        self.rows += rows * len(durations)
        self.recent_ns.extend(durations)

    def touch(self, now_ns: int) -> None:
        """Notes that a request has just ended. Call it before counting that request."""
        self.last_ns = now_ns
        if now_ns >= self.slice_end_ns:
            self.begin_slice(now_ns)

    def record_failure(self, error: ServingError | None, took_ns: int) -> None:
        """`error` is None for a stream that ended well after it had sent an error."""
        self.failures[reason := _failure_reason(error)] += 1
        self._failure_ns[reason] += took_ns
        self._errors += 1
        text = error.message if error else "the model sent an error in the middle of a stream"
        self._last_error = text[:_LONGEST_ERROR], time.time()

    def begin_slice(self, now_ns: int) -> None:
        self.slice_end_ns = self._last_minute.begin_slice(now_ns, self._totals())

    def traffic(self) -> dict[str, Any]:
        """The last minute's figures, and the last error however old it is."""
        text, when = self._last_error
        figures = self._last_minute.summary(time.monotonic_ns(), self._totals())
        return figures | {"last_error": text, "last_error_time": when}

    def _totals(self) -> Totals:
        self._add_up_all()
        return Totals(self.latencies.fold(), self._errors, self._executions, self._executed_rows)

    def _add_up_all(self) -> None:
        for size in list(self._recent):
            self._add_up(size)

    def _add_up(self, size: tuple[int, int]) -> None:
        recent = self._recent.pop(size)
        self._add(size, len(recent), map(sum, zip(*recent, strict=True)))

    def _add(self, size: tuple[int, int], executions: int, sums: Iterable[int]) -> None:
        self._executions += executions
        self._executed_rows += executions * size[0]
        self._sums[size] = list(map(add, self._sums[size], (executions, *sums)))

    @property
    def _batches(self) -> dict[tuple[int, int], list[int]]:
        """By the rows and requests of a batch: the executions, then the time in each phase."""
        self._add_up_all()
        return {
            size: [count, *(end - start for start, end in pairwise(times))]
            for size, (count, *times) in self._sums.items()
        }

    @property
    def executions(self) -> int:
        return self._totals().executions

    @property
    def successes(self) -> int:
        return int(self.latencies.fold()[-1])

    @property
    def usual_execute_seconds(self) -> float | None:
        """The mean time of a batch of the size that is slowest. None until one has finished."""
        means = (sum(phases) / count for count, *phases in self._batches.values())
        return max(means) / 1e9 if self.executions else None

    def durations(self) -> dict[str, tuple[int, int]]:
        """Returns each phase's requests and total ns. A batch's time counts for every request."""
        batches = self._batches.items()
        computed, *phases = (
            sum(requests * totals[index] for (_, requests), totals in batches)
            for index in range(1 + len(COMPUTE_PHASES))
        )
        return {
            "success": (self.successes, self.latencies.total_ns),
            "fail": (self.failures.total(), self._failure_ns.total()),
            "queue": (computed + self.cache_hits, self.queue_ns),
            **{phase: (computed, ns) for phase, ns in zip(COMPUTE_PHASES, phases, strict=True)},
            "cache_hit": (self.cache_hits, self.cache_hit_ns),
            "cache_miss": (self.cache_misses, self.cache_miss_ns),
        }

    def abandoned(self) -> tuple[int, int]:
        """The failures that were refused or cancelled, and their total ns."""
        counts, ns = self.failures, self._failure_ns
        return counts["REJECTED"] + counts["CANCELED"], ns["REJECTED"] + ns["CANCELED"]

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


def _failure_reason(error: ServingError | None) -> str:
    if isinstance(error, Rejection):
        return "REJECTED"
    if error is not None and error.code in (Code.CANCELLED, Code.DEADLINE_EXCEEDED):
        return "CANCELED"
    return "BACKEND" if error is None or isinstance(error, ModelError) else "OTHER"
