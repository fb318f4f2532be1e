"""Tensors that the server makes itself: controls, fillers, states, warm-up data."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from stubd.inference.request import Tensor
from stubd_shm.datatypes import BY_NAME
from stubd_shm.strings import pack_strings

_LENGTH_BYTES = 4  # all that an empty BYTES element takes


def zeros(name: str, datatype: str, shape: tuple[int, ...]) -> Tensor:
    element_bytes = BY_NAME[datatype].size or _LENGTH_BYTES
    return name, datatype, shape, bytes(math.prod(shape) * element_bytes)


def from_values(name: str, datatype: str, shape: tuple[int, ...], values: list[Any]) -> Tensor:
    if datatype == "BYTES":
        return name, datatype, shape, bytes(pack_strings(values))
    return name, datatype, shape, np.array(values, BY_NAME[datatype].storage).tobytes()


def detached(tensor: Tensor) -> Tensor:
    """Copies a tensor out of the heap, so that each stub that is given it gets its own block."""
    return *tensor[:3], bytes(tensor[3])
