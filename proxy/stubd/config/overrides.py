"""Checks and stores what a load request may bring: a config, and the model's files."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from stubd.base.errors import ServingError
from stubd.base.schemas import ModelConfig
from stubd.base.settings import Settings
from stubd_shm.codes import Code

FILE_PREFIX = "file:"


@dataclass(frozen=True)
class Override:
    config: str = ""  # as JSON
    files: Mapping[str, bytes] = field(default_factory=dict)  # by "file:<version>/<path>"


class Upload:
    """Uploaded files, in an owner-only folder that is removed along with this object."""

    def __init__(self, name: str, override: Override, settings: Settings) -> None:
        _require_uploads(settings, "Uploading model files")
        if not override.config:
            raise ServingError(
                "File override requires model configuration to be provided in the 'config' "
                "parameter"
            )
        self._temporary = tempfile.TemporaryDirectory(prefix="stubd-upload-")
        self.folder = Path(self._temporary.name, name)
        for key, content in override.files.items():
            inside = PurePosixPath(key.removeprefix(FILE_PREFIX))
            if not key.startswith(FILE_PREFIX) or inside.is_absolute() or ".." in inside.parts:
                self.remove()
                raise ServingError(f"{key!r} is not 'file:' and a path inside the model's folder")
            try:
                (self.folder / inside).parent.mkdir(parents=True, exist_ok=True)
                (self.folder / inside).write_bytes(content)
            except (OSError, ValueError) as error:
                self.remove()
                reason = getattr(error, "strerror", error)
                raise ServingError(f"cannot store {key!r}: {reason}") from None

    def remove(self) -> None:
        self._temporary.cleanup()


def check_model_name(name: str) -> None:
    if not name or name.startswith(".") or "/" in name or not name.isprintable():
        raise ServingError(f"{name!r} is not a model name: that is the name of one folder")


def check_interpreter(
    override: ModelConfig, on_disk: ModelConfig | None, settings: Settings
) -> None:
    """Refuses an override that changes EXECUTION_ENV_PATH, which could run any program."""
    key = "EXECUTION_ENV_PATH"
    if key in override.parameters and (
        on_disk is None or override.parameters[key] != on_disk.parameters.get(key)
    ):
        _require_uploads(settings, f"Setting {key} in a load request")


def _require_uploads(settings: Settings, action: str) -> None:
    if not settings.allow_model_upload:
        raise ServingError(
            f"{action} runs code of the client's choice, and is off. Start the server with "
            "--allow-model-upload=true to allow it.",
            Code.FORBIDDEN,
        )
