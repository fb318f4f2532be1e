"""Follows a request through the steps and calls that it leads to, for traces and for timings.

A step or a call starts with its caller's `trace`. At its model, it gets one of its own.
"""

from __future__ import annotations

from abc import ABC, abstractmethod

from stubd.inference.request import Request, Response
from stubd.inference.statistics import Times


class Followed(ABC):
    """A request that is being followed at one model. Times are monotonic nanoseconds."""

    context: str | None = None  # for the model's request.trace().get_context()

    def __init__(self, request: Request) -> None:
        model = request.served_by
        assert model is not None
        self._key = request.key
        self._executes = not model.config.HasField("ensemble_scheduling")
        self._waiting_since = request.received_ns
        self._onward, request.sink = request.sink, self._on_response
        model.statistics.watchers.add(on_executed)

    @abstractmethod
    def follow(self, request: Request) -> Followed | None:
        """Starts to follow a step or call of this request, which has just reached its model."""

    @abstractmethod
    def _executed(self, queued_ns: int, times: Times) -> None:
        """Records one execution. A stub reports it when `execute` returns, maybe after the end."""

    @abstractmethod
    def _on_response(self, request: Request, response: Response) -> None:
        """Records a response, and must pass it to `_onward`."""


def on_executed(request: Request, times: Times) -> None:
    followed = request.trace
    if isinstance(followed, Followed) and followed._key == request.key and followed._executes:
        followed._executed(followed._waiting_since, times)
        followed._waiting_since = times[-1]  # if it is rescheduled
