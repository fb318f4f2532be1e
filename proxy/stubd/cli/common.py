"""The flags and the printing that several commands share."""

from __future__ import annotations

import argparse
import json
import sys
from contextlib import suppress

from stubd.base.log import printable


def add_pid(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--pid", type=int, help="the server to look at, if there are several")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def print_json(value: object, *, indent: int | None = 2) -> None:
    print(json.dumps(value, indent=indent), flush=True)


def complain(command: str, message: str) -> None:
    with suppress(OSError):
        print(f"stubd {command}: {printable(message)}", file=sys.stderr)
