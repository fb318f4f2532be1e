"""The sequence batcher's direct strategy, for one instance: a request's place is its slot."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from stubd.base.schemas import ModelConfig
from stubd.inference.request import Request, Response
from stubd.inference.tensors import zeros
from stubd.scheduling.batcher import Batcher, Ending, ragged_inputs, ragged_shape


class Filler(Request):
    """The request that fills each idle slot below a busy one. Its inputs are zeros."""

    __slots__ = ()

    def __init__(self, like: Request, now_ns: int) -> None:
        Request.__init__(self)
        self.key = -self.key  # so the stub sends no outputs
        self.inputs = [zeros(*tensor[:3]) for tensor in like.inputs]
        self.received_ns = now_ns

    def deliver(self, response: Response) -> None:
        pass


class SlotBatcher(Batcher):
    def __init__(self, config: ModelConfig, slot_of: Callable[[Request], int]) -> None:
        direct = config.sequence_batching.direct
        self._slot_of = slot_of
        self._ragged = ragged_inputs(config)
        self._delay_ns: int = direct.max_queue_delay_microseconds * 1000
        self._slots: int = max(config.max_batch_size, 1)
        self._worth_running: float = direct.minimum_slot_utilization * self._slots
        self._ready: dict[int, Request] = {}  # by key

    def add(self, request: Request, now_ns: int) -> None:
        if self._ragged:
            request.batch_shape = ragged_shape(request, self._ragged)
        self._ready[request.key] = request
        self.size += 1

    def take(self, seat: int, now_ns: int, full_only: bool) -> list[Request]:
        if self.size < (self._slots if full_only else 1):
            return []
        oldest = self._oldest()
        by_slot = {
            self._slot_of(request): request
            for request in self._ready.values()
            if request.batch_shape == oldest.batch_shape
        }
        is_early = now_ns < oldest.received_ns + self._delay_ns
        if len(by_slot) < (self._slots if full_only else is_early and self._worth_running):
            return []
        for request in by_slot.values():
            del self._ready[request.key]
        self.size = len(self._ready)
        slots = range(max(by_slot) + 1)
        filler = Filler(oldest, now_ns) if len(slots) > len(by_slot) else oldest
        return [by_slot.get(slot, filler) for slot in slots]

    def put_back(self, batch: Sequence[Request]) -> None:
        self._ready.update((request.key, request) for request in batch)
        self.size = len(self._ready)

    def withdraw(self, request: Request) -> list[Ending]:
        self._ready.pop(request.key, None)
        self.size = len(self._ready)
        return []

    def expire(self, now_ns: int) -> list[Ending]:
        return []

    def next_due_ns(self, now_ns: int, can_take: bool = True) -> int | None:
        if not (can_take and self._ready and self._delay_ns):
            return None
        due_ns = self._oldest().received_ns + self._delay_ns
        return due_ns if due_ns > now_ns else None

    def waiting(self) -> list[Request]:
        return list(self._ready.values())

    def _oldest(self) -> Request:
        return self._ready[min(self._ready)]
