"""`max_inflight_requests`: how many requests one step of an ensemble may have at its model."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Container
from typing import Any

from stubd.inference.request import Request


class Gate:
    """One step's limit, shared by all requests to the ensemble. The rest wait here in order."""

    def __init__(self, limit: int) -> None:
        self.waiting: OrderedDict[Request, Callable[[], None]] = OrderedDict()
        self._limit = limit
        self._inside: set[Request] = set()
        self._is_admitting = False

    def enter(self, request: Request, send: Callable[[], None]) -> None:
        """Calls `send` when the step has room for the request: perhaps at once."""
        request.holder, self.waiting[request] = self, send
        self._admit()

    def leave(self, request: Request) -> None:
        """Frees the place of a request that has ended, whether or not it was sent."""
        self.waiting.pop(request, None)
        self._inside.discard(request)
        self._admit()

    def withdraw(self, request: Request) -> None:
        pass  # its ending has called `leave`

    def is_stuck(self, request: Request, stuck: Container[Any]) -> bool:
        return all(each.holder and each.holder.is_stuck(each, stuck) for each in self._inside)

    def _admit(self) -> None:
        if self._is_admitting:
            return  # a request that ends as it is sent comes back here, and the loop below goes on
        self._is_admitting = True
        try:
            while self.waiting and len(self._inside) < self._limit:
                request, send = self.waiting.popitem(last=False)
                request.holder = None
                self._inside.add(request)
                send()
        finally:
            self._is_admitting = False
