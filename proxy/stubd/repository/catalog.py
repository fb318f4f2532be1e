"""All the models of a server: which there are, which are loaded, and which one a request names."""

from __future__ import annotations

import asyncio
import difflib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from stubd.base.errors import ServingError
from stubd.config.layout import list_models
from stubd.ensembles.model import Ensemble
from stubd.inference.model import Model
from stubd.inference.statistics import Statistics
from stubd.inference.status import UpstreamStatus
from stubd.repository.entry import Entry
from stubd.repository.factory import ModelFactory
from stubd.repository.index import index_rows
from stubd.stubs.supervisor import Supervisor
from stubd_shm.codes import Code


class StillLoading(Exception):
    """The model that was asked for is being loaded, or is loaded on demand."""

    def __init__(self, loaded: asyncio.Future[Any]) -> None:
        super().__init__()
        self._loaded = loaded

    def demand(self) -> asyncio.Future[Any]:
        """Returns what to wait for before looking again. Call it in this turn of the loop."""
        return self._loaded


class Catalog:
    def __init__(self, supervisor: Supervisor, add_layers: Callable[[Model], None]) -> None:
        self._factory = ModelFactory(supervisor, add_layers, self.publish)
        self._settings = supervisor.settings
        self._entries: dict[str, list[Entry]] = {}  # by name; several only with namespacing
        # What `find` gives, by name and version. It stays empty where there are namespaces.
        self.serving: dict[tuple[str, str], Model] = {}
        self._first_loads: dict[str, asyncio.Future[None]] = {}  # by name; requests wait for these
        self._loads: dict[asyncio.Task[None], Entry] = {}
        self.started = self.stopping = False
        self.on_published: Callable[[], None] = lambda: None  # for the front ends

    @property
    def entries(self) -> list[Entry]:
        return [entry for name in sorted(self._entries) for entry in self._entries[name]]

    def models(self) -> Iterator[Model]:
        return (model for entry in self.entries for model in entry.models.values())

    def find(self, name: str, version: str = "", namespace: str = "") -> Model:
        """The loaded model that a request names. One in the caller's `namespace` comes first."""
        self._check_version(version)
        entries = [entry for entry in self._nearest_entries(name, namespace) if entry.models]
        if not entries and name in self._first_loads:
            raise StillLoading(self._first_loads[name])
        if not entries:
            raise self._unknown(name)
        if len(entries) > 1:
            raise self._ambiguous(name, len(entries))
        models = entries[0].models
        if version and int(version) not in models:
            raise ServingError(
                f"Request for unknown model: '{name}' version {version} is not found. "
                f"The versions that are loaded are {list(models)}.",
                Code.NOT_FOUND,
            )
        return models[int(version) if version else max(models)]

    async def find_when_loaded(self, name: str, version: str = "", namespace: str = "") -> Model:
        while True:
            try:
                return self.find(name, version, namespace)
            except StillLoading as loading:
                await asyncio.wait([loading.demand()])

    def versions_of(self, model: Model) -> list[Model]:
        entry = next(
            each for each in self._entries[model.name] if each.namespace == model.namespace
        )
        return list(entry.models.values())

    def kept_statistics(self, name: str) -> dict[int, Statistics] | None:
        """By version, for a model that is unloaded until its next request. None for any other."""
        return None

    async def is_model_ready(self, name: str, version: str = "", namespace: str = "") -> bool:
        try:
            return not self.stopping and await self.find(name, version, namespace).is_ready()
        except (ServingError, StillLoading):
            return False

    async def is_ready(self) -> bool:
        if not self.started or self.stopping:
            return False
        if not self._settings.strict_readiness:
            return True
        if any(e.error and not e.models and self._must_be_loaded(e) for e in self.entries):
            return False
        return all(await asyncio.gather(*(model.is_ready() for model in self.models())))

    def index(self, *, only_ready: bool = False) -> list[dict[str, Any]]:
        self._scan()
        rows = [row for entry in self.entries for row in index_rows(entry)]
        return [row for row in rows if not only_ready or row.get("state") == "READY"]

    def upstream_status(self) -> UpstreamStatus | None:
        return None

    def publish(self) -> None:
        """Makes a change of the loaded models visible, to clients and to ensembles."""
        self.on_published()
        self.serving = {}
        for entry in () if self._settings.model_namespacing else self.entries:
            for model in entry.models.values():  # lowest version first
                self.serving[entry.name, ""] = self.serving[entry.name, model.version_text] = model
        ensembles = [model for model in self.models() if isinstance(model, Ensemble)]
        for _ in ensembles:  # a change takes a round to pass each level of nesting
            before = [ensemble.info.revision for ensemble in ensembles]
            for ensemble in ensembles:
                with suppress(ServingError):  # it remembers why, and is not ready
                    ensemble.link()
            if before == [ensemble.info.revision for ensemble in ensembles]:
                break

    def _scan(self) -> None:
        found: dict[tuple[str, str], Path] = {}
        for repository in self._settings.model_repository:
            namespace = str(repository) if self._settings.model_namespacing else ""
            for name, folder in self._list_models(repository.absolute()).items():
                if found.setdefault((name, namespace), folder) != folder:
                    raise ServingError(
                        f"model '{name}' is not unique across all model repositories: it is in "
                        f"{found[name, namespace].parent} and {folder.parent}. Rename one, or "
                        "pass --model-namespacing=true."
                    )
        for entry in self.entries:
            entry.folder = found.pop((entry.name, entry.namespace), None)
            if not (entry.folder or entry.models or entry.leaving or entry in self._loads.values()):
                self._entries[entry.name].remove(entry)
        self._entries = {name: entries for name, entries in self._entries.items() if entries}
        for (name, namespace), folder in found.items():
            self._entries.setdefault(name, []).append(Entry(self._factory, name, namespace, folder))

    def _nearest_entries(self, name: str, namespace: str) -> list[Entry]:
        """The model of this name in `namespace`, even if it is not loaded, or else all others."""
        entries = [each for each in self._entries.get(name, ()) if each.folder or each.models]
        return [each for each in entries if each.namespace == namespace] or entries

    def _list_models(self, repository: Path) -> dict[str, Path]:
        return list_models(repository)

    def all_models(self) -> list[Model]:
        return [*self.models(), *(model for entry in self.entries for model in entry.leaving)]

    def _must_be_loaded(self, entry: Entry) -> bool:
        """Whether the server is not ready while this model has failed to load."""
        return True

    @staticmethod
    def _check_version(version: str) -> None:
        if version and not (version.isascii() and version.isdecimal() and len(version) < 20):
            raise ServingError(f"invalid model version specified: {version!r} is not a number")

    @staticmethod
    def _ambiguous(name: str, count: int) -> ServingError:
        return ServingError(
            f"There are {count} identifiers of model '{name}' in global map, model "
            "namespace must be provided to resolve ambiguity."
        )

    def _unknown(self, name: str) -> ServingError:
        entries = self._entries.get(name)
        if not entries:
            reason = f"is not found.{self._nearest(name)}"
        elif any(entry.error for entry in entries):
            reason = "has no available versions: it failed to load. The repository index says why."
        else:
            reason = "has no available versions: it is not loaded."
        return ServingError(f"Request for unknown model: '{name}' {reason}", Code.NOT_FOUND)

    def _nearest(self, name: str) -> str:
        if self._settings.http_restricted_api or self._settings.grpc_restricted_protocol:
            return ""  # the names may be a secret
        near = difflib.get_close_matches(name[:200], self._entries, n=1)
        return f" Did you mean '{near[0]}'?" if near else ""
