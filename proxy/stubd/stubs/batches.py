"""The work that one stub has: batches out, responses in, and the recall of what never started.

This is the path of every request. `Stub` inherits it, so that reaching it costs no extra hop.
"""

from __future__ import annotations

import asyncio
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from itertools import islice
from typing import Any

from stubd.base.errors import ModelError, ServingError
from stubd.base.faults import as_serving_error
from stubd.inference.backpressure import BackPressure
from stubd.inference.parcel import Parcel
from stubd.inference.request import Request, Response, Tensor, fail_all
from stubd.memory.link import Message, places_in
from stubd.scheduling.dispatcher import Dispatcher
from stubd.scheduling.quarantine import take_sample
from stubd.scheduling.worker import Seat
from stubd.stubs.express import ExpressLane
from stubd.stubs.link import Adopted, Link
from stubd.stubs.supervisor import StubOwner
from stubd_shm import messages
from stubd_shm.codes import Code
from stubd_shm.messages import INLINE_BYTES
from stubd_shm.ring import take_count
from stubd_shm.spinning import SPIN_NS

# Batches are staged behind a running one while they would all be done within this time, so that
# the stub never waits for the proxy. If the running one turns out slow, they are recalled.
_STAGED_NS = 1_000_000
_MOST_STAGED = 64
_QUICK_NS = _STAGED_NS // _MOST_STAGED
_RECALL_SECONDS = 0.02


