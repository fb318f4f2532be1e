"""Reads a request whose bulk is arrays of numbers, without making an object for each number.

simdjson takes about half as long for that as orjson followed by `struct`. It reads only what is
plainly right. For anything else, json_data.py reads the request and words the error.
"""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np
import simdjson

from stubd.inference.signature import MAX_RANK
from stubd.inference.values import narrowed, widest_for
from stubd.protocols.http.head import Body
from stubd.protocols.slicing import LIGHT_COST

FEWEST_BYTES = 2 << 10  # below this, orjson is faster
_MOST_MEMBERS = 256
_STRINGS_AHEAD = re.compile(rb'"BYTES"').search
_LOOK_AHEAD_BYTES = 512
_BUFFER_TYPES: dict[str, Any] = {"f": "d", "i": "i", "u": "u"}  # simdjson's name for each kind


class _Unusual(Exception):
    pass


def with_packed_data(body: Body) -> dict[str, Any] | None:
    """The request as `parse_object` gives it, but with each input's `data` as the tensor's bytes.

    The result is None unless all that data is fit numbers, and every other value is small.
    """
    if _STRINGS_AHEAD(body, 0, _LOOK_AHEAD_BYTES):
        return None
    try:
        document = _members(simdjson.Parser().parse(body), "inputs")
        entries = document.get("inputs")
        if type(entries) is not simdjson.Array or len(entries) > _MOST_MEMBERS:
            return None
        document["inputs"] = [_packed(_members(entry, "data")) for entry in entries]
    except (_Unusual, ValueError, TypeError, KeyError, RuntimeError):
        return None
    return document


def _members(parsed: Any, unconverted: str) -> dict[str, Any]:
    """Turns a parsed object into a dict of plain values, but for the one member."""
    if type(parsed) is not simdjson.Object or len(parsed) > _MOST_MEMBERS:
        raise _Unusual
    members: dict[str, Any] = {}
    for name in parsed:
        members[name] = value = parsed[name]
        if name != unconverted and isinstance(value, simdjson.Array | simdjson.Object):
            if len(value) > _MOST_MEMBERS or len(value.mini) > LIGHT_COST:
                raise _Unusual
            members[name] = (
                value.as_list() if isinstance(value, simdjson.Array) else value.as_dict()
            )
    if len(members) != len(
        parsed
    ):  # of a repeated name, simdjson takes the first and orjson the last
        raise _Unusual
    return members


def _packed(entry: dict[str, Any]) -> dict[str, Any]:
    if "data" in entry:
        datatype, shape, wide = entry["datatype"], entry["shape"], widest_for(entry["datatype"])
        if type(entry["data"]) is not simdjson.Array or len(shape) > MAX_RANK:
            raise _Unusual
        numbers = np.frombuffer(entry["data"].as_buffer(of_type=_BUFFER_TYPES[wide.kind]), wide)
        is_shape = type(shape) is list and all(type(size) is int and size > 0 for size in shape)
        if (
            not is_shape
            or len(numbers) != math.prod(shape)
            or not (data := narrowed(datatype, numbers))
        ):
            raise _Unusual
        entry["data"] = data
    return entry
