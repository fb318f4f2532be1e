"""Show which of a model's lines take its time.

The command samples the running stubs from outside, so send
the model requests meanwhile. A line that waits, for a lock
or the network, counts as much as one that computes.

example:
  stubd profile add_sub --seconds=10
  stubd profile add_sub --flame-graph=add_sub.svg
"""

from __future__ import annotations

import argparse
import sys
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from stubd.base.errors import ServingError, trying_to
from stubd.cli.common import add_json, add_pid, complain, print_json
from stubd.cli.flame_graph import flame_graph
from stubd.cli.report import place
from stubd.cli.screen import Screen, counted, figure, text
from stubd.cli.stack import live_stubs
from stubd.crashes.stacks import Frame, Thread, add_source_lines, is_model_code, is_stub_code
from stubd.status.health import is_executing
from stubd.status.py_spy import Stack, sample
from stubd.status.servers import RunningServer, server_with_model

_RATE, _LEAST_RATE, _RATE_OF_ALL = 100, 10, 400  # samples a second: of one stub, and of all
_MOST_LINES = 10
_LONGEST_SECONDS = 3600
_CALLERS = "_execute", "_await"  # the stub's functions that run an `execute`, and an async one
_GIVEN_NO_WORK = "spare", "passive", "parent"

Row = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="the model's name")
    add("--seconds", type=int, default=10, metavar="N", help="how long to sample (default: 10)")
    add("--instance", metavar="NAME", help="only this instance")
    add("--flame-graph", type=Path, metavar="FILE", help="also write a flame graph, as SVG")
    add_json(parser)
    add_pid(parser)


