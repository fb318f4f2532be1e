"""Everything that a server does but inference, in plain values. A protocol only translates."""

from __future__ import annotations

import asyncio
import reprlib
from collections.abc import Awaitable, Callable
from typing import Any

from stubd.base.errors import ServingError, shutting_down
from stubd.base.tasks import unless
from stubd.base.version import __version__
from stubd.config.as_json import to_dict
from stubd.config.overrides import FILE_PREFIX, Override
from stubd.inference.gateway import ModelInfo
from stubd.metrics.collector import Collector
from stubd.protocols.regions.registry import Regions
from stubd.repository.repository import Repository
from stubd.stubs.supervisor import Supervisor
from stubd.tracing.tracer import Tracer
from stubd_shm.codes import Code

_EXTENSIONS = [
    "classification",
    "sequence",
    "model_repository",
    "model_repository(unload_dependents)",
    "schedule_policy",
    "model_configuration",
    "system_shared_memory",
    "cuda_shared_memory",
    "binary_tensor_data",
    "parameters",
    "statistics",
    "trace",
    "logging",
]
_LOG_SETTINGS = {
    "log_info": ("log_info", bool),
    "log_warning": ("log_warning", bool),
    "log_error": ("log_error", bool),
    "log_verbose_level": ("log_verbose", int),
    "log_format": ("log_format", str),
}


class Controls:
    """`Gateway.control` calls these methods by name."""

    def __init__(
        self,
        repository: Repository,
        supervisor: Supervisor,
        metrics: Collector,
        tracer: Tracer,
        regions: Regions,
    ) -> None:
        self.told_to_stop = asyncio.Event()
        self._repository = repository
        self._supervisor = supervisor
        self._settings = supervisor.settings
        self._metrics = metrics
        self._tracer = tracer
        self._regions = regions
        self.register_region = regions.register
        self.register_cuda_region = regions.register_cuda
        self.unregister_region = regions.unregister
        self.on_log_settings: Callable[[], Awaitable[None]] | None = None  # tells the front ends

    async def is_live(self) -> bool:
        """A front end asks this for a probe, so that the probe fails while the core is hung."""
        return True

    async def region_status(self, name: str, kind: str) -> list[dict[str, Any]]:
        return self._regions.status(name, kind)

    async def is_ready(self) -> bool:
        return await self._repository.is_ready()

    async def is_model_ready(self, name: str, version: str = "", namespace: str = "") -> bool:
        return await self._repository.is_model_ready(name, version, namespace)

    async def wait_for_model(self, name: str, version: str) -> ModelInfo:
        return (await self._repository.find_when_loaded(name, version)).info

    async def index(self, only_ready: bool = False) -> list[dict[str, Any]]:
        return self._repository.index(only_ready=only_ready)

    async def metrics(self) -> bytes:
        return self._metrics.scrape(self._repository.models())

    async def server_metadata(self) -> dict[str, Any]:
        return {"name": self._settings.id, "version": __version__, "extensions": _EXTENSIONS}

    async def model_metadata(self, name: str, version: str) -> dict[str, Any]:
        model = await self._repository.find_when_loaded(name, version)
        models = [model] if version else self._repository.versions_of(model)
        return {
            "name": name,
            "versions": [each.version_text for each in models],
            **model.metadata(),
        }

    async def model_config(self, name: str, version: str) -> dict[str, Any]:
        return to_dict((await self._repository.find_when_loaded(name, version)).config)

    async def statistics(self, name: str, version: str) -> dict[str, Any]:
        if (kept := self._repository.kept_statistics(name)) is not None:  # it stays unloaded
            rows = [{"name": name, "version": str(key), **kept[key].as_dict()} for key in kept]
            return {"model_stats": [row for row in rows if version in ("", row["version"])]}
        if not name:
            models = list(self._repository.models())
        else:
            try:
                model = await self._repository.find_when_loaded(name, version)
            except ServingError as error:
                raise ServingError(f"requested model '{name}' is not available: {error}") from None
            models = [model] if version else self._repository.versions_of(model)
        return {
            "model_stats": [
                {"name": each.name, "version": each.version_text, **await each.read_statistics()}
                for each in models
            ]
        }

    async def load_model(self, name: str, parameters: dict[str, Any]) -> None:
        files = {key: value for key, value in parameters.items() if key.startswith(FILE_PREFIX)}
        config = parameters.get("config", "")
        if strangers := parameters.keys() - files.keys() - {"config"}:
            raise ServingError(f"unrecognized load parameter(s) {sorted(strangers)}")
        if not isinstance(config, str) or not all(
            isinstance(each, bytes) for each in files.values()
        ):
            raise ServingError(
                "load parameter 'config' must be a string, and each file must be bytes"
            )
        # A server that is stopping waits for its requests, but has no use for another model.
        await unless(self.told_to_stop, self._repository.load(name, Override(config, files)))
        if self.told_to_stop.is_set():
            raise shutting_down()

    async def unload_model(self, name: str, parameters: dict[str, Any]) -> None:
        dependents = parameters.get("unload_dependents", False)
        if not isinstance(dependents, bool):
            raise ServingError("parameter 'unload_dependents' must be a boolean")
        await self._repository.unload(name, dependents)

    async def trace_settings(
        self, name: str, changes: dict[str, list[str]]
    ) -> dict[str, str | list[str]]:
        """Changes and returns the trace settings of one model, or with no name of the server."""
        if name:
            try:
                await self._repository.find_when_loaded(name, "")
            except ServingError as error:
                raise ServingError(f"Request for unknown model : {name}. {error}") from None
        return self._tracer.settings(name, changes)

    async def log_settings(self, changes: dict[str, Any]) -> dict[str, Any]:
        """Applies all of the changes or none, and gives every setting."""
        settings = self._settings
        changes = {key: value for key, value in changes.items() if value is not None}
        for key, value in changes.items():
            if key == "log_file":
                raise ServingError(
                    "log file location can not be updated through network protocol",
                    Code.UNSUPPORTED,
                )
            if key not in _LOG_SETTINGS:
                raise ServingError(f"unknown log setting '{key}'; there are {list(_LOG_SETTINGS)}")
            kind = _LOG_SETTINGS[key][1]
            if type(value) is not kind or (isinstance(value, int) and not 0 <= value < 1 << 32):
                raise ServingError(f"expect {kind.__name__} for '{key}', got {reprlib.repr(value)}")
            if key == "log_format" and value not in ("default", "ISO8601", "json"):
                raise ServingError(
                    f"invalid argument for log_format, got: {value}; use default, ISO8601 or json"
                )
        for key, value in changes.items():
            setattr(settings, _LOG_SETTINGS[key][0], value)
        if "log_verbose_level" in changes:
            for stub in self._supervisor.stubs:
                stub.set_verbose()
        if "log_format" in changes and self.on_log_settings is not None:
            await self.on_log_settings()
        current = {key: getattr(settings, field) for key, (field, _) in _LOG_SETTINGS.items()}
        return {"log_file": str(settings.log_file or ""), **current}
