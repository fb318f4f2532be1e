"""Serves the calls (BLS) that one process makes of other models."""

from __future__ import annotations

import asyncio
from functools import partial
from typing import TYPE_CHECKING

from stubd.base.errors import ServingError
from stubd.base.faults import as_serving_error
from stubd.base.tasks import once_a_turn
from stubd.inference.budget import REQUEST_OVERHEAD_BYTES
from stubd.inference.envelope import Envelope, asking_for
from stubd.inference.request import Request, Response
from stubd.stubs.deadlocks import Wait
from stubd.stubs.link import Link, Message
from stubd_shm import messages
from stubd_shm.codes import Code

if TYPE_CHECKING:
    from stubd.scheduling.limiter import Claim
    from stubd.stubs.stub import Stub

_NEEDS_STREAM = (
    "Model {name} is using the decoupled. The current BLS request call doesn't support models "
    "using the decoupled transaction policy. Please use 'decoupled=True' argument to the 'exec' "
    "call."
)


class BlsCall(Request):
    """A request that a model makes of another model."""

    __slots__ = (
        "batch",
        "callee",
        "calls",
        "charged",
        "claim",
        "is_from_warm_up",
        "number",
        "parents",
        "preferred_gpu",
        "refusal_of_streams",
        "unread",
    )

    def __init__(self, calls: Calls, number: int, callee: str) -> None:
        Request.__init__(self)
        self.calls = calls
        self.number = number
        self.callee = callee
        self.from_model = True
        self.charged = 0  # against the bytes in flight
        self.parents: list[Request] = []
        self.batch: int | None = None  # that the stub was running when the call was made
        self.claim: Claim | None = None
        self.preferred_gpu: int | None = None
        self.unread = 0

    def deliver(self, response: Response) -> None:
        error = response.error
        # A call is charged before its callee is looked for, so this is an error of that search.
        if error and self.model is None and self.charged and error.code is not Code.CANCELLED:
            message = (
                f"Failed for execute the inference request. Model '{self.callee}' is not ready."
            )
            response = Response(None, ServingError(f"{message} {error.message}", error.code))
        self.calls.answer(self, response)

    def serves(self, other: Request) -> bool:
        return self is other or any(parent.serves(other) for parent in self.parents)

    def backlog(self) -> int:
        return max(self.unread - messages.REPORT_CONSUMED_BYTES, 0)  # that much may have been read


