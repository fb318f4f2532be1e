"""What a built-in backend reads from a model's config, and what it leaves unread."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stubd_stub.api.control import get_model_dir
from stubd_stub.api.errors import TritonModelException

Config = dict[str, Any]
_BOOLEANS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}
_APPLIED_BY_THE_SERVER = (
    "BATCH_BY_SIZE",
    "EXECUTE_TIMEOUT_SECONDS",
    "EXECUTION_ENV_PATH",
    "FORCE_CPU_ONLY_INPUT_TENSORS",
    "INITIALIZE_TIMEOUT_SECONDS",
    "ISOLATE_ERRORS",
    "MAX_CONCURRENT_EXECUTES",
    "MAX_INSTANCES",
    "MAX_MEMORY_MB",
    "MAX_REQUESTS",
    "MIN_INSTANCES",
    "SCALE_DOWN_SECONDS",
    "SHARE_WEIGHTS",
    "SPARE_INSTANCES",
    "STALL_SECONDS",
    "THREADS_PER_INSTANCE",
)
_ON_BY_DEFAULT = "input_pinned_memory", "output_pinned_memory"  # so no sign that a user wants them


def model_file(config: Config) -> Path:
    path = Path(get_model_dir(), config["default_model_filename"])
    if not path.exists():
        raise TritonModelException(
            f"unable to find '{path}' for model '{config['name']}'. If the file has another name, "
            "set default_model_filename."
        )
    return path


def as_switch(name: str, value: str) -> bool:
    if value.lower() not in _BOOLEANS:
        raise TritonModelException(f"parameter '{name}' must be true or false, not '{value}'")
    return _BOOLEANS[value.lower()]


class BackendOptions:
    """A model's parameters and `optimization`. Reading an option counts as applying it."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self._read = {f"parameter {name}" for name in _APPLIED_BY_THE_SERVER}
        self._read.add("--backend-config default-max-batch-size")
        self._accelerators = {
            f"{field} {each['name']}": each["parameters"]
            for field, listed in config["optimization"].get("execution_accelerators", {}).items()
            for each in listed
        }

    def text(self, name: str, default: str = "") -> str:
        self._read.add(f"parameter {name}")
        return str(self.config["parameters"].get(name, {}).get("string_value", default))

    def switch(self, name: str, default: bool) -> bool:
        return as_switch(name, self.text(name, str(default)))

    def thread_count(self, *names: str) -> int:
        """The first of these parameters above 0, or else 0, for the thread budget to decide."""
        for name in names:
            value = self.text(name, "0")
            if not value.isdecimal():
                raise TritonModelException(
                    f"parameter '{name}' must be a whole number, not '{value}'"
                )
            if int(value):
                return int(value)
        return 0

    def graph_level(self) -> int:
        self._read.add("optimization.graph.level")
        return int(self.config["optimization"].get("graph", {}).get("level", 0))

    def graph_batch_sizes(self) -> list[int] | None:
        """None unless CUDA graphs are asked for; then the batch sizes of `graph_spec`, if any."""
        self._read.add("optimization.cuda.graphs")
        cuda = self.config["optimization"].get("cuda", {})
        if not cuda.get("graphs"):
            return None
        specs = cuda.get("graph_spec", [])
        if not any(each.get("input") or each.get("graph_lower_bound") for each in specs):
            self._read.add("optimization.cuda.graph_spec")
        return [each["batch_size"] for each in specs if each.get("batch_size")]

    def accelerator(self, kind: str, name: str, keys: list[str]) -> dict[str, str] | None:
        """Returns an accelerator's parameters among `keys`, or None if the config lacks it."""
        label = f"{kind}_execution_accelerator {name}"
        self._read |= {label, *(f"{key} of {label}" for key in keys)}
        if label not in self._accelerators:
            return None
        return {key: value for key, value in self._accelerators[label].items() if key in keys}

    def unread(self) -> list[str]:
        given = [f"parameter {name}" for name in self.config["parameters"]]
        for field, value in self.config["optimization"].items():
            if field not in (*_ON_BY_DEFAULT, "execution_accelerators"):
                given += _fields_that_are_set(f"optimization.{field}", value)
        for label, parameters in self._accelerators.items():
            given += label, *(f"{key} of {label}" for key in parameters)
        given += (f"--backend-config {key}" for key in backend_config())
        return [each for each in given if each not in self._read]


def backend_config() -> dict[str, str]:
    settings: dict[str, str] = json.loads(os.environ.get("STUB_BACKEND_CONFIG", "{}"))
    return settings


def _fields_that_are_set(path: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for field, inner in value.items():
            yield from _fields_that_are_set(f"{path}.{field}", inner)
    elif value and value not in ("0", "PRIORITY_DEFAULT"):
        yield path
