"""The code of one loaded version, which every stub of that version runs.

The proxy keeps the bytes of each Python module that a stub imports from the model's own folders,
and of those that it may import later. The other end is stubd_stub/pinning.py.
"""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from stubd_shm.messages import MOST_PINNED_BYTES

_MODULE_SUFFIXES = ".py", ".pyc", ".so"


class PinnedCode:
    def __init__(self, files: Iterable[str]) -> None:
        """`files` are the absolute paths of all that the model's folder has as its load begins."""
        self.paths = {path for path in files if path.endswith(_MODULE_SUFFIXES)}
        self.imported: set[str] = set()
        self.before_numpy: dict[str, Any] = {}  # see stubd_stub/before_numpy.py
        self._modules: dict[str, bytes] = {}  # by path
        self._began = time.time()

    def pin(self, path: str, on_disk: bytes | None) -> bytes | None:
        """A stub is importing `path`. Returns the bytes to run instead of `on_disk`, if any."""
        with suppress(OSError):
            if os.stat(path).st_ctime < self._began:  # or the model may have generated it
                self.paths.add(path)
        if on_disk is not None and path in self.paths:
            self._modules.setdefault(path, on_disk)
        if path not in self._modules:
            return None
        self.imported.add(path)
        return None if self._modules[path] == on_disk else self._modules[path]

    async def pin_the_rest(self) -> None:
        """Call it when the load has ended, since a load may rewrite a module that it imports."""
        rest = [path for path in self.paths - self._modules.keys() if "site-packages" not in path]
        if rest:
            self._modules = await asyncio.to_thread(_read, rest, MOST_PINNED_BYTES) | self._modules

    async def edited(self) -> list[str]:
        """The imported modules whose files differ now."""
        paths = sorted(self.imported)
        on_disk = await asyncio.to_thread(_read, paths, float("inf"))
        return [path for path in paths if self._modules[path] != on_disk.get(path)]


def _read(paths: list[str], most_bytes: float) -> dict[str, bytes]:
    """Reads source files first, and leaves out what is gone or does not fit."""
    modules = {}
    for path in sorted(paths, key=lambda path: not path.endswith(".py")):
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
            if (size := os.path.getsize(path)) <= most_bytes:
                modules[path], most_bytes = Path(path).read_bytes(), most_bytes - size
    return modules
