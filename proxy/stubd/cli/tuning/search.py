"""Chooses which settings to try next. It does no I/O.

A load can take many seconds, so a minute allows few trials. The search moves along one setting at a
time for as long as that pays, first in steps of four times and then of two.
"""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

_WORTHWHILE = 1.03  # a smaller gain in rate may be noise
_SATURATED = 0.75  # of the cores


class Setting(NamedTuple):
    instances: int
    threads: int
    batch_size: int  # 0 for a model that takes no batches


class Measurement(NamedTuple):
    setting: Setting
    clients: int
    requests_per_second: float
    p50_ms: float
    p99_ms: float
    cores_used: float


@dataclass
class Search:
    cores: int
    most_instances: int
    batch_sizes: range
    p99_ms: float  # the limit; infinity if there is none
    tried: dict[Setting, list[Measurement]] = field(default_factory=dict)  # none if it failed
    best: Measurement | None = None

    def record(self, setting: Setting, measurements: list[Measurement]) -> None:
        self.tried[setting] = measurements
        for each in measurements if setting == self._allowed(setting) else ():
            if self.best is None or self._beats(each, self.best):
                self.best = each

    def _beats(self, one: Measurement, other: Measurement) -> bool:
        if max(one.p99_ms, other.p99_ms) > self.p99_ms:
            return one.p99_ms < other.p99_ms
        return one.requests_per_second > other.requests_per_second * _WORTHWHILE

    def _allowed(self, setting: Setting) -> Setting:
        instances = min(setting.instances, self.most_instances)
        return Setting(instances, setting.threads, min(setting.batch_size, self.batch_sizes[-1]))

    def settings(self, start: Setting) -> Iterator[Setting]:
        """Yields what to try. `record` each one before taking the next."""
        if (start := self._allowed(start)) not in self.tried:
            yield start
        while (yield from self._round(4)) | (yield from self._round(2)):
            pass

    def _round(self, factor: int) -> Generator[Setting, None, bool]:
        start = self.best
        moves = [self._with_batch_size, self._with_instances, self._with_threads]
        if math.isfinite(self.p99_ms):
            moves.insert(2, self._with_same_clients)
        for move in moves:
            is_too_slow = self.best is not None and self.best.p99_ms > self.p99_ms
            for step in (1 / factor, factor) if is_too_slow else (factor, 1 / factor):
                before = self.best
                while (best := self.best) and (near := move(best.setting, step)) not in self.tried:
                    yield near
                if self.best is not before:
                    break  # the other direction is where it came from
        return self.best is not start

    def _with_batch_size(self, setting: Setting, step: float) -> Setting:
        sizes = self.batch_sizes
        return setting._replace(batch_size=_scaled(setting.batch_size, step, sizes[0], sizes[-1]))

    def _with_instances(self, setting: Setting, step: float) -> Setting:
        """Stops at one instance a core on its way, since that is so often the best."""
        most = self.most_instances
        is_saturated = any(
            each.cores_used > self.cores * _SATURATED for each in self.tried[setting]
        )
        if setting.instances < self.cores or is_saturated:  # more help only a model that waits
            most = min(most, self.cores)
        least = self.cores if setting.instances > self.cores else 1
        instances = _scaled(setting.instances, step, least, max(most, setting.instances))
        if instances == setting.instances:
            return setting
        return setting._replace(instances=instances, threads=max(self.cores // instances, 1))

    def _with_same_clients(self, setting: Setting, step: float) -> Setting:
        """More instances with smaller batches. Either change alone may lose, at a latency limit."""
        near = self._with_instances(setting, step)
        return self._with_batch_size(near, setting.instances / near.instances)

    def _with_threads(self, setting: Setting, step: float) -> Setting:
        most = max(self.cores // setting.instances, setting.threads)  # more would fight for cores
        return setting._replace(threads=_scaled(setting.threads, step, 1, most))


def _scaled(value: int, step: float, least: int, most: int) -> int:
    return min(max(round(value * step), least), most)
