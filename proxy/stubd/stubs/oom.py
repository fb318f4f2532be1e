"""The kernel's out-of-memory killer: steering it to stubs, and recognizing its SIGKILL."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from stubd.base.cgroups import CGROUPS, own_cgroups

_HOST_COUNTER = Path("/proc/vmstat")
_COUNT = re.compile(r"^oom_kill (\d+)", re.MULTILINE)
_SAMPLES = 3  # a big process takes a while to die, so an older count is the one to beat
_SCORE_ABOVE_PROXY, _HIGHEST_SCORE = 500, 1000


def offer_to_oom_killer(pid: int, *, is_last_resort: bool = False) -> None:
    """Raises a stub's OOM score, so that the kernel kills a stub and spares the proxy.

    The score is relative, since Kubernetes starts a pod's processes at anything from -997 to 1000.
    """
    own = Path("/proc/self/oom_score_adj")
    with suppress(OSError):
        score = int(own.read_text())
        theirs = min(score + (1 if is_last_resort else _SCORE_ABOVE_PROXY), _HIGHEST_SCORE)
        Path(f"/proc/{pid}/oom_score_adj").write_text(str(theirs))
        if score == _HIGHEST_SCORE:
            own.write_text(str(score - 1))  # which may need a privilege


class OomKills:
    """Tracks the kernel's count of out-of-memory kills. The kernel does not name its victims."""

    def __init__(self) -> None:
        self._counter = next(filter(os.path.exists, _counters()), _HOST_COUNTER)
        self._counts: deque[int] = deque(maxlen=_SAMPLES)
        self.sample()

    def sample(self) -> None:
        with suppress(OSError):  # out of descriptors, or in a sandbox that keeps no count
            if found := _COUNT.search(self._counter.read_text()):
                self._counts.append(int(found[1]))

    def have_risen(self) -> bool:
        oldest = min(self._counts, default=None)
        self.sample()
        return oldest is not None and self._counts[-1] > oldest


def _counters() -> Iterator[Path]:
    """Yields this cgroup's counters. The host's would rise with other containers' kills too."""
    paths = own_cgroups()
    if "memory" in paths:
        yield CGROUPS / "memory" / paths["memory"] / "memory.oom_control"
    if "" in paths:
        yield CGROUPS / paths[""] / "memory.events"
