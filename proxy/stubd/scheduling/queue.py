"""Requests waiting for a model, by priority, each level under its own policy."""

from __future__ import annotations

import heapq
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from stubd.base.errors import Rejection
from stubd.base.schemas import Message, config_pb
from stubd.inference.request import Request
from stubd_shm.codes import Code


def timed_out() -> Rejection:
    """The error of a request that waited too long. Clients compare its text with Triton's."""
    return Rejection("Request timeout expired", Code.UNAVAILABLE)


class _Level:
    __slots__ = ("delayed", "delays", "limit", "may_override", "punctual", "timeout_us")

    def __init__(self, policy: Message) -> None:
        self.limit: int = policy.max_queue_size
        self.timeout_us: int = policy.default_timeout_microseconds
        self.may_override: bool = policy.allow_timeout_override
        self.delays: bool = policy.timeout_action == config_pb.ModelQueuePolicy.DELAY
        self.punctual: OrderedDict[int, Request] = OrderedDict()  # by key, oldest first
        self.delayed: OrderedDict[int, Request] = OrderedDict()  # timed out; these go last

    def timeout_ns(self, request: Request) -> int:
        """A request may shorten the level's timeout, never lengthen it."""
        timeout_us = self.timeout_us
        if self.may_override and request.envelope.timeout_us:
            timeout_us = min(request.envelope.timeout_us, timeout_us or request.envelope.timeout_us)
        return timeout_us * 1000


class RequestQueue:
    def __init__(self, settings: Message) -> None:
        """`settings` is a config's `dynamic_batching`."""
        self._settings = settings
        self._lowest: int = settings.priority_levels
        self._default: int = settings.default_priority_level if self._lowest else 0
        self._levels: dict[int, _Level] = {}
        self._order: list[tuple[int, _Level]] = []  # highest priority first
        self._deadlines: list[tuple[int, int, int]] = []  # heap of (when, key, priority)
        self._expired_until_ns = 0
        self._usual = self._level(self._default)
        self.size = 0

    def add(self, request: Request, *, may_refuse: bool = True) -> None:
        level = self._level_for(request) if self._lowest else self._usual
        if level.limit and may_refuse and len(level.punctual) + len(level.delayed) >= level.limit:
            raise Rejection(f"Exceeds maximum queue size of {level.limit}", Code.UNAVAILABLE)
        level.punctual[request.key] = request
        self.size += 1
        if level.timeout_us or level.may_override:
            self._set_deadline(level, request)

    def add_first(self, request: Request) -> None:
        level = self._level_for(request)  # one from quarantine has not been here yet
        timeout_ns = level.timeout_ns(request) if level.delays else 0
        is_delayed = timeout_ns and request.received_ns + timeout_ns <= self._expired_until_ns
        lane = level.delayed if is_delayed else level.punctual
        lane[request.key] = request
        lane.move_to_end(request.key, last=False)
        self.size += 1
        if not is_delayed:
            self._set_deadline(level, request)

    def remove(self, request: Request) -> bool:
        level = self._levels.get(request.level)
        if level is None or not (
            level.punctual.pop(request.key, None) or level.delayed.pop(request.key, None)
        ):
            return False
        self.size -= 1
        if request.level != self._default and not level.punctual and not level.delayed:
            del self._levels[request.level]  # there may be 2**64 levels
            del self._order[bisect_left(self._order, (request.level,))]
        return True

    def pop_first(self) -> Request:
        if len(lane := self._usual.punctual) == self.size:
            self.size -= 1
            return lane.popitem(False)[1]
        self.remove(first := next(iter(self)))
        return first

    def remove_first(self, requests: Sequence[Request]) -> None:
        if len(lane := self._usual.punctual) == self.size == len(requests):
            lane.clear()
            self.size = 0
        else:
            for _ in requests:
                self.pop_first()

    def __iter__(self) -> Iterator[Request]:
        if len(lane := self._usual.punctual) == self.size:
            return iter(lane.values())
        return chain.from_iterable(self._lanes())

    def first_lane(self) -> Iterable[Request]:
        """The first request and those of its rank: the same priority, and delayed or not."""
        return next(self._lanes())

    def oldest_ns(self) -> int:
        if len(self._usual.punctual) == self.size:
            return next(iter(self)).received_ns
        return min(next(iter(lane)).received_ns for lane in self._lanes())

    def next_deadline_ns(self) -> int | None:
        return self._deadlines[0][0] if self._deadlines else None

    def expire(self, now_ns: int) -> list[Request]:
        """Removes and returns the late requests. Under the DELAY policy they move back instead."""
        self._expired_until_ns = now_ns
        rejected = []
        while self._deadlines and self._deadlines[0][0] <= now_ns:
            _, key, priority = heapq.heappop(self._deadlines)
            level = self._levels.get(priority)
            if level is None or key not in level.punctual:
                continue
            if level.delays:
                level.delayed[key] = level.punctual.pop(key)
            else:
                rejected.append(level.punctual[key])
                self.remove(rejected[-1])
        return rejected

    def _lanes(self) -> Iterator[Iterable[Request]]:
        for _, level in self._order:
            yield from (lane.values() for lane in (level.punctual, level.delayed) if lane)

    def _level_for(self, request: Request) -> _Level:
        """A request with no priority that the model has is given the default."""
        if self._lowest and 0 < request.envelope.priority <= self._lowest:
            request.level = request.envelope.priority
            return self._level(request.level)
        request.level = self._default
        return self._usual

    def _level(self, priority: int) -> _Level:
        if priority not in self._levels:
            policies = self._settings.priority_queue_policy
            policy = policies.get(priority, self._settings.default_queue_policy)
            self._levels[priority] = _Level(policy)
            insort(self._order, (priority, self._levels[priority]))
        return self._levels[priority]

    def _set_deadline(self, level: _Level, request: Request) -> None:
        if timeout_ns := level.timeout_ns(request):
            if len(self._deadlines) > 2 * self.size + 64:
                self._forget_stale_deadlines()
            deadline = request.received_ns + timeout_ns, request.key, request.level
            heapq.heappush(self._deadlines, deadline)

    def _forget_stale_deadlines(self) -> None:
        keys = {request.key for request in self}
        # A set, because a request gets another entry each time that it is put back.
        self._deadlines = sorted({deadline for deadline in self._deadlines if deadline[1] in keys})
