"""The rules by which a client's values become a tensor, whichever interface they came through.

| Datatype      | Takes                | Refuses                                                  |
|---------------|----------------------|----------------------------------------------------------|
| BOOL          | bools                | 0 and 1                                                  |
| INT*, UINT*   | integers in range    | bools; floats, even 1.0                                  |
| FP*, BF16     | integers and floats  | bools; a finite number that would round to infinity      |
| BYTES         | bytes; str, as UTF-8 | numbers; half a surrogate pair                           |

A float is rounded to the nearest value of its datatype, ties to even. An integer for a float
datatype is first rounded to FP64. Nothing else is changed.
"""

from __future__ import annotations

import math
import struct
import sys
from collections.abc import Collection
from functools import lru_cache
from numbers import Integral, Real
from typing import Any

import numpy as np

from stubd.base.errors import ServingError
from stubd_shm.datatypes import BY_NAME
from stubd_shm.strings import pack_strings

Array = np.ndarray[Any, Any]

_STRUCT_CODES = {
    "BOOL": "?",
    "BF16": "f",  # and then rounded
    **{f"FP{bits}": code for bits, code in zip((16, 32, 64), "efd", strict=True)},
    **{f"INT{8 << index}": code for index, code in enumerate("bhiq")},
    **{f"UINT{8 << index}": code for index, code in enumerate("BHIQ")},
}
# What each datatype takes, under JSON's names for the kinds of value.
KIND_OF = {
    **{name: "integer" if "INT" in name else "number" for name in _STRUCT_CODES},
    "BOOL": "boolean",
    "BYTES": "string",
}
_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "boolean": ((bool, np.bool_), "bools"),
    "integer": ((Integral,), "integers"),
    "number": ((Real,), "numbers"),
    "string": ((str, bytes), "str or bytes"),
}
_NUMERIC = _STRUCT_CODES.keys() - {"BOOL"}
_WIDEST = {
    name: np.dtype("u8" if "UINT" in name else "i8" if "INT" in name else "f8") for name in _NUMERIC
}
_UNDECLARED = ("BOOL", "INT64", "FP64", "BYTES")  # narrowest first
_FEW_VALUES = 512
_BF16_NAN = 0x7FC0
_FP64_MAX = sys.float_info.max


class WrongType(ServingError):
    """The element at `index` is not the kind of value that its datatype takes."""

    index = 0


def pack(subject: str, datatype: str, values: list[Any], types: set[type]) -> bytes | memoryview:
    """Returns a tensor's data. `subject` names it in errors; `types` are those of the values."""
    for each in types:
        if not _takes(datatype, each):
            raise _wrong_type(subject, datatype, values)
    if datatype == "BYTES":
        try:
            return memoryview(pack_strings(values))
        except UnicodeEncodeError as error:
            raise _cannot_hold(subject, datatype, f"not valid Unicode: {error.reason}") from None
    if np.longdouble in types:  # `struct` would take one beyond FP64's range for infinity
        values = [int(each) if _FP64_MAX < abs(each) < math.inf else each for each in values]
    try:
        return _packed(datatype, values)
    except (struct.error, OverflowError):
        index = _first_misfit(datatype, values)
        raise _out_of_range(subject, datatype, index, values[index]) from None


def pack_if_numbers(datatype: str, values: list[Any]) -> bytes | None:
    """A shortcut to `pack` for parsed JSON. It gives None unless all the values are fit numbers.

    Looking at each value's type takes a fifth of a request's time. `struct` refuses every wrong
    type but bool, and a bool comes out as 0 or 1, so only those values need the look.
    """
    if datatype not in _NUMERIC:
        return None
    try:
        packed = _packed(datatype, values)
    except (struct.error, OverflowError):
        return None
    if len(values) <= _FEW_VALUES:
        return None if bool in map(type, values) else packed
    numbers = as_numbers(datatype, packed)
    suspects = np.flatnonzero((numbers == 0) | (numbers == 1)).tolist()
    many = len(suspects) > len(values) // 3
    return (
        None if bool in map(type, values if many else map(values.__getitem__, suspects)) else packed
    )


def widest_for(datatype: str) -> np.dtype[Any]:
    """The dtype in which to read values for `narrowed`. BOOL and BYTES raise KeyError."""
    return _WIDEST[datatype]


def narrowed(datatype: str, numbers: Array) -> bytes | None:
    """Packs finite numbers of a wider dtype, or returns None if one is out of range."""
    if datatype == "BF16":
        try:
            return _rounded_to_bf16(numbers)
        except OverflowError:
            return None
    with np.errstate(all="ignore"):
        narrow = numbers.astype(BY_NAME[datatype].storage, copy=False)
    misfits = np.isinf(narrow) if KIND_OF[datatype] == "number" else narrow != numbers
    return None if misfits.any() else narrow.tobytes()


