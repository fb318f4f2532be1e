"""JSON too large for the event loop, which the converter's process reads and writes instead.

A request comes back from there as the same request with binary tensors. An answer is built as
usual but with a gap for each large array, which is filled from there.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import rapidjson

from stubd.errors import ServingError
from stubd.faults import as_serving_error
from stubd.inference.request import Tensor
from stubd.protocols.converter import HEAVY_BYTES
from stubd.protocols.frontend import TENSOR_ALIGNMENT
from stubd.protocols.http.connection import HttpConnection
from stubd.protocols.http.head import Body, Handler, Head
from stubd.protocols.http.json_data import (
    check_json_size,
    described_input,
    input_data,
    parse_object,
    values_json,
)
from stubd.tasks import spawn
from stubd_shm.codes import Code

MOST_OTHER_VALUES = 100_000  # in large JSON, apart from its tensors' data
GAP = b"\0"  # JSON has it only escaped

_Result = TypeVar("_Result")
Render = Callable[[Tensor], bytes]


class TooHeavy(Exception):
    pass


async def convert(
    connection: HttpConnection, function: Callable[..., _Result], *arguments: Any
) -> _Result:
    converter = connection.frontend.converter
    return await converter.run(lambda: not connection.is_lost, function, *arguments)


def check_few_values(document: object) -> None:
    """What is left goes back to the event loop, which must be able to read it quickly."""
    unseen, count = [document], 0
    while unseen:
        if isinstance(value := unseen.pop(), dict | list | tuple):
            count += len(value)
            if count > MOST_OTHER_VALUES:
                raise ServingError(
                    f"the request has more than {MOST_OTHER_VALUES} JSON values apart from the "
                    "data of its tensors",
                    Code.TOO_LARGE,
                )
            unseen += value.values() if isinstance(value, dict) else value


# Requests.


async def read_object(connection: HttpConnection, body: Body) -> dict[str, Any]:
    """For a request that has no tensors."""
    if len(body) <= HEAVY_BYTES:
        return parse_object(body)
    check_json_size(body)
    return await convert(connection, _small_object, body)


def _small_object(body: Body) -> dict[str, Any]:
    check_few_values(document := parse_object(body))
    return document


def converting(handler: Handler, head: Head) -> Handler:
    """A handler of inference requests, behind the converter if its request may need that."""
    if head.length <= HEAVY_BYTES and not head.is_chunked and not head.encoding:
        return handler

    def start(connection: HttpConnection, head: Head, body: Body) -> None:
        size = len(body) if head.json_length is None else head.json_length
        if not HEAVY_BYTES < size <= len(body):
            return handler(connection, head, body)
        check_json_size(body[:size])
        spawn(_convert_then(handler, connection, head, body[:size], body[size:]))
        return None

    return start


async def _convert_then(
    handler: Handler, connection: HttpConnection, head: Head, text: Body, binary: Body
) -> None:
    head = copy.copy(head)  # the next request may share it
    try:
        head.json_length, body = await convert(
            connection, _as_binary, head.arguments["name"], text, binary
        )
        if not connection.is_lost:
            connection.charge(len(body))
    except Exception as error:
        connection.reply_error(as_serving_error(error))
    else:
        connection.attempt(handler, head, body)


def _as_binary(model_name: str, text: Body, binary: Body) -> tuple[int, memoryview]:
    """The JSON's length, and the body. Any fault that it passes over is found when that is read."""
    document = parse_object(text)
    entries, parts = document.get("inputs"), []
    for entry in entries if type(entries) is list else ():
        _, _, shape, parameters = described_input(model_name, entry)
        parameters = parameters or {}
        size = parameters.get("binary_data_size")
        if size is None and "shared_memory_region" not in parameters:
            parts.append(input_data(model_name, entry, shape))
            entry.pop("data", None)
            entry["parameters"] = {"binary_data_size": len(parts[-1])}
        elif "data" in entry:
            entry["data"] = []
        elif type(size) is int:
            parts.append(binary[:size])
            binary = binary[size:]
    check_few_values(document)
    try:
        rest = rapidjson.dumps(document, ensure_ascii=False).encode()
    except UnicodeError:
        raise ServingError("the request has text that is not valid Unicode") from None
    rest += b" " * (-len(rest) % TENSOR_ALIGNMENT)
    return len(rest), memoryview(b"".join([rest, *parts, binary]))


# Answers.


def light_json(tensor: Tensor) -> bytes:
    if len(tensor[3]) > HEAVY_BYTES:
        raise TooHeavy
    return values_json(tensor)


def answer_later(
    connection: HttpConnection,
    encode: Callable[[Render], tuple[bytes, list[Body]]],
    reply: Callable[[list[Body], list[Body]], None],
) -> None:
    """For an answer that proved `TooHeavy`. `reply` gets its JSON, in parts, and what follows."""
    tensors: list[Tensor] = []

    def leave_gap(tensor: Tensor) -> bytes:
        tensors.append((*tensor[:3], memoryview(tensor[3])))
        return GAP

    async def answer() -> None:
        try:
            text, binary = encode(leave_gap)
            first, *pieces = text.split(GAP)
            parts: list[Body] = [first]
            for tensor, piece in zip(tensors, pieces, strict=True):
                parts += await convert(connection, _values_view, tensor), piece
        except Exception as error:
            connection.reply_error(as_serving_error(error))
        else:
            reply(parts, binary)

    spawn(answer())


def _values_view(tensor: Tensor) -> memoryview:
    return memoryview(values_json(tensor))
