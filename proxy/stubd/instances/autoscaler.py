"""Looks at a model's load five times a second, and tells its pool what scaling.py decides.

Requests pay nothing for this: all that it reads is kept anyway.
"""

from __future__ import annotations

import asyncio
import math
from typing import TYPE_CHECKING

from stubd.base.log import log
from stubd.instances.instance import State
from stubd.instances.scaling import Bounds, Load, Trend, decide

if TYPE_CHECKING:
    from stubd.instances.stub_model import StubModel

_PERIOD_SECONDS, _PERIOD_SECONDS_AT_ZERO = 0.2, 1.0
_SECONDS_TO_SETTLE = 5.0  # a count that has stood this long is worth loading the model again


class Autoscaler:
    def __init__(self, model: StubModel, bounds: Bounds) -> None:
        self._model = model
        self._bounds = bounds
        self._loop = asyncio.get_running_loop()
        self._trend = Trend()
        self._last_answer_ns = 0
        self._scaled_at = 0.0
        self._timer = self._loop.call_later(_PERIOD_SECONDS, self._tick)

    def close(self) -> None:
        self._timer.cancel()

    def _tick(self) -> None:
        load = self._load()
        count, self._trend = decide(self._bounds, self._trend, load)
        seconds = _PERIOD_SECONDS if count else _PERIOD_SECONDS_AT_ZERO
        self._timer = self._loop.call_later(seconds, self._tick)
        if count != load.instances and not self._model.pool.has_orders:
            name = self._model.name
            log.info(f"scaling '{name}' from {load.instances} to {count} instance(s)")
            self._model.pool.scale_to(count)
            self._scaled_at = load.time
        elif load.time - self._scaled_at > min(_SECONDS_TO_SETTLE, self._bounds.down_seconds):
            self._model.pool.renew_fixed_threads()

    def _load(self) -> Load:
        model, config = self._model, self._model.config
        awake, dispatcher = model.pool.awake, model.dispatcher
        stubs = [instance.stub for instance in awake if instance.stub is not None]
        rows = max(config.max_batch_size, 1)
        waiting = 0
        # A batcher may keep requests from an idle stub on purpose, and so may the rate limiter.
        if all(len(stub.batches) >= stub.concurrency for stub in stubs):
            batch = rows if config.HasField("dynamic_batching") else 1
            staged = sum(len(stub.batches) - stub.concurrency for stub in stubs)
            waiting = math.ceil(dispatcher.queue_depth / batch) + staged
        sequences = len(model.sequence_ids())
        seated = sum(len(dispatcher.sequences_in(stub.seat)) for stub in model.stubs if stub.seat)
        slots = config.sequence_batching.oldest.max_candidate_sequences or rows
        before_ns, self._last_answer_ns = self._last_answer_ns, model.statistics.last_ns
        return Load(
            self._loop.time(),
            len(awake),
            is_settled=all(instance.state is State.READY for instance in awake),
            busy=max(sum(stub.is_busy for stub in stubs), sequences / slots),
            waiting=max(waiting, math.ceil((sequences - seated) / slots)),
            is_used=bool(model.in_flight or sequences or before_ns != self._last_answer_ns),
        )
