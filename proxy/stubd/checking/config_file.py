"""A model's config file, and the line of it that a message is about."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

from stubd.base.errors import FieldPath, ServingError
from stubd.base.schemas import ModelConfig
from stubd.checking.findings import Finding, Severity, finding_at, finding_in
from stubd.config.backends import read_effective_config
from stubd.config.faults import line_of
from stubd.config.reading import config_path, read_text


class ConfigFile:
    def __init__(self, folder: Path, config_name: str, gpu_count: int) -> None:
        self.folder = folder
        self.path = config_path(folder, config_name)
        self.text = ""
        self.config: ModelConfig | None = None  # as it is written, with defaults, if it parses
        with suppress(ServingError):  # the load reports what cannot be read
            self.text = read_text(self.path)
        with suppress(ServingError):
            self.config = read_effective_config(folder, config_name, gpu_count)

    def at(self, where: FieldPath, message: str, severity: Severity = "error") -> Finding:
        return finding_at(self.folder, self.path, self._line_of(where), message, severity)

    def place(self, message: str) -> Finding:
        """For a load's error: at the place that it starts with, or at the field that it names."""
        line = self._line_of_key_in(message) or self._line_of(self._field_named_in(message))
        return finding_in(self.folder, message, self.path if line else self.folder, line)

    def _field_named_in(self, message: str) -> FieldPath:
        if steps := re.findall(r"step (\d+) \(model", message):
            return "ensemble_scheduling", "step", int(steps[-1])  # of two, the reader
        for index, output in enumerate(self.config.output if self.config else ()):
            if f"ensemble output '{output.name}' is not written" in message:
                return "output", index
        if "needs the backend" in message:
            return ("backend",) if self._line_of(("backend",)) else ("platform",)
        return ()

    def _line_of_key_in(self, message: str) -> int | None:
        """Of the parameter that a message is about. A path cannot lead into a map."""
        if found := re.search(r"^parameter ([\w.-]+)|(EXECUTION_ENV_PATH)", message):
            entry = rf"""(?m)^[^#\n]*\bkey\s*:\s*["']{re.escape(found[1] or found[2])}["']"""
            if written := re.search(entry, self.text):
                return self.text.count("\n", 0, written.start()) + 1
        return None

    def _line_of(self, where: FieldPath) -> int | None:
        return line_of(self.text, where) if where and self.config else None
