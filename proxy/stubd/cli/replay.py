"""Run a crash's batch again, in this terminal.

A fresh stub runs the model's code as it is now. Exits 1
if the stub dies or a request fails, and 0 if all is well.
Exits 3 if that proves nothing, because the model may have
changed a large input before it crashed.
Ctrl-C shows where the model is, and stops.

example:
  stubd replay 3fa85f64 --pdb
  stubd replay fatal.batch
"""

from __future__ import annotations

import argparse
import asyncio
import os
import re
import signal
import termios
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from stubd.base.errors import trying_to
from stubd.base.log import configure_log
from stubd.cli.common import add_pid, complain
from stubd.cli.crash_history import all_records, fetch_batch, find_record
from stubd.cli.replaying import Outcome, Replay, settings_for, use_repository
from stubd.cli.report import request_name, show_death, show_stacks, tensors_in_words
from stubd.cli.screen import Screen, counted, text
from stubd.crashes.saved_batches import Batch, decode

_INCONCLUSIVE = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "crash", metavar="ID|FILE", help="an id, `last`, or a file from `stubd crashes ID --save`"
    )
    parser.add_argument("--pdb", action="store_true", help="stop at the start of execute")
    parser.add_argument(
        "--model-repository", type=Path, metavar="DIR", help="take the model from here instead"
    )
    add_pid(parser)


def run(arguments: argparse.Namespace) -> int:
    batch = _find_batch(arguments.crash, arguments.pid)

    if arguments.model_repository:
        use_repository(batch, arguments.model_repository)
    settings = settings_for(batch, debug=arguments.pdb)
    configure_log(settings)

    async def replay() -> Outcome:
        return await Replay(batch, settings, debug=arguments.pdb).run(partial(_announce, batch))

    with _terminal_restored():
        outcome = asyncio.run(replay())
    screen = Screen()
    status = _conclude(screen, batch, outcome)
    screen.show()
    return status


def _find_batch(word: str, pid: int | None) -> Batch:
    if re.fullmatch(r"last|[0-9a-f]+", word) and not os.path.isfile(word):
        return fetch_batch(find_record(word, all_records(pid, partial(complain, "replay")), pid))
    with trying_to(f"read {word}"), open(word, "rb") as file:
        return decode(file, word)


@contextmanager
def _terminal_restored() -> Iterator[None]:
    """A stub that is killed at the debugger's prompt leaves the terminal without echo."""
    modes = termios.tcgetattr(0) if os.isatty(0) else None
    try:
        yield
    finally:
        if modes is not None and modes != termios.tcgetattr(0):
            termios.tcsetattr(0, termios.TCSANOW, modes)


def _announce(batch: Batch, pid: int) -> None:
    screen = Screen()

    crash, requests = batch.crash, batch.requests
    work = counted(len(requests), "request") if requests else "no request, only the start and stop"
    title = f"Replaying crash {crash['id']} of model '{crash['model']}' in pid {pid}: {work}"
    screen.line(text(title, "bold"))
    if names := dict.fromkeys(f"'{each['name']}'" for each in batch.inputs() if each["as_left"]):
        note = (
            f"Large inputs are as the dead stub left them: {', '.join(names)}. If the model "
            "writes to its inputs, they differ from what the client sent."
        )
        screen.line(text(note, "yellow"), hang=0)
    screen.line()
    screen.show()


def _conclude(screen: Screen, batch: Batch, outcome: Outcome) -> int:
    screen.line()
    if crash := outcome.crash:
        show_death(screen, crash)
        show_stacks(screen, crash)
        screen.line()
    if outcome.interrupted:
        screen.line("The replay was stopped before its end.")
        return 128 + signal.SIGINT
    if crash:
        is_same = crash["group"] == batch.crash["group"]
        verdict = "The crash recurred." if is_same else "It crashed, in another way or place."
        screen.line(text(verdict, "bold red"))
        return 1
    for index, request in enumerate(outcome.requests):
        result = tensors_in_words(request.last_outputs) or "no outputs"
        if request.responses > 1:
            result = f"{counted(request.responses, 'response')}, the last with {result}"
        shown = text(f"failed: {request.errors[0]}", "red") if request.errors else result
        screen.line(f"{request_name(request.id, index)}: ", shown)
    if any(request.errors for request in outcome.requests):
        screen.line(text("The stub lived, but a request failed.", "bold red"))
        return 1
    if any(each["as_left"] for each in batch.inputs()):
        verdict = (
            "The stub lived, but that proves nothing: the large inputs may not be the ones that it "
            "crashed on. Have the client send the request again. If the model crashes again, the "
            "server keeps that request's inputs as they arrived."
        )
        screen.line(text(verdict, "bold yellow"), hang=0)
        return _INCONCLUSIVE
    screen.line(text("The crash did not recur.", "bold green"))
    return 0
