"""The local copy of one cloud repository."""

from __future__ import annotations

import asyncio
import shutil
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import monotonic

from stubd.base.errors import ServingError
from stubd.base.log import log
from stubd.base.tasks import all_or_nothing
from stubd.config.layout import is_model_name
from stubd.repository.cloud.bucket import Bucket, Objects
from stubd_shm.codes import Code

_DOWNLOADS_AT_ONCE = 8
_TRIES = 3


class Mirror:
    """Each listed model has a folder, which is empty until the model is fetched."""

    def __init__(self, bucket: Bucket, folder: Path) -> None:
        self.folder = folder
        self.listed: dict[str, Objects] = {}  # by model
        self.problem = ""  # why the last listing failed, if it did
        self._bucket = bucket
        self._copied: dict[str, Objects] = {}  # by model
        self._has_listed = self._waits_for_uploads = False
        self._seen: dict[str, tuple[Objects, float]] = {}  # by model: its last listing, since when
        self._awaited: dict[str, list[str]] = {}  # by model: its unfinished uploads
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._workers = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE, "stubd-cloud")
        self._listing = asyncio.Lock()
        folder.mkdir()

    async def list_models(self, *, keep_copies: bool, quiet_seconds: float | None) -> None:
        """With `keep_copies`, a model that left the bucket keeps its files: it may be loaded.

        With `quiet_seconds`, a change is listed only once the model has stayed so for that long.
        """
        self._waits_for_uploads = quiet_seconds is not None
        try:
            async with self._listing:
                objects = await asyncio.wrap_future(self._workers.submit(self._bucket.objects))
                listed = await self._settled(_by_model(objects), quiet_seconds)
        except ServingError as error:
            if not self._has_listed:
                raise
            if not self.problem:
                log.error(f"{error.message}. The models that are loaded go on serving.")
            self.problem = error.message
            return
        if not objects and not self._has_listed:  # a store cannot tell this from a mistyped path
            raise ServingError(f"the model repository {self._bucket.url} is empty or not there")
        self._has_listed, self.problem = True, ""
        for name in self.listed.keys() - listed.keys():
            if not (keep_copies and name in self._copied):
                self._copied.pop(name, None)
                shutil.rmtree(self.folder / name, ignore_errors=True)
        for name in list(listed):
            try:
                (self.folder / name).mkdir(exist_ok=True)
            except OSError as error:
                log.warning(f"skipping {self._bucket.url}/{name}: {error.strerror}")
                del listed[name]
        self.listed = listed

    async def fetch(self, name: str) -> None:
        """Brings a model's folder to what was listed. If that fails, the folder is as it was."""
        if self.problem:
            raise ServingError(self.problem, Code.UNAVAILABLE)
        async with self._locks[name]:
            for _ in range(_TRIES):
                if name not in self.listed:
                    raise ServingError(f"it has gone from {self._bucket.url}", Code.NOT_FOUND)
                if self._copied.get(name, {}) == self.listed[name] or await self._copy(name):
                    return
        raise ServingError(f"{self._bucket.url}/{name} keeps changing", Code.UNAVAILABLE)

    def close(self) -> None:
        self._bucket.given_up.set()
        self._workers.shutdown(wait=False, cancel_futures=True)

    async def _settled(
        self, listed: dict[str, Objects], quiet_seconds: float | None
    ) -> dict[str, Objects]:
        """A model that is still being uploaded stays as it was copied, or is left out if new."""
        now, before = monotonic(), self._seen
        self._seen = {
            name: before[name] if name in before and before[name][0] == objects else (objects, now)
            for name, objects in listed.items()
        }
        for name, (objects, since) in self._seen.items():
            if quiet_seconds is None or objects == self._copied.get(name):
                continue
            if now - since < quiet_seconds or await self._has_unfinished_uploads(name):
                del listed[name]
                if name in self._copied:
                    listed[name] = self._copied[name]
        return listed

    async def _has_unfinished_uploads(self, name: str) -> bool:
        job = self._workers.submit(self._bucket.unfinished_uploads, name)
        before, self._awaited[name] = self._awaited.get(name), await asyncio.wrap_future(job)
        if (keys := self._awaited[name]) and keys != before:
            log.info(f"model '{name}' waits for the upload of {', '.join(keys)} to end")
        return bool(keys)

    async def _copy(self, name: str) -> bool:
        """Returns False, and installs nothing, if the model changed in the bucket meanwhile."""
        bucket, wanted, had = self._bucket, self.listed[name], self._copied.get(name, {})
        changed = {path: new for path, new in wanted.items() if new and new != had.get(path)}
        if changed:
            size = sum(stamp.size for stamp in changed.values())
            log.info(f"copying {len(changed)} files ({size} bytes) of {bucket.url}/{name}")

        async def download(path: str, target: Path) -> None:
            job = self._workers.submit(
                bucket.download, f"{name}/{path}", changed[path].size, target
            )
            await asyncio.wrap_future(job)

        with tempfile.TemporaryDirectory(dir=self.folder.parent, ignore_cleanup_errors=True) as at:
            staged = {path: Path(at, str(number)) for number, path in enumerate(changed)}
            try:
                await all_or_nothing(*(download(path, target) for path, target in staged.items()))
            except ServingError:
                if await self._has_changed(name, wanted):
                    return False
                raise
            if await self._has_changed(name, wanted):
                return False
            self._install(name, wanted, staged)
        return True

    async def _has_changed(self, name: str, before: Objects) -> bool:
        now = await asyncio.wrap_future(self._workers.submit(self._bucket.objects, name))
        if not self._waits_for_uploads:
            self.listed[name] = now
        elif now != before:  # the change counts once a later listing finds the model quiet
            self.listed[name] = self._copied.get(name, {})
        return now != before

    def _install(self, name: str, wanted: Objects, staged: dict[str, Path]) -> None:
        """Renames the staged files into place, in one turn of the loop. Unchanged files stay."""
        folder, had = self.folder / name, self._copied.pop(name, {})
        try:
            for path in sorted(had, reverse=True):
                if had[path] is None and wanted.get(path, True) is not None:
                    shutil.rmtree(folder / path, ignore_errors=True)
                elif had[path] is not None and wanted.get(path) is None:
                    (folder / path).unlink(missing_ok=True)
            for path in sorted(wanted):
                if wanted[path] is None:
                    (folder / path).mkdir(parents=True, exist_ok=True)
                elif path in staged:
                    staged[path].replace(folder / path)
        except OSError as error:
            shutil.rmtree(folder, ignore_errors=True)  # a part of a model must never load
            folder.mkdir(exist_ok=True)
            problem = f"cannot store {self._bucket.url}/{name}/{path}: {error.strerror}"
            raise ServingError(problem, Code.INTERNAL) from None
        self._copied[name] = wanted


def _by_model(objects: Objects) -> dict[str, Objects]:
    models: dict[str, Objects] = {}
    for path, stamp in objects.items():
        name, _, inside = path.partition("/")
        if inside and is_model_name(name):
            models.setdefault(name, {})[inside] = stamp
    return models
