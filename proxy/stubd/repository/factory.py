"""Makes a model of the kind that its config asks for. A new kind of local model is added here."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from stubd.base.schemas import ModelConfig
from stubd.config.backends import find_code
from stubd.config.checks import check_config
from stubd.ensembles.model import Ensemble
from stubd.inference.model import Model
from stubd.instances.stub_model import StubModel
from stubd.stubs.supervisor import Supervisor

LoadSteps = Callable[[Ensemble], Awaitable[None]]


@dataclass(frozen=True)
class ModelFactory:
    supervisor: Supervisor
    add_layers: Callable[[Model], None]  # the cache, metrics and tracing
    on_revised: Callable[[], None]  # a loaded model's answers may have changed

    def make(
        self, folder: Path, namespace: str, version: int, version_folder: Path, config: ModelConfig
    ) -> Model:
        supervisor, settings = self.supervisor, self.supervisor.settings
        identity = folder.name, version, folder, namespace
        if config.HasField("ensemble_scheduling"):
            check_config(config, folder, settings.model_config_name)
            buffer_bytes = settings.stream_buffer_bytes
            return Ensemble(*identity, config, supervisor.gateway, supervisor.memory, buffer_bytes)
        code = find_code(config, version_folder, settings)
        model = StubModel(*identity, version_folder, code, supervisor)
        model.on_revised = self.on_revised
        return model

    async def start(
        self, model: Model, config: ModelConfig, first_import: asyncio.Lock, load_steps: LoadSteps
    ) -> None:
        began = time.monotonic()
        if isinstance(model, StubModel):
            await model.load(config, first_import)
        elif isinstance(model, Ensemble):
            await load_steps(model)
        model.load_seconds = time.monotonic() - began
