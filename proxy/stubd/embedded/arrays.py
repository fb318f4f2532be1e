"""Turns the inputs of a `stubd.Server` call into tensors, and its outputs into arrays."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stubd.base.errors import ServingError
from stubd.inference.envelope import Parameters
from stubd.inference.interface import json_input
from stubd.inference.request import Tensor
from stubd.inference.signature import Signature, TensorSpec
from stubd.inference.values import Array, as_numbers, as_objects, datatype_for, pack
from stubd.protocols.slicing import COPIED_BYTES_PER_COST, COPY_STEP_BYTES, Steps
from stubd_shm.allocator import Allocator
from stubd_shm.datatypes import BF16, BY_NUMPY
from stubd_shm.strings import unpack_strings

_TEXT_KINDS = "OSTU"
_BORROWED_BYTES = 256 << 10  # up to here, a second copy is cheaper than a wait for the server


class Result(dict[str, Array]):
    """The outputs of one response, by name. They are ordinary arrays, and the caller's own."""

    __slots__ = ("parameters", "version")
    parameters: Parameters  # that the model set on its response
    version: int  # of the model that answered


class PlainValues(NamedTuple):
    """A copy of Python values, whose datatype the model's signature will decide."""

    name: str
    values: Array  # of objects
    is_shaped: bool  # it came as an array, so its shape is meant


class BorrowedArray(NamedTuple):
    """The caller's own array. The caller waits until the server's thread has copied it."""

    name: str
    datatype: str
    array: Array


def check_text(text: object) -> None:
    """Refuses what is not UTF-8 text, which would later fail a message that other calls share."""
    if not isinstance(text, str):
        raise TypeError(f"a name or an id must be a str, not {text!r}")
    text.encode()


def take_input(name: str, value: Any) -> Tensor | PlainValues | BorrowedArray:
    """Copies or borrows an input. Ctrl-C may interrupt this, so it must not touch the heap."""
    check_text(name)
    if type(value) is not np.ndarray:
        if isinstance(value, np.generic) or not hasattr(value, "__array__"):
            values = as_objects(f"input '{name}'", value)
            if values.size and isinstance(values.item(0), dict):
                values = copy.deepcopy(values)
            return PlainValues(name, values, is_shaped=False)
        value = np.asarray(value)
    dtype = value.dtype
    if dtype.kind in _TEXT_KINDS:
        return PlainValues(name, value.astype(object), is_shaped=True)
    datatype = BY_NUMPY.get(dtype)
    if datatype is None:
        if not dtype.isnative:
            return take_input(name, value.astype(dtype.newbyteorder("=")))
        if dtype.name != "bfloat16":  # from ml_dtypes
            raise ServingError(f"input '{name}' has dtype {dtype}, which no model can take")
        datatype = BF16
    if value.nbytes <= _BORROWED_BYTES:
        return name, datatype.name, value.shape, value.tobytes()
    return BorrowedArray(name, datatype.name, value)


def into_heap(borrowed: BorrowedArray, allocator: Allocator) -> Steps[Tensor]:
    """Copies a large input straight into shared memory, where the stub will read it."""
    name, datatype, array = borrowed
    data = allocator.allocate(array.nbytes).data
    yield from _copy(np.ndarray(array.shape, array.dtype, data), array)
    return name, datatype, array.shape, data


def out_of_heap(outputs: Sequence[Tensor]) -> Steps[list[Tensor]]:
    """Copies outputs out of shared memory. A forked child would see a view's block reused."""
    copies: list[Tensor] = []
    for name, datatype, shape, data in outputs:
        if type(data) is not bytes:
            private = np.empty(len(data), np.uint8)
            yield from _copy(private, np.frombuffer(data, np.uint8))
            data = private.data
        copies.append((name, datatype, shape, data))
    return copies


def _copy(target: Array, source: Array) -> Steps[None]:
    if source.nbytes <= COPY_STEP_BYTES:
        if source.nbytes > _BORROWED_BYTES:
            yield source.nbytes // COPIED_BYTES_PER_COST
        np.copyto(target, source)
    elif half := len(source) // 2:
        yield from _copy(target[:half], source[:half])
        yield from _copy(target[half:], source[half:])
    else:
        yield from _copy(target[0], source[0])


def as_inputs(given: Sequence[Tensor | PlainValues], signature: Signature) -> list[Tensor]:
    """What a plain model takes but no tensor can hold, such as a dict, goes to it as JSON."""
    inputs: list[Tensor] = []
    arguments = {}
    for each in given:
        if not isinstance(each, PlainValues):
            inputs.append(each)
        elif (spec := signature.inputs.get(each.name)) and spec.is_loose and _is_json(each, spec):
            arguments[each.name] = each.values.tolist()
        else:
            inputs.append(as_declared(each, spec))
    return [*inputs, json_input(_as_json(arguments))] if arguments else inputs


def _is_json(plain: PlainValues, spec: TensorSpec) -> bool:
    values = plain.values.ravel().tolist()
    return spec.datatype == "BYTES" and not all(isinstance(each, str | bytes) for each in values)


def _as_json(arguments: dict[str, Any]) -> bytes:
    from pydantic_core import to_json  # on first use, which keeps starts short

    try:
        return to_json(arguments, bytes_mode="base64", fallback=lambda array: array.tolist())
    except (AttributeError, ValueError) as error:
        raise ServingError(f"inputs {list(arguments)} cannot be sent as JSON: {error}") from None


def as_declared(plain: PlainValues, spec: TensorSpec | None) -> Tensor:
    name, array, is_shaped = plain
    values, shape = array.ravel().tolist(), array.shape
    types = set(map(type, values))
    datatype = datatype_for(types) if spec is None else spec.datatype
    if spec is not None and not is_shaped:
        shape = (1,) * (len(spec.shape) - len(shape)) + shape
    return name, datatype, shape, pack(f"input '{name}'", datatype, values, types)


def as_result(outputs: Sequence[Tensor]) -> Result:
    """The outputs as arrays. Writable data is not copied, so it must be the caller's own."""
    result = Result()
    for name, datatype, shape, data in outputs:
        if datatype == "BYTES":
            elements = unpack_strings(data)
            result[name] = np.fromiter(elements, object, len(elements)).reshape(shape)
        else:
            array = as_numbers(datatype, data).reshape(shape)
            result[name] = array if array.flags.writeable else array.copy()
    return result
