"""What `breakpoint()` does in a model.

Under `stubd serve --debug MODEL` the stub's stdin is the server's terminal. The stub leads its own
session, so that is not its controlling terminal, and job control lets it read and write freely.
Its stdout stays the log, so the prompt is written to stdin's descriptor too.
"""

from __future__ import annotations

import fcntl
import os
import sys
import threading
from functools import partial
from typing import Any

from stubd_stub.api.logger import Logger

_OUR_MODULES = ["stubd_stub.*", "stubd_shm.*"]
_prompting = threading.RLock()
_ignored: set[str] = set()


def handle_breakpoints(instance: str) -> None:
    """Installs the hook for `breakpoint()`. PYTHONBREAKPOINT, if set, keeps its meaning."""
    if not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = partial(_prompt, instance) if os.isatty(0) else _ignore


def _ignore(*_arguments: object, **_keywords: object) -> None:
    caller = sys._getframe(1)
    place = f"{caller.f_code.co_filename}:{caller.f_lineno}"
    if place not in _ignored:
        _ignored.add(place)
        Logger.log_warn(f"{place}: breakpoint() is ignored without `stubd serve --debug MODEL`")


def _prompt(instance: str, *_arguments: object, **_keywords: object) -> None:
    import pdb

    class Debugger(pdb.Pdb):
        def interaction(self, *arguments: Any) -> None:
            """Prompts, taking turns with all the threads and stubs that share the terminal."""
            with _prompting:
                fcntl.lockf(0, fcntl.LOCK_EX)
                try:
                    super().interaction(*arguments)
                finally:
                    fcntl.lockf(0, fcntl.LOCK_UN)

    # Not sys.stdin, which multiprocessing closes in its workers.
    keyboard = open(0, errors="replace", closefd=False)  # noqa: SIM115
    screen = open(0, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    debugger = Debugger(stdin=keyboard, stdout=screen, skip=_OUR_MODULES, nosigint=True)
    debugger.prompt = f"(Pdb {instance}) "
    debugger.set_trace(sys._getframe(1))
