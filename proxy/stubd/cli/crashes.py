"""List the crashes, or explain one.

example:
  stubd crashes
  stubd crashes 3fa85f64
  stubd crashes last --save fatal.batch
"""

from __future__ import annotations

import argparse
import os
import shlex
from collections import Counter
from functools import partial
from pathlib import Path

from stubd.base.errors import ServingError, trying_to
from stubd.base.log import printable
from stubd.cli.common import add_json, add_pid, complain, print_json
from stubd.cli.crash_history import all_records, fetch_batch, find_record
from stubd.cli.report import fatal_frame, place, show_report
from stubd.cli.screen import Screen, ago, text
from stubd.crashes.files import write_privately
from stubd.crashes.records import Record, crash_folder
from stubd.crashes.saved_batches import encode
from stubd.status.servers import posted_servers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", nargs="?", metavar="ID", help="an id, the start of one, or `last`")
    parser.add_argument(
        "--save", type=Path, metavar="FILE", help="write the crash's inputs, for `stubd replay`"
    )
    add_json(parser)
    add_pid(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.save and arguments.id is None:
        raise ServingError("--save needs a crash: stubd crashes ID --save FILE")
    records = all_records(arguments.pid, partial(complain, "crashes"))
    repeats = Counter(record["group"] for record in records)
    if arguments.id is None:
        if arguments.json:
            print_json([record | {"repeats": repeats[record["group"]]} for record in records])
        else:
            _show_list(records, repeats)
        return 0
    record = find_record(arguments.id, records, arguments.pid)
    if arguments.save:
        _save(record, arguments.save)
    if arguments.json:
        print_json(record | {"repeats": repeats[record["group"]] or 1})
    elif arguments.save:
        print(
            f"Saved, with the clients' data. To run it: stubd replay {_shell_word(arguments.save)}"
        )
    else:
        _show_one(record, [each for each in records if each["group"] == record["group"]])
    return 0


def _shell_word(path: Path) -> str:
    return printable(shlex.quote(f"./{path}" if str(path).startswith("-") else str(path)))


def _save(record: Record, path: Path) -> None:
    if os.path.lexists(path) and (path.is_symlink() or not path.is_file()):
        raise ServingError(f"cannot write {path}: it is not a plain file")  # such as /dev/stdout
    batch = fetch_batch(record)
    with trying_to(f"write {path}"):
        write_privately(path, encode(batch))


def _show_list(records: list[Record], repeats: Counter[str]) -> None:
    screen = Screen()
    newest: dict[str, Record] = {}
    for record in records:
        newest.setdefault(record["group"], record)
    rows = []
    for group, record in newest.items():
        frame = fatal_frame(record)
        rows.append(
            (
                text(record["id"], "bold"),
                ago(record["time"]),
                str(repeats[group]),
                f"{record['model']}:{record['version']}",
                text(record["cause"].partition(", ")[0].removeprefix("was "), "red"),
                text(place(frame, record["folder"]) if frame else "", "cyan"),
            )
        )
    if rows:
        screen.table(("Id", "Last", "Times", "Model", "Cause", "At"), rows, leading=4)
        screen.line()
        screen.line(f"To see the latest: stubd crashes {records[0]['id']}")
    else:
        screen.line(f"No crash is recorded in {crash_folder()}.")
    screen.show()


def _show_one(record: Record, group: list[Record]) -> None:
    screen = Screen()
    show_report(screen, record, group)
    if posted_servers(record["server_pid"]):
        screen.line()
        screen.line(f"To run it again: stubd replay {record['id']} [--pdb]")
    screen.show()
