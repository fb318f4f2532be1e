"""Matching a config's names to a function's arguments and results, by Triton's conventions."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from stubd_stub.api.errors import TritonModelException

_INDEXED = re.compile(r".*__(\d+)", re.DOTALL)


def _indices(names: Collection[str], side: str) -> dict[str, int] | None:
    """The INDEX of each NAME__INDEX, if the names have that form."""
    indices = {name: int(found[1]) for name in names if (found := _INDEXED.fullmatch(name))}
    if not indices:
        return None
    if len(indices) != len(names):
        raise TritonModelException(
            f"either all {side}s or none must be named NAME__INDEX, but they are {list(names)}"
        )
    return indices


def _by_place(names: list[str], known: Sequence[str]) -> dict[str, int] | None:
    """Matches names by position. Gives None if a name is known at another, a likely slip."""
    if any(name in known and known.index(name) != place for place, name in enumerate(names)):
        return None
    return {name: place for place, name in enumerate(names)}


def arguments_by_input(names: list[str], arguments: list[str], is_ordered: bool) -> dict[str, str]:
    """Maps inputs to arguments. `is_ordered` means the names are a config's, not a request's."""
    if set(names) <= set(arguments):
        return {name: name for name in names}
    indices = _indices(names, "input")
    if indices is None and is_ordered:
        indices = _by_place(names, arguments)
    if not indices or len({*indices.values()} & {*range(len(arguments))}) != len(names):
        raise TritonModelException(
            f"the inputs {names} do not fit the model's arguments {arguments}. Name each input "
            "after its argument, or NAME__INDEX with the argument's position from 0."
        )
    return {name: arguments[index] for name, index in indices.items()}


def results_by_output(result: Any, names: list[str]) -> dict[str, Any]:
    """Names a function's results. With no `names`, all go by their keys or as OUTPUT__INDEX."""
    keys = list(result) if isinstance(result, Mapping) else getattr(result, "_fields", [])
    if isinstance(result, Mapping):
        values = list(result.values())
    elif isinstance(result, tuple) or (isinstance(result, list) and not is_text(result)):
        values = list(result)
    else:
        values = [result]
    if keys and set(names) <= set(keys):
        return {name: values[keys.index(name)] for name in names or keys}
    if not names:
        return {f"OUTPUT__{index}": value for index, value in enumerate(values)}
    indices = _indices(names, "output")
    if indices is None and not isinstance(result, Mapping):
        indices = _by_place(names, keys)
    if indices is None or max(indices.values()) >= len(values):
        raise TritonModelException(
            f"the outputs {names} do not fit what the model returns, which is "
            f"{list(keys) or f'{len(values)} value(s)'}"
        )
    return {name: values[index] for name, index in indices.items()}


def is_text(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, str | bytes) for each in value)
