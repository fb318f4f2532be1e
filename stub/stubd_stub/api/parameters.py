"""The parameters that a model attaches to a request or a response."""

from __future__ import annotations

import json
from collections.abc import Mapping

from stubd_stub.api.errors import TritonModelException

Parameters = dict[str, bool | int | float | str]


def checked_parameters(parameters: Mapping[str, object] | str | None) -> Parameters | None:
    """Checks and copies parameters. JSON is taken too, so `other.parameters()` can be passed."""
    if isinstance(parameters, str):
        parameters = json.loads(parameters or "{}")
    if parameters is None:
        return None
    if not isinstance(parameters, Mapping):
        raise TritonModelException(f"Expect parameters to be a dict, got {type(parameters)}")
    checked: Parameters = {}
    for key, value in parameters.items():
        if not isinstance(key, str):
            raise TritonModelException(
                f"Expect parameters keys to have type str, found type {type(key)}"
            )
        if not isinstance(value, bool | int | float | str):
            raise TritonModelException(
                f"Expect parameters values to have type bool/int/str, found type {type(value)}"
            )
        if isinstance(value, int) and not -(1 << 63) <= value < 1 << 63:
            raise TritonModelException(f"parameter '{key}' does not fit 64 bits: {value}")
        checked[key] = value
    return checked


def as_json(parameters: Parameters | None) -> str:
    return json.dumps(parameters or {}, separators=(",", ":"), ensure_ascii=False)
