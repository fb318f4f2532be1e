"""Finds the faults of a config that a load did not reach, or that it lets pass."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from stubd.base.errors import ServingError
from stubd.base.schemas import ModelConfig, config_pb
from stubd.base.settings import Settings
from stubd.checking.findings import ConfigFile, Finding
from stubd.config.backends import has_backend
from stubd.config.checks import config_faults
from stubd.config.defaults import is_ensemble
from stubd.config.limits import Limits
from stubd.config.parameters import misspelt_parameters
from stubd.config.placement import place_instances
from stubd_shm.plain import FUNCTIONS

_COMPLETING = re.compile(rf"auto_complete_config|def ({'|'.join(FUNCTIONS)})\(".encode())
# A fault at one of these may be gone once the model has completed its config.
_COMPLETABLE = (
    "batch_size",
    "data_type",
    "dims",
    "format",
    "max_batch_size",
    "preferred_batch_size",
    "reshape",
    "source_input",
)


def fault_findings(file: ConfigFile, code: Iterable[Path], settings: Settings) -> Iterator[Finding]:
    """Every fault in the config of a model that did not load. `code` is its Python files."""
    config = file.config
    if config is None or _is_for_triton(config, settings):
        return
    is_whole = (
        is_ensemble(config)
        or settings.disable_auto_complete_config
        or not _may_complete_itself(config, code)
    )
    for fault in config_faults(config, file.folder):
        if is_whole or fault.where[-1] not in _COMPLETABLE:
            yield file.at(fault.where, fault.message)
    for key, value in () if is_ensemble(config) else config.parameters.items():
        try:
            Limits.of(config_pb.ModelConfig(name=config.name, parameters={key: value}), settings)
        except ServingError as error:
            yield file.place(error)


def parameter_findings(file: ConfigFile, code: Iterable[Path]) -> Iterator[Finding]:
    for warning in misspelt_parameters(file.config, code) if file.config else ():
        yield file.at(warning.where, warning.message, "warning")


def gpu_findings(file: ConfigFile, settings: Settings) -> Iterator[Finding]:
    """The instance groups that need a GPU, on a machine that has none."""
    if file.config is None or _is_for_triton(file.config, settings):
        return
    for index, group in enumerate(file.config.instance_group):
        alone = config_pb.ModelConfig(name=file.folder.name, instance_group=[group])
        where = "instance_group", index, "kind"
        try:
            place_instances(alone, gpu_count=0, cpu_fallback=False)
        except ServingError as error:
            if settings.cpu_fallback:
                message = "there is no GPU, so --cpu-fallback runs this group on the CPU"
                yield file.at(where, message, "warning")
            else:
                yield file.at(where, error.message)


def _is_for_triton(config: ModelConfig, settings: Settings) -> bool:
    """Whether the model needs a backend of Triton's, which then judges its config."""
    return not is_ensemble(config) and not has_backend(config, settings)


def _may_complete_itself(config: ModelConfig, code: Iterable[Path]) -> bool:
    try:
        is_python = config.backend == "python"
        return not is_python or any(_COMPLETING.search(file.read_bytes()) for file in code)
    except OSError:
        return True
