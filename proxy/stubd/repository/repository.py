"""Loads and unloads models: at the start and the end, on request, and when files change."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from stubd.base.errors import ServingError, shutting_down
from stubd.base.log import log
from stubd.base.tasks import all_or_nothing, spawn
from stubd.config.fingerprint import differences, fingerprint
from stubd.config.overrides import Override, check_model_name
from stubd.ensembles.model import Ensemble
from stubd.inference.model import Model
from stubd.repository.catalog import Catalog
from stubd.repository.cloud.mirrors import Mirrors
from stubd.repository.entry import Entry
from stubd.stubs.supervisor import Supervisor
from stubd_shm.codes import Code

_SECONDS_TO_LEAVE = 1.0  # how long a replaced version may hold up the next reload of its model
# For which a changed folder must stay as it is. --watch is for edits, which should go live at once.
_QUIET_SECONDS, _QUIET_SECONDS_TO_WATCH = 2.0, 0.05


class Repository(Catalog):
    def __init__(self, supervisor: Supervisor, add_layers: Callable[[Model], None]) -> None:
        super().__init__(supervisor, add_layers)
        self._mirrors = Mirrors(self._settings)
        self._loop = asyncio.get_running_loop()
        self._loaders = asyncio.Semaphore(self._settings.model_load_thread_count)
        self._polled: dict[Entry, asyncio.Task[bool]] = {}  # the loads that polls have begun
        self._poller: asyncio.Task[None] | None = None
        self._complaint = ""  # of the last poll

    # Starting and stopping.

    async def start(self) -> bool:
        """Loads what should be loaded from the start, and says whether all of it was."""
        await self._mirrors.refresh()
        self._scan()
        settings, names = self._settings, list(self._entries)
        if settings.model_control_mode not in ("none", "poll") and "*" not in settings.load_model:
            names = list(dict.fromkeys(settings.load_model))
        self._first_loads = {name: self._loop.create_future() for name in names}
        outcomes = await asyncio.gather(*map(self._load_first, names))
        self.started = True
        if settings.watch:
            from stubd.repository.watching import watch

            self._poller = spawn(watch(settings.model_repository, self._try_poll))
        elif settings.model_control_mode == "poll" and settings.repository_poll_secs:
            self._poller = spawn(self._poll_forever())
        return all(outcomes)

    async def stop(self) -> None:
        self.stopping = True
        tasks = [*self._loads, *filter(None, [self._poller])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        # Models call each other, so none may go until all are idle at once.
        loop = self._loop
        deadline = loop.time() + self._settings.exit_timeout_secs
        while loop.time() < deadline and (busy := [m for m in self.all_models() if m.in_flight]):
            await busy[0].drain(deadline - loop.time())
        error = shutting_down()
        for model in self.all_models():
            model.abort(error)
        for entry in self.entries:
            entry.unload()
        self.publish()
        await asyncio.gather(*(entry.wait_until_stopped() for entry in self.entries))

    def close(self) -> None:
        self._mirrors.close()

    # Calls that a warm-up makes.

    def load_under_way(self, name: str) -> asyncio.Future[Any] | None:
        """The model's load, if one is under way, for a caller that is itself being loaded.

        The caller holds one of the places for loads, which this model may need. So it lends that.
        """
        loads = (task for task, entry in self._loads.items() if entry.name == name)
        load = self._first_loads.get(name) or next(loads, None) or self._polled_load(name)
        if load is None or load.done():
            return None
        self._loaders.release()
        load.add_done_callback(lambda _: spawn(self._loaders.acquire()))
        return load

    def is_stuck_loading(self, name: str, stuck: Container[Any]) -> bool:
        """Whether the load of this model, or of one of its steps, waits for a `stuck` stub."""
        entries = list(self._entries.get(name, ()))
        for entry in entries:  # which grows
            entries += [step for step in entry.steps if step not in entries]
        return any(model.is_stuck_loading(stuck) for entry in entries for model in entry.arriving)

    def _polled_load(self, name: str) -> asyncio.Future[bool] | None:
        return next((load for entry, load in self._polled.items() if entry.name == name), None)

    # Model control.

    async def load(self, name: str, override: Override) -> None:
        self._require_explicit_mode()
        check_model_name(name)
        await self._mirrors.refresh()
        self._scan()
        if override.files and name not in self._entries:
            self._entries[name] = [Entry(self._factory, name, "", None)]
        for entry in self._loadable(name, uploaded=bool(override.files)):
            await self._load(entry, override, requested=True)

    async def unload(self, name: str, unload_dependents: bool = False) -> None:
        self._require_explicit_mode()
        for entry in self._entries.get(name, ()):
            async with entry.lock:
                await self._unload(entry, unload_dependents)

    async def poll(self) -> None:
        """Loads what is new or changed, and unloads what is gone."""
        await self._mirrors.refresh(fetch_all=True)
        self._scan()
        changed = []
        for entry in self.entries:
            if entry in self._polled:
                continue
            if entry.folder is None:
                await self._unload(entry, with_steps=False)
            elif entry.files != await asyncio.to_thread(fingerprint, entry.folder):
                changed.append(entry)
            else:
                entry.is_changing = False
        await asyncio.gather(*map(self._note_if_changing, changed))
        if changed := [entry for entry in changed if not entry.is_changing]:
            # An ensemble that failed may only have lacked one of these.
            changed += [each for each in self.entries if each.lacks_steps and each not in changed]
            changed = [
                entry for entry in changed if not (entry.is_changing or entry in self._polled)
            ]
            self._polled |= {entry: spawn(self._load_polled(entry)) for entry in changed}
            await asyncio.gather(*(self._polled[entry] for entry in changed))

    async def _note_if_changing(self, entry: Entry) -> None:
        """Looks at a changed folder twice, since nobody tells a poll that a copy is over."""
        settings, folder = self._settings, entry.folder
        if folder is None:
            return
        seconds = min(settings.repository_poll_secs, _QUIET_SECONDS)
        look = partial(fingerprint, folder, hidden=True)  # rsync copies into hidden files
        before = await asyncio.to_thread(look)
        await asyncio.sleep(_QUIET_SECONDS_TO_WATCH if settings.watch else seconds)
        changes = differences(before, await asyncio.to_thread(look))
        if entry in self._polled:  # another poll has begun its load, which may write files
            return
        paths = sorted(path for path in changes if not entry.writes(path))
        if paths and not entry.is_changing:
            log.info(f"model '{entry.name}' is not loaded until {paths[0]} stops changing")
        entry.is_changing = bool(paths)

    async def _load_polled(self, entry: Entry) -> bool:
        try:
            is_loaded = await self._try_load(entry)
            if entry.leaving:  # the old version's `finalize` may write files too
                await asyncio.wait(entry.leaving.values(), timeout=_SECONDS_TO_LEAVE)
            async with entry.lock:
                if entry.folder is not None and entry.files is not None:
                    accept = entry.own_writes.accept
                    entry.files = await asyncio.to_thread(accept, entry.folder, entry.files)
            return is_loaded
        finally:
            del self._polled[entry]

    async def _poll_forever(self) -> None:
        while True:
            await asyncio.sleep(self._settings.repository_poll_secs)
            await self._try_poll()

    async def _try_poll(self) -> None:
        try:
            await self.poll()
            self._complaint = ""
        except ServingError as error:
            if error.message != self._complaint:
                self._complaint = error.message
                log.error(f"cannot poll the model repository: {error.message}")

    async def _load_first(self, name: str, entries: Sequence[Entry] = ()) -> bool:
        try:
            return all([await self._try_load(entry) for entry in entries or self._loadable(name)])
        except ServingError as error:
            log.error(error.message)
            return False
        finally:
            self._first_loads.pop(name).set_result(None)

    async def _try_load(self, entry: Entry) -> bool:
        for _ in range(1 + self._settings.model_load_retry_count):
            with suppress(ServingError):  # it is logged
                async with self._loaders:
                    await self._load(entry, Override(), requested=True, if_changed=True)
                return True
        return False

    async def _load(
        self,
        entry: Entry,
        override: Override,
        *,
        requested: bool,
        if_changed: bool = False,
    ) -> None:
        """Loads one model. That goes on if the caller leaves; only the server's stop cancels it."""
        if not self._takes_loads():
            raise shutting_down()

        async def load() -> None:
            async with entry.lock:
                entry.was_requested |= requested
                if if_changed and entry.models and entry.folder is not None:
                    await self._mirrors.fetch(entry.folder)
                    files = await asyncio.to_thread(fingerprint, entry.folder)
                    if entry.is_overridden or (files == entry.files and not entry.lacks_steps):
                        return
                try:
                    await entry.load(
                        override, self._mirrors.fetch, partial(self._load_steps, entry)
                    )
                except ServingError as error:
                    kept = "; what was loaded before goes on serving" if entry.models else ""
                    log.error(f"failed to load '{entry.name}'{kept}: {error.message}")
                    message = f"failed to load '{entry.name}': {error.message}"
                    raise ServingError(message, error.code) from None
                self.publish()
                log.info(f"loaded '{entry.name}' version {', '.join(map(str, entry.models))}")

        task = self._loop.create_task(load())
        self._loads[task] = entry
        task.add_done_callback(self._loads.pop)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # it is logged
        await asyncio.shield(task)

    def _takes_loads(self) -> bool:
        return not self.stopping

    async def _load_steps(self, owner: Entry, ensemble: Ensemble) -> None:
        owner.lacks_steps = True
        owner.steps = entries = list(self._steps_of(ensemble))
        if loop := _path_to(owner, entries, set()):
            names = " -> ".join(entry.name for entry in [owner, *loop])
            message = f"ensembles contain each other in a cycle: {names}"
            raise ServingError(message, field=("ensemble_scheduling",))
        if step := next((each for each in entries if each.is_changing), None):
            raise ServingError(f"the files of its step '{step.name}' are still changing")
        load = partial(self._load, override=Override(), requested=False, if_changed=True)
        await all_or_nothing(*map(load, entries))
        self._link(ensemble)
        owner.lacks_steps = False

    def _link(self, ensemble: Ensemble) -> None:
        ensemble.link()

    def _steps_of(self, ensemble: Ensemble) -> Iterator[Entry]:
        for step in ensemble.steps:
            if not (entries := self._nearest_entries(step.model, ensemble.namespace)):
                advice = self._nearest(step.model)
                raise ServingError(
                    f"ensemble '{ensemble.name}', {step}: there is no such model.{advice}"
                )
            yield from entries

    async def _unload(self, entry: Entry, with_steps: bool) -> None:
        leaving, steps = list(entry.models.values()), entry.steps
        entry.unload()
        self.publish()
        if with_steps:
            for model in leaving:
                await model.drain(self._settings.exit_timeout_secs)
            for step in steps:
                if not step.was_requested and not any(
                    step in each.steps for each in self.entries if each.models
                ):
                    async with step.lock:
                        await self._unload(step, with_steps)

    def _loadable(self, name: str, *, uploaded: bool = False) -> list[Entry]:
        entries = [entry for entry in self._entries.get(name, ()) if entry.folder or uploaded]
        if not entries:
            raise ServingError(
                f"failed to load '{name}', failed to poll from model repository: it has no such "
                f"folder.{self._nearest(name)}",
                Code.INTERNAL,
            )
        return entries

    def _require_explicit_mode(self) -> None:
        if self._settings.model_control_mode != "explicit":
            raise ServingError(
                "explicit model load / unload is not allowed if polling is enabled or model "
                "control is off. Start the server with --model-control-mode=explicit.",
                Code.UNAVAILABLE,
            )


def _path_to(goal: Entry, entries: list[Entry], seen: set[Entry]) -> list[Entry]:
    """A chain of ensembles and steps from one of `entries` to `goal`; empty if there is none."""
    for entry in entries:
        if entry is goal:
            return [entry]
        if entry not in seen and (entry.models or entry.is_loading):
            seen.add(entry)
            if rest := _path_to(goal, entry.steps, seen):
                return [entry, *rest]
    return []
