"""Keeps each crash: its record on disk, and for a while its batch in memory."""

from __future__ import annotations

import queue
import threading

from stubd.base.errors import ServingError
from stubd.base.log import log
from stubd.crashes.describing import batch_of, record_of
from stubd.crashes.records import Record, crash_folder, index_to_drop, write_record
from stubd.crashes.saved_batches import Batch
from stubd.crashes.stacks import add_source_lines
from stubd.stubs.crashes import Crash

MOST_BATCHES = 16
MOST_BYTES = 256 << 20
_MOST_UNWRITTEN = 64
_SECONDS_TO_FLUSH = 3


class Recorder:
    def __init__(self) -> None:
        self.folder = crash_folder()
        # Oldest first: the record, the batch unless it was too large, and the bytes that it holds.
        self._kept: list[tuple[Record, Batch | None, int]] = []
        self._unwritten: queue.SimpleQueue[Record | None] = queue.SimpleQueue()
        # A daemon, so that a disk that hangs cannot hold up the server's exit.
        self._writer = threading.Thread(target=self._write, name="crash records", daemon=True)
        self._writer.start()

    def record(self, crash: Crash) -> None:
        record = record_of(crash)
        if self._unwritten.qsize() < _MOST_UNWRITTEN:
            self._unwritten.put(record)
        batch = batch_of(crash, record)
        size = _held_bytes(batch)
        kept = self._kept
        kept.append((record, batch, size) if size <= MOST_BYTES else (record, None, 0))
        if len(kept) > MOST_BATCHES:
            del kept[index_to_drop([each[0]["group"] for each in kept])]
        while sum(each[2] for each in kept) > MOST_BYTES:
            index = next(index for index, each in enumerate(kept) if each[2])
            kept[index] = kept[index][0], None, 0

    def records(self) -> list[Record]:
        return [record for record, _, _ in self._kept]

    def batch(self, crash_id: str) -> Batch:
        for record, batch, _ in self._kept:
            if record["id"] == crash_id and batch is not None:
                return batch
        raise ServingError(
            f"the inputs of crash {crash_id} are not kept: a server holds those of its last "
            f"{MOST_BATCHES} crashes, up to {MOST_BYTES >> 20} MiB in all"
        )

    def close(self) -> None:
        self._kept.clear()
        self._unwritten.put(None)
        self._writer.join(_SECONDS_TO_FLUSH)

    def _write(self) -> None:
        last_errno = None
        while record := self._unwritten.get():
            add_source_lines(record["threads"])
            try:
                write_record(self.folder, record)
                last_errno = None
            except OSError as error:
                if error.errno != last_errno:
                    last_errno = error.errno
                    log.warning(
                        f"cannot write crash records to {self.folder}: {error.strerror}. The last "
                        f"{MOST_BATCHES} stay readable while this server runs. XDG_STATE_HOME "
                        "chooses another place."
                    )


def _held_bytes(batch: Batch) -> int:
    """Counts the memory that a batch keeps alive: each whole block that it has a view of."""
    owners = [each.obj if isinstance(each, memoryview) else each for each in batch.data]
    tensors = sum({id(owner): memoryview(owner).nbytes for owner in owners}.values())
    return tensors + (len(repr(batch.requests)) if batch.requests else 0)
