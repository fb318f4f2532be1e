"""Which models of a shared repository are this server's, and which are Triton's."""

from __future__ import annotations

from pathlib import Path

from stubd.base.errors import ServingError
from stubd.base.log import log
from stubd.base.schemas import config_pb
from stubd.base.settings import Settings
from stubd.config.backends import BUILT_IN, backend_of, has_backend
from stubd.config.reading import read_config


def check_local_backends(settings: Settings) -> None:
    for name in settings.local_backend:
        if name not in BUILT_IN:
            log.warning(
                f"--local-backend={name} is not one of {', '.join(BUILT_IN)}, the backends that "
                "both servers can run. Its models are not left to Triton, even if stubd lacks it."
            )


def steps_of(folder: Path, settings: Settings) -> set[str]:
    """The models that an ensemble runs. Any other model has none."""
    try:
        written = read_config(folder, settings.model_config_name) or config_pb.ModelConfig()
    except ServingError:
        return set()
    return {step.model_name for step in written.ensemble_scheduling.step}


def is_left_to_triton(folder: Path, settings: Settings) -> bool:
    try:
        written = read_config(folder, settings.model_config_name) or config_pb.ModelConfig()
        backend = backend_of(written, folder)
    except ServingError:
        return False  # so that its load fails, and says why
    if written.HasField("ensemble_scheduling") or backend in settings.local_backend:
        return False
    return backend in BUILT_IN or not has_backend(written, folder, settings)