class Calls:
    def __init__(self, stub: Stub, link: Link) -> None:
        """`link` is the stub's own, or that of one of its forked workers."""
        self._stub = stub
        self._link = link
        self._supervisor = stub.model.supervisor
        self._gateway = self._supervisor.gateway
        self._waits = self._supervisor.deadlocks.waits
        self._gpu = self._supervisor.memory.gpu
        self._open: dict[int, BlsCall] = {}
        self._closed = False
        self._cancelled_parents: set[Request] = set()
        self._sweep_soon = once_a_turn(asyncio.get_running_loop(), self._cancel_unwanted)
        link.handlers |= {
            messages.CALL: self._on_call,
            messages.CANCEL_CALL: self._on_cancel,
            messages.CONSUMED: self._on_consumed,
            messages.BLOCKED: self._on_blocked,
        }

    def cancel_under(self, parent: Request) -> None:
        """Cancels the calls that no request has a use for, now that this one is cancelled."""
        if self._open:
            self._cancelled_parents.add(parent)
            self._sweep_soon()

    def _cancel_unwanted(self) -> None:
        cancelled, self._cancelled_parents = self._cancelled_parents, set()
        for call in list(self._open.values()):
            if all(each.ended for each in call.parents) and not cancelled.isdisjoint(call.parents):
                call.cancel()

    def close(self) -> None:
        self._closed = True
        for call in list(self._open.values()):
            call.cancel()

    def answer(self, call: BlsCall, response: Response) -> None:
        self._waits.pop(call, None)
        if not response.final:
            call.unread += response.size
            return self._send(call, response)
        self._open.pop(call.number, None)
        self._gateway.budget.used -= call.charged
        claim, call.claim, call.charged = call.claim, None, 0
        if claim is None:
            return self._send(call, response)
        return self._supervisor.limiter.call_ended(claim, partial(self._send, call, response))

    def _send(self, call: BlsCall, response: Response) -> None:
        if self._closed:
            return None
        outputs, error, final = response.outputs, response.error, response.final
        try:
            if outputs and call.preferred_gpu is not None:
                outputs = [self._gpu.preferably_on(call.preferred_gpu, each) for each in outputs]
            records = outputs and self._link.lend(outputs)
        except Exception as fault:
            records, error = None, as_serving_error(fault)
            if not final:
                return call.cancel(error)
        failure = error and (error.message, int(error.code))
        self._link.send(
            (messages.CALL_RESPONSE, call.number, records, failure, response.parameters, final)
        )
        return None

    def _on_call(self, message: Message) -> None:
        _, number, name, version, request_id, tensors, outputs, extras, streams, at, parents = (
            message
        )
        stub, budget = self._stub, self._gateway.budget
        call = self._open[number] = BlsCall(self, number, name)
        call.id, size = request_id, REQUEST_OVERHEAD_BYTES
        try:
            call.inputs = self._link.adopt(tensors, {})
            for tensor in call.inputs:
                size += len(tensor[3])
            if len(self._open) > 1:  # one call always fits, or a full server would finish nothing
                budget.check_room(size)
        except ServingError as unsent:
            return call.fail(unsent)
        budget.used += size
        call.charged = size
        if self._gpu.pools:
            call.may_be_on_device = True
        if at != messages.HOST:
            call.device_outputs, call.preferred_gpu = True, at
        sequence, flags, timeout_us, parameters, _ = extras
        if sequence or flags or timeout_us or parameters:
            call.envelope = Envelope(outputs or None, parameters, sequence, flags, 0, timeout_us)
        elif outputs:
            call.envelope = asking_for(outputs)
        if stub.express.parcels:
            stub.express.unpack()
        call.parents = [stub.open[key] for key in parents if key in stub.open]
        for parent in call.parents:
            call.trace = call.trace or parent.trace
        if call.parents and call.parents[0].deadline_ns:  # it is of use while any of them waits
            deadlines = [parent.deadline_ns for parent in call.parents]
            call.deadline_ns = min(deadlines) and max(deadlines)
        call.batch = next(iter(stub.batches), None)
        if call.batch is not None and stub.seat is not None and stub.seat.claim is not None:
            call.claim = stub.seat.claim
            self._supervisor.limiter.call_started(call.claim)
        if call.parents and all(each.ended for each in call.parents):
            call.cancel()  # the cancellation and the call have crossed
        call.is_from_warm_up = stub.is_starting
        call.refusal_of_streams = "" if streams else _NEEDS_STREAM
        version_text = "" if version < 0 else str(version)
        return self._gateway.submit(call, name, version_text, stub.model.namespace)

    def _on_cancel(self, message: Message) -> None:
        if call := self._open.get(message[1]):
            call.cancel()

    def _on_consumed(self, message: Message) -> None:
        if call := self._open.get(message[1]):
            call.unread -= message[2]

    def _on_blocked(self, message: Message) -> None:
        _, number, batch, whole_instance = message
        stub, call = self._stub, self._open.get(number)
        if call is None:
            return
        if self._link is not stub.link:
            # A worker cannot see its stub's threads. A batch as old as the call is likely waiting.
            batch, whole_instance = call.batch, False
        if call.model is None:  # its callee is loading
            cause = "it is loading, and its warm-up is waiting for this call"
            error = ServingError(cause, Code.UNAVAILABLE)
        else:
            error = ServingError(
                f"deadlock: the call from model '{stub.model.name}' to model '{call.callee}' "
                "can never be served, because every instance that could run it is itself "
                "waiting for a call. Raise count in instance_group, or write `async def "
                "execute` with async_exec() and MAX_CONCURRENT_EXECUTES.",
                Code.UNAVAILABLE,
            )
        self._supervisor.deadlocks.note(call, Wait(stub, batch, whole_instance, error))
