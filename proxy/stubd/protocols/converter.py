"""A process for conversions so large that they would keep the event loop from answering probes.

orjson holds the GIL, so a thread would not do. Taking one job at a time bounds the memory too:
as Python objects, numbers take ten times their text, and all of that leaves with the process.
"""

from __future__ import annotations

import asyncio
import io
import pickle
import socket
import struct
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from stubd.base.errors import ServingError
from stubd.base.helper_process import HelperProcess, channel_to_proxy
from stubd.protocols.slicing import LIGHT_COST, Steps, awaited
from stubd_shm.codes import Code
from stubd_shm.messages import INLINE_BYTES

HEAVY_BYTES = 1 << 20  # some 30 ms of work at worst
_IDLE_SECONDS = 10
_SIZE = struct.Struct("<Q")

_Result = TypeVar("_Result")
Allocate = Callable[[int], memoryview]


class Converter:
    def __init__(self, allocate: Allocate) -> None:
        self._allocate = allocate
        self._turn = asyncio.Lock()
        self._helper = HelperProcess(__name__, socket.SOCK_STREAM, _reap_aside)
        self._idle: asyncio.TimerHandle | None = None

    def convert(
        self,
        cost: int,
        is_wanted: Callable[[], bool],
        function: Callable[..., _Result],
        *arguments: Any,
    ) -> Steps[_Result]:
        """Calls a function of plain data: as a step on the loop, or if it is heavy, elsewhere."""
        if cost > HEAVY_BYTES:
            return (yield from awaited(self._in_process(is_wanted, function, *arguments)))
        if cost > LIGHT_COST:
            yield cost
        return function(*arguments)

    async def _in_process(
        self, is_wanted: Callable[[], bool], function: Callable[..., _Result], *arguments: Any
    ) -> _Result:
        """Calls the function in the helper process. Large views in its result use `allocate`."""
        async with self._turn:
            if not is_wanted():
                raise ServingError("Request was cancelled", Code.CANCELLED)
            if self._idle is not None:
                self._idle.cancel()
            try:
                channel = self._helper.channel()
                result, error = await asyncio.to_thread(self._ask, channel, (function, arguments))
            except BaseException as failure:
                self.stop()  # it may be half-way through a message
                if isinstance(failure, OSError | EOFError):
                    message = f"the process that converts large tensors failed: {failure}"
                    raise ServingError(message, Code.OVERLOADED) from None
                raise
            self._idle = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self.stop)
        if error is not None:
            raise ServingError(*error)
        return result  # type: ignore[no-any-return]

    def stop(self) -> None:
        self._helper.stop()

    def _ask(self, channel: socket.socket, job: object) -> Any:
        _send(channel, job)
        return _receive(channel, self._allocate)


def _reap_aside(process: subprocess.Popen[bytes]) -> None:
    """Waits for a killed process in a thread, since freeing its gigabytes takes a while."""
    asyncio.get_running_loop().run_in_executor(None, process.wait)


def _send(channel: socket.socket, value: object) -> None:
    """Sends a pickle of the value, and then the content of each memoryview in it."""
    views: list[memoryview] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, each: object) -> int | None:
            if type(each) is not memoryview:
                return None
            views.append(each)
            return len(each)

    text = io.BytesIO()
    Pickler(text).dump(value)
    channel.sendall(_SIZE.pack(text.tell()))
    for part in text.getbuffer(), *views:
        channel.sendall(part)
    views.clear()  # the class is a cycle, and a body should not wait for the collector


def _receive(channel: socket.socket, allocate: Allocate) -> Any:
    def read(size: int) -> memoryview:
        view = rest = allocate(size) if size > INLINE_BYTES else _private_memory(size)
        while rest:
            if not (count := channel.recv_into(rest)):
                raise EOFError("it was killed, perhaps for lack of memory")
            rest = rest[count:]
        return view

    class Unpickler(pickle.Unpickler):
        persistent_load = staticmethod(read)

    return Unpickler(io.BytesIO(read(*_SIZE.unpack(read(_SIZE.size))))).load()


def _private_memory(size: int) -> memoryview:
    return memoryview(bytearray(size))


def _serve_one(channel: socket.socket) -> None:
    function, arguments = _receive(channel, _private_memory)
    try:
        return _send(channel, (function(*arguments), None))
    except ServingError as refusal:
        error = refusal.message, refusal.code
    except RecursionError:
        error = "the request's JSON is nested too deeply", Code.INVALID_ARG
    except MemoryError:
        error = "the server is out of memory", Code.OVERLOADED
    return _send(channel, (None, error))


if __name__ == "__main__":
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # its death costs one request
    with channel_to_proxy() as proxy, suppress(EOFError, ConnectionError):
        while True:
            _serve_one(proxy)
