"""What an HTTP client has sent beyond the request that is under way."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable

from stubd.base.errors import ServingError
from stubd.inference.budget import Budget

_MOST_BYTES = 256 << 10  # reading goes on this far, since that is how a hang-up is noticed
_READ_OVERHEAD_BYTES = 64


class ReadAhead:
    """It counts as bytes in flight. What has no room is dropped, and refused in its turn."""

    def __init__(self, budget: Budget, transport: asyncio.Transport) -> None:
        self._budget = budget
        self._transport = transport
        self._reads: deque[bytes] = deque()
        self._position = 0  # in the first read
        self._size = 0
        self._refusal: ServingError | None = None

    def append(self, data: bytes) -> None:
        size = len(data) + _READ_OVERHEAD_BYTES
        if self._refusal is None:
            try:
                self._budget.charge(size)
            except ServingError as error:
                self._refusal = error.with_traceback(None)
            else:
                self._size += size
                self._reads.append(data)
        if self._size > _MOST_BYTES or self._refusal is not None:
            self._transport.pause_reading()

    def hand_over(self, consume: Callable[[bytes, int], int]) -> bool:
        """Offers the oldest read, and says whether nothing is left.

        `consume` takes the data and a position in it, and gives the position that it has reached.
        """
        if self._reads:
            self._position = consume(self._reads[0], self._position)
            if self._reads and self._position == len(self._reads[0]):
                self._release(len(self._reads.popleft()) + _READ_OVERHEAD_BYTES)
                self._position = 0
        elif self._refusal is not None:
            raise self._refusal
        if self._reads or self._refusal is not None:
            return False
        self._transport.resume_reading()
        return True

    def clear(self) -> None:
        self._reads.clear()
        self._release(self._size)

    def _release(self, size: int) -> None:
        self._size -= size
        self._budget.used -= size
