"""The pipe whose closing tells the kernel to kill stubs: see `die_with_proxy` in the stub."""

from __future__ import annotations

import os
import re
from contextlib import ExitStack, closing

from stubd.base.per_loop import PerLoop

# Before Linux 5.6 a pipe signals its readers whenever any one of them closes, so one stub's death
# would kill the others. There, each stub gets a pipe of its own.
_CAN_SHARE = [int(part) for part in re.findall(r"\d+", os.uname().release)[:2]] >= [5, 6]


class _Lifeline:
    def __init__(self) -> None:
        reader, self._writer = os.pipe()
        os.close(reader)

    def open_reader(self) -> int:
        """Not a duplicate: the kernel keeps one process group to signal for each open file."""
        return os.open(f"/proc/self/fd/{self._writer}", os.O_RDONLY | os.O_NONBLOCK)

    def close(self) -> None:
        os.close(self._writer)


_lifelines = PerLoop(_Lifeline)


def lifeline_end(resources: ExitStack) -> int:
    """A new stub's end of the pipe. Close `resources` only once that stub is dead."""
    lifeline = resources.enter_context(_lifelines.use() if _CAN_SHARE else closing(_Lifeline()))
    return lifeline.open_reader()
