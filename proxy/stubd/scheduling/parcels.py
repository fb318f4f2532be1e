"""Shares a parcel of requests among a model's stubs, when there is nothing else to decide."""

from __future__ import annotations

from collections.abc import Iterable

from stubd.inference.parcel import Parcel
from stubd.scheduling.worker import Seat, Worker

_QUICK_NS = 150_000  # for a slower model, the time that a parcel saves is nothing
_WORTH_A_WAKE_UP_NS = 50_000  # less work than this is not split between two stubs


def _load(stub: Worker) -> int:
    return len(stub.batches)


def share_out(parcel: Parcel, seats: Iterable[Seat]) -> int:
    """Starts whole batches from the parcel's front, idle stubs first. Counts their requests."""
    stubs = []
    for seat in seats:
        if seat.stub.slots and not seat.is_paused:
            if seat.stub.batch_ns > _QUICK_NS or seat.stub.concurrency > 1:
                return 0
            stubs.append(seat.stub)
    stubs.sort(key=_load)
    size, taken, sharers = parcel.batch_size, 0, len(stubs)
    left = len(parcel.keys) // size
    for stub in stubs:
        share = max(-(-left // sharers), _WORTH_A_WAKE_UP_NS // (stub.batch_ns + 1))
        if (count := min(share, left, stub.depth - len(stub.batches))) <= 0:
            break
        try:
            stub.start_parcel(parcel, taken, taken + count * size)
        except MemoryError:  # one by one, they may yet fit
            break
        taken, left, sharers = taken + count * size, left - count, sharers - 1
    return taken
