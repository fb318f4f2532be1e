"""The express lane: how a stub runs the requests of a `Parcel`, with no object for each.

The stub packs each batch's responses for the front end, and the core passes those bytes on. That
covers a batch in which every request succeeds, with outputs that are small or lie in its inputs.
Large inputs stay the front end's: the core neither maps nor lends them.

Before anything else is handled, such as an error, a call to another model, a cancellation, a recall
or a death, `unpack` makes ordinary requests, batches and loans of all that the lane holds. The
usual code then takes over.
"""

from __future__ import annotations

from itertools import groupby
from operator import itemgetter
from time import monotonic_ns
from typing import TYPE_CHECKING

import msgpack

from stubd.inference.parcel import Parcel, ParcelHolder
from stubd.inference.statistics import Times
from stubd.memory.link import Message
from stubd_shm import messages

if TYPE_CHECKING:
    from stubd.stubs.batches import Workload

_PARCEL = itemgetter(0)


class ExpressLane(ParcelHolder):
    __slots__ = ("_stub", "parcels", "passed")

    def __init__(self, stub: Workload) -> None:
        self._stub = stub
        self.parcels: dict[int, Parcel] = {}  # by the key of each batch that is in the lane
        self.passed: list[tuple[Parcel, Times, bytes]] = []  # since the last `settle`
        stub.link.handlers[messages.PASSED] = self._on_passed
        stub.link.handlers[messages.RELEASE] = self._on_release

    def start(self, parcel: Parcel, start: int, end: int) -> int:
        """Sends some of a parcel's requests with the stub's next `flush`. Returns the batches."""
        stub, size, records = self._stub, parcel.batch_size, parcel.records[start:end]
        if size > 1:
            records = [b"".join(records[at : at + size]) for at in range(0, len(records), size)]
        header = messages.batch_header(messages.EXPRESS, size)
        stub.unsent.append(header + header.join(records))
        keys = parcel.keys[start:end:size]
        self.parcels.update(dict.fromkeys(keys, parcel))
        stub.batches.update(dict.fromkeys(keys, ((), ())))  # they keep their places in its order
        stub.model.in_flight += end - start
        parcel.note_holder(self, end - start)
        return len(keys)

    def settle(self) -> None:
        """Counts the batches that have passed, and then hands on their results."""
        if not self.passed:
            return
        passed, self.passed = self.passed, []
        model, now_ns, took_ns = self._stub.model, monotonic_ns(), 0
        for parcel, group in groupby(passed, _PARCEL):
            _, times, results = zip(*group, strict=True)
            requests = len(times) * parcel.batch_size
            model.in_flight -= requests
            parcel.note_holder(self, -requests)
            took_ns += model.statistics.record_parcel(parcel, times, now_ns)
            parcel.pass_on(results)
        self._stub.on_express_done(took_ns // len(passed))

    def unpack(self) -> None:
        stub, model = self._stub, self._stub.model
        parcels, self.parcels = self.parcels, {}
        for key, parcel in parcels.items():
            first = parcel.keys.index(key)
            batch = [parcel.request(index) for index in range(first, first + parcel.batch_size)]
            loans: list[tuple[int, ...]] = []
            for request in batch:
                request.model, request.served_by, request.holder = model.info, model, stub
                request.received_ns = parcel.received_ns
                stub.open[request.key] = request
                loans += stub.link.lend_in_place(request.blocks)
            stub.batches[key] = batch, loans
            parcel.note_holder(self, -len(batch))

    def _on_passed(self, message: Message) -> None:
        _, key, times, results = message
        if (parcel := self.parcels.pop(key, None)) is not None:
            del self._stub.batches[key]
            self.passed.append((parcel, times, results))
        else:
            _, responses, released = msgpack.unpackb(results, use_list=False)
            self._stub.link.take_back(zip(released))
            self._stub.link.handlers[messages.DONE]((messages.DONE, key, responses, (), times, ()))

    def _on_release(self, message: Message) -> None:
        lent = self._stub.link.lent
        if message[1] not in lent:
            self.unpack()
        del lent[message[1]]
