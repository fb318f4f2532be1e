"""Which folders of a repository are models, and which folders of a model are its versions."""

import glob
import os
import re
from pathlib import Path

from stubd.base.errors import ServingError
from stubd.base.schemas import ModelConfig
from stubd_shm.codes import Code

_VERSION = re.compile(r"0|[1-9][0-9]{0,17}")  # no leading zero, and fits an int64
_NOT_MODELS = ("__pycache__", "lost+found")  # the second is at the root of every ext4 volume


def list_models(repository: Path) -> dict[str, Path]:
    """Return the folder of each model, in the order of their names."""
    return {
        folder.name: folder
        for folder in _subfolders(repository, "the model repository")
        if is_model_name(folder.name)
    }


def is_model_name(name: str) -> bool:
    return not name.startswith(".") and name not in _NOT_MODELS


def is_version_name(name: str) -> bool:
    return bool(_VERSION.fullmatch(name))


def module_file(folder: Path, filename: str) -> Path | None:
    """`filename` in the folder, or else what Python could import under the same name.

    For `model.py` that may be `model.pyc`, `model.cpython-311-x86_64-linux-gnu.so` or `model/`.
    """
    if os.path.isfile(folder / filename):
        return folder / filename
    if os.path.isabs(filename) or not filename.endswith(".py"):
        return None
    stem = glob.escape(filename.removesuffix(".py"))
    patterns = f"{stem}/__init__.*", f"{stem}.*.so", f"{stem}.so", f"{stem}.pyc"
    return next((path for pattern in patterns for path in sorted(folder.glob(pattern))), None)


def version_folders(folder: Path) -> dict[int, Path]:
    """Return all the version folders of a model, lowest first."""
    found = _subfolders(folder, "the model folder")
    return dict(sorted((int(path.name), path) for path in found if is_version_name(path.name)))


def select_versions(folder: Path, config: ModelConfig) -> dict[int, Path]:
    """Return the versions to serve, lowest first, each with the folder that holds its code."""
    present = version_folders(folder)
    filename = config.default_model_filename or "model.py"
    if not present and (
        config.HasField("ensemble_scheduling")
        or (folder / filename).exists()
        or module_file(folder, filename)
    ):
        present = {1: folder}

    policy = config.version_policy
    if policy.HasField("specific"):
        chosen = [version for version in present if version in policy.specific.versions]
    elif policy.HasField("latest"):
        chosen = list(present)[::-1][: policy.latest.num_versions]
    elif policy.HasField("all") or config.HasField("version_policy"):
        chosen = list(present)  # Triton takes an empty policy for `all`
    else:
        chosen = list(present)[-1:]

    if not chosen:
        advice = (
            f"Its version_policy selects none of the versions in {folder}: {list(present)}."
            if present
            else f"Create {folder / filename} or {folder / '1' / filename}."
        )
        raise ServingError(
            "at least one version must be available under the version policy of "
            f"model '{folder.name}'. {advice}"
        )
    return {version: present[version] for version in sorted(chosen)}


def _subfolders(parent: Path, role: str) -> list[Path]:
    try:
        return sorted(path for path in parent.iterdir() if os.path.isdir(path))
    except OSError as error:
        raise ServingError(
            f"cannot read {role} {parent}: {error.strerror}", Code.INTERNAL
        ) from None
