"""JSON that is too large to read or write at once.

Up to `HEAVY_BYTES` it waits for a time slice, and above that it goes to the converter's process.
A request comes back from there as the same request with binary tensors. An answer is built as
usual but with a gap for each large array, and each gap is then filled by itself.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import rapidjson

from stubd.base.errors import ServingError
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
    parse_request,
    values_json,
)
from stubd.protocols.http.number_arrays import with_packed_data
from stubd.protocols.slicing import COPIED_BYTES_PER_COST, LIGHT_COST, Steps
from stubd_shm.codes import Code

MOST_OTHER_VALUES = 100_000  # in large JSON, apart from its tensors' data
GAP = b"\0"  # JSON has it only escaped
_PIECE_BYTES = 1 << 20
# Arrays of numbers are read so much faster that this much takes no longer than `HEAVY_BYTES`.
_QUICK_BYTES_PER_COST = 4
_MOST_QUICK_BYTES = _QUICK_BYTES_PER_COST * HEAVY_BYTES

_Result = TypeVar("_Result")
Render = Callable[[Tensor], bytes]


def in_steps(connection: HttpConnection, steps: Steps[None]) -> None:
    """Runs steps for the connection's request, and answers for them if they raise."""
    slicer = connection.frontend.slicer
    slicer.run(steps, connection.reply_error, lambda: not connection.is_lost)


def convert(
    connection: HttpConnection, cost: int, function: Callable[..., _Result], *arguments: Any
) -> Steps[_Result]:
    converter = connection.frontend.converter
    return converter.convert(cost, lambda: not connection.is_lost, function, *arguments)


def check_few_values(document: object) -> None:
    """Refuses a document with more values than the event loop could take back quickly."""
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


def read_object(connection: HttpConnection, body: Body) -> Steps[dict[str, Any]]:
    """Parses the body of a request that has no tensors."""
    check_json_size(body)
    parse = parse_object if len(body) <= HEAVY_BYTES else _small_object
    return convert(connection, len(body), parse, body)


def _small_object(body: Body) -> dict[str, Any]:
    check_few_values(document := parse_object(body))
    return document


def converting(handler: Handler, head: Head) -> Handler:
    """Wraps a handler of `infer` requests, so that large JSON waits its turn or is converted."""
    size = head.length if head.json_length is None else head.json_length
    if size <= LIGHT_COST and not head.is_chunked and not head.encoding:
        return handler

    def start(connection: HttpConnection, head: Head, body: Body) -> None:
        in_steps(connection, _convert_then(handler, connection, head, body))

    return start


def _convert_then(
    handler: Handler, connection: HttpConnection, head: Head, body: Body
) -> Steps[None]:
    size = len(body) if head.json_length is None else head.json_length
    if HEAVY_BYTES < size <= len(body):
        check_json_size(text := body[:size])
        name, head = head.arguments["name"], copy.copy(head)  # the next request may share it
        document = None
        if size <= _MOST_QUICK_BYTES:
            yield size // _QUICK_BYTES_PER_COST
            document = with_packed_data(text)
        if document is None:
            size, body = yield from convert(connection, size, _as_binary, name, text, body[size:])
        else:
            size, body = _with_binary_tensors(name, document, body[size:])
        head.json_length = size
        connection.charge(len(body))
    if size > LIGHT_COST:
        yield size
    handler(connection, head, body)


def _as_binary(model_name: str, text: Body, binary: Body) -> tuple[int, memoryview]:
    """Rewrites a request with binary tensors. Gives the length of its JSON, and the new body."""
    return _with_binary_tensors(model_name, parse_request(text), binary)


def _with_binary_tensors(
    model_name: str, document: dict[str, Any], binary: Body
) -> tuple[int, memoryview]:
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


class TooHeavy(Exception):
    """A tensor is too large for `light_json`. The answer has to be written with `Gaps`."""


def light_json(tensor: Tensor) -> bytes:
    if len(tensor[3]) > LIGHT_COST:
        raise TooHeavy
    return values_json(tensor)


class Gaps(list[Tensor]):
    """The tensors of one answer that are too large to write at once, in their order."""

    __slots__ = ()

    def leave(self, tensor: Tensor) -> bytes:
        """A tensor's values as a JSON array, or if it is large, an array with a gap for `fill`."""
        if len(tensor[3]) <= LIGHT_COST:
            return values_json(tensor)
        self.append((*tensor[:3], memoryview(tensor[3])))
        return b"[%b]" % GAP  # `generate` strips the brackets from a lone value

    def fill(self, connection: HttpConnection, text: bytes) -> Steps[list[Body]]:
        first, *pieces = text.split(GAP)
        parts: list[Body] = [first]
        for tensor, piece in zip(self, pieces, strict=True):
            parts += (yield from convert(connection, len(tensor[3]), _bare_values, tensor)), piece
        return parts


def stream_in_steps(connection: HttpConnection, parts: list[Body]) -> Steps[None]:
    """Streams the parts, a large one in pieces, since the connection copies what it streams."""
    for part in parts:
        for start in range(0, len(part), _PIECE_BYTES):
            if start:
                yield _PIECE_BYTES // COPIED_BYTES_PER_COST
            connection.stream(bytes(part[start : start + _PIECE_BYTES]))


def _bare_values(tensor: Tensor) -> memoryview:
    return memoryview(values_json(tensor))[1:-1]
