"""The caller's values as tensors, and tensors as arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from stubd.errors import ServingError
from stubd.inference.request import Parameters, Tensor
from stubd.inference.signature import TensorSpec
from stubd.inference.values import Array, as_numbers, as_objects, datatype_for, pack
from stubd_shm.datatypes import BF16, BY_NUMPY
from stubd_shm.heap import Block
from stubd_shm.messages import INLINE_BYTES
from stubd_shm.strings import unpack_strings

_TEXT_KINDS = "OSTU"


class Result(dict[str, Array]):
    """The outputs of one response, by name. They are ordinary arrays, and the caller's own."""

    __slots__ = ("parameters", "version")
    parameters: Parameters  # that the model set on its response
    version: int  # of the model that answered


class Plain(NamedTuple):
    """A copy of Python values, whose datatype the model's signature will decide."""

    name: str
    values: Array  # of objects
    is_shaped: bool  # it came as an array, so its shape is meant


def check_text(text: object) -> None:
    """What cannot be packed would fail later, in a message that other calls share."""
    if not isinstance(text, str):
        raise TypeError(f"a name or an id must be a str, not {text!r}")
    text.encode()


def copy_in(name: str, value: Any, allocate: Callable[[int], Block]) -> Tensor | Plain:
    """The one copy of an input. A large one goes straight to where the stub will read it."""
    check_text(name)
    if type(value) is not np.ndarray:
        if isinstance(value, np.generic) or not hasattr(value, "__array__"):
            return Plain(name, as_objects(f"input '{name}'", value), is_shaped=False)
        value = np.asarray(value)
    dtype = value.dtype
    if dtype.kind in _TEXT_KINDS:
        return Plain(name, value.astype(object), is_shaped=True)
    datatype = BY_NUMPY.get(dtype)
    if datatype is None:
        if not dtype.isnative:
            return copy_in(name, value.astype(dtype.newbyteorder("=")), allocate)
        if dtype.name != "bfloat16":  # from ml_dtypes
            raise ServingError(f"input '{name}' has dtype {dtype}, which no model can take")
        datatype = BF16
    if value.nbytes <= INLINE_BYTES:
        return name, datatype.name, value.shape, value.tobytes()
    block = allocate(value.nbytes)
    np.copyto(np.ndarray(value.shape, dtype, block.data), value)
    return name, datatype.name, value.shape, block.data


def as_declared(plain: Plain, spec: TensorSpec | None) -> Tensor:
    name, array, is_shaped = plain
    values, shape = array.ravel().tolist(), array.shape
    types = set(map(type, values))
    datatype = datatype_for(types) if spec is None else spec.datatype
    if spec is not None and not is_shaped:
        shape = (1,) * (len(spec.shape) - len(shape)) + shape
    return name, datatype, shape, pack(f"input '{name}'", datatype, values, types)


def copy_out(outputs: Sequence[Tensor]) -> Result:
    """A view would not do: outputs may share a block, and a forked child would see it reused."""
    result = Result()
    for name, datatype, shape, data in outputs:
        if datatype == "BYTES":
            elements = unpack_strings(data)
            result[name] = np.fromiter(elements, object, len(elements)).reshape(shape)
        else:
            result[name] = as_numbers(datatype, data).reshape(shape).copy()
    return result
