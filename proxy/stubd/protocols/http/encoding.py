"""`Content-Encoding`, both ways. Large bodies are worked on in a thread: zlib frees the GIL."""

from __future__ import annotations

import asyncio
import math
import re
from itertools import islice

from stubd.base.errors import ServingError
from stubd.base.faults import as_serving_error
from stubd.base.tasks import spawn
from stubd.protocols.compression import WINDOW_BITS, deflate
from stubd.protocols.http.connection import HttpConnection
from stubd.protocols.http.head import Body, Handler, Head
from stubd.protocols.http.json_data import MAX_JSON_BYTES
from stubd.protocols.http.large_json import in_steps
from stubd.protocols.slicing import LIGHT_COST, Steps, awaited
from stubd_shm.codes import Code

_QUICK_BYTES = 64 << 10
_BINARY_SIZE = re.compile(rb'"binary_data_size"\s*:\s*(\d{1,12})')
_SHAPE = re.compile(rb'"shape"\s*:\s*\[([\d\s,]{1,400})\]')
_MOST_TENSORS = 20_000
_LONGEST_NUMBER = 32  # with a comma and some indentation


def decoding(handler: Handler, head: Head) -> Handler:
    """The handler, behind whatever its request's body needs first."""
    if not head.encoding:
        return handler
    if head.encoding not in WINDOW_BITS:
        encoding = head.encoding.decode("latin-1")
        raise ServingError(
            f"Unsupported Content-Encoding '{encoding}': use gzip or deflate", Code.UNSUPPORTED
        )

    def start(connection: HttpConnection, head: Head, body: Body) -> None:
        spawn(_inflate_then(handler, connection, head, body))

    return start


async def _inflate_then(
    handler: Handler, connection: HttpConnection, head: Head, body: Body
) -> None:
    limit = connection.frontend.settings.http_max_input_size
    if head.json_length is None:
        limit = min(limit, MAX_JSON_BYTES)
    try:
        name, version = head.arguments.get("name", ""), head.arguments.get("version", "")
        most = _LONGEST_NUMBER * connection.frontend.most_elements(name, version)
        plain = await connection.frontend.inflate(
            body, head.encoding, limit, lambda start: min(_declared(head, start), most)
        )
        if not connection.is_lost:
            connection.charge(len(plain))
    except Exception as error:
        connection.reply_error(as_serving_error(error))
    else:
        connection.attempt(handler, head, memoryview(plain))


def _declared(head: Head, start: memoryview) -> int:
    text = start[: head.json_length]

    def first(pattern: re.Pattern[bytes]) -> list[bytes]:
        return [found[1] for found in islice(pattern.finditer(text), _MOST_TENSORS)]

    if head.json_length and len(start) >= head.json_length:
        return head.json_length + sum(map(int, first(_BINARY_SIZE)))
    shapes = (re.findall(rb"\d+", shape) for shape in first(_SHAPE))
    return _LONGEST_NUMBER * sum(math.prod(map(int, sizes)) for sizes in shapes)


def reply_encoded(connection: HttpConnection, head: Head, fields: bytes, *parts: Body) -> None:
    encoding = head.accepted_encoding
    if not encoding:
        return connection.reply(200, fields, *parts)
    fields += b"Content-Encoding: %b\r\n" % encoding
    return in_steps(connection, _deflate_and_reply(connection, encoding, fields, list(parts)))


def _deflate_and_reply(
    connection: HttpConnection, encoding: bytes, fields: bytes, parts: list[Body]
) -> Steps[None]:
    if (size := sum(map(len, parts))) > _QUICK_BYTES:
        body = yield from awaited(asyncio.to_thread(deflate, parts, encoding))
    else:
        if size > LIGHT_COST:
            yield size
        body = deflate(parts, encoding)
    connection.reply(200, fields, body)
