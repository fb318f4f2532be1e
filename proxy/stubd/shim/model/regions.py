"""Shared memory between a shim and stubd."""

from __future__ import annotations

import fcntl
import glob
import mmap
import os
import secrets
import zlib
from typing import Any
from urllib.parse import quote

from .connection import Connection, Endpoint, Failure

REGION_PREFIX = "/dev/shm/stubd-shim-"


class NoRoom(Exception):
    pass


class SharingConnection(Connection):
    """Its requests use one region, which goes when it does: stubd may still be writing there."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self.region: Region | None = None
        self.was_refused = False  # a stubd that is started again may have other flags

    def make_room(self, size: int) -> Region:
        """Raises NoRoom, or a Failure if stubd takes no regions."""
        if self.region is None or self.region.size < size:
            self._delete_region()
            sweep(self)
            self.region = Region(size + size // 4, self.endpoint)
            try:
                path = f"/v2/systemsharedmemory/region/{self.region.name}/register"
                self.post(path, {"key": f"/{self.region.name}", "byte_size": self.region.size})
                self.read_head()
            except Failure:
                self.was_refused = True
                self._delete_region()
                sweep(self)
                raise
        return self.region

    def close(self) -> None:
        super().close()
        self._delete_region()

    def _delete_region(self) -> None:
        if self.region is not None:
            self.region.delete()
            self.region = None


class Region:
    """For one request's large inputs, and then for its large outputs."""

    def __init__(self, size: int, endpoint: Endpoint) -> None:
        path = prefix_for(endpoint) + secrets.token_hex(8)
        self.name, self.size = os.path.basename(path), size
        try:
            free = os.statvfs(os.path.dirname(path))
            if size > free.f_bavail * free.f_frsize // 2:  # Triton's Python backend needs it too
                raise OSError("/dev/shm has too little room")
            self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX)  # held for as long as it is in use
                os.posix_fallocate(self._descriptor, 0, size)  # a full /dev/shm would be a SIGBUS
                self.memory = memoryview(mmap.mmap(self._descriptor, size))
            except OSError:
                self.delete()
                raise
        except OSError as error:
            raise NoRoom(f"cannot make {size} bytes of shared memory: {error}") from None

    def at(self, offset: int, size: int) -> dict[str, Any]:
        return {
            "shared_memory_region": self.name,
            "shared_memory_offset": offset,
            "shared_memory_byte_size": size,
        }

    def delete(self) -> None:
        """Leaves the name for `sweep`, which tells stubd, but frees the memory now."""
        os.ftruncate(self._descriptor, 1)
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)  # the mapping shares the lock
        os.close(self._descriptor)


def prefix_for(endpoint: Endpoint) -> str:
    return f"{REGION_PREFIX}{zlib.crc32(endpoint.address.encode()):08x}-"


def sweep(connection: Connection) -> None:
    """Removes the regions that no shim has locked: deleted ones, and those of a dead Triton."""
    for path in glob.glob(REGION_PREFIX + "*"):
        try:
            with open(path, "r+b", opener=open_no_link) as file:
                if not os.fstat(file.fileno()).st_size:
                    continue  # it is about to be locked
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                if not path.startswith(prefix_for(connection.endpoint)):
                    file.truncate(1)  # another stubd's, whose own shims need the name to tell it
                    continue
                os.unlink(path)
        except OSError:
            continue
        name = quote(os.path.basename(path))
        connection.post(f"/v2/systemsharedmemory/region/{name}/unregister", {})
        connection.read_head()


def open_no_link(path: str, flags: int) -> int:
    """Anybody may put a link in /dev/shm, and its target must not be truncated."""
    return os.open(path, flags | os.O_NOFOLLOW)
