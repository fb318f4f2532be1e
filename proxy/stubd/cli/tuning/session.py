"""One run of `stubd tune`: the trials that its time allows, and its report."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from stubd.base.errors import ServingError
from stubd.base.log import configure_log
from stubd.base.schemas import ModelConfig, config_pb
from stubd.base.settings import Settings
from stubd.cli.common import complain, print_json
from stubd.cli.screen import Screen, counted, figure, text
from stubd.cli.serve_flags import settings_from
from stubd.cli.tuning.configs import as_lines, changed, changes_for, write_changes
from stubd.cli.tuning.samples import as_tensors, read_samples
from stubd.cli.tuning.search import Measurement, Search, Setting
from stubd.cli.tuning.trials import Trials, rows_of
from stubd.config.reading import config_path, read_config

_MEASUREMENTS = 60  # that would fill --seconds, if loads took no time
_SHARE_OF_A_LOAD = 0.4  # after a slow load, a longer measurement adds little time and is steadier
_LEAST_MOST_INSTANCES = 8  # a model that waits can use more instances than there are cores
_HEADINGS = "Instances", "Threads", "Batch", "Clients", "Requests/s", "p50 ms", "p99 ms", ""
_tell = partial(complain, "tune")


async def tune(arguments: argparse.Namespace) -> int:
    settings = _settings_for(arguments)
    session = _Session(arguments, settings)
    trials = Trials(settings, arguments.folder.name)
    console = Console(stderr=True)
    columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    try:
        with Progress(
            *columns,
            console=console,
            transient=True,
            refresh_per_second=2,
            disable=not console.is_terminal,
        ) as bar:
            task = bar.add_task("loading the model", total=arguments.seconds)

            def show(words: str, seconds: float) -> None:
                bar.update(task, description=words, completed=seconds)
                if bar.disable:
                    _tell(words)

            await session.run(trials, show)
    finally:
        await trials.close()
    return session.report()


def _settings_for(arguments: argparse.Namespace) -> Settings:
    """The server's STUBD_* variables hold, so that the model loads as it would be served."""
    flags = [("model_control_mode", "explicit"), ("watch", "false")]
    repository = str(arguments.folder.parent)
    settings, _ = settings_from(argparse.Namespace(repositories=[repository], flags=flags))
    settings.cache_config = {}  # it would answer every repeated sample
    settings.cloud_repository, settings.access_log, settings.log_file = [], False, None
    if not settings.log_verbose:
        settings.log_info = settings.log_warning = settings.log_error = False
    configure_log(settings)
    return settings


