"""Puts the tracing layer on every model while any is traced or timed, and takes it off again."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING
from weakref import WeakSet

from stubd.base.errors import ServingError
from stubd.base.log import log
from stubd.inference.model import Model
from stubd.inference.request import Request
from stubd.tracing.following import on_executed
from stubd.tracing.options import OPENTELEMETRY, TraceOptions, parse_setting
from stubd.tracing.sampling import Sampler
from stubd.tracing.timings import Timings

if TYPE_CHECKING:
    from stubd.tracing.spans import Spans

_TIMING_REVIEW_SECONDS = 0.1


class Tracer:
    def __init__(self, flags: Sequence[str]) -> None:
        self._options = options = TraceOptions.parse(flags)
        self._sampler = Sampler(options.sampling)
        self._models: WeakSet[Model] = WeakSet()
        self._timings: WeakSet[Timings] = WeakSet()  # weak, as a request may be refused
        self._timing_review: asyncio.TimerHandle | None = None  # while the layer is on for them
        self._spans = self._open_spans() if options.mode == OPENTELEMETRY else None
        for key in options.ignored:
            log.warning(f"--trace-config {key} is ignored: stubd traces only in mode=opentelemetry")
        if self._spans is not None and not self._sampler.is_on:
            log.info("nothing is traced until the trace level is set to TIMESTAMPS")

    def add_layer(self, model: Model) -> None:
        """Adds or removes a model's layer. Even an untraced model needs it, for traced callers."""
        self._models.add(model)
        model.layers = [layer for layer in model.layers if layer != self._follow]
        if self._timing_review or (self._spans is not None and self._sampler.is_on):
            model.layers.insert(0, self._follow)  # ahead of the cache, which may answer
        else:
            model.statistics.watchers.discard(on_executed)

    def time(self, request: Request) -> None:
        """Marks a request, before it goes to its model, to be answered with its timings."""
        request.trace = Timings(self._timings)
        if self._timing_review is None:
            self._set_timing(True)

    def settings(
        self, model: str, changes: Mapping[str, Sequence[str]]
    ) -> dict[str, str | list[str]]:
        """Applies all of the changes or none, and gives every setting. An empty value clears."""
        parsed = {key: self._parse(key, texts) for key, texts in changes.items()}
        self._options.check_level(parsed.get("trace_level") or 0)
        was_on = self._sampler.is_on
        self._sampler.update(model, parsed)
        if was_on != self._sampler.is_on:
            self._review_layers()
        current = self._sampler.settings(model)
        return {
            **{key: str(value) for key, value in current.items()},
            "trace_level": ["TIMESTAMPS" if current["trace_level"] else "OFF"],
            "trace_file": "",
            "trace_mode": self._options.mode,
        }

    def close(self) -> None:
        if self._timing_review is not None:
            self._timing_review.cancel()
        if self._spans is not None:
            self._spans.close()

    def _follow(self, request: Request) -> None:
        """Replaces `request.trace`, the caller's if there is one, with the request's own."""
        if caller := request.trace or self._spans:
            request.trace = caller.follow(request)

    def _set_timing(self, is_on: bool) -> None:
        was_on, self._timing_review = self._timing_review is not None, None
        if is_on:
            self._timing_review = asyncio.get_running_loop().call_later(
                _TIMING_REVIEW_SECONDS, lambda: self._set_timing(bool(self._timings))
            )
        if is_on != was_on:
            self._review_layers()

    def _review_layers(self) -> None:
        for model in list(self._models):
            self.add_layer(model)

    def _parse(self, key: str, texts: Sequence[str]) -> int | None:
        clears = not texts and key in self._options.sampling
        return None if clears else parse_setting(key, texts)

    def _open_spans(self) -> Spans:
        try:
            from stubd.tracing.spans import Spans
        except ImportError as error:
            raise ServingError(
                f"--trace-config mode=opentelemetry needs a package that is missing ({error}). "
                "Install it with: pip install 'stubd[tracing]'"
            ) from None
        return Spans(self._options, self._sampler)
