"""Keeps a request that crashes its model from taking the model away from other clients.

A request that resembles one that was running in a crash is a suspect. Suspects run alone, so that
no bystander dies with them, and give way to all other requests, so that these do not wait for
restart after restart. A suspect that the model lives through is cleared.

Once a suspect has crashed the model again, a gap in the queue is no longer its turn: for as long
as others keep asking, the model serves them several times as long as its restart took.
"""

from __future__ import annotations

import zlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any

from stubd.base.errors import ModelError, StubDied
from stubd.base.schemas import Message, config_pb
from stubd.inference.request import Request, Response
from stubd.memory.device_data import DeviceData, first_bytes
from stubd.scheduling.queue import RequestQueue
from stubd_shm.messages import INLINE_BYTES

_MOST_SUSPECTS = 16_384  # fingerprints
_MOST_PARAMETERS = 32
_MEMORY_NS = 600 * 10**9
_SHORTEST_WAIT_NS, _LONGEST_WAIT_NS = 10**9, 300 * 10**9
_WAIT_IN_RESTARTS = 4
_SHORTEST_TRIAL_NS, _LONGEST_TRIAL_NS = 3 * 10**8, 5 * 10**9
_LEADING_BYTES = 64 << 10
_SAMPLES, _SAMPLE_BYTES = 4, 1 << 10  # of each large tensor, which takes about 2 µs


def take_sample(request: Request) -> int:
    """A quick checksum of the inputs. Take it before a model can write to the large ones."""
    if not request.sample:
        request.sample = _hash_inputs(request, _spread_checksum)
    return request.sample


def _fingerprints(request: Request) -> tuple[int, ...]:
    """The sample, a longer checksum, and a number for the sample with each parameter.

    Any one that matches makes a suspect. So a parameter that differs at each try, such as a
    forwarded trace header, hides nothing. And when an innocent request with the same sample is
    cleared, the poison stays known by whatever tells the two apart.
    """
    if not request.fingerprints:
        sample, longer = take_sample(request), _hash_inputs(request, _leading_checksum)
        parameters = islice((request.envelope.parameters or {}).items(), _MOST_PARAMETERS)
        request.fingerprints = sample, longer, *(hash((sample, each)) for each in parameters)
    return request.fingerprints


def _hash_inputs(request: Request, checksum: Callable[[Any], int]) -> int:
    """Hashes only numbers, whose hashes are the same in a front end as in the core."""
    return hash(
        frozenset(
            (zlib.crc32(f"{name} {datatype}".encode(errors="replace")), shape, checksum(data))
            for name, datatype, shape, data in request.inputs
        )
    )


def _leading_checksum(data: Any) -> int:
    return zlib.crc32(first_bytes(data, _LEADING_BYTES))


