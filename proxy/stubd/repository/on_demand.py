"""`--model-control-mode=on-demand`: a model is loaded for a request, and unloaded when unused.

An unload takes a model out of the catalog in the same turn of the loop that finds it idle. So a
request either reaches the model and keeps it loaded, or finds it gone and loads it again.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from stubd.base.errors import ServingError, shutting_down
from stubd.base.log import log
from stubd.base.settings import MIB
from stubd.base.tasks import spawn
from stubd.config.overrides import Override
from stubd.inference.model import Model
from stubd.inference.statistics import Statistics
from stubd.instances.stub_model import StubModel
from stubd.repository.catalog import StillLoading
from stubd.repository.entry import Entry
from stubd.repository.eviction import Resident, to_unload
from stubd.repository.repository import Repository
from stubd.stubs.supervisor import Supervisor
from stubd_shm.codes import Code

_FIRST_DELAY_SECONDS, _LONGEST_DELAY_SECONDS = 1.0, 60.0  # after a failed load
_REVIEW_SECONDS, _REVIEW_SECONDS_WHILE_LOADING = 1.0, 0.2
_SHORTEST_SECONDS = 0.05  # between reviews
_SECONDS_FOR_FIRST_REQUEST = 1.0  # which may have asked for the model's description first
_SECONDS_TO_MAKE_ROOM = 5.0
_PAUSE_IN_SCANS = 20  # so requests for unknown names take at most a twentieth of the loop's time


class _Cold(StillLoading):
    """The model is not loaded. Its load begins only if somebody is going to wait for it."""

    def __init__(self, begin_load: Callable[[], asyncio.Future[None]]) -> None:
        self._begin_load = begin_load

    def demand(self) -> asyncio.Future[Any]:
        return self._begin_load()


@dataclass
class _History:
    """What is remembered of a model from one load to the next. Times are monotonic seconds."""

    loads_under_way: int = 0
    loaded_at: float = 0.0
    memory_bytes: int = 0  # when it was last loaded
    delay_seconds: float = 0.0
    retry_at: float = 0.0


class OnDemandRepository(Repository):
    def __init__(self, supervisor: Supervisor, add_layers: Callable[[Model], None]) -> None:
        super().__init__(supervisor, add_layers)
        self._histories: dict[Entry, _History] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._next_scan = 0.0
        self._is_closed = False

    async def start(self) -> bool:
        all_loaded = await super().start()
        supervisor, self.started = self._factory.supervisor, False
        await supervisor.forkers.ready_for(supervisor.environments.own())  # for the first request
        self.started = True
        if self._settings.repository_poll_secs:
            self._poller = spawn(self._poll_forever())
        return all_loaded

    async def stop(self) -> None:
        self._is_closed = True
        if self._timer is not None:
            self._timer.cancel()
        await super().stop()

    async def poll(self) -> None:
        """Only learns which models there are. Each load reads the files as they are then."""
        await self._mirrors.refresh()
        self._scan()
        entries = set(self.entries)
        self._histories = {key: each for key, each in self._histories.items() if key in entries}

    # An unloaded model, as clients see it.

    def find(self, name: str, version: str = "", namespace: str = "") -> Model:
        entries = self._nearest_entries(name, namespace) or self._look_again(name, namespace)
        if len(entries) > 1:
            raise self._ambiguous(name, len(entries))
        if entries and not entries[0].models and name not in self._first_loads:
            self._check_version(version)
            self._require_may_load(entries[0])
            raise _Cold(partial(self._begin_load, entries[0]))
        return super().find(name, version, namespace)

    async def is_model_ready(self, name: str, version: str = "", namespace: str = "") -> bool:
        try:
            self.find(name, version, namespace)
        except ServingError:
            return False
        except StillLoading as loading:
            entries = self._nearest_entries(name, namespace)
            if entries and entries[0].error:
                loading.demand()  # a load balancer sends no request to a model that is not ready
            elif entries and not self.stopping:
                return not version or entries[0].may_have_version(int(version))
        return await super().is_model_ready(name, version, namespace)

    def kept_statistics(self, name: str) -> dict[int, Statistics] | None:
        entries = self._nearest_entries(name, "")
        return entries[0].kept_statistics if len(entries) == 1 and not entries[0].models else None

    def _must_be_loaded(self, entry: Entry) -> bool:
        return not {"*", entry.name}.isdisjoint(self._settings.load_model)

    def _look_again(self, name: str, namespace: str) -> list[Entry]:
        """The model may have been added since the last poll."""
        if (began := time.monotonic()) >= self._next_scan:
            with suppress(ServingError):  # the next poll reports it
                self._scan()
            self._next_scan = began + _PAUSE_IN_SCANS * (time.monotonic() - began)
        return self._nearest_entries(name, namespace)

    # Loading.

    def _takes_loads(self) -> bool:
        """A request that a stopping server is draining may still call a model that is unloaded."""
        return not self._is_closed

    def _require_may_load(self, entry: Entry) -> None:
        if self._is_closed:
            raise shutting_down()
        history = self._histories.get(entry)
        if history and entry.error and (seconds := history.retry_at - time.monotonic()) > 0:
            settings = self._settings
            restricted = settings.http_restricted_api | settings.grpc_restricted_protocol
            cause = "see the repository index" if "model-repository" in restricted else entry.error
            raise ServingError(
                f"model '{entry.name}' failed to load, and can be tried again in {seconds:.1f} s: "
                f"{cause}",
                Code.UNAVAILABLE,
            )

    def _begin_load(self, entry: Entry) -> asyncio.Future[None]:
        loaded = self._first_loads[entry.name] = self._loop.create_future()
        spawn(self._load_first(entry.name, [entry]))
        return loaded

    async def _load(
        self, entry: Entry, override: Override, *, requested: bool, if_changed: bool = False
    ) -> None:
        history = self._histories.setdefault(entry, _History())
        history.loads_under_way += 1
        try:
            if not entry.models:
                await self._make_room_for(entry)
            await super()._load(entry, override, requested=requested, if_changed=if_changed)
            history.loaded_at, history.delay_seconds = time.monotonic(), 0.0
        except ServingError:
            doubled = max(2 * history.delay_seconds, _FIRST_DELAY_SECONDS)
            history.delay_seconds = min(doubled, _LONGEST_DELAY_SECONDS)
            history.retry_at = time.monotonic() + history.delay_seconds
            raise
        finally:
            history.loads_under_way -= 1
            self._review()

    async def _make_room_for(self, entry: Entry) -> None:
        if stops := [stop for each in self._review() for stop in each.leaving.values()]:
            await asyncio.wait(stops, timeout=_SECONDS_TO_MAKE_ROOM)
        await entry.wait_until_stopped()  # its old stubs may hold a port or a lock

    # Unloading.

    def _review(self) -> list[Entry]:
        """Unloads what should go, and returns that."""
        idle_seconds, budget_mb = (
            self._settings.idle_unload_seconds,
            self._settings.memory_budget_mb,
        )
        if self._timer is not None:
            self._timer.cancel()
        if self.stopping or not (idle_seconds or budget_mb):
            return []
        now = time.monotonic()
        # A step's load goes on by itself after its ensemble has failed.
        loading = {*self._loads.values()}
        loading |= {entry for entry, each in self._histories.items() if each.loads_under_way}
        present = [entry for entry in self._histories if entry.models or entry in loading]
        ensembles = [entry for entry in present if entry.steps]
        own = {entry: self._resident(entry, now, entry in loading) for entry in present}
        residents = dict(own)
        for ensemble in ensembles:  # whose steps are in use whenever it is
            for step in _steps_below(ensemble) & own.keys():
                residents[step] = Resident(
                    max(residents[step].used_at, own[ensemble].used_at),
                    own[step].memory_bytes,
                    residents[step].must_stay or own[ensemble].must_stay,
                )
        chosen = to_unload(residents, now, idle_seconds, budget_mb * MIB)
        for ensemble in ensembles:
            if not _steps_below(ensemble).isdisjoint(chosen):
                chosen.setdefault(ensemble, "one of its steps is being unloaded")
        for entry, reason in chosen.items():
            log.info(f"unloading '{entry.name}' until its next request: {reason}")
            entry.unload(keeps_statistics=True)
        if chosen:
            self.publish()
        if len(chosen) < len(present):
            seconds = _REVIEW_SECONDS_WHILE_LOADING if loading else _REVIEW_SECONDS
            seconds = min(seconds, idle_seconds or seconds)
            self._timer = self._loop.call_later(max(seconds, _SHORTEST_SECONDS), self._review)
        return list(chosen)

    def _resident(self, entry: Entry, now: float, is_loading: bool) -> Resident:
        history, models = self._histories[entry], list(entry.models.values())
        size = sum(model.memory_bytes() for model in _with_stubs([*models, *entry.arriving]))
        if is_loading:
            return Resident(now, max(size, history.memory_bytes), must_stay=True)
        history.memory_bytes = size
        steps = (model for step in _steps_below(entry) for model in step.models.values())
        if (
            any(model.in_flight for model in models)
            or any(model.sequence_ids() for model in (*models, *steps))
            # A stub may still be running a request that was cancelled.
            or any(stub.is_busy for model in _with_stubs(models) for stub in model.stubs)
        ):
            return Resident(now, size, must_stay=True)
        answered_at = max(model.statistics.last_ns for model in models) / 1e9
        is_awaited = answered_at < history.loaded_at > now - _SECONDS_FOR_FIRST_REQUEST
        must_stay = is_awaited or self._must_be_loaded(entry)
        return Resident(max(answered_at, history.loaded_at), size, must_stay)


def _with_stubs(models: list[Model]) -> Iterator[StubModel]:
    return (model for model in models if isinstance(model, StubModel))


def _steps_below(ensemble: Entry) -> set[Entry]:
    """The steps of an ensemble, and theirs."""
    steps = list(ensemble.steps)
    for step in steps:  # which grows
        steps += [each for each in step.steps if each not in steps]
    return set(steps)
