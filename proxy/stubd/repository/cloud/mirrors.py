"""All the cloud repositories of a server, and the temporary folders that hold their copies."""

from __future__ import annotations

import asyncio
import fcntl
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from stubd.base.errors import ServingError
from stubd.base.log import log
from stubd.base.settings import Settings
from stubd.memory.segments import is_abandoned
from stubd.repository.cloud.bucket import Bucket
from stubd.repository.cloud.mirror import Mirror

_PREFIX = "stubd-mirror-"
_FOLDER_VARIABLES = {
    "s3": "TRITON_AWS_MOUNT_DIRECTORY",
    "gs": "TRITON_GCS_MOUNT_DIRECTORY",
    "as": "TRITON_AZURE_MOUNT_DIRECTORY",
}


class Mirrors:
    def __init__(self, settings: Settings) -> None:
        """Adds a folder to `settings.model_repository` for each URL."""
        self._settings = settings
        self._mirrors: dict[Path, Mirror] = {}
        self._roots: dict[Path, tuple[Path, int]] = {}  # each with its lock, by its parent
        if buckets := list(map(Bucket, dict.fromkeys(settings.cloud_repository))):
            parents = [_parent_for(bucket.url) for bucket in buckets]
            self._roots = {parent: _make_root(parent) for parent in set(parents)}
            for number, (bucket, parent) in enumerate(zip(buckets, parents, strict=True)):
                folder = self._roots[parent][0] / str(number)
                self._mirrors[folder] = Mirror(bucket, folder)
            settings.model_repository = [*settings.model_repository, *self._mirrors]

    async def refresh(self, *, fetch_all: bool = False) -> None:
        """Lists every bucket. A model's files can wait for its load, unless they are compared."""
        keep_copies = self._settings.model_control_mode != "poll"
        # Nobody tells a poll that an upload is over.
        quiet_seconds = self._settings.repository_poll_secs if fetch_all else None
        for mirror in self._mirrors.values():
            await mirror.list_models(keep_copies=keep_copies, quiet_seconds=quiet_seconds)
            # A sidecar reads every config, to tell its own models from Triton's.
            if (fetch_all or self._settings.upstream) and not mirror.problem:
                await asyncio.gather(*(_try_fetch(mirror, name) for name in list(mirror.listed)))

    async def fetch(self, model_folder: Path) -> None:
        if mirror := self._mirrors.get(model_folder.parent):
            await mirror.fetch(model_folder.name)

    def close(self) -> None:
        for mirror in self._mirrors.values():
            mirror.close()
        for root, lock in self._roots.values():
            shutil.rmtree(root, ignore_errors=True)
            os.close(lock)


async def _try_fetch(mirror: Mirror, name: str) -> None:
    """Only logs a failure, so that other models go on. The model's load will try again."""
    try:
        await mirror.fetch(name)
    except ServingError as error:
        log.error(f"model '{name}': {error.message}")


def _parent_for(url: str) -> Path:
    variable = _FOLDER_VARIABLES[url.partition(":")[0]]
    folder = os.environ.get(variable) or tempfile.gettempdir()
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)):
        raise ServingError(f"{variable} ({folder}) must be a folder that this user can write to")
    return Path(folder)


def _make_root(parent: Path) -> tuple[Path, int]:
    """Makes and locks an owner-only folder. Unlocked folders, from killed servers, are deleted."""
    for stale in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            descriptor = os.open(stale, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                if os.fstat(descriptor).st_uid == os.geteuid() and is_abandoned(descriptor):
                    shutil.rmtree(stale)
            finally:
                os.close(descriptor)
    new = Path(tempfile.mkdtemp(dir=parent)).absolute()
    lock = os.open(new, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)  # before it has the name that others look for
    return new.rename(new.with_name(_PREFIX + new.name)), lock
