"""Load a model into a running server, or load it again.

The server needs --model-control-mode=explicit. If the
model is loaded, its old stubs serve until the new ones
are ready. The command exits 1 if the model fails to load.

example:
  stubd load add_sub
"""

from __future__ import annotations

import argparse

from stubd.cli.common import add_pid, complain
from stubd.cli.screen import Screen, text
from stubd.cli.waiting import telling_of_waits
from stubd.status.servers import only_server


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="the name of the model's folder")
    add_pid(parser)


def run(arguments: argparse.Namespace) -> int:
    name, server = arguments.model, only_server(arguments.pid)
    with telling_of_waits("load", server, name), server.ask("load", name, None) as (failure, _):
        if failure:
            complain("load", failure)
            return 1
    screen = Screen()
    screen.line(text(f"Loaded '{name}'.", "green"))
    screen.show()
    return 0
