"""JSON: reading a body, and tensors as lists of values."""

from __future__ import annotations

import json
import math
import mmap
from itertools import chain
from resource import RLIM_INFINITY, RLIMIT_AS, RLIMIT_DATA, getrlimit
from typing import Any, TypeVar

import numpy as np
import orjson
import rapidjson

from stubd.base.errors import ServingError
from stubd.inference.envelope import Parameters
from stubd.inference.request import Tensor
from stubd.inference.signature import MAX_RANK, element_count, shape_text, unknown_datatype
from stubd.inference.values import KIND_OF, WrongType, as_numbers, pack, pack_if_numbers, struct_for
from stubd.protocols.converter import HEAVY_BYTES
from stubd.protocols.http.head import Body
from stubd.protocols.http.number_arrays import FEWEST_BYTES, with_packed_data
from stubd.protocols.slicing import LIGHT_COST
from stubd_shm.codes import Code
from stubd_shm.datatypes import BY_NAME
from stubd_shm.strings import unpack_strings

MAX_JSON_BYTES = 256 << 20  # as Python objects, numbers take some ten times their text

_ONLY_INTEGERS = frozenset([int])
_Value = TypeVar("_Value")
_FEW_BYTES = 256
_MOST_EXPANSION = 80  # of address space: 52 for nested lists read, 64 for empty strings written
_JSON_NAMES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer"}


def check_json_size(body: Body) -> None:
    if len(body) > MAX_JSON_BYTES:
        raise ServingError(
            f"{len(body)} bytes of JSON are more than the limit of {MAX_JSON_BYTES}. Send large "
            "tensors as binary data.",
            Code.TOO_LARGE,
        )


def _check_memory(size: int) -> None:
    """orjson crashes if an allocation fails, as under `ulimit -v`. This raises OSError first.

    Heavier work runs in the converter's process, whose crash fails only that request.
    """
    if size <= HEAVY_BYTES and not (
        getrlimit(RLIMIT_AS)[0] == getrlimit(RLIMIT_DATA)[0] == RLIM_INFINITY
    ):
        mmap.mmap(-1, size * _MOST_EXPANSION, mmap.MAP_PRIVATE).close()


def parse_object(body: Body) -> dict[str, Any]:
    if len(body) > LIGHT_COST:
        check_json_size(body)
        _check_memory(len(body))
    try:
        document = orjson.loads(body)
    except orjson.JSONDecodeError:
        document = _parse_leniently(body)
    return document if type(document) is dict else expect(dict, document, "the request")


def parse_request(body: Body) -> dict[str, Any]:
    """Parses the JSON of an `infer` request. An input's `data` may come back already packed."""
    return (len(body) >= FEWEST_BYTES and with_packed_data(body)) or parse_object(body)


