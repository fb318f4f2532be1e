"""Where one request's time went, for a client that asks with the parameter `stubd_timings`.

The final response has a parameter of the same name: a JSON list with a row for each model that
the request reached, each caller before its steps and calls. Times are in microseconds.
"""

from __future__ import annotations

import asyncio
from time import monotonic_ns
from typing import Any
from weakref import WeakSet

import orjson

from stubd.inference.request import Request, Response
from stubd.inference.statistics import Times
from stubd.tracing.following import Followed

PARAMETER = "stubd_timings"
_MOST_ROWS = 1000
# A decoupled model may send its final response before its `execute` returns.
_SECONDS_FOR_LATE_REPORTS = 0.1


class Timings:
    """Collects the rows for one client's request, which has this as its first `trace`."""

    context = None

    def __init__(self, under_way: WeakSet[Timings]) -> None:
        self.under_way = under_way
        under_way.add(self)
        self.rows: list[_Timed] = []

    def follow(self, request: Request) -> Followed:
        return _Timed(request, self, depth=0)


class _Timed(Followed):
    def __init__(self, request: Request, timings: Timings, depth: int) -> None:
        super().__init__(request)
        assert request.model is not None
        self._model = request.model
        self._timings = timings
        self._depth = depth
        self._kind = "request" if not depth else "step" if request.is_step else "call"
        self._started_ns = request.received_ns
        self._ended_ns: int | None = None
        self._queue_ns = self._compute_ns = self._executions = self._omitted = 0
        self._failed = False
        self._callees: list[_Timed] = []
        timings.rows.append(self)

    def follow(self, request: Request) -> Followed | None:
        if len(self._timings.rows) >= _MOST_ROWS:
            self._omitted += 1
            return None
        self._callees.append(_Timed(request, self._timings, self._depth + 1))
        return self._callees[-1]

    def _executed(self, queued_ns: int, times: Times) -> None:
        self._executions += 1
        self._queue_ns += max(times[0] - queued_ns, 0)
        self._compute_ns += times[-1] - times[0]

    def _on_response(self, request: Request, response: Response) -> None:
        self._failed |= response.error is not None
        if response.final:
            self._ended_ns = monotonic_ns()
        if self._depth or not response.final:
            self._onward(request, response)
        elif not self._failed and any(row._may_report_late() for row in self._timings.rows):
            loop = asyncio.get_running_loop()
            loop.call_later(_SECONDS_FOR_LATE_REPORTS, self._report, request, response)
        else:
            self._report(request, response)

    def _may_report_late(self) -> bool:
        return self._executes and self._model.decoupled and not self._executions

    def _report(self, request: Request, response: Response) -> None:
        self._timings.under_way.discard(self._timings)
        rows, waiting = [], [self]
        while waiting:
            timed = waiting.pop()
            rows.append(timed._row(self._started_ns))
            waiting += reversed(timed._callees)
        self._timings.rows = []
        # A new response, since the cache may hold this one.
        parameters = {**(response.parameters or {}), PARAMETER: orjson.dumps(rows).decode()}
        self._onward(request, Response(response.outputs, response.error, parameters))

    def _row(self, zero_ns: int) -> dict[str, Any]:
        ended_ns = self._ended_ns
        return {
            "model": self._model.name.encode(errors="replace").decode(),
            "version": self._model.version,
            "kind": self._kind,
            "depth": self._depth,
            "start_us": (self._started_ns - zero_ns) // 1000,
            "queue_us": self._queue_ns // 1000 if self._executions else None,
            "compute_us": self._compute_ns // 1000 if self._executions else None,
            "total_us": None if ended_ns is None else (ended_ns - self._started_ns) // 1000,
            "failed": self._failed,
            "omitted": self._omitted,
        }
