"""Replaces the largest stub before the kernel would kill the whole container for its sake.

With `memory.oom.group`, which Kubernetes sets from 1.28 on, the out-of-memory killer takes every
process of a cgroup at once, whatever their scores. Elsewhere the kernel takes one stub by itself.
"""

from __future__ import annotations

import asyncio
import math
import os
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import psutil

from stubd.base import cgroups
from stubd.stubs.crashes import Cause

if TYPE_CHECKING:
    from stubd.stubs.stub import Stub

_LEAST_MARGIN_BYTES, _MOST_MARGIN_BYTES = 16 << 20, 256 << 20
# The next check comes before a model that fills memory this fast could have reached the margin.
_BYTES_A_SECOND = 4 << 30
_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.005, 1.0
_RECLAIMABLE = "active_file", "inactive_file", "slab_reclaimable"  # shared memory is not in these


class _Room(NamedTuple):
    spare: int  # bytes that can still be had, short of the margin
    limit: int


class MemoryGuard:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.stubs: set[Stub] = set()  # those that are not yet being killed
        self._loop = loop
        self._cgroups = _fatal_cgroups()
        self._victim: Stub | None = None
        self._spare_bytes = math.inf  # at the last check
        self._timer = loop.call_later(0, self._check) if self._cgroups else None

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _check(self) -> None:
        room = min(filter(None, map(_room_in, self._cgroups)), default=None)
        before, self._spare_bytes = self._spare_bytes, room.spare if room else math.inf
        seconds = min(max(self._spare_bytes / _BYTES_A_SECOND, _SHORTEST_SECONDS), _LONGEST_SECONDS)
        self._timer = self._loop.call_later(seconds, self._check)
        if self._victim is not None:
            if self._victim.exited.done():
                self._victim = None
        # While the room grows, a process that has died is still giving its memory back.
        elif room and room.spare <= min(before, 0) and self.stubs:
            self._kill_largest(room.limit)

    def _kill_largest(self, limit: int) -> None:
        private = _private_bytes_by_group({stub.process.pid for stub in self.stubs})
        sizes = {
            stub: private[stub.process.pid]
            - stub.process.memory.inherited_bytes
            + stub.link.lent_bytes(on_device=False)
            for stub in self.stubs
        }
        self._victim = victim = max(sizes, key=sizes.__getitem__)
        victim.watchdog.memory_bytes = sizes[victim]
        text = (
            f"was killed because the container was about to run out of memory: it held "
            f"{sizes[victim] >> 20} MiB of the limit of {limit >> 20} MiB, the most of any stub"
        )
        victim.kill(Cause("out_of_memory", text))


def _fatal_cgroups() -> list[Path]:
    """The cgroups at whose limit the proxy would die too: the nearest group, and all above it."""
    path = cgroups.own_cgroups().get("")
    if path is None:
        return []
    levels = [cgroups.CGROUPS / each for each in (Path(path), *Path(path).parents)]
    for index, level in enumerate(levels):
        with suppress(OSError):
            if (level / "memory.oom.group").read_text().strip() == "1":
                return levels[index:]
    return []


def _room_in(cgroup: Path) -> _Room | None:
    """Measures a cgroup's room; None if unlimited. The limit is reread, as pods can be resized."""
    try:
        limit = int((cgroup / "memory.max").read_text())
        used = int((cgroup / "memory.current").read_text())
        counts = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):
        return None
    used -= sum(int(counts.get(name, 0)) for name in _RECLAIMABLE)
    margin = min(max(limit // 32, _LEAST_MARGIN_BYTES), _MOST_MARGIN_BYTES)
    return _Room(limit + _free_swap(cgroup) - used - margin, limit)


def _free_swap(cgroup: Path) -> int:
    try:
        limit = (cgroup / "memory.swap.max").read_text().strip()
        if limit == "0":
            return 0
        on_host = int(psutil.swap_memory().free)
        if limit == "max":
            return on_host
        return max(min(on_host, int(limit) - int((cgroup / "memory.swap.current").read_text())), 0)
    except OSError:
        return 0


def _private_bytes_by_group(groups: set[int]) -> Counter[int]:
    """Sums memory by process group, since a stub's children are in its group and die with it."""
    sizes: Counter[int] = Counter()
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if (group := os.getpgid(pid)) in groups:
                usage = psutil.Process(pid).memory_info()
                sizes[group] += usage.rss - usage.shared
    return sizes