def pack_typed(subject: str, datatype: str, values: Any) -> bytes | memoryview:
    """Packs a protobuf field, whose values have the right type but may have up to 32 bits."""
    if datatype == "BYTES":
        return pack(subject, datatype, list(values), {bytes})
    storage = BY_NAME[datatype].storage
    if KIND_OF[datatype] == "integer" and storage.itemsize < 4:
        wide = np.array(values, np.int64)
        if len(misfits := np.flatnonzero(wide.astype(storage) != wide)):
            raise _out_of_range(subject, datatype, misfits[0], wide[misfits[0]])
        return wide.astype(storage).tobytes()
    return np.array(values, storage).tobytes()


def datatype_for(types: Collection[type]) -> str:
    """Picks the datatype for values that go to a model which declares no inputs."""
    fitting = (name for name in _UNDECLARED if all(_takes(name, each) for each in types))
    return next(fitting, "FP64") if types else "FP64"


def as_objects(subject: str, nested: object) -> Array:
    """Turns a value, or lists of values to any depth, into an array of the same objects."""
    try:
        array = np.array(nested, object)
        types = set(map(type, array.ravel().tolist()))
        if not any(issubclass(each, list | tuple | np.ndarray) for each in types):
            return array
    except ValueError:
        pass
    raise ServingError(f"{subject} is ragged: its lists must have one length at each depth")


def finite_float(text: str) -> float:
    """The `parse_float` for `json`, which would otherwise read 1e999 as infinity."""
    if math.isinf(number := float(text)):
        raise ValueError(f"the number {text[:40]} is out of range for FP64")
    return number


def as_numbers(datatype: str, data: bytes | memoryview) -> Array:
    """Returns the elements of a numeric tensor, flat. BF16 is widened to FP32."""
    if datatype == "BOOL":
        return np.frombuffer(data, np.uint8).astype(bool)  # true is any byte but 0, not only 1
    array = np.frombuffer(data, BY_NAME[datatype].storage)
    return (array.astype(np.uint32) << 16).view(np.float32) if datatype == "BF16" else array


@lru_cache(256)
def struct_for(datatype: str, count: int) -> struct.Struct:
    """Returns the layout of `count` elements. BF16 has the layout of FP32 here."""
    return struct.Struct(f"<{count}{_STRUCT_CODES[datatype]}")


@lru_cache(256)
def _takes(datatype: str, value_type: type) -> bool:
    kind = KIND_OF[datatype]
    # To Python, a bool is an integer too.
    return issubclass(value_type, _TYPES[kind][0]) and (value_type is not bool or kind == "boolean")


def _packed(datatype: str, numbers: list[Any]) -> bytes:
    if datatype == "BF16":
        return _rounded_to_bf16(np.frombuffer(_packed("FP64", numbers)))
    return struct_for(datatype, len(numbers)).pack(*numbers)


def _rounded_to_bf16(numbers: Array) -> bytes:
    with np.errstate(all="ignore"):
        floats = numbers.astype(np.float32)
    # FP32 is rounded toward zero and then to odd, so that it makes no tie where there was none.
    bits = floats.view(np.uint32) - (abs(floats) > abs(numbers)) | (floats != numbers)
    to_nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    rounded: bytes = np.where(np.isnan(numbers), _BF16_NAN, to_nearest_even).astype("u2").tobytes()
    if (np.isinf(as_numbers("BF16", rounded)) != np.isinf(numbers)).any():
        raise OverflowError
    return rounded


def _first_misfit(datatype: str, numbers: list[Any]) -> int:
    """Finds the first number out of range by bisection: a million tries would take seconds."""
    start, end = 0, len(numbers)
    while end - start > 1:
        middle = (start + end) // 2
        try:
            _packed(datatype, numbers[start:middle])
            start = middle
        except (struct.error, OverflowError):
            end = middle
    return start


def _wrong_type(subject: str, datatype: str, values: list[Any]) -> WrongType:
    types = list(map(type, values))
    index = min(types.index(each) for each in set(types) if not _takes(datatype, each))
    wanted, found = _TYPES[KIND_OF[datatype]][1], types[index].__name__
    error = WrongType(f"{subject} is {datatype} and takes {wanted}, not {found} (element {index})")
    error.index = index
    return error


def _out_of_range(subject: str, datatype: str, index: int, value: Any) -> ServingError:
    is_huge = isinstance(value, int) and value.bit_length() > 256  # str() may refuse it
    shown = f"an integer of {value.bit_length()} bits" if is_huge else str(value)
    reason = f"element {index} is {shown}, which is out of range for {datatype}"
    return _cannot_hold(subject, datatype, reason)


def _cannot_hold(subject: str, datatype: str, reason: str) -> ServingError:
    return ServingError(f"{subject} has a value that {datatype} cannot hold: {reason}")
