"""Show the state of every model instance.

It reads shared memory, so it answers even if the server
is hung. Exits 0 if all is healthy, 1 if anything is not,
and 2 if no server runs.

example:
  stubd health --watch
"""

from __future__ import annotations

import argparse
import sys
import time
from typing import TYPE_CHECKING, Any, NoReturn

from stubd.base.errors import ServingError
from stubd.cli.common import add_json, add_pid, print_json

_WATCH_SECONDS = 1.0

if TYPE_CHECKING:
    Health = list[dict[str, Any]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--watch", action="store_true", help="look again each second")
    add_json(parser)
    add_pid(parser)


def run(arguments: argparse.Namespace) -> int:
    from stubd.status.servers import no_server_message

    if arguments.watch:
        _watch(arguments.pid, as_json=arguments.json)
    servers = _look(arguments.pid)
    if arguments.json:
        print_json({"servers": servers})
    elif servers:
        from stubd.cli.health_view import health_screen

        health_screen(servers, arguments.pid).show()
    if not servers:
        raise ServingError(no_server_message(arguments.pid))
    return int(any(server["state"] != "healthy" for server in servers))


def _look(pid: int | None) -> Health:
    from stubd.status.health import health_of
    from stubd.status.servers import find_servers

    return list(map(health_of, find_servers(pid)))


def _watch(pid: int | None, *, as_json: bool) -> NoReturn:
    from rich.live import Live

    from stubd.cli.health_view import health_screen

    if sys.stdout.isatty() and not as_json:
        with Live(screen=True, auto_refresh=False) as live:
            while True:
                screen = health_screen(_look(pid), pid)
                if (hidden := len(screen.lines) - live.console.height + 1) > 1:
                    del screen.lines[-hidden:]
                    screen.line(f"... and {hidden} more lines")
                live.update(screen.take(), refresh=True)
                time.sleep(_WATCH_SECONDS)
    while True:
        if as_json:
            print_json({"servers": _look(pid)}, indent=None)
        else:
            screen = health_screen(_look(pid), pid)
            screen.line()
            screen.show()
        time.sleep(_WATCH_SECONDS)
