"""The files of one loaded version: its code, which is pinned, and its data, which is watched.

The proxy keeps the bytes of each Python module that a stub imports from the model's own folders,
and of those that it may import later. Every stub of the version then runs those bytes, whatever
has become of the files. The other end is stubd_stub/pinning.py.

Weights and other data are too large to keep. The instance pool checks them when it starts a stub.
"""

from __future__ import annotations

import asyncio
import os
from contextlib import suppress
from pathlib import Path

from stubd.config.fingerprint import Fingerprint, fingerprint, without_configs
from stubd.config.layout import is_version_name
from stubd_shm.messages import MOST_PINNED_BYTES

_MODULE_SUFFIXES = ".py", ".pyc", ".so"


class ModelFiles:
    def __init__(self, folder: Path, version_folder: Path) -> None:
        self._folder = folder
        self._version_folder = version_folder
        self._modules: dict[str, bytes] = {}  # by absolute path
        self._before: Fingerprint = {}  # as the load began
        self._marks: Fingerprint = {}  # as last checked
        self._models_own: set[str] = set()  # files that the model itself writes, such as a log

    async def begin_load(self) -> None:
        self._before = self._marks = await asyncio.to_thread(self._read_marks)

    async def end_load(self) -> None:
        """Pins the modules that nothing has imported yet. A load may have written some itself."""
        self._marks = marks = await asyncio.to_thread(self._read_marks)
        self._models_own = {path for path in marks if marks[path] != self._before.get(path)}
        unpinned = [path for path in self.module_paths() if path not in self._modules]
        if unpinned:
            self._modules = await asyncio.to_thread(_read_modules, unpinned) | self._modules

    def module_paths(self) -> list[str]:
        """The modules that a stub should ask for even if they are no longer on disk."""
        listed = (
            self._absolute(path)
            for path in self._marks
            if path.endswith(_MODULE_SUFFIXES) and "site-packages" not in path
        )
        return list({*listed, *self._modules})

    def pin(self, path: str, on_disk: bytes | None) -> bytes | None:
        """A stub is importing `path`. Returns the bytes to run instead of `on_disk`, if any."""
        if on_disk is not None and self._modules.setdefault(path, on_disk) == on_disk:
            return None
        return self._modules.get(path)

    async def edited_code(self) -> list[str]:
        """The pinned modules whose files differ now, relative to the model's folder."""
        pinned = dict(self._modules)
        on_disk = await asyncio.to_thread(_read_modules, list(pinned), limit=None)
        edited = (path for path in pinned if pinned[path] != on_disk.get(path))
        return sorted(os.path.relpath(path, self._folder) for path in edited)

    async def changed_data(self) -> tuple[list[str], list[str]]:
        """The other files that changed since the last call: those replaced, and those added.

        A file that was added after the load began may as well be the model's own output.
        """
        marks = await asyncio.to_thread(self._read_marks)
        before, self._marks = self._marks, marks
        changed = sorted(
            path
            for path in marks.keys() | before.keys()
            if marks.get(path) != before.get(path) and self._absolute(path) not in self._modules
        )
        self._models_own.update(path for path in changed if path not in self._before)
        replaced = [path for path in changed if path not in self._models_own]
        return replaced, [path for path in changed if path in self._models_own]

    async def is_out_of_date(self) -> bool:
        marks = await asyncio.to_thread(self._read_marks)
        changed = {path for path, _ in marks.items() ^ self._marks.items()} - self._models_own
        return bool(changed or await self.edited_code())

    def blame_model(self, paths: list[str]) -> None:
        self._models_own.update(paths)

    def _absolute(self, path: str) -> str:
        return os.path.normpath(self._folder / path)

    def _read_marks(self) -> Fingerprint:
        """Of the files alone, and without those of the model's other versions."""
        own = self._version_folder.name
        return {
            path: mark
            for path, mark in without_configs(fingerprint(self._folder)).items()
            if any(mark) and (not is_version_name(top := path.partition("/")[0]) or top == own)
        }


def _read_modules(paths: list[str], limit: int | None = MOST_PINNED_BYTES) -> dict[str, bytes]:
    """Source files first. What does not fit within `limit` bytes is left out."""
    modules, total = {}, 0
    for path in sorted(paths, key=lambda path: not path.endswith(".py")):
        with suppress(OSError):
            if limit is None or total + os.path.getsize(path) <= limit:
                modules[path] = Path(path).read_bytes()
                total += len(modules[path])
    return modules
