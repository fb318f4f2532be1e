"""Compresses a call's answers in a thread, where zlib frees the GIL, and keeps their order."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from stubd.base.tasks import spawn
from stubd.protocols.compression import deflate
from stubd.protocols.grpc.header_blocks import Headers

if TYPE_CHECKING:
    from stubd.inference.budget import Budget
    from stubd.protocols.grpc.rpc import Bytes

_OVERHEAD_BYTES = 256  # of a message that waits
_BATCH_BYTES = 256 << 10  # small messages go to the thread together


class Compressor:
    """Lives for as long as a call has answers that wait. They count as bytes in flight."""

    def __init__(
        self,
        budget: Budget,
        level: int,
        send: Callable[[list[Bytes]], None],
        on_done: Callable[[Headers | None, Exception | None], None],
    ) -> None:
        self.backlog = 0
        self.status: Headers | None = None  # to follow the messages
        self._budget = budget
        self._level = level
        self._send = send
        self._on_done = on_done
        self._messages: deque[tuple[list[Bytes], int]] = deque()
        self._task = spawn(self._work())

    def add(self, parts: list[Bytes], size: int) -> None:
        size += _OVERHEAD_BYTES
        self._messages.append((parts, size))
        self._count(size)

    def drop(self) -> None:
        self._task.cancel()
        self._messages.clear()
        self._count(-self.backlog)

    async def _work(self) -> None:
        failure = None
        try:
            while self._messages:
                batch, size = [], 0
                while self._messages and size < _BATCH_BYTES:
                    parts, weight = self._messages.popleft()
                    batch.append(parts)
                    size += weight
                for message in await asyncio.to_thread(_compress, batch, self._level):
                    self._send([message])
                self._count(-size)
        except Exception as error:
            failure = error
        self._count(-self.backlog)
        self._on_done(self.status, failure)

    def _count(self, size: int) -> None:
        self.backlog += size
        self._budget.used += size


def _compress(messages: list[list[Bytes]], level: int) -> list[bytes]:
    return [deflate(parts, b"gzip", level) for parts in messages]