def run(arguments: argparse.Namespace) -> int:
    name, seconds, graph = arguments.model, arguments.seconds, arguments.flame_graph
    if not 0 < seconds <= _LONGEST_SECONDS:
        raise ServingError(f"--seconds must be from 1 to {_LONGEST_SECONDS}")
    if graph and not graph.parent.is_dir():
        raise ServingError(f"cannot write {graph}: there is no folder {graph.parent}")
    server = server_with_model(name, arguments.pid)
    stubs = live_stubs(server, name, arguments.instance)
    stubs = [each for each in stubs if each["state"] not in _GIVEN_NO_WORK] or stubs
    if sys.stderr.isatty():
        complain("profile", f"sampling {counted(len(stubs), 'instance')} for {seconds} s")

    pids, folder = [stub["pid"] for stub in stubs], stubs[0]["folder"]
    rate = min(max(_RATE_OF_ALL // len(pids), _LEAST_RATE), _RATE)
    before, cpu_before, began = _durations(server, name), _cpu_seconds(pids), time.monotonic()
    with ThreadPoolExecutor(len(pids)) as pool:
        samples = pool.map(lambda pid: sample(pid, seconds, rate), pids)
        executing = _seconds_in_execute(_posted(server, name, pids), seconds, rate)
        stacks = sum(samples, Counter[Stack]())
    cpu = sum(now - cpu_before[pid] for pid, now in _cpu_seconds(pids).items())
    lines, other_lines = _costs(stacks, folder, rate)
    server.refresh()
    # A call that awaits is on no thread's stack, so its time is what the lines leave over.
    is_async = any(stub.get("is_async") for stub in _posted(server, name, pids))
    awaiting = executing - sum(row["seconds"] for row in lines) if is_async else 0
    profile = {
        "model": name,
        "instances": len(pids),
        "seconds": seconds,
        "cores_used": round(cpu / (time.monotonic() - began), 2),
        **_request_times(before, _durations(server, name)),
        "lines": lines,
        "await_seconds": round(max(awaiting, 0), 2),
        "other_lines": other_lines,
    }
    if arguments.json:
        print_json(profile)
    else:
        _show(profile, folder)
    if graph:
        with trying_to(f"write {graph}"):
            graph.write_text(flame_graph(name, _labelled(stacks, folder)), encoding="utf-8")
    return 0


def _durations(server: RunningServer, name: str) -> dict[str, list[int]]:
    with server.ask("durations", name) as (durations, _):
        return dict(durations)


def _posted(server: RunningServer, name: str, pids: list[int]) -> list[Row]:
    stubs = (stub for model in server.models_named(name) for stub in model["instances"])
    return [stub for stub in stubs if stub["pid"] in pids]


def _seconds_in_execute(stubs: list[Row], seconds: int, rate: int) -> float:
    """Watches the stubs for that long, and adds up the time in which each has a call under way."""
    counts: list[int] = []
    end = time.monotonic() + seconds
    while not counts or time.monotonic() < end:
        counts.append(sum(is_executing(stub["segment"]) for stub in stubs))
        time.sleep(1 / rate)
    return seconds * sum(counts) / len(counts)


def _cpu_seconds(pids: list[int]) -> dict[int, float]:
    seconds = {}
    for pid in pids:
        with suppress(psutil.Error):
            seconds[pid] = sum(psutil.Process(pid).cpu_times()[:2])
    return seconds


def _request_times(before: dict[str, list[int]], after: dict[str, list[int]]) -> Row:
    """The requests that ended meanwhile, and the milliseconds of the mean one in each part."""

    def change(index: int, *phases: str) -> int:
        return sum(after[each][index] - before[each][index] for each in phases)

    if not (before and after):
        return {"requests": 0, "abandoned": 0, "request_ms": None}
    # Most abandoned requests never ran, so their wait in the queue would pass for the server's.
    abandoned = max(change(0, "abandoned"), 0)
    requests, ran = max(change(0, "success", "fail") - abandoned, 0), change(0, "queue")
    if not requests or ran <= 0:
        return {"requests": requests, "abandoned": abandoned, "request_ms": None}
    total = (change(1, "success", "fail") - change(1, "abandoned")) / requests
    queue, model = (change(1, phase) / ran for phase in ("queue", "compute_infer"))
    parts = {"queue": queue, "model": model, "server": max(total - queue - model, 0)}
    return {
        "requests": requests,
        "abandoned": abandoned,
        "request_ms": {key: round(ns / 1e6, 4) for key, ns in parts.items()},
    }


def _frames(stack: Stack) -> list[Frame]:
    return [Frame(file=file, line=line, function=name, source=None) for file, line, name in stack]


def _own_frame(frames: list[Frame], folder: str) -> Frame | None:
    """The innermost frame of the model's code, or of its backend's if it has none of its own."""
    own = [frame for frame in frames if is_model_code(frame, folder)]
    backend = [each for each in frames if not is_stub_code(each) and "/backends/" in each["file"]]
    return next(reversed(own or backend), None)


def _costs(stacks: Counter[Stack], folder: str, rate: int) -> tuple[list[Row], list[Row]]:
    """Gives each sample to the model's innermost line: those in `execute`, and those outside it."""
    callees: dict[bool, defaultdict[Stack, Counter[str]]] = {
        is_inside: defaultdict(Counter) for is_inside in (True, False)
    }
    for stack, count in stacks.items():
        frames = _frames(stack)
        ours = {each["function"].rpartition(".")[2] for each in frames if is_stub_code(each)}
        is_inside = not ours.isdisjoint(_CALLERS)
        if frame := _own_frame(frames, folder):
            depth = max(index for index, each in enumerate(frames) if each is frame)
            inside = frames[-1]["function"] if frame is not frames[-1] else ""
            callees[is_inside][stack[depth : depth + 1]][inside] += count
    return _rows(callees[True], rate), _rows(callees[False], rate)


def _rows(callees: dict[Stack, Counter[str]], rate: int) -> list[Row]:
    ranked = sorted(callees, key=lambda line: -callees[line].total())
    frames = [_frames(line)[0] for line in ranked]
    add_source_lines([Thread(name="", current=False, frames=frames)])
    return [
        {
            **frame,
            "seconds": callees[line].total() / rate,
            "mostly_in": callees[line].most_common(1)[0][0] or None,
        }
        for line, frame in zip(ranked, frames, strict=True)
    ]


def _labelled(stacks: Counter[Stack], folder: str) -> Counter[tuple[str, ...]]:
    """The stacks that pass through the model, without the stub's own frames."""
    labelled = Counter[tuple[str, ...]]()
    for stack, count in stacks.items():
        if _own_frame(frames := _frames(stack), folder):
            shown = (each for each in frames if not is_stub_code(each))
            labelled[tuple(f"{each['function']} ({place(each, folder)})" for each in shown)] += (
                count
            )
    return labelled


def _show(profile: Row, folder: str) -> None:
    screen = Screen()
    instances, seconds = profile["instances"], profile["seconds"]
    screen.line(
        text(f"'{profile['model']}' for {seconds} s: ", "bold"),
        f"{counted(profile['requests'], 'request')}; {counted(instances, 'instance')} used "
        f"{profile['cores_used']:.2f} cores",
    )
    if abandoned := profile["abandoned"]:
        screen.line(f"Refused or cancelled, and not counted: {counted(abandoned, 'request')}")
    if parts := profile["request_ms"]:
        total = sum(parts.values())
        screen.heading(f"The mean request took {figure(total)} ms")
        meanings = {
            "queue": "waiting for an instance",
            "model": "in execute, for its whole batch",
            "server": "passing it to the stub and back, or streaming after execute",
        }
        for part, meaning in meanings.items():
            amount = f"{parts[part] / total:4.0%}  {figure(parts[part]):>7} ms"
            screen.line(f"{part:<6} {amount}  ", text(meaning, "dim"), indent=2)
    busy = sum(row["seconds"] for row in profile["lines"]) + profile["await_seconds"]
    if busy:
        share = min(busy / (seconds * instances), 1)
        screen.heading(f"The instances were in execute for {share:.0%} of the time")
        _show_lines(screen, profile["lines"], busy, folder)
        if awaiting := profile["await_seconds"]:
            screen.line(f"{awaiting / busy:4.0%}  {awaiting:6.2f} s  in await", indent=2)
    else:
        screen.line()
        screen.line("No sample found the model in execute. Send it requests while this runs.")
    if others := profile["other_lines"]:
        screen.heading("Outside execute, such as on the model's own threads")
        _show_lines(screen, others, sum(row["seconds"] for row in others), folder)
    screen.show()


def _show_lines(screen: Screen, rows: list[Row], total: float, folder: str) -> None:
    for row in rows[:_MOST_LINES]:
        frame = Frame(file=row["file"], line=row["line"], function=row["function"], source=None)
        screen.line(
            f"{row['seconds'] / total:4.0%}  {row['seconds']:6.2f} s  ",
            text(place(frame, folder), "cyan"),
            f" in {row['function']}",
            text(f", mostly in {row['mostly_in']}" if row["mostly_in"] else "", "dim"),
            indent=2,
        )
        if row["source"]:
            screen.line(text(row["source"], "bold"), indent=20)
    if len(rows) > _MOST_LINES:
        screen.line(f"and {len(rows) - _MOST_LINES} more lines; --json lists them", indent=2)