def _parse_leniently(body: Body) -> Any:
    """Parses what Triton accepts and orjson refuses: NaN, Infinity and a byte-order mark."""
    try:
        return rapidjson.loads(str(body, "utf-8-sig"))
    except (ValueError, RecursionError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise ServingError(f"failed to parse the request JSON buffer: {reason}") from None


def expect(kind: type[_Value], value: object, subject: str) -> _Value:
    if type(value) is not kind:
        found = "missing" if value is None else f"a JSON {_JSON_NAMES.get(type(value), 'number')}"
        raise ServingError(f"{subject} must be a JSON {_JSON_NAMES[kind]}, but is {found}")
    return value


def described_input(model_name: str, entry: Any) -> tuple[str, str, tuple[int, ...], Any]:
    try:
        name, datatype, shape = entry["name"], entry["datatype"], entry["shape"]
        parameters = entry.get("parameters")
        if (
            type(name) is type(datatype) is str
            and type(shape) is list
            and _ONLY_INTEGERS.issuperset(map(type, shape))
            and (parameters is None or type(parameters) is dict)
        ):
            return name, datatype, tuple(shape), parameters
    except (KeyError, TypeError):
        pass
    entry = expect(dict, entry, f"an input for model '{model_name}'")
    name = expect(str, entry.get("name"), f"'name' of an input for model '{model_name}'")
    subject = f"input '{name}' for model '{model_name}'"
    expect(str, entry.get("datatype"), f"'datatype' of {subject}")
    for size in expect(list, entry.get("shape"), f"'shape' of {subject}"):
        expect(int, size, f"each size in the shape of {subject}")
    raise ServingError(f"'parameters' of {subject} must be a JSON object")


def refuse_outputs(entries: Any) -> None:
    """Raises an error that names what is malformed in a request's "outputs"."""
    for entry in expect(list, entries, "'outputs'"):
        expect(str, expect(dict, entry, "an output").get("name"), "an output's 'name'")
        parameters = expect(dict, entry.get("parameters") or {}, "an output's 'parameters'")
        expect(bool, parameters.get("binary_data", False), "'binary_data'")


def input_data(model_name: str, entry: dict[str, Any], shape: tuple[int, ...]) -> Body:
    """Packs the `data` of an input that has passed `described_input`."""
    datatype = entry["datatype"]
    data: Any = entry.get("data")
    if type(data) is bytes:  # see `parse_request`
        return data
    is_flat = type(data) is list and len(shape) <= MAX_RANK and len(data) == math.prod(shape)
    if is_flat and (packed := pack_if_numbers(datatype, data)):
        return packed
    name = entry["name"]
    subject = f"input '{name}' for model '{model_name}'"
    if datatype not in BY_NAME:
        raise unknown_datatype(name, datatype, model_name)
    count = element_count(name, shape, model_name)
    data = entry.get("data", None if count else [])
    values = expect(list, data, f"'data' of {subject}")
    values, kinds = flattened(values)
    if len(values) != count:
        raise ServingError(
            f"{subject} has {len(values)} element(s) of data, but its shape {shape_text(shape)} "
            f"needs {count}"
        )
    return pack_values(subject, datatype, values, kinds)


def flattened(values: list[Any]) -> tuple[list[Any], set[type]]:
    """The values of arrays nested in any way, and their types."""
    kinds = set(map(type, values))
    if kinds == {list}:
        while kinds == {list}:
            values = list(chain.from_iterable(values))
            kinds = set(map(type, values))
    if list in kinds:  # of uneven depth: one pass, however deep
        stack, values = [iter(values)], []
        while stack:
            for value in stack[-1]:
                if type(value) is list:
                    stack.append(iter(value))
                    break
                values.append(value)
            else:
                stack.pop()
        kinds = set(map(type, values))
    return values, kinds


def pack_values(subject: str, datatype: str, values: list[Any], kinds: set[type]) -> Body:
    """Packs JSON values as a tensor's bytes. `subject` names the tensor and model in errors."""
    try:
        return pack(subject, datatype, values, kinds)
    except WrongType as error:  # clients may match on Triton's words
        kind, value = KIND_OF[datatype], values[error.index]
        shown = "an object" if isinstance(value, dict) else json.dumps(value)[:80]
        raise ServingError(
            f"attempt to access JSON non-{kind} as {kind}: {subject} is {datatype}, but element "
            f"{error.index} is {shown}"
        ) from None


def values_json(tensor: Tensor) -> bytes:
    """A tensor's values as a flat JSON array."""
    name, datatype, _, data = tensor
    if len(data) > LIGHT_COST:
        _check_memory(len(data))
    if datatype == "BYTES":
        try:
            return orjson.dumps(list(map(bytes.decode, unpack_strings(data))))
        except UnicodeDecodeError:
            raise ServingError(
                f"output '{name}' holds bytes that are not UTF-8, which JSON cannot carry. Ask for "
                'it with the parameter "binary_data": true.'
            ) from None
    # Floats go as doubles, as Triton prints them: they are then exact in a client's.
    numbers: Any
    if len(data) <= _FEW_BYTES and datatype != "BF16":  # NumPy would take twice as long
        numbers = struct_for(datatype, len(data) // BY_NAME[datatype].size).unpack(data)
    else:
        numbers = as_numbers(datatype, data)
        if numbers.dtype.kind == "f":
            numbers = numbers.astype(np.float64)
        elif not numbers.flags.aligned:
            numbers = numbers.copy()
    text = orjson.dumps(numbers, option=orjson.OPT_SERIALIZE_NUMPY)
    # orjson writes NaN and the infinities as null.
    return rapidjson.dumps(np.asarray(numbers).tolist()).encode() if b"n" in text else text


def parameters_json(parameters: Parameters) -> bytes:
    text = orjson.dumps(parameters)
    if b"null" in text:
        return orjson.dumps({key: parameter_json(value) for key, value in parameters.items()})
    return text


def parameter_json(value: object) -> object:
    is_exotic = isinstance(value, float) and not math.isfinite(value)
    return orjson.Fragment(rapidjson.dumps(value)) if is_exotic else value
