"""One call to `stubd.Server`, passed between the caller's thread and the server's.

Ctrl-C may stop the caller's thread between any two bytecodes, even in a finalizer. So that thread
never takes a lock, changes the server's state or holds a block of the heap. It has only the
`EmbeddedCall`. The request that stands for the call lives and dies on the server's thread.
"""

from __future__ import annotations

import asyncio
import copy
import math
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from queue import SimpleQueue
from time import monotonic_ns
from typing import Any, TypedDict, cast

from stubd.base.errors import ServingError
from stubd.base.faults import as_serving_error
from stubd.embedded.arrays import (
    BorrowedArray,
    PlainValues,
    Result,
    as_inputs,
    as_result,
    check_text,
    into_heap,
    out_of_heap,
    take_input,
)
from stubd.embedded.host import Host
from stubd.inference.envelope import Envelope
from stubd.inference.request import Response, Tensor
from stubd.protocols.client_request import ClientRequest
from stubd.protocols.parameters import Fields, read_parameters
from stubd.protocols.slicing import JobQueue, Steps
from stubd_shm.codes import Code

Inputs = Mapping[str, Any]


class CallOptions(TypedDict, total=False):
    version: int | str
    outputs: Sequence[str]
    parameters: Mapping[str, bool | int | float | str]
    request_id: str
    timeout: float | None  # seconds, until the last response
    priority: int
    sequence_id: int | str
    sequence_start: bool
    sequence_end: bool


_NEEDS_STREAM = "model '{name}' is decoupled, so it may give any number of responses. Use stream()."
_SENT_AS_PARAMETERS = ("priority", "sequence_id", "sequence_start", "sequence_end")


class EmbeddedCall:
    __slots__ = (
        "_copied",
        "_host",
        "_waiters",
        "bytes_read",
        "given",
        "has_ended",
        "id",
        "is_stream",
        "name",
        "outputs",
        "parameters",
        "responses",
        "seconds",
        "version",
        "version_found",
    )

    def __init__(
        self, host: Host, name: str, inputs: Inputs, options: CallOptions, is_stream: bool = False
    ) -> None:
        self.responses: SimpleQueue[Response] = SimpleQueue()
        self._host, self.name, self.is_stream = host, name, is_stream
        self.id = self.version = ""
        self.outputs: tuple[str, ...] | None = None
        self.parameters: dict[str, Any] | None = None
        self.seconds: float | None = None
        self.bytes_read = 0  # only the caller's thread writes this
        self.version_found, self.has_ended = 0, False  # and only the server's thread these
        self._copied: SimpleQueue[None] | None = None
        self._waiters: deque[asyncio.Future[None]] | None = None
        if not isinstance(name, str) or not hasattr(inputs, "items"):
            raise TypeError("a call takes a model's name, and a dict of its inputs by name")
        if options:
            self._take_options(options)
        self.given = [take_input(key, value) for key, value in inputs.items()]

    # On the caller's thread.

    def send(self) -> None:
        """Posts the call. The caller must not change its arrays until the answer has come."""
        self._host.post(_begin, self._host, self)

    def send_and_wait_for_copies(self) -> None:
        if BorrowedArray in map(type, self.given):
            self._copied = SimpleQueue()
        self.send()
        if self._copied is not None:
            self._copied.get()

    def abandon(self) -> None:
        if not self.has_ended:
            self._host.post_if_open(_cancel, self._host, self)

    async def next_response(self) -> Response:
        if self._waiters is None:
            self._waiters = deque()
        while self.responses.empty():
            waiter = asyncio.get_running_loop().create_future()
            self._waiters.append(waiter)
            if self.responses.empty():  # or it came before the waiter could be seen
                await waiter
        return self.responses.get()

    def result_of(self, response: Response) -> Result:
        if response.error is not None:
            raise response.error
        result = as_result(response.outputs or ())
        result.parameters = dict(response.parameters or ())
        result.version = self.version_found
        return result

    def _take_options(self, options: CallOptions) -> None:
        for key in options.keys() - CallOptions.__annotations__.keys():
            raise TypeError(
                f"unknown option '{key}'; there are {list(CallOptions.__annotations__)}"
            )
        self.version = str(options.get("version", ""))
        self.id = options.get("request_id", "")
        self.seconds = seconds = options.get("timeout")
        if seconds is not None and not 0 <= seconds < math.inf:
            raise ValueError(f"timeout must be a number of seconds, 0 or more, not {seconds}")
        outputs = options.get("outputs", ())
        if isinstance(outputs, str):
            raise TypeError(f"outputs must be a list of names, such as [{outputs!r}]")
        self.outputs = tuple(dict.fromkeys(outputs)) or None
        reserved = {key: value for key, value in options.items() if key in _SENT_AS_PARAMETERS}
        parameters = {**options.get("parameters", {}), **reserved}
        texts = [each for each in parameters.values() if isinstance(each, str)]
        for text in self.id, *(self.outputs or ()), *parameters, *texts:
            check_text(text)
        self.parameters = parameters

    # On the server's thread.

    def return_arrays(self) -> None:
        if self._copied is not None:
            self._copied.put(None)

    def put(self, response: Response) -> None:
        self.responses.put(response)
        self.has_ended = response.final
        while self._waiters:
            waiter = self._waiters.popleft()
            with suppress(RuntimeError):  # the caller's loop has closed
                waiter.get_loop().call_soon_threadsafe(_wake, waiter)


