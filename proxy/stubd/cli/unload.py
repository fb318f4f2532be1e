"""Take a model out of a running server, and wait until its stubs have exited.

The server needs --model-control-mode=explicit. Requests
under way get --exit-timeout-secs to finish.

example:
  stubd unload add_sub
"""

from __future__ import annotations

import argparse

from stubd.cli.common import add_pid
from stubd.cli.screen import Screen, text
from stubd.cli.waiting import telling_of_waits
from stubd.status.servers import server_with_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="the model's name")
    parser.add_argument(
        "--dependents", action="store_true", help="also the steps that only this ensemble loaded"
    )
    add_pid(parser)


def run(arguments: argparse.Namespace) -> int:
    name = arguments.model
    server = server_with_model(name, arguments.pid)
    command = "unload_with_dependents" if arguments.dependents else "unload"
    with telling_of_waits("unload", server, name), server.ask(command, name, None):
        pass
    screen = Screen()
    screen.line(text(f"Unloaded '{name}'.", "green"))
    screen.show()
    return 0
