"""Which Python a model's stubs run in, and with which variables."""

from __future__ import annotations

import asyncio
import hashlib
import json
import os
import re
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from stubd.base.errors import ServingError
from stubd.base.packages import package_folder
from stubd.base.schemas import ModelConfig
from stubd.base.settings import Settings
from stubd.config.limits import Limits
from stubd.environments.activation import activate, isolated, prepend
from stubd.environments.archives import unpack
from stubd.environments.building import install
from stubd.environments.cache import EnvironmentCache
from stubd.environments.requirements import declaring_files
from stubd_shm.messages import THREAD_VARIABLES

# Ours go first on a stub's path, so that another release of stubd there cannot take their place.
# msgpack goes last: the environment's own is faster, but the pure-Python form runs anywhere.
_FIRST = ("c_python_backend_utils", "stubd_shm", "stubd_stub", "triton_python_backend_utils")
_LAST = ("msgpack",)

_MISSING_MODULE = re.compile(r"ModuleNotFoundError: No module named '(\w+)")
_EXTRAS = {"onnxruntime": "onnx", "torch": "pytorch", "tensorflow": "tensorflow"}


@dataclass(frozen=True)
class Environment:
    python: str
    variables: dict[str, str]
    advice: str  # on how to get a package that is missing
    packages: str | None = None  # a folder for the end of the path, if this is not our Python
    # Each stub sets these itself, so that the models of all backends can share one template.
    backend_variables: dict[str, str] = field(default_factory=dict)

    def with_advice(self, failure: str) -> str:
        """A load's error message, with advice added if a package was missing."""
        missing = _MISSING_MODULE.search(failure)
        if missing is None:
            return failure
        advice = self.advice
        if self.packages is None and missing[1] in _EXTRAS:
            advice += f" For the server's own Python: pip install 'stubd[{_EXTRAS[missing[1]]}]'"
        return f"{failure}. {advice}"


class Environments:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._cache = EnvironmentCache(settings.environment_cache)

    async def prepare(
        self, config: ModelConfig, model_folder: Path, version_folder: Path, code: Path
    ) -> Environment:
        given = self._settings.backend_config
        variables = {
            "STUB_BACKEND": config.backend,
            "STUB_BACKEND_CONFIG": json.dumps(given.get("", {}) | given.get(config.backend, {})),
        }
        environment = await self._choose(config, model_folder, version_folder, code)
        return replace(environment, backend_variables=variables)

    def own(self) -> Environment:
        """The server's own Python, in which a model runs unless it asks for another."""
        unbuffered = {"PYTHONUNBUFFERED": "1"}  # or prints would wait in a buffer
        return Environment(sys.executable, os.environ | unbuffered, "")

    async def _choose(
        self, config: ModelConfig, model_folder: Path, version_folder: Path, code: Path
    ) -> Environment:
        variables = self.own().variables
        if Limits.of(config, self._settings).threads:  # the model's config beats the server's
            variables = {name: variables[name] for name in variables.keys() - THREAD_VARIABLES}
        if "EXECUTION_ENV_PATH" in config.parameters:
            try:
                return await self._named(config, model_folder, isolated(variables))
            except ServingError as error:
                error.field = "parameters", "EXECUTION_ENV_PATH"
                raise
        files = await asyncio.to_thread(declaring_files, code, version_folder, model_folder)
        names = " or ".join(file.name for file in files)
        if files and self._settings.install_requirements:
            variables = isolated(variables)
            root = await install(config.name, files, self._cache, variables)
            subject = f"the environment built for model '{config.name}'"
            return await self._enter(root, variables, subject, f"Add its package to {names}.")
        advice = (
            f"To install what the model's {names} lists, start the server with "
            "--install-requirements."
            if files
            else "Install its package, or list it in a requirements.txt in the model's folder and "
            "start the server with --install-requirements."
        )
        return Environment(sys.executable, variables, advice)

    def close(self) -> None:
        self._cache.close()

    async def _named(
        self, config: ModelConfig, model_folder: Path, variables: dict[str, str]
    ) -> Environment:
        written = config.parameters["EXECUTION_ENV_PATH"].string_value
        path = Path(written.replace("$$TRITON_MODEL_DIRECTORY", str(model_folder))).absolute()
        subject = f"EXECUTION_ENV_PATH of model '{config.name}' ({path})"
        root = await unpack(path, self._cache, variables) if os.path.isfile(path) else path
        if not os.path.exists(root / "bin" / "python"):
            problem = "has no working bin/python" if os.path.exists(path) else "does not exist"
            raise ServingError(
                f"{subject} {problem}. It must be a venv, a conda environment or a conda-pack "
                "archive. For a path in the model's folder, start with $$TRITON_MODEL_DIRECTORY/."
            )
        return await self._enter(root, variables, subject, f"Install its package in {subject}.")

    async def _enter(
        self, root: Path, variables: dict[str, str], subject: str, advice: str
    ) -> Environment:
        variables = await activate(root, variables, subject)
        prepend(variables, "PYTHONPATH", await self._links_to(_FIRST))
        last = await self._links_to(_LAST)
        return Environment(str(root / "bin" / "python"), variables, advice, str(last))

    async def _links_to(self, packages: tuple[str, ...]) -> Path:
        """A folder with just these of the server's packages."""
        targets = [package_folder(name) for name in packages]

        async def link(folder: Path, _inherited_fds: list[int]) -> None:
            for target in targets:
                (folder / target.name).symlink_to(target)

        digest = hashlib.sha256(ascii(targets).encode()).hexdigest()
        return await self._cache.get(f"packages-{digest[:24]}", link)
