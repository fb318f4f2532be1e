"""One repository in an object store. These calls block, so they belong on a worker thread."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from stubd.base.errors import ServingError
from stubd.base.log import log
from stubd.repository.cloud.urls import MANAGED_IDENTITY, locate
from stubd_shm.codes import Code

_CHUNK_BYTES = 16 << 20
_LONGEST_UPDATE = timedelta(hours=1)  # from the start of one file's upload to that of another
# What the stores call the facts that change with an object's content.
_MARKS = ("ETag", "LastModified", "generation", "etag", "last_modified", "mtime")


class Stamp(NamedTuple):  # changes when the object's content does
    size: int
    marks: str


Objects = dict[str, Stamp | None]  # by path; None for a folder


class Bucket:
    def __init__(self, url: str) -> None:
        self._location = locate(url)
        self.url = url.rstrip("/")
        self.given_up = threading.Event()
        self._store: Any = None  # until a listing has shown which way to sign in works
        self._refused: set[str] = set()
        self._has_warned = False

    def objects(self, model: str = "") -> Objects:
        """Lists the repository, or one model. No path that it returns can lead out of a folder."""
        root = f"{self._location.path}/{model}".rstrip("/")
        with self._explained(f"list {self.url}/{model}"):
            found = self._first_listing(root) if self._store is None else _list(self._store, root)
        objects: Objects = {}
        for key, about in found.items():
            if not key.startswith(f"{root}/") or not (path := key[len(root) + 1 :]):
                continue
            parts = path.removesuffix("/").split("/")
            if "\0" in path or not {"", ".", ".."}.isdisjoint(parts):
                self._refuse(key)
            elif path.endswith("/") or about["type"] == "directory":
                objects[path.removesuffix("/")] = None
            else:
                objects[path] = Stamp(about["size"], str([about.get(each) for each in _MARKS]))
        for path in list(objects):
            for parent in map(str, PurePosixPath(path).parents[:-1]):
                stamp = objects.get(parent)
                if not (stamp and stamp.size):  # some tools mark a folder with an empty object
                    objects[parent] = None
        return objects

    def unfinished_uploads(self, model: str) -> list[str]:
        """The keys of a model's large files that are still on their way. Only S3 lists those.

        An abandoned upload stays listed for ever, so one counts only if it is newer than the
        object that it would replace, and began at about the time of the model's newest object.
        """
        if self._location.protocol != "s3":
            return []
        root = f"{self._location.path}/{model}"
        bucket, _, prefix = root.partition("/")
        try:
            listing = self._store.call_s3(
                "list_multipart_uploads", Bucket=bucket, Prefix=f"{prefix}/"
            )
        except Exception as error:  # it needs a permission of its own, and some stores lack it
            if not self._has_warned:
                self._has_warned = True
                log.warning(f"cannot wait for large uploads to {self.url}: {error}")
            return []
        if not (uploads := listing.get("Uploads")):
            return []
        with self._explained(f"list {self.url}/{model}"):
            found = _list(self._store, root)
        times = {key: time for key, about in found.items() if (time := about.get("LastModified"))}
        return [
            upload["Key"]
            for upload in uploads
            if (began := upload["Initiated"]) >= times.get(f"{bucket}/{upload['Key']}", began)
            and began > max(times.values(), default=began) - _LONGEST_UPDATE
        ]

    def download(self, path: str, size: int, target: Path) -> None:
        with self._explained(f"copy {self.url}/{path}"), target.open("wb") as copy:
            if size:
                with self._store.open(f"{self._location.path}/{path}", cache_type="none") as source:
                    while not self.given_up.is_set() and (chunk := source.read(_CHUNK_BYTES)):
                        copy.write(chunk)
            if copy.tell() != size:
                raise OSError(f"got {copy.tell()} of its {size} bytes")

    def _first_listing(self, root: str) -> Any:
        """Tries each way to sign in. With no credentials, a bucket may still be open to us."""
        failures = []
        for options in self._location.options, self._location.fallback:
            if options is None:
                continue
            try:
                store = self._connect(dict(options))
                # Azure answers a caller without access with an empty listing.
                if found := _list(store, root):
                    self._store = store
                    return found
            except ServingError:
                raise
            except Exception as error:
                way = "as a public bucket, " if options.get("anon") else ""
                failures.append(f"{way}{type(error).__name__}: {error}")
        if failures:
            raise ServingError(f"cannot list {self.url}/: {'; '.join(failures)}", Code.UNAVAILABLE)
        return {}

    def _connect(self, options: dict[str, Any]) -> Any:
        protocol, extra = self._location.protocol, self._location.extra
        try:
            import fsspec

            if MANAGED_IDENTITY in options:
                identity = import_module("azure.identity.aio").ManagedIdentityCredential
                options["credential"] = identity(client_id=options.pop(MANAGED_IDENTITY))
            return fsspec.filesystem(protocol, skip_instance_cache=True, **options)
        except ImportError as error:
            cause = error.__cause__ or error
            raise ServingError(f"{self.url} needs stubd's '{extra}' extra: {cause}") from None

    def _refuse(self, key: str) -> None:
        if key not in self._refused:
            self._refused.add(key)
            log.warning(f"skipping the object {key!r}: its key is not a plain relative path")

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except ServingError:
            raise
        except Exception as error:  # each store's library has its own errors
            message = f"cannot {action}: {type(error).__name__}: {error}"
            raise ServingError(message, Code.UNAVAILABLE) from None


def _list(store: Any, root: str) -> Any:
    store.invalidate_cache()
    return store.find(root, detail=True)
