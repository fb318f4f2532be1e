"""Building the environment that a model's requirements describe, with uv."""

from __future__ import annotations

import asyncio
import hashlib
import os
import platform
import sys
from pathlib import Path

from uv import find_uv_bin

from stubd.base.errors import ServingError
from stubd.base.log import about, log
from stubd.environments.activation import OLDEST_NUMPY, OLDEST_PYTHON
from stubd.environments.cache import EnvironmentCache
from stubd.environments.programs import run
from stubd.environments.requirements import read_requirements

# A stub can do with msgpack's pure-Python form, but is faster with one built for its Python.
_FOR_THE_STUB = (f"numpy>={OLDEST_NUMPY}", "msgpack>=1")


async def install(
    model: str, files: list[Path], cache: EnvironmentCache, variables: dict[str, str]
) -> Path:
    try:
        requirements = await asyncio.to_thread(read_requirements, files)
    except OSError as error:
        raise ServingError(f"cannot read the requirements of model '{model}': {error}") from None
    sources = " and ".join(map(str, files))

    async def build(folder: Path, inherited_fds: list[int]) -> None:
        scratch = folder.with_name("tmp")  # uv leaves lock files behind, and more if it is killed
        scratch.mkdir(exist_ok=True)
        own = variables | {"NO_COLOR": "1", "TMPDIR": str(scratch)}
        # Of the Pythons on the path that fit, uv takes the first: let that be the server's.
        own["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
        if cache.temporary is not None:  # uv's own folders are in the same read-only home
            own.setdefault("UV_CACHE_DIR", str(cache.temporary.folder / "uv"))
            own.setdefault("UV_PYTHON_INSTALL_DIR", str(cache.temporary.folder / "pythons"))

        async def uv(*arguments: str | Path) -> None:
            await run(
                [find_uv_bin(), *arguments],
                f"cannot build the environment of model '{model}' from {sources}",
                variables=own,
                folder=files[0].parent,  # where relative paths in a list start
                inherited_fds=inherited_fds,
                on_line=lambda line: log.info(line, extra=about(model)),
            )

        log.info(f"building the environment of model '{model}' from {sources}")
        wanted = requirements.python and f"{requirements.python.strip()},>={OLDEST_PYTHON}"
        await uv("venv", "--quiet", "--no-project", f"--python={wanted or sys.executable}", folder)
        await uv(
            *("pip", "install", f"--python={folder}", *_FOR_THE_STUB),
            *(f"--requirements={file}" for file in files),
            # uv would reuse its build of a local project whose code, but not metadata, changed.
            *(["--refresh"] if requirements.has_local_folders else []),
        )
        if await asyncio.to_thread(read_requirements, files) != requirements:
            raise ServingError(f"{sources} changed while its environment was being built")

    interpreter = requirements.python or (sys.base_prefix, platform.python_version())
    recipe = ascii([requirements.digest, interpreter, platform.machine(), _FOR_THE_STUB])
    name = f"requirements-{hashlib.sha256(recipe.encode()).hexdigest()[:24]}"
    return await cache.get(name, build, needs="bin/python")
