"""One model of a repository, with all its versions: loading, reloading and unloading it."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from stubd.base.errors import ServingError
from stubd.base.faults import as_serving_error
from stubd.base.log import log
from stubd.base.schemas import ModelConfig, config_pb
from stubd.base.tasks import all_or_nothing, spawn
from stubd.config.as_json import config_from_json
from stubd.config.backends import effective_config
from stubd.config.checks import check_name
from stubd.config.fingerprint import Fingerprint, fingerprint, without_configs
from stubd.config.layout import select_versions
from stubd.config.overrides import Override, Upload, check_interpreter
from stubd.config.reading import read_config
from stubd.inference.model import Model
from stubd.inference.statistics import Statistics
from stubd.instances.stub_model import StubModel
from stubd.repository.factory import LoadSteps, ModelFactory
from stubd.repository.own_writes import OwnWrites

UNLOADED = "unloaded"


class Entry:
    def __init__(
        self, factory: ModelFactory, name: str, namespace: str, folder: Path | None
    ) -> None:
        self.name = name
        self.namespace = namespace
        self.folder = folder  # None for a model that was only ever uploaded
        self.models: dict[int, Model] = {}  # serving, by version
        self.arriving: list[Model] = []  # still loading
        self.leaving: dict[Model, asyncio.Task[None]] = {}  # finishing what they had
        self.reasons: dict[int, str] = {}  # why each other version that was tried is not serving
        self.failure: ServingError | None = None  # of the last load
        self.is_loading = False
        self.was_requested = False  # rather than loaded only as a step of an ensemble
        self.is_overridden = False  # what serves came with a load request, not from its folder
        self.files: Fingerprint | None = None  # at the last load, whether it worked or not
        self.own_writes = OwnWrites()
        self.is_changing = False  # a poll found its folder in the middle of a copy
        self.steps: list[Entry] = []  # of an ensemble
        self.lacks_steps = False  # its last load failed because of them
        self.kept_statistics: dict[int, Statistics] = {}  # for the next load, by version
        self.lock = asyncio.Lock()
        self._factory = factory
        self._settings = factory.supervisor.settings
        self._loaded_from: tuple[Path, Fingerprint, ModelConfig] | None = None
        self._uploads: dict[Model, Upload] = {}

    @property
    def error(self) -> str | None:
        """Why the last load failed, if it did."""
        return self.failure.message if self.failure else None

    @property
    def stale_notice(self) -> str | None:
        """What to say of a version that goes on serving after a failed reload."""
        return self.error and f"the last load failed, so older code is serving: {self.error}"

    @property
    def is_cold(self) -> bool:
        """Whether the model is unloaded, and a request would load it."""
        is_on_demand = self._settings.model_control_mode == "on-demand"
        return is_on_demand and not (self.models or self.error or self.folder is None)

    def may_have_version(self, version: int) -> bool:
        """Whether a load now would serve this version. True if only a load can tell."""
        if self.folder is not None:
            with suppress(ServingError, OSError):  # a cloud model's files come with its load
                written = self._read_config(self.folder, Override())
                config = effective_config(written, self.folder, self._factory.supervisor.gpu_count)
                return version in select_versions(self.folder, config)
        return True

    def writes(self, path: str) -> bool:
        """Whether this path in the model's folder is one that the model itself writes."""
        pools = (each.pool for each in self.models.values() if isinstance(each, StubModel))
        return path.endswith(".log") or any(pool.files.was_written(path) for pool in pools)

    async def load(
        self, override: Override, fetch: Callable[[Path], Awaitable[None]], load_steps: LoadSteps
    ) -> None:
        """Loads or reloads every version. The old ones serve until all the new ones are ready."""
        settings = self._settings
        upload = Upload(self.name, override, settings) if override.files else None
        folder = upload.folder if upload else self.folder
        if folder is None:
            raise ServingError("its folder has gone from the model repository")
        self.is_loading, self.lacks_steps = True, False
        serving_steps = self.steps = self.steps if self.models else []
        versions: dict[int, Path] = {}
        try:
            await fetch(folder)
            self.files = files = await asyncio.to_thread(fingerprint, folder)
            written = self._read_config(folder, override)
            config = effective_config(written, folder, self._factory.supervisor.gpu_count)
            versions = select_versions(folder, config)
            if self._differs_only_in_instances(folder, files, config, override):
                for model in self.models.values():
                    assert isinstance(model, StubModel)
                    await model.rescale(written.instance_group)
            else:
                models = {
                    version: self._factory.make(
                        folder, self.namespace, version, version_folder, config
                    )
                    for version, version_folder in versions.items()
                }
                await self._start(list(models.values()), config, load_steps)
                self._uploads.update((model, upload) for model in models.values() if upload)
                self._replace(models)
            self._loaded_from, self.failure = (folder, files, config), None
            self.is_overridden = bool(override.config)
            self.reasons = {
                version: why for version, why in self.reasons.items() if why == UNLOADED
            }
            if not config.HasField("ensemble_scheduling"):
                self.steps = []
        except Exception as cause:
            is_files = isinstance(cause, OSError)  # the text names the file that is at fault
            error = ServingError(repr(cause)) if is_files else as_serving_error(cause)
            self.failure = copy.copy(error)  # without the traceback, which holds the new models
            if self.models:
                self.steps = serving_steps
            tried = versions.keys() - self.models.keys()
            self.reasons.update(dict.fromkeys(tried, error.message))
            if upload:
                upload.remove()
            raise error from None
        finally:
            self.is_loading, self.arriving = False, []

    def unload(self, *, keeps_statistics: bool = False) -> None:
        if keeps_statistics:
            self.kept_statistics = {number: each.statistics for number, each in self.models.items()}
        self._replace({})
        self.reasons = dict.fromkeys(self.reasons, UNLOADED)
        self.failure = self.files = self._loaded_from = None
        self.was_requested = False

    async def wait_until_stopped(self) -> None:
        if self.leaving:
            await asyncio.wait(self.leaving.values())

    def _read_config(self, folder: Path, override: Override) -> ModelConfig:
        settings = self._settings
        if override.config:
            written = config_from_json(override.config)
            if written.parameters:
                check_interpreter(
                    written, read_config(folder, settings.model_config_name), settings
                )
        else:
            written = read_config(folder, settings.model_config_name) or config_pb.ModelConfig()
        check_name(written, folder, settings.model_config_name)
        return written

    def _differs_only_in_instances(
        self, folder: Path, files: Fingerprint, config: ModelConfig, override: Override
    ) -> bool:
        """Whether a new config was given that leaves all but `instance_group` as it is.

        A load with nothing new at all restarts the instances, as on Triton.
        """
        if self._loaded_from is None or config.HasField("ensemble_scheduling"):
            return False
        old_folder, old_files, old_config = self._loaded_from
        if folder != old_folder or without_configs(files) != without_configs(old_files):
            return False
        is_given = bool(override.config) or files != old_files or config != old_config
        wanted = _without_instances(config)
        # A client may send back the config that the server gave it, which is the completed one.
        return is_given and all(
            wanted in (_without_instances(old_config), _without_instances(model.config))
            for model in self.models.values()
        )

    async def _start(self, models: list[Model], config: ModelConfig, load_steps: LoadSteps) -> None:
        self.arriving = models
        started: list[Model] = []
        first_import = asyncio.Lock()  # the versions share the model's folder

        async def start(model: Model) -> None:
            await self._factory.start(model, config, first_import, load_steps)
            started.append(model)
            self._factory.add_layers(model)

        try:
            await all_or_nothing(*map(start, models))
        except BaseException:
            await asyncio.gather(*(model.stop() for model in started))
            raise

    def _replace(self, models: dict[int, Model]) -> None:
        previous, self.models = self.models, models
        for version, old in previous.items():
            self.reasons[version] = UNLOADED
            if new := models.get(version):
                new.statistics = old.statistics
                new.predecessors = [*old.predecessors, old]
                new.inherited_sequences |= _sequences_of(old)
            self.leaving[old] = spawn(self._drain_and_stop(old, is_replaced=bool(models)))
        if previous and models:
            # A sequence that named no version began in the highest, and must finish there.
            models[max(models)].inherited_sequences |= _sequences_of(previous[max(previous)])
        for version, model in models.items():
            self.reasons.pop(version, None)
            model.statistics = self.kept_statistics.pop(version, model.statistics)
        for model in self.leaving:
            model.progress.notify()

    async def _drain_and_stop(self, model: Model, *, is_replaced: bool) -> None:
        # A reload drops nothing, however long it takes. An unload may be meant to free memory.
        await model.progress.until(
            lambda: not (is_replaced and self.models and (model.in_flight or model.sequence_ids()))
        )
        await model.drain(self._settings.exit_timeout_secs)
        for other in *self.models.values(), *self.leaving:
            owners = other.inherited_sequences.items()
            other.inherited_sequences = {key: each for key, each in owners if each is not model}
            other.predecessors = [each for each in other.predecessors if each is not model]
        await model.stop()
        del self.leaving[model]
        upload = self._uploads.pop(model, None)
        if upload is not None and upload not in self._uploads.values():
            upload.remove()
        log.info(f"stopped '{model.name}' version {model.version}")


def _without_instances(config: ModelConfig) -> ModelConfig:
    rest = config_pb.ModelConfig()
    rest.CopyFrom(config)
    rest.ClearField("instance_group")
    return rest


def _sequences_of(model: Model) -> dict[int | str, Model]:
    """The model that finishes each sequence whose requests came to this one."""
    return dict.fromkeys(model.sequence_ids(), model) | model.inherited_sequences
