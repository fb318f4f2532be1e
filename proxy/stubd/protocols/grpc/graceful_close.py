"""Ends an HTTP/2 connection without failing a call (RFC 9113, section 6.8).

A first GOAWAY names the highest possible stream: the client opens no more, and those on their way
are still served. A PING follows it. When the answer to that has come, so has every stream that the
client opened, and a second GOAWAY names the last of them.
"""

from __future__ import annotations

import asyncio
import random
from collections.abc import Callable
from typing import TYPE_CHECKING

from stubd.base.errors import ServingError
from stubd.protocols.grpc import frames
from stubd_shm.codes import Code

if TYPE_CHECKING:
    from stubd.protocols.grpc.connection import GrpcConnection

_PING = b"farewell"
_LEAST_PATIENCE_SECONDS, _AGED_PATIENCE_SECONDS = 2.0, 20.0  # for the answer to the PING
_JITTER = 0.1  # so that connections which were made together do not all return together


class GracefulClose:
    def __init__(self, connection: GrpcConnection) -> None:
        self._connection = connection
        self._timers: list[asyncio.TimerHandle] = []
        self._has_begun = False

    def limit_age(self) -> None:
        if age_ms := self._connection.frontend.settings.grpc_max_connection_age:
            self._after(age_ms / 1000 * random.uniform(1 - _JITTER, 1 + _JITTER), self._on_aged)

    def begin(self, patience: float) -> None:
        if not self._has_begun:
            self._has_begun = True
            ping = frames.frame(frames.PING, 0, 0, _PING)
            self._connection.reply(frames.go_away(frames.LOW_31_BITS) + ping)
        self._after(max(patience, _LEAST_PATIENCE_SECONDS), self._on_no_answer)

    def on_ping_answered(self, payload: bytes) -> None:
        if self._has_begun and payload == _PING:
            self._connection.take_no_more_calls()

    def cancel(self) -> None:
        for timer in self._timers:
            timer.cancel()

    def _on_no_answer(self) -> None:
        self._connection.close_if_idle()
        self._connection.take_no_more_calls()

    def _on_aged(self) -> None:
        self.begin(_AGED_PATIENCE_SECONDS)
        if grace_ms := self._connection.frontend.settings.grpc_max_connection_age_grace:
            self._after(grace_ms / 1000, self._on_grace_over)

    def _on_grace_over(self) -> None:
        message = "the call outlasted its connection (--grpc-max-connection-age-grace)"
        self._connection.end_requests(ServingError(message, Code.UNAVAILABLE))

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        self._timers.append(self._connection.frontend.loop.call_later(seconds, action))
