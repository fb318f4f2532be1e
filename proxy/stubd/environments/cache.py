"""The folder in which environments are kept, each named after what it was made from.

NAME/        built in place, since an environment holds its own absolute path
NAME/.done   written last: without it, the folder is what an interrupted build left
NAME.lock    locked by whoever builds, in this server or another
"""

from __future__ import annotations

import asyncio
import fcntl
import os
import shutil
import subprocess
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path

from stubd.base.errors import ServingError
from stubd.base.log import log
from stubd_shm.codes import Code

# Takes the empty folder, and descriptors that each program that writes there must inherit.
Builder = Callable[[Path, list[int]], Awaitable[None]]

_DONE = ".done"
_SECONDS_BETWEEN_TRIES = 0.1


class EnvironmentCache:
    def __init__(self, chosen: Path | None) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._root = (chosen or Path(home, "stubd", "environments")).absolute()
        self._is_chosen = chosen is not None
        self.temporary: _TemporaryRoot | None = None

    async def get(self, name: str, build: Builder, needs: str = _DONE) -> Path:
        """The folder `name`, built first unless it is complete and the path `needs` is in it."""

        def is_complete(folder: Path) -> bool:
            return os.path.exists(folder / _DONE) and os.path.exists(folder / needs)

        if is_complete(self._root / name):  # which may be in a read-only image
            return self._root / name
        try:
            folder = self._writable_root() / name
            with open(f"{folder}.lock", "w") as lock:
                await _acquire(lock.fileno(), folder)
                if not is_complete(folder):
                    await self._build(folder, build, lock.fileno())
        except OSError as error:
            raise ServingError(
                f"cannot keep an environment: {error}. Name a writable folder with "
                "--environment-cache.",
                Code.INTERNAL,
            ) from None
        return folder

    def close(self) -> None:
        if self.temporary is not None:
            self.temporary.remove()

    async def _build(self, folder: Path, build: Builder, lock: int) -> None:
        if folder.exists():
            (folder / _DONE).unlink(missing_ok=True)
            await asyncio.to_thread(shutil.rmtree, folder)
        folder.mkdir()
        try:
            await build(folder, [lock, self.temporary.lifeline] if self.temporary else [lock])
        except Exception:
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
            raise
        (folder / _DONE).unlink(missing_ok=True)  # an archive may have brought a link of that name
        (folder / _DONE).touch()

    def _writable_root(self) -> Path:
        if self.temporary is None:
            try:
                self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=self._root).close()
                return self._root
            except OSError as error:
                if self._is_chosen:
                    raise
                self.temporary = _TemporaryRoot()
                log.warning(
                    f"cannot write to {self._root} ({error.strerror}), so environments last only "
                    "as long as this server. To keep them, set --environment-cache."
                )
        return self.temporary.folder


class _TemporaryRoot:
    """A temporary folder that a shell removes once its pipe closes, as it does on a SIGKILL too."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="stubd-environments-"))
        self._remover = subprocess.Popen(
            ["sh", "-c", 'trap "" INT TERM; read -r _; rm -rf -- "$0"', self.folder],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        assert self._remover.stdin is not None
        self.lifeline = self._remover.stdin.fileno()

    def remove(self) -> None:
        self._remover.communicate(b"\n")


async def _acquire(lock: int, folder: Path) -> None:
    """Takes the lock by polling, since a thread that blocks in flock cannot be cancelled."""
    waited = 0
    while True:
        try:
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            waited += 1
            if waited == 5:
                log.info(f"waiting for another build of {folder}")
            await asyncio.sleep(_SECONDS_BETWEEN_TRIES)
