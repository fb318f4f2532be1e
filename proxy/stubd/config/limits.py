"""How a model's stubs are supervised: config parameters, each over a server-wide default."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from stubd.base.errors import ServingError
from stubd.base.schemas import ModelConfig
from stubd.base.settings import Settings

_MOST_THREADS = 1024  # OpenMP ends the process if it cannot start as many as it is asked for


@dataclass(frozen=True)
class Limits:
    """The limits on one model's stubs. 0 turns a limit off."""

    execute_seconds: float
    initialize_seconds: float
    memory_bytes: int
    requests: int
    spares: int
    concurrent_executes: int
    threads: int  # for each instance; 0 leaves it to the thread budget
    stall_seconds: float  # of one `execute`; below 0, the model's usual time decides
    batches_by_size: bool | None  # None leaves it to what the batcher learns
    isolates_errors: bool  # the requests of a batch that raised run again, each alone
    grace_seconds: float  # for a stub that is stopped or does not answer its health flag

    @classmethod
    def of(cls, config: ModelConfig, settings: Settings) -> Limits:
        def number(key: str, default: float, *, whole: bool = False) -> float:
            if key not in config.parameters:
                return default
            text = config.parameters[key].string_value
            try:
                value = int(text) if whole else float(text)
            except ValueError:
                value = -1
            if not 0 <= value < math.inf:
                raise ServingError(
                    f"parameter {key} of model '{config.name}' must be a "
                    f"{'whole ' if whole else ''}number, 0 or more, not {text!r}",
                    field=("parameters", key),
                )
            return value

        python = settings.backend_config.get("python", {})
        limits = cls(
            number("EXECUTE_TIMEOUT_SECONDS", settings.execute_timeout_seconds),
            number("INITIALIZE_TIMEOUT_SECONDS", settings.initialize_timeout_seconds),
            int(number("MAX_MEMORY_MB", settings.max_memory_mb) * (1 << 20)),
            int(number("MAX_REQUESTS", settings.max_requests, whole=True)),
            int(number("SPARE_INSTANCES", 0, whole=True)),
            int(number("MAX_CONCURRENT_EXECUTES", 1, whole=True)) or 1,
            int(min(number("THREADS_PER_INSTANCE", 0, whole=True), _MOST_THREADS)),
            number("STALL_SECONDS", 0 if settings.debug else -1),
            _batches_by_size(config),
            _isolates_errors(config),
            float(python.get("stub-timeout-seconds", 30)),
        )
        if settings.debug:  # for every model, since any may be waiting for the one that is paused
            return replace(limits, execute_seconds=0, initialize_seconds=0, grace_seconds=0)
        return limits


def _batches_by_size(config: ModelConfig) -> bool | None:
    if "BATCH_BY_SIZE" not in config.parameters:
        return None
    text: str = config.parameters["BATCH_BY_SIZE"].string_value
    choices = {"auto": None, "true": True, "false": False}
    if text.lower() not in choices:
        raise ServingError(
            f"parameter BATCH_BY_SIZE of model '{config.name}' must be auto, true or false, not "
            f"{text!r}",
            field=("parameters", "BATCH_BY_SIZE"),
        )
    return choices[text.lower()]


def _isolates_errors(config: ModelConfig) -> bool:
    if "ISOLATE_ERRORS" not in config.parameters:
        return False
    subject = f"parameter ISOLATE_ERRORS of model '{config.name}'"
    field = "parameters", "ISOLATE_ERRORS"
    text: str = config.parameters["ISOLATE_ERRORS"].string_value
    if text.lower() not in ("true", "false"):
        raise ServingError(f"{subject} must be true or false, not {text!r}", field=field)
    if text.lower() == "true" and config.HasField("sequence_batching"):
        raise ServingError(
            f"{subject} cannot go with sequence_batching: a request that ran twice would change "
            "its sequence's state twice. Catch the exception in execute() instead.",
            field=field,
        )
    return text.lower() == "true"
