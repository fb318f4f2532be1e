"""The control groups that this process is in, and the cores that they leave it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")


def own_cgroups() -> dict[str, str]:
    """This process's path in each hierarchy, by its controllers. Version 2 has the key ""."""
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return {}
    fields = (line.split(":", 2) for line in lines)
    return {controllers: path.lstrip("/") for _, controllers, path in fields}


def usable_cores() -> int:
    """How many cores this process can keep busy, given its CPU affinity and any CPU quota.

    A quota of 2.5 cores counts as 2: a third busy thread would get the whole cgroup throttled.
    """
    return max(min([len(os.sched_getaffinity(0)), *_quotas()]), 1)


def _quotas() -> Iterator[int]:
    """Yields the quota in whole cores of each cgroup that has one, from our own up to the root."""
    for controllers, path in own_cgroups().items():
        if not controllers:
            mount, names = CGROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, names = CGROUPS / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may be told the host's path, and yet have its own cgroup mounted as the root.
        for level in Path(path), *Path(path).parents:
            with suppress(OSError, ValueError):  # no quota is "max" in version 2, and -1 in 1
                text = " ".join((mount / level / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield quota // period
