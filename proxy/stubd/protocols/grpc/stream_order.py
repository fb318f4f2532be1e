"""Keeps the answers on a ModelStreamInfer call in the order of its requests, as Triton does.

A client may match them by that order alone. A decoupled model's responses are exempt, and leave as
they come.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable

from stubd.inference.budget import REQUEST_OVERHEAD_BYTES, Budget
from stubd.inference.request import Request
from stubd.protocols.grpc.rpc import Bytes

Parts = list[Bytes]  # of one message


def _is_exempt(request: Request) -> bool:
    return request.model is not None and request.model.decoupled


def _size_of(message: Parts) -> int:
    return REQUEST_OVERHEAD_BYTES + sum(map(len, message))


class StreamOrder:
    __slots__ = ("_budget", "_ended", "held_bytes", "waiting")

    def __init__(self, budget: Budget) -> None:
        # The requests that are owed their turn, oldest first, each with the messages held for it.
        self.waiting: OrderedDict[Request, list[Parts]] = OrderedDict()
        self.held_bytes = 0  # they count as bytes in flight
        self._budget = budget
        self._ended: set[Request] = set()

    def send(
        self, request: Request, message: Parts | None, final: bool, send: Callable[[Parts], None]
    ) -> None:
        """Sends or holds a response's message, if it has one, and sends those that are now due."""
        waiting = self.waiting
        if _is_exempt(request) or next(iter(waiting), request) is request:
            if message is not None:
                send(message)
            if final or _is_exempt(request):
                waiting.pop(request, None)
        else:
            held = waiting.setdefault(request, [])  # one that was refused at once is not there yet
            if message is not None:
                held.append(message)
                self._count(_size_of(message))
            if final:
                self._ended.add(request)
        while waiting:
            first, held = next(iter(waiting.items()))
            due, held[:] = held.copy(), ()
            if is_over := first in self._ended or _is_exempt(first):
                del waiting[first]
                self._ended.discard(first)
            self._count(-sum(map(_size_of, due)))
            for each in due:
                send(each)
            if not is_over:
                break

    def clear(self) -> None:
        self.waiting.clear()
        self._ended.clear()
        self._count(-self.held_bytes)

    def _count(self, size: int) -> None:
        self.held_bytes += size
        self._budget.used += size
