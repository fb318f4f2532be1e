"""Time slicing, which keeps each turn of the event loop short however many clients have work.

Work whose cost a client chooses, such as parsing its JSON, is written as a generator of steps:

    def answer(tensor):
        yield len(tensor)                     # what the next step costs
        text = render(tensor)
        body = yield from awaited(asyncio.to_thread(compress, text))
        send(body)

A step runs at once while this turn of the loop has time left, so an idle server adds no delay.
Otherwise it waits for a later turn, and health probes and small requests go first.

Work that comes in many small pieces, such as a read that holds a thousand requests, needs no
generator. It goes on for as long as `Slicer.has_time` says so, and hands the rest to `defer`.

Costs are in bytes of JSON, or work that takes as long: up to some 30 ns a byte.
"""

from __future__ import annotations

import asyncio
import heapq
import itertools
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Iterable
from functools import partial
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from stubd.base.errors import ServingError
from stubd.base.faults import as_serving_error
from stubd_shm.codes import Code

LIGHT_COST = 4 << 10  # up to this, work takes about as long as the rest of its request
COPY_STEP_BYTES, COPIED_BYTES_PER_COST = 32 << 20, 32  # a step of copying takes about one turn
_SECONDS_A_TURN = 0.005
_RESTING_TURNS = 8  # a probe on a new connection takes several: to accept, read and answer it
_LONGEST_REST_SECONDS = 0.005

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
Steps = Generator["int | asyncio.Future[Any]", None, _Result]
Fail = Callable[[ServingError], object]


class _Job(NamedTuple):
    steps: Steps[None]
    fail: Fail
    is_wanted: Callable[[], bool]


class Slicer:
    """All work shares one allowance of time in each turn of the loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._until = 0.0  # when this turn's allowance ends; 0 until some work has asked
        self._deferred: deque[Callable[[], object]] = deque()
        self._rest_turns, self._rest_until = 0, 0.0
        # Fair queueing: a step is due when it would end if all that wait shared the loop equally.
        # So a cheap step overtakes costly ones, but not for ever.
        self._waiting: list[tuple[float, int, int, _Job]] = []  # a heap: due, arrival, cost, job
        self._virtual_time = 0.0
        self._arrivals = itertools.count()

    def has_time(self) -> bool:
        if not self._until:
            self._begin_turn()
        return monotonic() < self._until

    def defer(self, action: Callable[[], object]) -> None:
        """Calls `action` in the next turn that has time for it."""
        self._deferred.append(action)
        self._begin_turn()

    def for_each(self, items: Iterable[_Item], step: Callable[[_Item], object]) -> None:
        """Calls `step` on a copy of the items: at once while there is time, and later if not."""
        left = deque(items)

        def work() -> None:
            try:
                while left:
                    step(left.popleft())
                    if left and not self.has_time():
                        break
            finally:
                if left:
                    self.defer(work)

        work()

    def run(self, steps: Steps[None], fail: Fail, is_wanted: Callable[[], bool]) -> None:
        """Any exception goes to `fail`. Steps that have waited are dropped unless `is_wanted`."""
        self._advance(_Job(steps, fail, is_wanted))

    async def drain(self) -> None:
        """Waits until no work is waiting for its turn."""
        while self._waiting or self._deferred:
            await asyncio.sleep(0)

    def _advance(self, job: _Job) -> None:
        try:
            for need in job.steps:
                if not isinstance(need, int):
                    return need.add_done_callback(partial(self._after, job))
                if self._waiting or not self.has_time():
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
        if not self._waiting:
            self._begin_rest()
        heapq.heappush(self._waiting, (self._virtual_time + cost, next(self._arrivals), cost, job))
        self._begin_turn()

    def _begin_rest(self) -> None:
        """A step may take several times a turn's allowance, so others get several turns after."""
        self._rest_turns, self._rest_until = _RESTING_TURNS, monotonic() + _LONGEST_REST_SECONDS

    def _begin_turn(self) -> None:
        if not self._until:
            self._until = monotonic() + _SECONDS_A_TURN
            self._loop.call_soon(self._next_turn)

    def _next_turn(self) -> None:
        self._until = 0.0
        if not self._deferred and not self._waiting:
            return
        self._begin_turn()
        self._rest_turns -= 1
        if self._waiting and (self._rest_turns < 0 or monotonic() >= self._rest_until):
            self._run_waiting_steps()
        while self._deferred:
            self._deferred.popleft()()
            if not self.has_time():
                break

    def _run_waiting_steps(self) -> None:
        while self._waiting:
            *_, cost, job = heapq.heappop(self._waiting)
            self._virtual_time += cost / (len(self._waiting) + 1)
            self._resume(job)
            if not self.has_time():
                break
        self._begin_rest()


class JobQueue:
    """Runs jobs one after another, so that the messages on a stream keep their order."""

    __slots__ = ("_jobs", "_slicer", "_when_empty", "size")

    def __init__(self, slicer: Slicer) -> None:
        self._slicer = slicer
        self._jobs: deque[tuple[Steps[None], int]] = deque()
        self._when_empty: Callable[[], object] | None = None
        self.size = 0  # bytes of the messages whose jobs have not ended; 0 only if there are none

    def add(self, steps: Steps[None], size: int, fail: Fail, is_wanted: Callable[[], bool]) -> None:
        """An exception from one job drops those behind it too."""
        self._jobs.append((steps, size))
        self.size += size
        if len(self._jobs) == 1:
            self._slicer.run(self._run_all(), fail, is_wanted)

    def end_with(self, action: Callable[[], object]) -> None:
        """Calls `action` when the last job has run, which may be at once."""
        if self._jobs:
            self._when_empty = action
        else:
            action()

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
            action, self._when_empty = self._when_empty, None
        if action is not None:
            action()


def awaited(awaitable: Awaitable[_Result]) -> Steps[_Result]:
    """`yield from awaited(x)` is to steps what `await x` is to a coroutine."""
    future = asyncio.ensure_future(awaitable)
    yield future
    return future.result()


def while_wanted(steps: Steps[_Result], is_wanted: Callable[[], bool]) -> Steps[_Result]:
    """Runs the steps, but raises a cancellation as soon as `is_wanted` is false."""
    try:
        while is_wanted():
            yield next(steps)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise ServingError("Request was cancelled", Code.CANCELLED)
