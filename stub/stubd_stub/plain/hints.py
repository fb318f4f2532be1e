"""Rewrites type hints so that pydantic can check and describe bytes, arrays and images in them."""

from __future__ import annotations

import dataclasses
from types import UnionType
from typing import Annotated, Any, Literal, Union, cast, get_args, get_origin, get_type_hints

import numpy as np
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    PlainValidator,
    ValidationInfo,
    WithJsonSchema,
)
from typing_extensions import NotRequired, Required, TypedDict, is_typeddict

from stubd_shm.datatypes import BY_NUMPY, BYTES
from stubd_stub.api.tensor import Array
from stubd_stub.plain.values import as_array, as_bytes, as_image, is_image

ARRAY = "x-array"  # in a schema: the datatype and the dims, each None if the hint leaves it open

_FILE = WithJsonSchema({"type": "string", "contentEncoding": "base64"})
_NUMERIC = {dtype.type: each for dtype, each in BY_NUMPY.items() if each is not BYTES}
_JSON_TYPES = {"b": "boolean", "i": "integer", "u": "integer", "f": "number"}


def _check_image(value: object, info: ValidationInfo) -> Any:
    assert info.context is not None
    return as_image(value, info.context)


_BYTES = Annotated[bytes, BeforeValidator(as_bytes), _FILE]
_IMAGE = Annotated[Any, PlainValidator(_check_image), _FILE]


def checkable(hint: Any, enclosing: tuple[type, ...] = ()) -> Any:
    """Returns the hint itself if pydantic knows all of it. `enclosing` stops a recursion."""
    origin, arguments = get_origin(hint), get_args(hint)
    kind = origin or hint
    if get_origin(aliased := getattr(kind, "__value__", None)) is np.ndarray:  # NumPy's NDArray
        return checkable(aliased[arguments] if arguments else aliased)  # type: ignore[index]
    if origin is Annotated:
        inner = checkable(arguments[0], enclosing)
        return hint if inner is arguments[0] else Annotated[(inner, *arguments[1:])]
    if kind is np.ndarray:
        return _array(*arguments)
    if kind is bytes:
        return _BYTES
    if is_image(kind):
        return _IMAGE
    if origin is None:
        is_record = dataclasses.is_dataclass(hint) or is_typeddict(hint)
        return _record(hint, (*enclosing, hint)) if is_record and hint not in enclosing else hint
    parts = arguments if origin is Literal else tuple(checkable(x, enclosing) for x in arguments)
    if parts == arguments:
        return hint
    return (Union if origin is UnionType else origin)[parts if len(parts) > 1 else parts[0]]


def typed_dict(name: str, fields: dict[str, Any], *, takes_others: bool = False) -> Any:
    made = cast(Any, TypedDict)(name, fields)
    made.__pydantic_config__ = ConfigDict(extra="allow" if takes_others else "forbid")
    return made


def _record(kind: Any, enclosing: tuple[type, ...]) -> Any:
    hints = get_type_hints(kind, include_extras=True)
    fields = {name: checkable(hint, enclosing) for name, hint in hints.items()}
    if is_typeddict(kind):  # pydantic refuses the standard library's before Python 3.12
        for name in kind.__optional_keys__:
            if get_origin(fields[name]) not in (Required, NotRequired):
                fields[name] = NotRequired[fields[name]]
        return typed_dict(kind.__name__, fields)
    if fields == hints:
        return kind
    members = dataclasses.fields(kind)
    for each in members:
        if not (each.init and each.default is each.default_factory):  # both are MISSING
            fields[each.name] = NotRequired[fields[each.name]]
    passed = {each.name for each in members if each.init}

    def build(values: dict[str, Any]) -> Any:
        return kind(**{name: values[name] for name in passed & values.keys()})

    described = typed_dict(kind.__name__, {each.name: fields[each.name] for each in members})
    return Annotated[described, AfterValidator(build)]


def _array(shape: Any = None, dtype: Any = None) -> Any:
    """The arguments are those of `np.ndarray[tuple[int, Literal[3]], np.dtype[np.float32]]`."""
    datatype = _NUMERIC.get(next(iter(get_args(dtype)), Any))
    storage = datatype.storage if datatype else None
    sizes = get_args(shape)
    dims = None
    if sizes and ... not in sizes:
        dims = [get_args(size)[0] if get_origin(size) is Literal else -1 for size in sizes]

    def check(value: object) -> Array:
        array = as_array(value, storage)
        if dims and not (
            array.ndim == len(dims)
            and all(wanted in (-1, size) for wanted, size in zip(dims, array.shape, strict=True))
        ):
            raise ValueError(f"should have the shape {dims}, not {list(array.shape)}")
        return array

    schema: dict[str, Any] = {"type": _JSON_TYPES[storage.kind if storage else "f"]}
    if dims is None:
        schema = {"type": "array", "items": {"anyOf": [schema, {"type": "array"}]}}
    for size in reversed(dims or ()):
        bounds = {"minItems": size, "maxItems": size} if size > 0 else {}
        schema = {"type": "array", "items": schema, **bounds}
    schema[ARRAY] = {"datatype": datatype and datatype.name, "dims": dims}
    return Annotated[Any, PlainValidator(check), WithJsonSchema(schema)]
