"""How a model's stubs are supervised: config parameters, each over a server-wide default."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from stubd.base.errors import ServingError
from stubd.base.schemas import ModelConfig
from stubd.base.settings import Settings

_MOST_THREADS = 1024  # OpenMP ends the process if it cannot start as many as it is asked for
_MOST_SCALED_INSTANCES = 1024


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
    shares_weights: bool  # `initialize` runs once, in a parent stub that forks the instances
    min_instances: int  # below 0, as many as `instance_group` has
    max_instances: int  # if 0, as many as `instance_group` has
    scale_down_seconds: float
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
            _switch(config, "SHARE_WEIGHTS"),
            int(number("MIN_INSTANCES", -1, whole=True)),
            int(number("MAX_INSTANCES", 0, whole=True)),
            number("SCALE_DOWN_SECONDS", 60),
            float(python.get("stub-timeout-seconds", 30)),
        )
        _check_instance_bounds(config, limits.min_instances, limits.max_instances)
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
    is_on = _switch(config, "ISOLATE_ERRORS")
    if is_on and config.HasField("sequence_batching"):
        raise ServingError(
            f"parameter ISOLATE_ERRORS of model '{config.name}' cannot go with sequence_batching: "
            "a request that ran twice would change its sequence's state twice. Catch the exception "
            "in execute() instead.",
            field=("parameters", "ISOLATE_ERRORS"),
        )
    return is_on


def _switch(config: ModelConfig, key: str) -> bool:
    text: str = config.parameters[key].string_value if key in config.parameters else "false"
    if text.lower() not in ("true", "false"):
        raise ServingError(
            f"parameter {key} of model '{config.name}' must be true or false, not {text!r}",
            field=("parameters", key),
        )
    return text.lower() == "true"


def _check_instance_bounds(config: ModelConfig, least: int, most: int) -> None:
    def refusal(key: str, problem: str) -> ServingError:
        message = f"parameter {key} of model '{config.name}' {problem}"
        return ServingError(message, field=("parameters", key))

    if 0 < most < least:
        raise refusal("MIN_INSTANCES", f"is {least}, but its MAX_INSTANCES is {most}")
    for key, count in ("MIN_INSTANCES", least), ("MAX_INSTANCES", most):
        if count > _MOST_SCALED_INSTANCES:
            raise refusal(key, f"may be at most {_MOST_SCALED_INSTANCES}, not {count}")
