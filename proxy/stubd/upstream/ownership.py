"""Which models of a shared repository are this server's, and which are Triton's."""

from __future__ import annotations

from pathlib import Path

from stubd.base.errors import ServingError
from stubd.base.log import log
from stubd.base.settings import Settings
from stubd.config.backends import BUILT_IN, has_backend, read_effective_config


def check_local_backends(settings: Settings) -> None:
    for name in settings.local_backend:
        if name not in BUILT_IN:
            log.warning(
                f"--local-backend={name} is not one of {', '.join(BUILT_IN)}, the backends that "
                "both servers can run. Its models are not left to Triton, even if stubd lacks it."
            )


def steps_of(folder: Path, settings: Settings) -> set[str]:
    """Returns the names of an ensemble's steps, or nothing for any other model."""
    try:
        config = read_effective_config(folder, settings.model_config_name)
    except ServingError:
        return set()
    return {step.model_name for step in config.ensemble_scheduling.step}


def is_left_to_triton(folder: Path, settings: Settings) -> bool:
    try:
        config = read_effective_config(folder, settings.model_config_name)
    except ServingError:
        return False  # so that its load fails, and says why
    if config.HasField("ensemble_scheduling") or config.backend in settings.local_backend:
        return False
    return config.backend in BUILT_IN or not has_backend(config, settings)
