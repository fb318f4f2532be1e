"""The bytes of an HTTP answer's head, and of an error."""

from functools import lru_cache
from http import HTTPStatus

import orjson

from stubd.base.errors import ServingError
from stubd.protocols.status import shortened

JSON = b"Content-Type: application/json\r\n"
EVENTS = b"Content-Type: text/event-stream; charset=utf-8\r\nCache-Control: no-cache\r\n"
_STATUS_LINES = {
    each.value: f"HTTP/1.1 {each.value} {each.phrase}\r\n".encode() for each in HTTPStatus
}


@lru_cache(1024)
def answer_head(
    status: int, fields: bytes, size: int | None, date: bytes, connection: bytes
) -> bytes:
    """Builds a head. `fields`, `date` and `connection` are header lines. A stream has no size."""
    length = b"" if size is None else b"Content-Length: %d\r\n" % size
    return b"".join((_STATUS_LINES[status], date, fields, length, connection, b"\r\n"))


def error_json(error: ServingError) -> bytes:
    return orjson.dumps({"error": shortened(error.message).encode(errors="replace").decode()})