def _spread_checksum(data: Any) -> int:
    if isinstance(data, DeviceData) or len(data) <= INLINE_BYTES:
        return _leading_checksum(data)
    checksum, last = 0, len(data) - _SAMPLE_BYTES
    for start in range(0, last + 1, last // (_SAMPLES - 1)):
        checksum = zlib.crc32(data[start : start + _SAMPLE_BYTES], checksum)
    return checksum


class Quarantine:
    def __init__(self, policies: Message | None = None) -> None:
        """`policies` is the config's `dynamic_batching`, whose queue policies hold here too."""
        self.suspects: OrderedDict[int, int] = OrderedDict()  # fingerprint -> when, oldest first
        self.waiting = RequestQueue(policies or config_pb.ModelDynamicBatching())
        self.next_turn_ns = 0  # from then on a suspect runs, whoever else waits
        # A stream may never end, so a suspect one runs alone only until it is past the point at
        # which the crash came.
        self.trial_ns = _SHORTEST_TRIAL_NS
        self._wait_ns = _SHORTEST_WAIT_NS
        self._crashed_ns: int | None = None  # until a stub is back
        self._is_recurring = False  # the last crash was of known suspects
        self._others_asked = False  # since a suspect last ran
        self._has_cleared = False  # since `release_cleared` last looked

    def accuse(self, requests: Sequence[Request], now_ns: int) -> bool:
        """Makes suspects of the requests that were running in a crash. Says if any is a new one."""
        accused = list(map(_fingerprints, requests))
        is_news = any(self.suspects.keys().isdisjoint(each) for each in accused)
        self._crashed_ns, self._is_recurring = now_ns, not is_news
        ran_ns = now_ns - min(request.received_ns for request in requests)
        self.trial_ns = min(2 * ran_ns + _SHORTEST_TRIAL_NS, _LONGEST_TRIAL_NS)
        for each in accused:
            for fingerprint in each:
                self.suspects[fingerprint] = now_ns
                self.suspects.move_to_end(fingerprint)
        while len(self.suspects) > _MOST_SUSPECTS:
            self.suspects.popitem(last=False)
        return is_news

    def is_suspect(self, request: Request, now_ns: int) -> bool:
        self._forget_old(now_ns)
        return not self.suspects.keys().isdisjoint(_fingerprints(request))

    def watch(self, suspect: Request) -> None:
        """Clears the suspect if the model lives through it."""
        suspect.keeps_inputs = True  # so the next crash is recorded with the inputs as they came
        if getattr(suspect.sink, "func", None) != self._on_response:  # it may have been put back
            suspect.sink = partial(self._on_response, suspect.sink)

    def detain(self, request: Request, now_ns: int, *, is_new: bool = True) -> bool:
        """Takes the request if it is a suspect. A new request may find the queue full."""
        if not self.is_suspect(request, now_ns):
            self._others_asked = True
            return False
        self.waiting.add(request, may_refuse=is_new)
        self.watch(request)
        return True

    def postpone(self, now_ns: int) -> None:
        """Gives the other requests their turn, now that a stub is back after a crash."""
        if self._crashed_ns is not None:
            self.yield_for(now_ns - self._crashed_ns, now_ns)
            self._crashed_ns = None

    def yield_for(self, cost_ns: int, now_ns: int) -> None:
        """Gives the other requests a longer turn than the time that a suspect has cost them."""
        self._wait_ns = min(max(_WAIT_IN_RESTARTS * cost_ns, _SHORTEST_WAIT_NS), _LONGEST_WAIT_NS)
        self.next_turn_ns = now_ns + self._wait_ns

    def has_turn(self, now_ns: int, others_wait: bool) -> bool:
        gives_way = others_wait or (self._is_recurring and self._others_asked)
        return bool(self.waiting.size) and (not gives_way or now_ns >= self.next_turn_ns)

    def take(self, now_ns: int, others_wait: bool) -> list[Request]:
        if not self.has_turn(now_ns, others_wait):
            return []
        self.next_turn_ns, self._others_asked = now_ns + self._wait_ns, False
        return [self.waiting.pop_first()]

    def release_cleared(self, now_ns: int) -> list[Request]:
        self._forget_old(now_ns)
        if not self._has_cleared:
            return []
        self._has_cleared = False
        cleared = [each for each in self.waiting if not self.is_suspect(each, now_ns)]
        for request in cleared:
            self.waiting.remove(request)
        return cleared

    def _forget_old(self, now_ns: int) -> None:
        while self.suspects and now_ns > next(iter(self.suspects.values())) + _MEMORY_NS:
            self.suspects.popitem(last=False)
            self._has_cleared = True

    def _on_response(
        self, onward: Callable[[Request, Response], None], request: Request, response: Response
    ) -> None:
        error = response.error
        is_models_own = isinstance(error, ModelError) and not isinstance(error, StubDied)
        if response.final and (error is None or is_models_own):
            for fingerprint in request.fingerprints:
                self.suspects.pop(fingerprint, None)
            self._has_cleared = True
            self.next_turn_ns = 0  # the model did not have to restart
        onward(request, response)
