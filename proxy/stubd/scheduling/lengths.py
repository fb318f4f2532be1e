"""How long a request's rows are, in bytes. A model that pads stretches them all to the longest."""

from __future__ import annotations

import math
from typing import NamedTuple

from stubd.base.schemas import ModelConfig, config_pb
from stubd.inference.request import Request
from stubd.memory.device_data import DeviceData
from stubd_shm.strings import LENGTH

_MOST_STRINGS_TO_READ = 64  # of one tensor


class Lengths(NamedTuple):
    rows: int
    longest: float
    mean: float


def lengths_can_differ(config: ModelConfig) -> bool:
    """Whether the requests of one batch can have rows of different lengths."""
    return not config.input or any(
        each.allow_ragged_batch or each.data_type == config_pb.TYPE_STRING for each in config.input
    )


def lengths_of(request: Request) -> Lengths:
    rows, longest, total = request.rows, 0.0, 0
    for _, datatype, shape, data in request.inputs:
        total += len(data)
        is_uneven = rows > 1 and datatype == "BYTES" and not isinstance(data, DeviceData)
        longest += _longest_row(data, rows, math.prod(shape)) if is_uneven else len(data) / rows
    return Lengths(rows, longest, total / rows)


def _longest_row(data: bytes | memoryview, rows: int, strings: int) -> float:
    """Reads only the start of a large tensor, and trusts no length: a model may write to it."""
    per_row, longest, end = strings // rows, len(data) / rows, 0
    for _ in range(min(rows, _MOST_STRINGS_TO_READ // max(per_row, 1))):
        start = end
        for _ in range(per_row):
            if end + LENGTH.size > len(data):
                return longest
            end = min(end + LENGTH.size + LENGTH.unpack_from(data, end)[0], len(data))
        longest = max(longest, end - start)
    return longest