class Workload(ABC):
    # For what every request reads. CPython is slower on a dict of 30 attributes or more.
    __slots__ = (
        "__dict__",
        "_dispatcher",
        "_recall_timer",
        "_skips_owed",
        "_takes_work",
        "_unticketed",
        "back_pressure",
        "batch_ns",
        "batches",
        "concurrency",
        "depth",
        "express",
        "has_worked",
        "link",
        "model",
        "open",
        "requests_taken",
        "seat",
        "slots",
        "unsent",
    )

    is_async = False  # its `execute`, which the first call shows

    def __init__(self, model: StubOwner, link: Link) -> None:
        self.model = model
        self.link = link
        self.seat: Seat | None = None
        self.on_worn_out: Callable[[str, str], None] | None = None

        # Sent and not yet done, oldest first: the requests, and the places lent for them.
        self.batches: dict[int, tuple[Sequence[Request], Sequence[tuple[int, ...]]]] = {}
        self.open: dict[int, Request] = {}  # that it has not ended, cancelled ones included
        self.back_pressure = BackPressure(
            model.supervisor.settings,
            model.supervisor.gateway.budget,
            lambda key: link.send((messages.CREDIT, key)),
            self.open,
            self._has_queue,
        )
        self.requests_taken = 0
        self.has_worked = False
        self.concurrency = 1  # batches that may run at once
        self.slots = self.depth = 0  # batches that it may have: to run now; with those staged

        self._loop = asyncio.get_running_loop()
        self._dispatcher: Dispatcher | None = None
        self._takes_work = False
        self.batch_ns = _STAGED_NS  # a running estimate, quick to rise
        self._unticketed = self._skips_owed = 0
        # Messages with batches, until `flush`. The link may send its outbox at any time, and a stub
        # skips a batch that comes before its ticket.
        self.unsent: list[bytes] = []
        self._recall_timer: asyncio.TimerHandle | None = None
        self.express = ExpressLane(self)
        link.after_reading = self.express.settle
        link.handlers |= {
            messages.DONE: self._on_done,
            messages.SKIPPED: self._on_skipped,
            messages.RESPONSE: self._on_response,
            messages.NEED_CREDIT: self._on_need_credit,
        }

    @abstractmethod
    def withdraw(self, request: Request) -> None: ...

    @abstractmethod
    def is_stuck(self, request: Request, stuck: Container[Any]) -> bool: ...

    @property
    def is_busy(self) -> bool:
        """Whether the stub has work. A cancelled stream is none: its sender may never close."""
        return bool(self.batches) or any(not request.ended for request in self.open.values())

    def wear_out(self, cause: str, reason: str) -> None:
        worn_out, self.on_worn_out = self.on_worn_out, None
        if worn_out is not None:
            worn_out(cause, reason)

    def start(self, batch: Sequence[Request]) -> None:
        """Sends a batch with the next `flush`.

        If that cannot be done, as when memory runs out, the request that was the trouble fails,
        and the others go back to the dispatcher.
        """
        link = self.link
        pack = link.channel.pack
        records: list[bytes] = []
        loans: list[tuple[int, ...]] = []
        try:
            for request in batch:
                request.holder = self
                self.open[request.key] = request
                record = request.packed
                if record is None or request.extra_inputs or request.trace or request.keeps_inputs:
                    inputs = request.inputs
                    if request.extra_inputs:
                        inputs = [*inputs, *request.extra_inputs]
                    for tensor in inputs:
                        if len(tensor[3]) > INLINE_BYTES or request.may_be_on_device:
                            inputs = self._lend(request, inputs, loans)
                            break
                    record = pack(request.as_record(request.key, inputs))
                elif request.blocks:
                    loans += link.lend_in_place(request.blocks)
                records.append(record)
            self.unsent.append(
                messages.batch_header(messages.EXECUTE, len(records)) + b"".join(records)
            )
        except Exception as fault:
            is_one = len(records) < len(batch) and request.key > 0  # a filler is nobody's request
            fail_all([request] if is_one else batch, as_serving_error(fault))
            return self._return_batch(batch, loans)
        self.batches[batch[0].key] = batch, loans
        self._unticketed += 1
        self.requests_taken += len(batch)
        if 0 < self.model.limits.requests <= self.requests_taken:
            self.wear_out("max_requests", f"it has taken {self.requests_taken} (MAX_REQUESTS)")
        return None

    def start_parcel(self, parcel: Parcel, start: int, end: int) -> None:
        self._unticketed += self.express.start(parcel, start, end)
        self.requests_taken += end - start

    def on_express_done(self, mean_ns: int) -> None:
        self._note_duration(mean_ns)
        if self._has_queue() and self._dispatcher is not None:
            self._dispatcher.wake()
        if self.model.progress.waiters:
            self.model.progress.notify()

    def _lend(
        self, request: Request, inputs: Sequence[Tensor], loans: list[tuple[int, ...]]
    ) -> Sequence[Any]:
        """Returns the inputs as a message has them, and adds each lent place to `loans`."""
        if not request.may_be_on_device:
            take_sample(request)
        records = self.link.lend(inputs, copies=request.keeps_inputs)
        loans += places_in(records)
        return records

    def flush(self) -> None:
        if not self._unticketed:
            return
        os.eventfd_write(self.link.channel.descriptors.tickets, self._unticketed)
        self._unticketed = 0
        self.link.outbox += self.unsent
        self.unsent.clear()
        self.link.flush()
        if len(self.batches) > self.concurrency:
            self._watch_staged()
        if self.batch_ns < SPIN_NS:
            polling = self.model.supervisor.polling
            if self.model.in_flight > 1:
                polling.rest()
            else:
                polling.expect_soon()

    def recall(self) -> None:
        """Takes back the batches not yet started. The stub gets none until it has noticed."""
        self.flush()
        self.express.unpack()
        unstarted = 0
        while take_count(self.link.channel.descriptors.tickets):
            unstarted += 1
        self._skips_owed += unstarted
        self._recount_room()
        for key in list(islice(reversed(self.batches), unstarted)):
            batch, loans = self.batches.pop(key)
            self.requests_taken -= len(batch)
            self._return_batch(batch, loans)

    def _return_batch(self, batch: Sequence[Request], loans: Sequence[tuple[int, ...]]) -> None:
        self.link.take_back(loans)
        for request in batch:
            self.open.pop(request.key, None)  # a filler may be in the batch many times
            if request.ended:
                self.link.send((messages.FORGET, request.key))
        if self._dispatcher is not None and self.seat is not None:
            self._dispatcher.batch_returned(self.seat, batch)
        else:
            fail_all(batch, ServingError("its stub never started it", Code.INTERNAL))

    def allow_overlap(self) -> None:
        """Lets batches run at once, since the model's `execute` has turned out to be async."""
        self.is_async, limit = True, self.model.limits.concurrent_executes
        self.concurrency = sys.maxsize if self.model.decoupled else limit
        self._recount_room()

    def _has_queue(self) -> bool:
        return self._dispatcher is not None and self._dispatcher.queue_depth > 0

    def _set_takes_work(self, takes_work: bool) -> None:
        self._takes_work = takes_work
        self._recount_room()

    def _lose_batches(self) -> None:
        """Tells the dispatcher of the batches that the dead stub had started."""
        batches, self.batches = self.batches, {}
        self.has_worked = self.has_worked or bool(batches)
        if self._dispatcher is not None and self.seat is not None:
            self._dispatcher.batches_lost(self.seat, len(batches), list(self.open.values()))

    def _recount_room(self) -> None:
        had_room = self.slots
        if self._skips_owed or not self._takes_work:
            self.slots = self.depth = 0
            return
        self.slots = self.depth = self.concurrency
        if self.concurrency == 1 and self.seat is not None and self.seat.claim is None:
            self.depth = 1 + min(_STAGED_NS // (self.batch_ns + 1), _MOST_STAGED)
        if self.slots > had_room and self._dispatcher is not None:
            self._dispatcher.wake()

    def _watch_staged(self) -> None:
        if self._recall_timer is None:
            first = next(iter(self.batches))
            self._recall_timer = self._loop.call_later(_RECALL_SECONDS, self._recall_if_slow, first)

    def _recall_if_slow(self, first: int) -> None:
        self._recall_timer = None
        if len(self.batches) > self.concurrency:
            self.link.catch_up()  # it may be the proxy that was slow
            if first in self.batches:
                self.recall()
            if len(self.batches) > self.concurrency:
                self._watch_staged()

    # Messages.

    def _on_done(self, message: Message) -> None:
        _, key, responses, again, times, isolated = message
        if key in self.express.parcels:
            self.express.unpack()
        batch, _ = self.batches.pop(key)
        if (took_ns := times[3] - times[0]) >= _QUICK_NS or self.depth <= _MOST_STAGED:
            self._note_duration(took_ns)  # otherwise the stub has all the room that it can have
        for request_key in again or isolated:
            if (request := self.open.pop(request_key, None)) and request.ended:
                self.link.send((messages.FORGET, request_key))
        if self._dispatcher is not None and self.seat is not None:
            try:
                self._dispatcher.batch_done(self.seat, batch, again, times)
                if isolated:
                    self._dispatcher.run_alone([each for each in batch if each.key in isolated])
            except Exception as fault:
                fail_all(batch, as_serving_error(fault))
        self._respond(responses)

    def _note_duration(self, took_ns: int) -> None:
        self.has_worked, before_ns = True, self.batch_ns
        self.batch_ns = took_ns if took_ns > before_ns else (took_ns + 3 * before_ns) >> 2
        self._recount_room()

    def _on_response(self, message: Message) -> None:
        if self.express.parcels:
            self.express.unpack()
        self._respond([message[1:]])

    def _respond(self, responses: Sequence[Message]) -> None:
        if self.express.passed:
            self.express.settle()  # those answers came first
        signature = self.model.signature
        declared_shapes = signature.output_shapes
        adopted: Adopted = {}
        for key, outputs, error, parameters, final in responses:
            for name, datatype, shape, data in outputs or ():
                if type(data) is not bytes or declared_shapes.get((name, datatype, shape)) != shape:
                    try:
                        outputs = signature.as_declared(self.link.adopt(outputs, adopted))
                    except (ServingError, MemoryError) as fault:
                        unsent = as_serving_error(fault)
                        outputs, error = None, (unsent.message, unsent.code)
                    break
            request = self.open.pop(key, None) if final else self.open.get(key)
            if request is None:
                continue
            if not final and self.back_pressure.held:
                self.back_pressure.served.add(key)
            if not request.ended:
                failure = error and ModelError(error[0], Code(error[1]))
                request.respond(Response(outputs, failure, parameters, final))
            elif final:
                self.link.send((messages.FORGET, key))
        if self.model.progress.waiters:
            self.model.progress.notify()

    def _on_skipped(self, _message: Message) -> None:
        self._skips_owed -= 1
        self.model.progress.notify()
        self._recount_room()

    def _on_need_credit(self, message: Message) -> None:
        self.back_pressure.grant_when_read(message[1], self.open.get(message[1]))
