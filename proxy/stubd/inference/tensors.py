"""Tensors that the server makes itself: controls, fillers, states, warm-up data."""

from __future__ import annotations

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from stubd.base.errors import ServingError, trying_to
from stubd.inference.request import Tensor
from stubd.inference.signature import shape_text
from stubd_shm.datatypes import BY_NAME
from stubd_shm.strings import count_strings, pack_strings

_LENGTH_BYTES = 4  # all that an empty BYTES element takes


def zeros(name: str, datatype: str, shape: tuple[int, ...]) -> Tensor:
    element_bytes = BY_NAME[datatype].size or _LENGTH_BYTES
    return name, datatype, shape, bytes(math.prod(shape) * element_bytes)


def from_values(name: str, datatype: str, shape: tuple[int, ...], values: list[Any]) -> Tensor:
    if datatype == "BYTES":
        return name, datatype, shape, bytes(pack_strings(values))
    return name, datatype, shape, np.array(values, BY_NAME[datatype].storage).tobytes()


def from_file(name: str, datatype: str, shape: tuple[int, ...], path: Path) -> Tensor:
    """Reads a tensor's raw bytes. As in Triton, a file of numbers may be longer than needed."""
    with trying_to(f"read {path}"):
        data = path.read_bytes()
    count, width = math.prod(shape), BY_NAME[datatype].size
    with suppress(ValueError):  # the strings are malformed
        if len(data) >= count * width if width else count_strings(data) == count:
            return name, datatype, shape, data[: count * width] if width else data
    raise ServingError(
        f"{path} ({len(data)} bytes) does not hold '{name}', which is {datatype} of shape "
        f"{shape_text(shape)}"
    )


def detached(tensor: Tensor) -> Tensor:
    """Copies a tensor out of the heap, so that each stub that is given it gets its own block."""
    return *tensor[:3], bytes(tensor[3])