class _Session:
    _served: ModelConfig  # the written config, as the server completed it
    _search: Search

    def __init__(self, arguments: argparse.Namespace, settings: Settings) -> None:
        self._arguments = arguments
        self._samples = read_samples(arguments.inputs, arguments.samples)
        self._path = config_path(arguments.folder, settings.model_config_name)
        self._written = (
            read_config(arguments.folder, settings.model_config_name) or config_pb.ModelConfig()
        )
        self._failures: dict[Setting, str] = {}
        self._is_complete = False
        _check_tunable(self._written)

    async def run(self, trials: Trials, show: Callable[[str, float], object]) -> None:
        arguments, began = self._arguments, monotonic()
        await trials.load(None)
        _check_tunable(served := trials.model.config)
        self._served = served
        samples = as_tensors(self._samples, dict(trials.model.signature.inputs), _tell)
        cores = trials.model.supervisor.cores
        first = _setting_of(served, trials.model.thread_count)
        shortest = arguments.seconds / _MEASUREMENTS
        measure = partial(
            trials.measure,
            samples=samples,
            seconds=min(max(shortest, (monotonic() - began) * _SHARE_OF_A_LOAD), 3 * shortest),
            p99_ms=arguments.p99_ms,
        )
        show(f"measuring the config as it is: {_in_words(first)}", monotonic() - began)
        measurements = await measure(first)

        most_instances = arguments.max_instances or min(
            max(cores, _LEAST_MOST_INSTANCES), first.instances * trials.instances_that_fit()
        )
        batch_sizes = range(1)
        if served.max_batch_size:
            most = arguments.max_batch_size or served.max_batch_size
            batch_sizes = range(min(most, *map(rows_of, samples)), most + 1)
        search = self._search = Search(cores, most_instances, batch_sizes, arguments.p99_ms)
        search.record(first, measurements)
        for setting in search.settings(first):
            spent = monotonic() - began
            if (
                search.best
                and len(search.tried) > 1
                and spent * (1 + 0.5 / len(search.tried)) > arguments.seconds
            ):
                return
            show(f"trying {_in_words(setting)}", spent)
            try:
                await trials.load(changed(self._written, self._changes(setting)))
                search.record(setting, await measure(setting))
            except ServingError as error:
                self._failures[setting] = error.message
                search.record(setting, [])
        self._is_complete = True
        if search.best is None:
            raise ServingError(next(iter(self._failures.values())))

    def report(self) -> int:
        search, arguments = self._search, self._arguments
        best = search.best
        assert best is not None
        meets_limit = best.p99_ms <= search.p99_ms
        changes = self._changes(best.setting)
        measurements = [each for tried in search.tried.values() for each in tried]
        if arguments.json:
            failures = [{**key._asdict(), "error": why} for key, why in self._failures.items()]
            print_json(
                {
                    "measurements": list(map(_as_json, measurements)),
                    "failures": failures,
                    "is_complete": self._is_complete,
                    "best": _as_json(best) if meets_limit else None,
                    "config": as_lines(changes) if meets_limit else None,
                }
            )
        else:
            self._show(measurements, best, as_lines(changes) if meets_limit else [])
        if not meets_limit:
            _tell(
                f"no setting has a p99 within {search.p99_ms:g} ms. The lowest is "
                f"{figure(best.p99_ms)} ms, with {_in_words(best.setting)}."
            )
        elif arguments.write and best.setting == measurements[0].setting:
            _tell(f"left {self._path} as it is, since no other setting was better")
        elif arguments.write:
            write_changes(self._path, self._written, changes)
            _tell(f"wrote {self._path}")
        return int(not meets_limit)

    def _changes(self, setting: Setting) -> ModelConfig:
        return changes_for(setting, self._written, self._served)

    def _show(self, measurements: list[Measurement], best: Measurement, lines: list[str]) -> None:
        first, screen = measurements[0].setting, Screen()
        rows = []
        for each in sorted(measurements):
            remarks = ["now"] * (each.setting == first)
            remarks += (
                ["over limit"] if each.p99_ms > self._search.p99_ms else ["best"] * (each is best)
            )
            counts = (str(number or "-") for number in (*each.setting, each.clients))
            cells = (
                *counts,
                *map(figure, (each.requests_per_second, each.p50_ms, each.p99_ms)),
                ", ".join(remarks),
            )
            rows.append(
                [text(cell, "bold green" * (each is best and bool(lines))) for cell in cells]
            )
        screen.table(_HEADINGS, rows, leading=4)
        screen.line()
        for setting, reason in self._failures.items():
            screen.line(f"It failed with {_in_words(setting)}: {reason}")
        if not self._is_complete:
            screen.line("The time ran out before the search ended. Raise --seconds to try more.")
        if lines:
            before = max(each.requests_per_second for each in measurements if each.setting == first)
            screen.line(
                f"The best serves {figure(best.requests_per_second)} requests/s with a p99 of "
                f"{figure(best.p99_ms)} ms, for {best.clients} at a time. The config as it is "
                f"serves up to {figure(before)}. Put these lines in {self._path.name}:",
                hang=0,
            )
            screen.line()
            for line in lines:
                screen.verbatim(line)
        screen.show()


def _check_tunable(config: ModelConfig) -> None:
    if config.HasField("ensemble_scheduling"):
        steps = ", ".join(sorted({step.model_name for step in config.ensemble_scheduling.step}))
        raise ServingError(f"an ensemble has no instances of its own. Tune its steps: {steps}")
    if config.HasField("sequence_batching"):
        raise ServingError("a model with sequence_batching cannot be tuned from single requests")
    if scaling := [key for key in ("MIN_INSTANCES", "MAX_INSTANCES") if key in config.parameters]:
        raise ServingError(
            f"each trial needs a fixed number of instances. Take {' and '.join(scaling)} out of "
            "the config while you tune, and then use the best count as MAX_INSTANCES."
        )


def _setting_of(config: ModelConfig, threads: int) -> Setting:
    counts = [group.count for group in config.instance_group if not group.passive]
    batch_size = min(config.max_batch_size, 1)
    if config.HasField("dynamic_batching"):
        preferred = config.dynamic_batching.preferred_batch_size
        batch_size = max(preferred, default=config.max_batch_size)
    return Setting(max(counts, default=1), threads, batch_size)


def _in_words(setting: Setting) -> str:
    words = f"{counted(setting.instances, 'instance')} of {counted(setting.threads, 'thread')}"
    return words + (f" and batches of {setting.batch_size}" if setting.batch_size else "")


def _as_json(measurement: Measurement) -> dict[str, Any]:
    figures = {
        key: round(value, 3) for key, value in measurement._asdict().items() if key != "setting"
    }
    return measurement.setting._asdict() | figures
