"""`Content-Encoding`: compressed HTTP requests and answers."""

from __future__ import annotations

import math
import re
from itertools import islice

from stubd.base.errors import ServingError
from stubd.protocols.compression import WINDOW_BITS, deflate
from stubd.protocols.http.connection import HttpConnection
from stubd.protocols.http.head import Body, Handler, Head
from stubd.protocols.http.json_data import MAX_JSON_BYTES
from stubd.protocols.http.large_json import in_steps
from stubd.protocols.slicing import Steps, awaited
from stubd_shm.codes import Code

_BINARY_SIZE = re.compile(rb'"binary_data_size"\s*:\s*(\d{1,12})')
_SHAPE = re.compile(rb'"shape"\s*:\s*\[([\d\s,]{1,400})\]')
_MOST_TENSORS = 20_000
_LONGEST_NUMBER = 32  # with a comma and some indentation


def decoding(handler: Handler, head: Head) -> Handler:
    """Wraps a handler so that it gets the body decompressed, if the head names an encoding."""
    if not head.encoding:
        return handler
    if head.encoding not in WINDOW_BITS:
        encoding = head.encoding.decode("latin-1")
        raise ServingError(
            f"Unsupported Content-Encoding '{encoding}': use gzip or deflate", Code.UNSUPPORTED
        )

    def start(connection: HttpConnection, head: Head, body: Body) -> None:
        in_steps(connection, _inflate_then(handler, connection, head, body))

    return start


def _inflate_then(
    handler: Handler, connection: HttpConnection, head: Head, body: Body
) -> Steps[None]:
    frontend = connection.frontend
    limit = frontend.settings.http_max_input_size
    if head.json_length is None:
        limit = min(limit, MAX_JSON_BYTES)
    name, version = head.arguments.get("name", ""), head.arguments.get("version", "")
    most = _LONGEST_NUMBER * frontend.most_elements(name, version)
    plain = yield from awaited(
        frontend.inflate(body, head.encoding, limit, lambda at: min(_declared(head, at), most))
    )
    connection.charge(len(plain))
    connection.attempt(handler, head, memoryview(plain))


def _declared(head: Head, start: memoryview) -> int:
    text = start[: head.json_length]

    def first(pattern: re.Pattern[bytes]) -> list[bytes]:
        return [found[1] for found in islice(pattern.finditer(text), _MOST_TENSORS)]

    if head.json_length and len(start) >= head.json_length:
        return head.json_length + sum(map(int, first(_BINARY_SIZE)))
    shapes = (re.findall(rb"\d+", shape) for shape in first(_SHAPE))
    return _LONGEST_NUMBER * sum(math.prod(map(int, sizes)) for sizes in shapes)


def reply_encoded(
    connection: HttpConnection, head: Head, fields: bytes, *parts: Body
) -> Steps[None]:
    """Answers with status 200, compressed if the request accepts that."""
    if encoding := head.accepted_encoding:
        fields += b"Content-Encoding: %b\r\n" % encoding
        parts = ((yield from deflate(parts, encoding)),)
    connection.reply(200, fields, *parts)
