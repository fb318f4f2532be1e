"""How a parameter or a result travels as a tensor or in a form. Its JSON schema decides that."""

from __future__ import annotations

import codecs
import math
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic_core import from_json, to_jsonable_python

from stubd_shm.datatypes import BY_NAME
from stubd_shm.plain import MOST_ROWS
from stubd_stub.api.tensor import Array
from stubd_stub.plain.hints import ARRAY
from stubd_stub.plain.values import as_array, file_of, json_of

Schema = dict[str, Any]
_DATATYPES = {"boolean": "BOOL", "integer": "INT64", "number": "FP64"}
_DEEPEST_LIST = 8  # a recursive type has no end


class Layout(NamedTuple):
    kind: Literal["number", "text", "file", "array", "json"]  # "json": all else, as its JSON text
    datatype: str | None = "BYTES"  # None: any numbers
    dims: tuple[int, ...] | None = ()  # one for each level of lists; None: any number of them

    def from_tensor(self, array: Array) -> Any:
        """The value to validate, given a tensor or one row of it."""
        if not array.size and math.prod(filter(None, array.shape)) > MOST_ROWS:
            raise ValueError(f"is empty, but has the shape {list(array.shape)}")
        while self.dims is not None and array.ndim > len(self.dims) and len(array) == 1:
            array = array.reshape(array.shape[1:])
        if array.dtype.hasobject:
            return _mapped(self._from_bytes, array.tolist())
        if self.kind == "file" and array.dtype == np.uint8 and not self.dims:
            return array.tobytes()
        return array if self.kind == "array" else array.tolist()

    def from_form(self, fields: list[bytes]) -> Any:
        """The value to validate. A list is a field that is repeated, or one that holds JSON."""
        if self.kind != "file":
            fields = [each.removeprefix(codecs.BOM_UTF8) for each in fields]
        values = list(map(self._from_bytes, fields))
        if len(values) > 1:
            return values
        if not self.dims or self.kind == "array":
            return values[0]
        if self.kind != "file" and isinstance(parsed := _json_or_text(fields[0]), list):
            return parsed
        return values

    def to_tensor(self, value: Any) -> Array:
        """A result as a tensor, or as one row of it."""
        if self.kind == "json":
            return np.array([json_of(value)], object)
        if self.kind in ("number", "array"):
            array = as_array(value, BY_NAME[self.datatype].storage if self.datatype else None)
        else:
            array = np.array(_mapped(file_of if self.kind == "file" else _text_of, value), object)
            if list in map(type, array.flat):
                raise ValueError("is ragged, which a tensor cannot be")
        if self.dims is not None and array.ndim != len(self.dims):
            if array.size > (0 if self.dims else 1):
                raise ValueError(f"has {array.ndim} dimension(s), not {len(self.dims)}")
            array = array.reshape((0,) * len(self.dims))
        return array if array.ndim else array.reshape(1)

    def _from_bytes(self, data: bytes) -> Any:
        if self.kind == "file":
            return data
        return _text(data) if self.kind in ("text", "number") else _json_or_text(data)


def layout_of(schema: Schema, root: Schema, depth: int = 0) -> Layout:
    """`root` has the definitions to which the schema refers."""
    schema = resolved(schema if depth else without_null(schema), root)
    kind = schema.get("type")
    if array := schema.get(ARRAY):
        return Layout(
            "array", array["datatype"], None if array["dims"] is None else tuple(array["dims"])
        )
    if kind == "string":
        return Layout("file" if schema.get("contentEncoding") == "base64" else "text")
    if isinstance(kind, str) and kind in _DATATYPES:
        return Layout("number", _DATATYPES[kind])
    if kind == "array" and isinstance(schema.get("items"), dict) and depth < _DEEPEST_LIST:
        item = layout_of(schema["items"], root, depth + 1)
        if item.kind not in ("array", "json"):
            return item._replace(dims=(-1, *(item.dims or ())))
    return Layout("json")


def resolved(schema: Schema, root: Schema) -> Schema:
    if "$ref" not in schema:
        return schema
    return root["$defs"][schema["$ref"].rpartition("/")[2]]  # type: ignore[no-any-return]


def without_null(schema: Schema) -> Schema:
    choices: list[Schema] = [each for each in schema.get("anyOf", ()) if each != {"type": "null"}]
    return choices[0] if len(choices) == 1 else schema


def _mapped(function: Any, value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if isinstance(value, list | tuple | set | frozenset):
        return [_mapped(function, each) for each in value]
    return function(value)


def _text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise ValueError("is not UTF-8 text") from None


def _json_or_text(data: bytes) -> Any:
    with suppress(ValueError):
        return from_json(data)
    return _text(data)


def _text_of(value: object) -> str:
    text = value if type(value) is str else to_jsonable_python(value)  # as for an enum or a date
    if not isinstance(text, str):
        raise ValueError(f"should be text, not {type(value).__name__}")
    return text
