"""MIN_INSTANCES and MAX_INSTANCES: how many instances a model should have. No I/O and no clock."""

from __future__ import annotations

import math
from typing import NamedTuple

# Each average forgets with this time constant, in seconds.
_QUEUEING_SECONDS, _BUSY_SECONDS = 1.0, 5.0
_QUEUEING_TO_GROW = 0.6  # a queue that stays reaches this in 0.9 s
_QUEUEING_TO_HOLD = 0.2
_MOST_BUSY = 0.7  # of their time, for the instances that would remain


class Bounds(NamedTuple):
    least: int
    most: int
    down_seconds: float  # for which an instance must have been needless before it goes


class Load(NamedTuple):
    """A model's load at one moment."""

    time: float  # seconds
    instances: int  # with those that are starting
    is_settled: bool  # none is starting, so one more would be a decision and not a repetition
    busy: float  # instances' worth of work under way
    waiting: int  # batches for which no instance is free
    is_used: bool  # it has or has had a request or a sequence since the last load


class Trend(NamedTuple):
    """All that a decision needs of the loads before."""

    time: float = -math.inf
    instances: int = 0
    queueing: float = 0.0  # the share of recent time in which batches waited
    busy: float = 0.0
    needed_at: float = 0.0  # when one instance less would last have been too few


def decide(bounds: Bounds, trend: Trend, load: Load) -> tuple[int, Trend]:
    """Returns the count that is wanted now, and the trend for the next decision."""
    count, now = load.instances, load.time
    if count != trend.instances:
        trend = Trend(now, count, 0.0, max(trend.busy, load.busy), now)
    seconds = min(now - trend.time, _QUEUEING_SECONDS / 2)  # one look never decides alone
    is_queueing = load.is_settled and load.waiting > 0
    queueing = _averaged(trend.queueing, is_queueing, seconds / _QUEUEING_SECONDS)
    busy_seconds = min(_BUSY_SECONDS, max(bounds.down_seconds / 4, 0.01))
    busy = _averaged(trend.busy, load.busy, seconds / busy_seconds)
    if count <= 1:
        is_needed = load.is_used
    else:
        is_needed = busy > _MOST_BUSY * (count - 1) or queueing > _QUEUEING_TO_HOLD
    needed_at = now if is_needed else trend.needed_at
    wanted = count
    if is_queueing and queueing > _QUEUEING_TO_GROW:
        wanted += min(load.waiting, count)
    elif not is_needed and now - needed_at >= bounds.down_seconds:
        wanted -= 1
    return min(max(wanted, bounds.least), bounds.most), Trend(now, count, queueing, busy, needed_at)


def _averaged(average: float, value: float, weight: float) -> float:
    return value + (average - value) * math.exp(-weight)
