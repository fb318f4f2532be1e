"""Replace a model's stubs, with no failed request.

The new stubs load the model's files as they are on disk
now. If the first one cannot start, the old stubs go on
serving. The command exits 1 then, and also if it had to
end a sequence that outlasted --exit-timeout-secs.

An old stub is left to finish its requests, however long
they take, and the command says what it is waiting for.
--force kills a stalled stub at once, and any other two
seconds after its successor is ready. Their requests fail.

example:
  stubd restart add_sub
  stubd restart add_sub --force
"""

from __future__ import annotations

import argparse
import time

from stubd.cli.common import add_pid, complain
from stubd.cli.screen import Screen, text
from stubd.cli.waiting import telling_of_waits
from stubd.status.servers import server_with_model

_REMEDY = "`stubd restart {} --force` kills it, and fails its requests."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="the model's name")
    parser.add_argument("--force", action="store_true", help="kill old stubs that are still busy")
    add_pid(parser)


def run(arguments: argparse.Namespace) -> int:
    name = arguments.model
    server = server_with_model(name, arguments.pid)

    def pids() -> dict[tuple[str, ...], int | None]:
        return {
            (model["version"], instance["name"], instance["device"]): instance["pid"]
            for model in server.models_named(name)
            for instance in model["instances"]
            if instance["state"] not in ("starting", "stopping")
        }

    before, began = pids(), time.time()
    command, remedy = ("force_restart", "") if arguments.force else ("restart", _REMEDY)
    with (
        telling_of_waits("restart", server, name, remedy.format(name)),
        server.ask(command, name, None) as (failure, _),
    ):
        server.refresh()
    screen = Screen()
    if arguments.force:
        with server.ask("records") as (records, _):
            for crash in records:
                if crash["model"] == name and crash["time"] >= began:
                    screen.line(
                        f"The stub of {crash['instance']} (pid {crash['pid']}) {crash['cause']}. "
                        f"To see where it was: stubd crashes {crash['id']}"
                    )
    for key, pid in pids().items():
        if pid != (old := before.get(key)):
            screen.line(f"{name}:{key[0]} {key[1]}: pid {old or '-'} -> {pid or '-'}")
    if not failure:
        screen.line(text(f"Restarted '{name}'.", "green"))
    if screen.lines:
        screen.show()
    if failure:
        complain("restart", failure)
    return int(bool(failure))
