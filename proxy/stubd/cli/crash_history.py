"""The crashes that the `stubd` command can learn of: those on disk, and those in live servers."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress

from stubd.base.errors import ServingError
from stubd.crashes import saved_batches as batches
from stubd.crashes.records import Record, crash_folder, read_record, record_paths
from stubd.status.servers import RunningServer, find_servers, posted_servers


def all_records(pid: int | None, complain: Callable[[str], object]) -> list[Record]:
    """Every recorded crash, newest first. `complain` is told of each unreadable file."""
    folder = crash_folder()
    # A live server still has the records that it could not write to disk.
    ours = [each for each in posted_servers(pid) if each.snapshot["crash_folder"] == str(folder)]
    records = _held_records(ours)
    for path in record_paths(folder):
        try:
            record = read_record(path)
            records[record["id"]] = record
        except FileNotFoundError:
            pass  # a newer crash has just pushed it out
        except (OSError, ServingError) as error:
            complain(str(error))
    wanted = [record for record in records.values() if pid in (None, record["server_pid"])]
    return sorted(wanted, key=lambda record: record["time"], reverse=True)


def find_record(wanted: str, records: list[Record], pid: int | None) -> Record:
    """`wanted` is an id, the start of one, or "last"."""
    if wanted == "last":
        if not records:
            raise ServingError(f"no crash is recorded in {crash_folder()}")
        return records[0]
    found = _starting_with(wanted, records)
    # A server may keep its records in another XDG_STATE_HOME, as under systemd.
    found = found or _starting_with(wanted, _held_records(posted_servers(pid)).values())
    if len(found) > 1:
        ids = ", ".join(record["id"] for record in found[:5])
        raise ServingError(f"'{wanted}' is the start of several ids: {ids}")
    if not found:
        raise ServingError(
            f"no crash '{wanted}' is recorded in {crash_folder()}. `stubd crashes` lists those "
            "that are."
        )
    return found[0]


def fetch_batch(record: Record) -> batches.Batch:
    for server in find_servers(record["server_pid"]):
        with server.ask("batch", record["id"]) as (_, stream):
            return batches.decode(stream, f"the answer of server {server.pid}")
    raise ServingError(
        f"the inputs of crash {record['id']} went with its server (pid {record['server_pid']}). "
        "To keep a crash's inputs, run `stubd crashes ID --save FILE` while the server is up."
    )


def _starting_with(start: str, records: Iterable[Record]) -> list[Record]:
    return [record for record in records if start and record["id"].startswith(start)]


def _held_records(servers: list[RunningServer]) -> dict[str, Record]:
    records: dict[str, Record] = {}
    for server in servers:
        server.refresh()
        with suppress(ServingError), server.ask("records") as (held, _):  # a hung server gives none
            records |= {record["id"]: record for record in held}
    return records
