"""`/predict` for a model with tensors and no hints: each tensor is a member, as nested lists."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson

from stubd.base.errors import ServingError
from stubd.inference.request import Tensor
from stubd.inference.values import as_numbers
from stubd.protocols.http.flat_json import ModelInputs, as_tensor, parse_members
from stubd.protocols.http.head import Body
from stubd.protocols.http.plain.forms import MOST_FIELDS, Fields
from stubd_shm.codes import Code
from stubd_shm.plain import MOST_ROWS
from stubd_shm.strings import unpack_strings

# The inputs, and whether the client left out their batch dimension.
Read = tuple[list[Tensor], bool]


def from_json(model: ModelInputs, body: Body) -> Read:
    return _from_values(model, parse_members(body))


def from_form(model: ModelInputs, fields: Fields) -> Read:
    """A field of a BYTES input is one element, as text or a file. Any other holds JSON."""
    grouped: dict[str, list[Any]] = {}
    for name, data in fields:
        if (spec := model.inputs.get(name)) is None or spec.datatype == "BYTES":
            grouped.setdefault(name, []).append(bytes(data))
            continue
        try:
            grouped.setdefault(name, []).append(orjson.loads(data))
        except orjson.JSONDecodeError:
            raise ServingError(
                f"field '{name}' is {spec.datatype}, so it must hold a value or a list, as JSON"
            ) from None
    members = [(name, each if len(each) > 1 else each[0]) for name, each in grouped.items()]
    return _from_values(model, members)


def _from_values(model: ModelInputs, members: list[tuple[str, Any]]) -> Read:
    if len(members) > MOST_FIELDS:
        raise ServingError(f"the request has more than {MOST_FIELDS} fields", Code.TOO_LARGE)
    inputs: list[Tensor] = []
    is_one_row = model.is_batched
    for name, value in members:
        if name not in model.inputs and not model.is_open:
            raise ServingError(f"field '{name}' is unknown; the fields are {list(model.inputs)}")
        _, datatype, shape, data = as_tensor(model, name, value)
        inputs.append((name, datatype, shape, memoryview(data)))
        is_one_row &= shape[:1] == (1,) and _depth(value) < len(shape)
    return inputs, is_one_row


def _depth(value: Any) -> int:
    depth = 0
    while type(value) is list:
        depth, value = depth + 1, value[0] if value else None
    return depth


def to_json(outputs: Sequence[Tensor], is_one_row: bool) -> memoryview:
    """NaN and the infinities become null, since a browser would refuse the whole text."""
    members: dict[str, Any] = {}
    for name, datatype, shape, data in outputs:
        if 0 in shape and math.prod(filter(None, shape)) > MOST_ROWS:
            shape = (0,)  # or it would be that many empty lists
        elif is_one_row and shape[:1] == (1,):
            shape = shape[1:]
        if datatype == "BYTES":
            try:
                array = np.array(list(map(bytes.decode, unpack_strings(data))), object)
            except UnicodeDecodeError:
                raise ServingError(
                    f"output '{name}' holds bytes that are not UTF-8, which JSON cannot carry. Use "
                    "/infer with binary data."
                ) from None
        else:
            array = as_numbers(datatype, data)
            array = array.astype(np.float64) if array.dtype.kind == "f" else array.copy()
        array = array.reshape(shape)
        members[name] = (
            array if array.ndim and array.size and datatype != "BYTES" else array.tolist()
        )
    return memoryview(orjson.dumps(members, option=orjson.OPT_SERIALIZE_NUMPY))
