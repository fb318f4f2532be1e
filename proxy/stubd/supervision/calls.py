"""Serves the calls (BLS) that one process makes of other models."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from stubd.errors import ServingError, StillLoading
from stubd.inference.request import Request, Response
from stubd.supervision.link import Link, Message
from stubd_shm import messages
from stubd_shm.codes import Code

if TYPE_CHECKING:
    from stubd.scheduling.limiter import Claim
    from stubd.supervision.stub import Stub


class Call(Request):
    __slots__ = (
        "awaits_load",
        "batch",
        "callee",
        "calls",
        "claim",
        "number",
        "parents",
        "preferred_gpu",
        "unread",
    )

    def __init__(self, calls: Calls, number: int, callee: str) -> None:
        super().__init__()
        self.calls = calls
        self.number = number
        self.callee = callee
        self.from_model = True
        self.awaits_load = False
        self.parents: list[Request] = []
        self.batch: int | None = None  # that the stub was running when the call was made
        self.claim: Claim | None = None
        self.preferred_gpu: int | None = None
        self.unread = 0

    def deliver(self, response: Response) -> None:
        self.calls.answer(self, response)

    def backlog(self) -> int:
        return max(self.unread - messages.REPORT_CONSUMED_BYTES, 0)  # that much may have been read


class Calls:
    def __init__(self, stub: Stub, link: Link) -> None:
        """`link` is the stub's own, or that of one of its forked workers."""
        self._stub = stub
        self._link = link
        self._services = stub.model.services
        self._gpu = self._services.memory.gpu
        self._open: dict[int, Call] = {}
        self._closed = False
        link.handlers |= {
            messages.CALL: self._on_call,
            messages.CANCEL_CALL: self._on_cancel,
            messages.CONSUMED: self._on_consumed,
            messages.BLOCKED: self._on_blocked,
        }

    def cancel_under(self, parent: Request) -> None:
        """Cancels the calls that no request has a use for, now that this one is cancelled."""
        for call in list(self._open.values()):
            if parent in call.parents and all(each.ended for each in call.parents):
                call.cancel()

    def close(self) -> None:
        self._closed = True
        for call in list(self._open.values()):
            call.cancel()

    def answer(self, call: Call, response: Response) -> None:
        self._stub.waits.forget(call)
        if not response.final:
            call.unread += response.size
            return self._send(call, response)
        del self._open[call.number]
        if call.claim is None:
            return self._send(call, response)
        return self._services.limiter.call_ended(call.claim, partial(self._send, call, response))

    def _send(self, call: Call, response: Response) -> None:
        if not self._closed:
            outputs, error = response.outputs, response.error
            if outputs and call.preferred_gpu is not None:
                outputs = [self._gpu.preferably_on(call.preferred_gpu, each) for each in outputs]
            self._link.send(
                (
                    messages.CALL_RESPONSE,
                    call.number,
                    outputs and self._link.lend(outputs),
                    error and (error.message, int(error.code)),
                    response.parameters,
                    response.final,
                )
            )

    def _on_call(self, message: Message) -> None:
        _, number, name, version, request_id, tensors, outputs, extras, streams, at, parents = (
            message
        )
        stub = self._stub
        call = self._open[number] = Call(self, number, name)
        call.id, call.outputs = request_id, outputs or None
        try:
            call.inputs = self._link.adopt(tensors, {})
        except ServingError as unsent:
            return call.fail(unsent)
        if self._gpu.pools:
            call.may_be_on_device = True
        if at != messages.HOST:
            call.device_outputs, call.preferred_gpu = True, at
        call.correlation_id, call.flags, call.timeout_us, call.parameters, _ = extras
        call.parents = [stub.open[key] for key in parents if key in stub.open]
        call.trace = next((each.trace for each in call.parents if each.trace), None)
        call.batch = next(iter(stub.batches), None)
        if call.batch is not None and stub.seat is not None and stub.seat.claim is not None:
            call.claim = stub.seat.claim
            self._services.limiter.call_started(call.claim)
        if call.parents and all(each.ended for each in call.parents):
            call.cancel()  # the cancellation and the call have crossed
        return self._start(call, "" if version < 0 else str(version), streams)

    def _start(self, call: Call, version: str, streams: bool) -> None:
        call.awaits_load = False
        if call.ended:
            return None
        try:
            model = self._services.repository.find(call.callee, version, self._stub.model.namespace)
        except StillLoading as loading:
            call.awaits_load = True
            return loading.then(partial(self._start, call, version, streams))
        except ServingError as error:
            return call.fail(_not_ready(call, error))
        try:
            if model.decoupled and not streams:
                raise ServingError(
                    f"Model {model.name} is using the decoupled. The current BLS request call "
                    "doesn't support models using the decoupled transaction policy. Please use "
                    "'decoupled=True' argument to the 'exec' call.",
                    Code.UNSUPPORTED,
                )
            model.infer(call)
        except ServingError as error:
            call.fail(error)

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
            return None
        if call.awaits_load and stub.is_starting and batch is not None:
            return call.cancel(_not_ready(call, ServingError("it is loading", Code.UNAVAILABLE)))
        if self._link is not stub.link:
            # A worker cannot see its stub's threads. A batch as old as the call is likely waiting.
            batch, whole_instance = call.batch, False
        if stub.waits.note(call, batch, whole_instance):
            call.cancel(
                ServingError(
                    f"deadlock: the call from model '{stub.model.name}' to model '{call.callee}' "
                    "can never be served, because every instance that could run it is itself "
                    "waiting for a call. Raise count in instance_group, or write `async def "
                    "execute` with async_exec() and MAX_CONCURRENT_EXECUTES.",
                    Code.UNAVAILABLE,
                )
            )
        return None


def _not_ready(call: Call, cause: ServingError) -> ServingError:
    return ServingError(
        f"Failed for execute the inference request. Model '{call.callee}' is not ready. "
        f"{cause.message}",
        cause.code,
    )