def _begin(host: Host, call: EmbeddedCall) -> None:
    try:
        _CallRequest(host, call).begin()
    except Exception as error:
        call.return_arrays()
        call.put(Response(None, copy.copy(as_serving_error(error))))


def _cancel(host: Host, call: EmbeddedCall) -> None:
    if (request := host.requests.get(call)) is not None:
        request.cancel()


class _CallRequest(ClientRequest):
    __slots__ = (
        "_alarm",
        "_bytes_delivered",
        "_call",
        "_given",
        "_host",
        "_outbox",
        "refusal_of_streams",
    )

    def __init__(self, host: Host, call: EmbeddedCall) -> None:
        ClientRequest.__init__(self, host.frontend, call.name, call.version)
        self.refusal_of_streams = "" if call.is_stream else _NEEDS_STREAM
        self._host, self._call = host, call
        self._given, call.given = call.given, []
        self._alarm: asyncio.TimerHandle | None = None
        self._outbox: JobQueue | None = None
        self._bytes_delivered = 0
        self.id = call.id
        self.has_counted_strings = True  # they are packed here
        if call.parameters or call.outputs:
            fields: Fields = {"outputs": call.outputs}
            read_parameters(call.parameters or {}, fields)
            self.envelope = Envelope(**fields)

    def begin(self) -> None:
        host, call = self._host, self._call
        if call.seconds is not None:
            self._alarm = host.loop.call_later(call.seconds, self._time_out)
            self.deadline_ns = monotonic_ns() + int(min(call.seconds, 10**9) * 10**9)
        host.requests[call] = self
        if call.is_stream:
            host.streams.add(self)
        self.frontend.slicer.run(self._send(), self.fail, lambda: not self.ended)

    def backlog(self) -> int:
        """A stream's unread bytes. Each thread writes only its own count, so no lock is needed."""
        return self._bytes_delivered - self._call.bytes_read if self._call.is_stream else 0

    def deliver(self, response: Response) -> None:
        call, outbox = self._call, self._outbox
        if call.is_stream:
            self._bytes_delivered += response.size
        if response.final:
            self._host.requests.pop(call, None)
            self._host.streams.discard(self)
            if self._alarm is not None:
                self._alarm.cancel()
        if response.error is not None:
            # One error may fail a whole batch, and a traceback would bring the server's frames.
            response = Response(None, copy.copy(response.error), None, response.final)
        elif self.model is not None:
            call.version_found = self.model.version
        for tensor in response.outputs or ():
            if type(tensor[3]) is not bytes:
                break
        else:
            if outbox is None or not outbox.size:
                return call.put(response)
        self._outbox = outbox = outbox or JobQueue(self.frontend.slicer)
        return outbox.add(self._copy_out(response), response.size, self._copy_failed, lambda: True)

    def _send(self) -> Steps[None]:
        try:
            for index, each in enumerate(self._given):
                if isinstance(each, BorrowedArray):
                    allocator = self.frontend.memory.allocator
                    self._given[index] = yield from into_heap(each, allocator)
        finally:
            self._call.return_arrays()
        model = yield from self.frontend.loaded_model(self.model_name, self.model_version)
        self.check_can_take(model)
        given, self._given = cast("list[Tensor | PlainValues]", self._given), []
        self.inputs = as_inputs(given, model.signature)
        self.submit()

    def _copy_out(self, response: Response) -> Steps[None]:
        if response.outputs is not None:
            outputs = yield from out_of_heap(response.outputs)
            response = Response(outputs, None, response.parameters, response.final)
        self._call.put(response)

    def _copy_failed(self, error: ServingError) -> None:
        """A response could not be copied. The call ends with this error in its place."""
        if self.ended:
            self._call.put(Response(None, copy.copy(error)))
        else:
            self.cancel(error)

    def _time_out(self) -> None:
        call = self._call
        message = f"model '{call.name}' did not finish within the timeout of {call.seconds:g} s"
        self.cancel(ServingError(message, Code.DEADLINE_EXCEEDED))


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
