"""The body of a `generate` request: one JSON object, whose members are inputs or parameters."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from stubd.base.errors import ServingError
from stubd.inference.gateway import ModelInfo
from stubd.inference.request import Tensor
from stubd.inference.signature import TensorSpec, fits, shape_text
from stubd.inference.values import as_objects, datatype_for, finite_float
from stubd.protocols.http.head import Body
from stubd.protocols.http.json_data import pack_values
from stubd.protocols.http.large_json import check_few_values
from stubd.protocols.parameters import SERVER_PARAMETERS

Members = list[tuple[str, Any]]


class ModelInputs(NamedTuple):
    """As much of a model as it takes to read a request for it."""

    name: str
    inputs: dict[str, TensorSpec]
    is_open: bool
    is_batched: bool

    @classmethod
    def of(cls, model: ModelInfo) -> ModelInputs:
        signature = model.signature
        return cls(model.name, signature.inputs, signature.is_open, signature.max_rows > 0)


class _Object(dict[str, Any]):
    """A JSON object whose `members` keep repeated names, so that a repeated input is refused."""

    __slots__ = ("members",)
    members: Members


def _object(members: Members) -> _Object:
    made = _Object(members)
    made.members = members
    return made


_decode = json.JSONDecoder(object_pairs_hook=_object, parse_float=finite_float).decode
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def read(model: ModelInputs, body: Body) -> tuple[list[Tensor], Members]:
    """The inputs, and the other members. The member "parameters" may hold inputs too."""
    inputs: list[Tensor] = []
    others: Members = []
    for name, value in parse_members(body):
        if name in model.inputs or (model.is_open and name not in ("id", "parameters")):
            inputs.append(as_tensor(model, name, value))
        elif name == "id":
            others.append((name, value))
        elif name != "parameters":
            others.append((name, _parameter(name, value)))
        elif type(value) is _Object:
            with in_parameters():
                inputs += [
                    as_tensor(model, *each) for each in value.members if each[0] in model.inputs
                ]
            rest = {key: _parameter(key, value[key]) for key in value if key not in model.inputs}
            others.append((name, rest))
        else:
            raise ServingError("Expected JSON object for keyword: 'parameters'")
    return inputs, others


def read_large(model: ModelInputs, body: Body) -> tuple[list[Tensor], Members]:
    """As `read`, in the converter's process."""
    inputs, others = read(model, body)
    check_few_values([inputs, others])
    return [(*tensor[:3], memoryview(tensor[3])) for tensor in inputs], others


@contextmanager
def in_parameters() -> Iterator[None]:
    try:
        yield
    except ServingError as error:
        raise ServingError(f"Converting keyword: 'parameters': {error}") from None


def parse_members(body: Body) -> Members:
    try:
        text = str(body, "utf-8-sig")
        document = _decode(text)
        if "\\ud" in text or "\\uD" in text:
            _encode(document).encode()  # refuses half a surrogate pair
    except (ValueError, RecursionError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise ServingError(f"failed to parse the request JSON buffer: {reason}") from None
    if type(document) is not _Object:
        raise ServingError("the request must be a JSON object")
    return document.members


def _parameter(name: str, value: Any) -> Any:
    """Makes a member into a parameter, which is one plain value: a list or object becomes text."""
    if isinstance(value, list | dict) and name not in SERVER_PARAMETERS:
        try:
            return _encode(value)
        except RecursionError:
            raise ServingError(f"parameter '{name}' is nested too deeply") from None
    if type(value) is int and not -(1 << 63) <= value < 1 << 64:
        with suppress(OverflowError):
            return float(value)  # as `infer` reads it
    return value


def as_tensor(model: ModelInputs, name: str, value: Any) -> Tensor:
    subject = f"input '{name}' for model '{model.name}'"
    values, nesting = value if type(value) is list else [value], ()
    if list in (types := set(map(type, values))):
        array = as_objects(subject, values)
        values, nesting = array.ravel().tolist(), array.shape
        types = set(map(type, values))
    if (spec := model.inputs.get(name)) is None:
        datatype = datatype_for(types)
        shape = (1,) * model.is_batched + (nesting or (len(values),))
    else:
        datatype = spec.datatype
        shape = (1,) * (len(spec.shape) - len(nesting)) + nesting
    data = pack_values(subject, datatype, values, types)
    if spec is not None and not (nesting and fits(shape, spec.shape)):
        shape = _filled(subject, spec.shape, len(values))
    return name, datatype, shape, data


def _filled(subject: str, pattern: tuple[int, ...], count: int) -> tuple[int, ...]:
    """A shape for `count` elements. The last free dimension, even the batch, takes the rest."""
    shape = [abs(size) for size in pattern]
    if -1 in pattern:
        shape[len(pattern) - 1 - pattern[::-1].index(-1)] = count // math.prod(shape)
    if math.prod(shape) != count:
        raise ServingError(
            f"{subject} has {count} element(s), which do not fill {shape_text(pattern)}"
        )
    return tuple(shape)
