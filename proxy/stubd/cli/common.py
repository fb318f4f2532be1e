"""What several commands share, and that costs nothing to import."""

from __future__ import annotations

import argparse
import json
import os
import sys
from contextlib import suppress


def add_pid(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--pid", type=int, help="the server to look at, if there are several")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def print_json(value: object, *, indent: int | None = 2) -> None:
    print(json.dumps(value, indent=indent), flush=True)


def complain(command: str, message: str) -> None:
    from stubd.base.log import printable

    with suppress(OSError):
        print(f"stubd {command}: {printable(message)}", file=sys.stderr)


def silence(descriptor: int) -> None:
    """Puts /dev/null behind a standard descriptor."""
    null = os.open(os.devnull, os.O_RDWR)
    if null != descriptor:
        os.dup2(null, descriptor)
        os.close(null)
    os.set_inheritable(descriptor, True)
