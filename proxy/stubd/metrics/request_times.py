"""Tells the access log how long a client's request was queued, and how long its batch ran.

The access log is written where the client's connection is, which knows neither. So the two travel
there as parameters of the final response, and protocols/access_log.py takes them out again.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from stubd.inference.request import Request, Response
from stubd.inference.statistics import Times

QUEUE_NS, COMPUTE_NS = "stubd_queue_ns", "stubd_compute_ns"


class RequestTimes:
    def __init__(self) -> None:
        self._times: dict[int, Times | None] = {}  # by request, until it ends

    def watch(self, request: Request) -> None:
        if not (request.from_model or request.is_step):
            self._times[request.key] = None
            request.sink = partial(self._on_response, request.sink)

    def on_executed(self, request: Request, times: Times) -> None:
        if request.key in self._times:
            self._times[request.key] = times

    def _on_response(
        self, onward: Callable[[Any, Response], None], request: Request, response: Response
    ) -> None:
        if response.final and (times := self._times.pop(request.key, None)):
            added = {QUEUE_NS: times[0] - request.received_ns, COMPUTE_NS: times[3] - times[0]}
            parameters = {**(response.parameters or {}), **added}
            response = Response(response.outputs, response.error, parameters)
        onward(request, response)
