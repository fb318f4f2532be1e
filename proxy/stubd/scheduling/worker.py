"""What the dispatcher needs of whatever runs its batches, and that worker's place with it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from stubd.inference.parcel import Parcel
from stubd.inference.request import Request
from stubd.scheduling.limiter import Claim


class Worker(Protocol):
    """A stub. It reports back through the dispatcher's `batch_done` and its kin."""

    concurrency: int  # batches that it can run at once
    slots: int  # batches that it may be given to run now; 0 while it takes no work
    depth: int  # the same, with those that may be staged behind them
    batch_ns: int  # how long a batch has lately taken

    @property
    def batches(self) -> Mapping[int, Any]:
        """The batches that the worker has been given and has not finished, by key."""

    @property
    def open(self) -> Mapping[int, Request]:
        """The requests that the worker has not ended, by key. A stream outlives its batch."""

    @property
    def is_busy(self) -> bool: ...

    def start(self, batch: Sequence[Request]) -> None: ...

    def start_parcel(self, parcel: Parcel, start: int, end: int) -> None:
        """Starts the requests with these indexes, in batches of the parcel's `batch_size`."""

    def flush(self) -> None: ...

    def tell_sequence_expired(self, correlation_id: int | str) -> None: ...


class Seat:
    """One stub's place at the dispatcher, from when it is ready until it has retired or died."""

    __slots__ = ("claim", "is_open", "is_paused", "number", "stub")

    def __init__(self, number: int, stub: Worker, claim: Claim | None) -> None:
        self.number = number
        self.stub = stub
        self.claim = claim
        self.is_open = True  # a closed seat gets only the sequences that it already holds
        self.is_paused = False  # it gets nothing from the batcher
