"""The deadlines of one connection's calls. They share a timer, as one each costs 2 µs a call."""

from __future__ import annotations

import asyncio
import heapq
from collections.abc import Mapping
from time import monotonic_ns

from stubd.base.errors import ServingError
from stubd.protocols.grpc.writing import Stream
from stubd.protocols.slicing import Slicer
from stubd_shm.codes import Code


class Deadlines:
    def __init__(self, streams: Mapping[int, Stream], slicer: Slicer) -> None:
        """`streams` has those of the connection that are open, by id."""
        self._streams = streams
        self._slicer = slicer
        self._heap: list[tuple[int, int]] = []  # (deadline, stream's id), ended calls included
        self._timer: asyncio.TimerHandle | None = None
        self._timer_ns = 0

    def add(self, stream_id: int, deadline_ns: int) -> None:
        if len(self._heap) > 2 * len(self._streams) + 64:
            self._heap = sorted(each for each in self._heap if each[1] in self._streams)
        heapq.heappush(self._heap, (deadline_ns, stream_id))
        if self._timer is None or deadline_ns < self._timer_ns:
            self._set_timer(deadline_ns)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _set_timer(self, due_ns: int) -> None:
        self.close()
        seconds, self._timer_ns = (due_ns - monotonic_ns()) / 1e9, due_ns
        self._timer = asyncio.get_running_loop().call_later(max(seconds, 0.001), self._expire)

    def _expire(self) -> None:
        heap, now_ns, late = self._heap, monotonic_ns(), []
        while heap and (heap[0][0] <= now_ns or heap[0][1] not in self._streams):
            if stream := self._streams.get(heapq.heappop(heap)[1]):
                late.append(stream.rpc)
        self._timer = None
        if heap:
            self._set_timer(heap[0][0])
        error = ServingError("Deadline Exceeded", Code.DEADLINE_EXCEEDED)
        self._slicer.for_each(late, lambda rpc: rpc.fail(error))
