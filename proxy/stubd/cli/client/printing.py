"""Prints the responses of `stubd infer`, as text for people or as one line of JSON each."""

from __future__ import annotations

import base64
from typing import Any

import numpy as np

from stubd.cli.client.remote import Answer
from stubd.cli.common import print_json
from stubd.cli.screen import Screen, text
from stubd.inference.signature import shape_text
from stubd.inference.values import Array

_MOST_ELEMENTS = 200  # of an output, before it is shown by its edges
_MOST_BINARY_BYTES = 32
_COLUMNS = {"Start": "start_us", "Queue": "queue_us", "Compute": "compute_us", "Total": "total_us"}


def print_answer(answer: Answer, *, as_json: bool) -> None:
    if as_json:
        if parts := _as_json(answer):
            print_json(parts, indent=None)
        return
    screen = Screen()
    for name, array in answer.outputs.items():
        kind = text(f" {answer.datatypes[name]} {shape_text(array.shape)}", "dim")
        first, *rest = _readable(array).split("\n")
        screen.verbatim(text(name, "bold") + kind + text("" if rest else f" {first}"))
        for line in [first, *rest] if rest else ():
            screen.verbatim(f"  {line}")
    for key, value in answer.parameters.items():
        screen.verbatim(text(f"parameter {key}={value!r}", "dim"))
    if answer.timings:
        screen.line()
        headings = ("Model", "As", *(f"{heading} ms" for heading in _COLUMNS), "")
        screen.table(headings, map(_timing_cells, answer.timings), leading=2)
    if screen.lines:
        screen.show()


def _readable(array: Array) -> str:
    formatter: Any = {"object": _readable_bytes, "float_kind": str}
    return np.array2string(
        array, max_line_width=98, threshold=_MOST_ELEMENTS, separator=", ", formatter=formatter
    )


def _readable_bytes(element: bytes) -> str:
    try:
        return repr(element.decode())
    except UnicodeDecodeError:
        more = f"... ({len(element)} bytes)" if len(element) > _MOST_BINARY_BYTES else ""
        return f"{element[:_MOST_BINARY_BYTES]!r}{more}"


def _timing_cells(row: dict[str, Any]) -> list[str]:
    times = (
        ("-" if row[key] is None else f"{row[key] / 1000:.3f}").rjust(len(f"{heading} ms"))
        for heading, key in _COLUMNS.items()
    )
    remarks = ["failed"] * row["failed"]
    if row["omitted"]:
        remarks.append(f"{row['omitted']} more calls or steps are not listed")
    return ["  " * row["depth"] + row["model"], row["kind"], *times, "; ".join(remarks)]


def _as_json(answer: Answer) -> dict[str, Any]:
    outputs = {
        name: {"datatype": answer.datatypes[name], "shape": array.shape, "data": _plain(array)}
        for name, array in answer.outputs.items()
    }
    parts = {
        "outputs": outputs,
        "parameters": answer.parameters,
        "error": answer.error,
        "timings": answer.timings,
    }
    return {key: value for key, value in parts.items() if value}


def _plain(array: Array) -> Any:
    if array.dtype == object:
        elements = [_plain_bytes(element) for element in array.flat]
    elif array.dtype.kind == "f" and not np.isfinite(array).all():
        # JSON has no such numbers.
        elements = [each if np.isfinite(each) else str(each) for each in array.ravel().tolist()]
    else:
        return array.tolist()
    return np.fromiter(elements, object, len(elements)).reshape(array.shape).tolist()


def _plain_bytes(element: bytes) -> Any:
    try:
        return element.decode()
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(element).decode()}
