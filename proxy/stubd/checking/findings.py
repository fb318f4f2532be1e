"""The faults that `stubd check` reports, each with its file and line."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from stubd.base.errors import FieldPath, FileError, ServingError
from stubd.base.schemas import ModelConfig
from stubd.config.backends import read_effective_config
from stubd.config.faults import line_of
from stubd.config.reading import config_path, read_text

Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Finding:
    model: str
    file: str
    line: int | None
    severity: Severity
    message: str


def finding_at(
    folder: Path, file: Path, line: int | None, message: str, severity: Severity = "error"
) -> Finding:
    """A finding whose path is relative where that is short, as editors and CI tools expect."""
    relative = os.path.relpath(file)
    shown = str(file) if relative.startswith(os.pardir) else relative
    return Finding(folder.name, shown, line or None, severity, message)


class ConfigFile:
    """A model's config file, which turns the field that an error names into a line."""

    def __init__(self, folder: Path, config_name: str, gpu_count: int) -> None:
        self.folder = folder
        self.path = config_path(folder, config_name)
        self.text = ""
        self.config: ModelConfig | None = None  # the effective config, if the file parses
        with suppress(ServingError):  # the load reports what cannot be read
            self.text = read_text(self.path)
        with suppress(ServingError):
            self.config = read_effective_config(folder, config_name, gpu_count)

    def at(self, field: FieldPath, message: str, severity: Severity = "error") -> Finding:
        """A finding at a field of the config, or with no field at the model's folder."""
        if not (field and self.text and self.config):
            return finding_at(self.folder, self.folder, None, message, severity)
        line = line_of(self.text, field)
        if not line and field == ("backend",):  # a platform implies the backend
            line = line_of(self.text, ("platform",))
        return finding_at(self.folder, self.path, line, message, severity)

    def place(self, error: ServingError, severity: Severity = "error") -> Finding:
        """A finding at the file or the field that an error names."""
        if isinstance(error, FileError):
            file = self.folder.parent / error.file
            return finding_at(self.folder, file, error.line, error.reason, severity)
        return self.at(error.field, error.message, severity)
