"""Time slicing, which keeps each turn of the event loop short however many clients have work.

Work whose cost a client chooses, such as parsing its JSON, is written as a generator of steps:

    def answer(tensor):
        yield len(tensor)                     # what the next step costs
        text = render(tensor)
        body = yield from awaited(asyncio.to_thread(compress, text))
        send(body)

A step runs at once while this turn of the loop has time left, so an idle server adds no delay.
Otherwise it waits for a later turn, and health probes and small requests go first.

Costs are in bytes of JSON, or work that takes as long: up to some 30 ns a byte.
"""

from __future__ import annotations

import asyncio
import heapq
import itertools
from collections import deque
from collections.abc import Awaitable, Callable, Generator
from functools import partial
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from stubd.base.errors import ServingError
from stubd.base.faults import as_serving_error
from stubd.protocols.turns import Turns
from stubd_shm.codes import Code

LIGHT_COST = 4 << 10  # up to this, work takes about as long as the rest of its request
COPY_STEP_BYTES, COPIED_BYTES_PER_COST = 8 << 20, 32
_RESTING_TURNS = 8  # a probe on a new connection takes several: to accept, read and answer it
_LONGEST_REST_SECONDS = 0.005

_Result = TypeVar("_Result")
Steps = Generator["int | asyncio.Future[Any]", None, _Result]
Fail = Callable[[ServingError], object]


class _Job(NamedTuple):
    steps: Steps[None]
    fail: Fail
    is_wanted: Callable[[], bool]


class Slicer:
    def __init__(self, turns: Turns) -> None:
        self._loop = asyncio.get_running_loop()
        self._turns = turns
        self._will_work = False
        # Fair queueing: a step is due when it would end if all that wait shared the loop equally.
        # So a cheap step overtakes costly ones, but not for ever.
        self._waiting: list[tuple[float, int, int, _Job]] = []  # a heap: due, arrival, cost, job
        self._virtual_time = 0.0
        self._arrivals = itertools.count()

    def run(self, steps: Steps[None], fail: Fail, is_wanted: Callable[[], bool]) -> None:
        """Any exception goes to `fail`. Steps that have waited are dropped unless `is_wanted`."""
        self._advance(_Job(steps, fail, is_wanted))

    async def result(self, steps: Steps[_Result]) -> _Result:
        future: asyncio.Future[_Result] = self._loop.create_future()

        def settle() -> Steps[None]:
            future.set_result((yield from steps))

        self.run(settle(), future.set_exception, lambda: not future.done())
        return await future

    async def drain(self) -> None:
        """Waits until no step is waiting for its turn."""
        while self._waiting:
            await asyncio.sleep(0)

    def _advance(self, job: _Job) -> None:
        try:
            for need in job.steps:
                if not isinstance(need, int):
                    return need.add_done_callback(partial(self._after, job))
                if self._waiting or not self._turns.has_time():
                    return self._enqueue(job, need)
        except Exception as error:
            job.fail(as_serving_error(error))
            error.__traceback__ = None  # a cycle through a future would keep the request's body
        return None

    def _after(self, job: _Job, future: asyncio.Future[Any]) -> None:
        if not future.cancelled():
            future.exception()  # or asyncio would log that of a job which is no longer wanted
            self._resume(job)

    def _resume(self, job: _Job) -> None:
        if job.is_wanted():
            self._advance(job)
        else:
            job.steps.close()

    def _enqueue(self, job: _Job, cost: int) -> None:
        heapq.heappush(self._waiting, (self._virtual_time + cost, next(self._arrivals), cost, job))
        if not self._will_work:
            self._will_work = True
            self._loop.call_soon(self._rest, _RESTING_TURNS, 0.0)

    def _rest(self, turns_left: int, until: float) -> None:
        """A step may take several times a turn's allowance, so others get several turns after."""
        now = monotonic()
        until = until or now + _LONGEST_REST_SECONDS
        if turns_left and now < until:
            self._loop.call_soon(self._rest, turns_left - 1, until)
        else:
            self._turns.defer(self._work)

    def _work(self) -> None:
        try:
            while self._waiting:
                *_, cost, job = heapq.heappop(self._waiting)
                self._virtual_time += cost / (len(self._waiting) + 1)
                self._resume(job)
                if not self._turns.has_time():
                    break
        finally:
            self._will_work = bool(self._waiting)
            if self._will_work:
                self._loop.call_soon(self._rest, _RESTING_TURNS, 0.0)


class JobQueue:
    """Runs jobs one after another, so that the responses on a stream keep their order."""

    __slots__ = ("_jobs", "_slicer", "size")

    def __init__(self, slicer: Slicer) -> None:
        self._slicer = slicer
        self._jobs: deque[tuple[Steps[None], int]] = deque()
        self.size = 0  # bytes of responses that have not been sent; 0 only if there are none

    def add(self, steps: Steps[None], size: int, fail: Fail, is_wanted: Callable[[], bool]) -> None:
        """An exception from one job drops those behind it too."""
        self._jobs.append((steps, size))
        self.size += size
        if len(self._jobs) == 1:
            self._slicer.run(self._run_all(), fail, is_wanted)

    def _run_all(self) -> Steps[None]:
        try:
            while self._jobs:
                yield from self._jobs[0][0]
                self.size -= self._jobs.popleft()[1]
                if self._jobs:
                    yield 0
        finally:
            self._jobs.clear()
            self.size = 0


def awaited(awaitable: Awaitable[_Result]) -> Steps[_Result]:
    future = asyncio.ensure_future(awaitable)
    yield future
    return future.result()


def while_wanted(steps: Steps[_Result], is_wanted: Callable[[], bool]) -> Steps[_Result]:
    try:
        while is_wanted():
            yield next(steps)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise ServingError("Request was cancelled", Code.CANCELLED)
