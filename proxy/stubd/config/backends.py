"""Which backend a model needs, and the file that defines that backend's TritonPythonModel."""

from __future__ import annotations

import copy
import os
from importlib.metadata import entry_points
from pathlib import Path

from stubd.base.errors import ServingError
from stubd.base.packages import package_folder
from stubd.base.schemas import ModelConfig, config_pb
from stubd.base.settings import Settings
from stubd.config.defaults import BACKEND_BY_FILE, fill_defaults
from stubd.config.layout import module_file, version_folders
from stubd.config.reading import read_config
from stubd_shm.codes import Code

BUILT_IN = ("onnxruntime", "pytorch", "tensorflow")


def _infer_backend(written: ModelConfig, folder: Path) -> None:
    """Where a config names no backend, sets the one that the model's files show."""
    if written.backend or written.platform or written.HasField("ensemble_scheduling"):
        return
    if written.default_model_filename:
        suffix = os.path.splitext(written.default_model_filename)[1]
        written.backend = BACKEND_BY_FILE.get(f"model{suffix}", "")
        return
    for place in list(version_folders(folder).values())[::-1] or [folder]:
        if module_file(place, "model.py"):  # the other files may be its weights
            return
        for filename, backend in BACKEND_BY_FILE.items():
            if os.path.exists(place / filename):
                written.backend, written.default_model_filename = backend, filename
                return


def effective_config(written: ModelConfig, folder: Path, gpu_count: int = 0) -> ModelConfig:
    """A copy of a config as it was written, with its backend and every default filled in."""
    config = copy.deepcopy(written)
    _infer_backend(config, folder)
    fill_defaults(config, folder.name, gpu_count)
    return config


def read_effective_config(folder: Path, config_name: str, gpu_count: int = 0) -> ModelConfig:
    """The effective config of the model in `folder`, which need not have a config file."""
    written = read_config(folder, config_name) or config_pb.ModelConfig()
    return effective_config(written, folder, gpu_count)


def has_backend(config: ModelConfig, settings: Settings) -> bool:
    """Whether this server has code for an effective config's backend. None of it is imported."""
    return config.backend == "python" or _code_of(config.backend, config, settings) is not None


def find_code(config: ModelConfig, version_folder: Path, settings: Settings) -> Path:
    backend = str(config.backend or config.platform)
    if backend == "python":
        own = version_folder / str(config.default_model_filename)
        if (found := module_file(version_folder, config.default_model_filename)) is None:
            raise ServingError(f"Python model file not found in '{own}'")
        return found
    code = _code_of(backend, config, settings)
    if code is None:
        raise ServingError(
            f"model '{config.name}' needs the backend '{backend}', which is not built in "
            f"({', '.join(BUILT_IN)}), in --backend-directory or in an installed package. For one "
            "of Triton's native backends, run Triton too and name it with --upstream.",
            Code.UNSUPPORTED,
            field=("backend",),
        )
    return code


def _code_of(backend: str, config: ModelConfig, settings: Settings) -> Path | None:
    if settings.backend_directory is not None and "/" not in backend and backend != "..":
        code = settings.backend_directory.absolute() / backend / "model.py"
        if os.path.isfile(code):
            return code
    ours = package_folder("stubd_stub") / "backends"
    if backend in BUILT_IN:
        return ours / backend / "model.py"
    # Only a stub can see which backends are installed in a model's own environment.
    has_own_packages = "EXECUTION_ENV_PATH" in config.parameters
    if has_own_packages or entry_points(group="stubd.backends", name=backend):
        return ours / "installed" / "model.py"
    return None
