"""A request from the program that holds the server. It is made and read on the caller's thread."""

from __future__ import annotations

import asyncio
import copy
import math
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypedDict

from stubd.embedded.arrays import Plain, Result, as_declared, check_text, copy_in, copy_out
from stubd.embedded.host import Host
from stubd.errors import ServingError, StillLoading
from stubd.faults import as_serving_error
from stubd.inference.request import Response
from stubd.protocols.client_request import ClientRequest
from stubd_shm.codes import Code

Inputs = Mapping[str, Any]


class Options(TypedDict, total=False):
    version: int | str
    outputs: Sequence[str]
    parameters: Mapping[str, bool | int | float | str]
    request_id: str
    timeout: float | None  # seconds, until the last response
    priority: int
    sequence_id: int | str
    sequence_start: bool
    sequence_end: bool


_SENT_AS_PARAMETERS = ("priority", "sequence_id", "sequence_start", "sequence_end")


class Call(ClientRequest):
    __slots__ = (
        "_alarm",
        "_given",
        "_host",
        "_name",
        "_seconds",
        "_version",
        "_waiters",
        "responses",
    )

    def __init__(self, host: Host, name: str, inputs: Inputs, options: Options) -> None:
        ClientRequest.__init__(self, host.frontend)
        self.responses: SimpleQueue[Response] = SimpleQueue()
        self._host, self._name, self._version = host, name, ""
        self._seconds: float | None = None
        self._alarm: asyncio.TimerHandle | None = None
        self._waiters: deque[asyncio.Future[None]] | None = None
        if not isinstance(name, str) or not hasattr(inputs, "items"):
            raise TypeError("a call takes a model's name, and a dict of its inputs by name")
        if options:
            self._take_options(options)
        self._given = [copy_in(key, value, host.allocate) for key, value in inputs.items()]

    # On the caller's thread.

    def abandon(self) -> None:
        if not self.ended:
            self._host.post_if_open(self.cancel)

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
            # One error may fail a whole batch, and raising it writes a traceback into it.
            raise copy.copy(response.error)
        assert self.model is not None
        result = copy_out(response.outputs or ())
        result.parameters = dict(response.parameters or ())
        result.version = self.model.version
        return result

    def _take_options(self, options: Options) -> None:
        for key in options.keys() - Options.__annotations__.keys():
            raise TypeError(f"unknown option '{key}'; there are {list(Options.__annotations__)}")
        self._version = str(options.get("version", ""))
        self.id = options.get("request_id", "")
        self._seconds = seconds = options.get("timeout")
        if seconds is not None and not 0 <= seconds < math.inf:
            raise ValueError(f"timeout must be a number of seconds, 0 or more, not {seconds}")
        outputs = options.get("outputs", ())
        if isinstance(outputs, str):
            raise TypeError(f"outputs must be a list of names, such as [{outputs!r}]")
        self.outputs = list(dict.fromkeys(outputs)) or None
        reserved = {key: value for key, value in options.items() if key in _SENT_AS_PARAMETERS}
        parameters = {**options.get("parameters", {}), **reserved}
        texts = [each for each in parameters.values() if isinstance(each, str)]
        for text in self.id, *(self.outputs or ()), *parameters, *texts:
            check_text(text)
        self.take_parameters(parameters)

    # On the server's thread.

    def begin(self) -> None:
        if self._seconds is not None:
            self._alarm = self._host.loop.call_later(self._seconds, self._time_out)
        self._start()

    def deliver(self, response: Response) -> None:
        if response.final and self._alarm is not None:
            self._alarm.cancel()
        self.responses.put(response)
        while self._waiters:
            waiter = self._waiters.popleft()
            with suppress(RuntimeError):  # the caller's loop has closed
                waiter.get_loop().call_soon_threadsafe(_wake, waiter)

    def _start(self) -> None:
        if self.ended:
            return
        try:
            model = self.frontend.model_to_run(self._name, self._version)
            if model.decoupled and not isinstance(self, StreamingCall):
                raise ServingError(
                    f"model '{self._name}' is decoupled, so it may give any number of responses. "
                    "Use stream().",
                    Code.UNSUPPORTED,
                )
            specs, given, self._given = model.signature.inputs, self._given, []
            self.inputs = [
                as_declared(each, specs.get(each.name)) if isinstance(each, Plain) else each
                for each in given
            ]
            model.infer(self)
        except StillLoading as loading:
            loading.then(self._start)
        except Exception as error:
            self.fail(as_serving_error(error))

    def _time_out(self) -> None:
        message = f"model '{self._name}' did not finish within the timeout of {self._seconds:g} s"
        self.cancel(ServingError(message, Code.DEADLINE_EXCEEDED))


class StreamingCall(Call):
    """Each thread counts for itself, so the backlog needs no lock."""

    __slots__ = ("_bytes_delivered", "bytes_read")

    def __init__(self, host: Host, name: str, inputs: Inputs, options: Options) -> None:
        super().__init__(host, name, inputs, options)
        self._bytes_delivered = self.bytes_read = 0

    def begin(self) -> None:
        self._host.streams.add(self)
        super().begin()

    def backlog(self) -> int:
        return self._bytes_delivered - self.bytes_read

    def deliver(self, response: Response) -> None:
        self._bytes_delivered += response.size
        if response.final:
            self._host.streams.discard(self)
        super().deliver(response)


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
