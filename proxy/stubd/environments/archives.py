"""Unpacks environments that come as an archive, such as conda-pack makes."""

from __future__ import annotations

import asyncio
import hashlib
from functools import lru_cache
from pathlib import Path

from stubd.base.errors import ServingError, trying_to
from stubd.base.log import log
from stubd.environments.cache import EnvironmentCache
from stubd.environments.programs import run


def _stamp(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns


def file_digest(path: Path) -> str:
    return _remembered_digest(path, _stamp(path))


@lru_cache(256)  # gigabytes take seconds, which a reload should not pay again
def _remembered_digest(path: Path, _stamp: object) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


async def unpack(archive: Path, cache: EnvironmentCache, variables: dict[str, str]) -> Path:
    async def build(folder: Path, inherited_fds: list[int]) -> None:
        log.info(f"unpacking {archive} into {folder}")
        # tar refuses members that would land outside the folder, by ".." or through a link.
        await run(
            ["tar", "-xf", archive, "-C", folder, "--no-same-owner", "--no-same-permissions"],
            f"cannot unpack {archive}",
            inherited_fds=inherited_fds,
        )
        if await asyncio.to_thread(file_digest, archive) != digest:
            raise ServingError(f"{archive} changed while it was being unpacked")
        python, relocate = folder / "bin" / "python", folder / "bin" / "conda-unpack"
        if not python.exists():
            raise ServingError(
                f"{archive} has no working bin/python at its top level. Make it with conda-pack."
            )
        if relocate.exists():
            failure = f"conda-unpack failed in {archive}"
            await run([python, relocate], failure, variables=variables, inherited_fds=inherited_fds)

    with trying_to(f"read {archive}"):
        digest = await asyncio.to_thread(file_digest, archive)
    return await cache.get(f"archive-{digest[:24]}", build, needs="bin/python")
