"""This server's models and those of the upstream Triton, as one repository."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from stubd.base.errors import ServingError
from stubd.base.log import log
from stubd.config.overrides import Override
from stubd.ensembles.model import Ensemble
from stubd.inference.model import Model
from stubd.inference.status import UpstreamStatus
from stubd.repository.catalog import StillLoading
from stubd.repository.entry import Entry
from stubd.repository.repository import Repository
from stubd.stubs.supervisor import Supervisor
from stubd.upstream.connection import Upstream
from stubd.upstream.latest import LatestVersion
from stubd.upstream.model import UpstreamModel
from stubd.upstream.ownership import check_local_backends, is_left_to_triton
from stubd_shm.codes import Code


class JoinedRepository(Repository):
    """Local models come first: a local name never goes to Triton, even while it is unloaded."""

    def __init__(self, supervisor: Supervisor, add_layers: Callable[[Model], None]) -> None:
        super().__init__(supervisor, add_layers)
        check_local_backends(self._settings)
        self._upstream = Upstream(self._factory)
        self._left: dict[Path, list[str]] = {}  # the models left to Triton, by repository

    def models(self) -> Iterator[Model]:
        yield from super().models()
        for name, versions in self._upstream.models.items():
            if name not in self._entries:
                yield from versions.values()

    def find(self, name: str, version: str = "", namespace: str = "") -> Model:
        if name in self._entries:
            return super().find(name, version, namespace)
        upstream = self._upstream
        if versions := upstream.models.get(name):
            if not version:
                return upstream.latest[name]
            if version.isascii() and version.isdecimal() and len(version) < 20:
                with suppress(KeyError):
                    return versions[int(version)]
        if (
            not (upstream.is_fresh or upstream.problem or self.stopping)
            or not upstream.has_refreshed
        ):
            raise StillLoading(upstream.refresh_now())  # Triton may have just loaded it
        raise self._missing(name, version)

    def versions_of(self, model: Model) -> list[Model]:
        if isinstance(model, LatestVersion):
            model = model.newest
        if isinstance(model, UpstreamModel):
            return list(self._upstream.models.get(model.name, {model.version: model}).values())
        return super().versions_of(model)

    async def is_model_ready(self, name: str, version: str = "", namespace: str = "") -> bool:
        if name not in self._entries:
            with suppress(ServingError):
                await self.find_when_loaded(name, version)
        return await super().is_model_ready(name, version, namespace)

    async def is_ready(self) -> bool:
        if self._settings.strict_readiness:
            try:
                if not (await self._upstream.ask("ServerReady")).ready:
                    return False
            except ServingError:
                return False
        return await super().is_ready()

    def index(self, *, only_ready: bool = False) -> list[dict[str, Any]]:
        rows, upstream = super().index(only_ready=only_ready), self._upstream
        unlisted = self._names_left() - {row["name"] for row in upstream.rows}
        for row in *upstream.rows, *({"name": name} for name in unlisted):
            if upstream.problem is not None:
                row = row | {"state": "UNAVAILABLE", "reason": upstream.problem.message}
            if row["name"] not in self._entries and (not only_ready or row.get("state") == "READY"):
                rows.append(row)
        return sorted(rows, key=lambda row: row["name"])

    def upstream_status(self) -> UpstreamStatus:
        upstream = self._upstream
        problem = upstream.problem.message if upstream.problem else None
        unlisted = self._names_left() - {row["name"] for row in upstream.rows}
        rows = [*upstream.rows, *({"name": name} for name in sorted(unlisted))]
        known = self._entries.keys() | upstream.models.keys()
        absent = [row for row in rows if row["name"] not in known]
        return UpstreamStatus(upstream.endpoint.address, problem, absent)

    async def start(self) -> bool:
        self._upstream.start()
        loaded, _ = await asyncio.gather(super().start(), self._await_refresh())
        return loaded

    async def stop(self) -> None:
        await super().stop()
        await self._upstream.stop()

    async def load(self, name: str, override: Override) -> None:
        self._require_explicit_mode()
        self._scan()
        if override.files or name in self._entries:
            return await super().load(name, override)
        if override.config:
            # A config can name an environment to run, which --allow-model-upload would not guard.
            raise ServingError(f"model '{name}' is Triton's: send a config for it to Triton itself")
        await self._upstream.ask("RepositoryModelLoad", model_name=name)
        await self._await_change()
        return self.publish()

    async def unload(self, name: str, unload_dependents: bool = False) -> None:
        if name in self._entries:
            return await super().unload(name, unload_dependents)
        self._require_explicit_mode()
        parameters = {"unload_dependents": {"bool_param": unload_dependents}}
        await self._upstream.ask("RepositoryModelUnload", model_name=name, parameters=parameters)
        return await self._await_change()

    def _list_models(self, repository: Path) -> dict[str, Path]:
        folders = super()._list_models(repository)
        left = [name for name in folders if is_left_to_triton(folders[name], self._settings)]
        self._left[repository] = left
        return {name: folder for name, folder in folders.items() if name not in left}

    def _steps_of(self, ensemble: Ensemble) -> Iterator[Entry]:
        for step in ensemble.steps:
            yield from self._nearest_entries(step.model, ensemble.namespace)

    def _link(self, ensemble: Ensemble) -> None:
        """An ensemble loads without Triton's steps, and is ready whenever they are."""
        try:
            super()._link(ensemble)
        except ServingError as error:
            steps = {step.model for step in ensemble.steps}
            if not steps - self._entries.keys() - self._upstream.models.keys():
                raise
            log.warning(f"{error.message} The ensemble is unavailable until Triton has the model.")

    async def _load_steps(self, owner: Entry, ensemble: Ensemble) -> None:
        if any(step.model not in self._entries for step in ensemble.steps):
            await self._await_refresh()
        await super()._load_steps(owner, ensemble)

    async def _await_refresh(self) -> None:
        await asyncio.shield(self._upstream.refresh_now())

    async def _await_change(self) -> None:
        await self._await_refresh()
        await self._await_refresh()  # the first may have begun before the change

    def _names_left(self) -> set[str]:
        return {name for names in self._left.values() for name in names}

    def _missing(self, name: str, version: str) -> ServingError:
        upstream = self._upstream
        is_known = name in self._names_left() or any(row["name"] == name for row in upstream.rows)
        if upstream.problem is not None and is_known:
            return ServingError(f"model '{name}': {upstream.problem.message}.", Code.UNAVAILABLE)
        if version and not version.isdecimal():
            return ServingError(f"invalid model version specified: {version!r} is not a number")
        if name in upstream.models:
            reason = f"version {version} is not found in the upstream Triton."
        elif is_known:
            reason = "has no available versions: the upstream Triton has not loaded it."
        elif upstream.problem is not None:
            reason = f"is not found here, and {upstream.problem.message}."
        else:
            return self._unknown(name)
        return ServingError(f"Request for unknown model: '{name}' {reason}", Code.NOT_FOUND)
