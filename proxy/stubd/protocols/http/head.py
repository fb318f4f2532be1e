"""The start of an HTTP request, and the chunks of a body, as httptools parses them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import httptools

from stubd.base.errors import ServingError
from stubd.inference.envelope import Parameters
from stubd.protocols.compression import WINDOW_BITS
from stubd.protocols.http.answers import error_json
from stubd.protocols.http.timeouts import ENVOY, timeout_ns

if TYPE_CHECKING:
    from stubd.protocols.http.connection import HttpConnection

MAX_HEAD_BYTES = 64 << 10
BLANK_LINE = b"\r\n\r\n"
LENGTH, JSON_LENGTH = b"content-length", b"inference-header-content-length"
_STEP_BYTES = 16 << 10  # a read may hold thousands of chunks, and each is a call into Python
_LONGEST_LENGTH = len(str(1 << 64))

Body = bytes | memoryview
Handler = Callable[["HttpConnection", "Head", Body], None]


class HttpError(ServingError):
    """A refusal with a status that only HTTP has."""

    def __init__(self, message: str, status: int, fields: bytes = b"") -> None:
        super().__init__(message)
        self.status = status
        self.fields = fields  # header lines


class Parser:
    """Feeds httptools up to one blank line at a time, as it does not say where a message ended."""

    def __init__(self) -> None:
        self.is_complete = False
        self.size = 0
        self._parser = httptools.HttpRequestParser(self)

    def feed(self, data: bytes, position: int) -> int:
        """Parses some of the data, and gives the position that it has reached."""
        # A blank line may have begun in the last read, and then ends within three bytes.
        if self.size and position < len(BLANK_LINE) - 1:
            end = position + 1
        else:
            start = max(position - len(BLANK_LINE) + 1, 0) if self.size else position
            end = min(position + _STEP_BYTES, len(data))
            if (found := data.find(BLANK_LINE, start, end)) >= 0:
                end = found + len(BLANK_LINE)
        self.size += end - position
        try:
            self._parser.feed_data(memoryview(data)[position:end])
        except httptools.HttpParserUpgrade:
            pass  # an offer, which a server may ignore
        except httptools.HttpParserError as error:
            raise HttpError(f"malformed HTTP request: {error}", 400) from None
        return end

    def close(self) -> None:
        del self._parser  # it refers back to us, and a body should not wait for the collector


class ChunkParser(Parser):
    def __init__(self) -> None:
        super().__init__()
        self.body = bytearray()
        self.size_at_last_data = 0
        self.feed(b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n", 0)

    def on_body(self, chunk: bytes) -> None:
        self.body += chunk
        self.size_at_last_data = self.size

    def on_message_complete(self) -> None:
        self.is_complete = True


class Head(Parser):
    """A request's line and headers, and what they mean. Requests may share one: known_heads.py."""

    handler: Handler
    overhead: int  # what a request counts for in the bytes in flight, beside its body
    arguments: dict[str, str]  # from the path
    answer_fields = b""  # header lines for every answer; whoever sets them clears `is_usual`
    error_body: Callable[[ServingError], bytes] = staticmethod(error_json)  # in the route's dialect

    def __init__(self) -> None:
        super().__init__()
        # Python's requests sends both when told to send chunks. See `interpret`.
        self._parser.set_dangerous_leniencies(lenient_chunked_length=True)
        self.target = b""
        self.fields: list[tuple[bytes, bytes]] = []  # in the client's spelling
        self.forwarded: Parameters | None = None

    def on_url(self, part: bytes) -> None:
        self.target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self.fields.append((name, value))

    def on_headers_complete(self) -> None:
        parser = self._parser
        self.method = parser.get_method()
        self.wants_only_head = self.method == b"HEAD"
        self.keeps_alive = parser.should_keep_alive()
        self.is_modern = parser.get_http_version() == "1.1"
        self.is_complete = True

    def interpret(self, headers: Mapping[bytes, bytes]) -> None:
        self.headers = headers
        # httptools has checked it, but allows more leading zeros than int() does.
        self.length = int(headers.get(LENGTH, b"0")[-_LONGEST_LENGTH:])
        self.is_chunked = b"transfer-encoding" in headers
        if self.is_chunked and headers[b"transfer-encoding"].lower() != b"chunked":
            raise HttpError("the only Transfer-Encoding that is supported is chunked", 501)
        if self.is_chunked and (LENGTH in headers or not self.is_modern):
            # Chunks win, and nothing after them is trusted to be a request (RFC 9112, 6.1).
            self.length, self.keeps_alive = 0, False
        expectation = headers.get(b"expect", b"").lower()
        self.is_usual = self.is_modern and self.keeps_alive and not self.wants_only_head
        self.expects_continue = self.is_modern and expectation == b"100-continue"
        encoding = headers.get(b"content-encoding", b"").lower()
        self.encoding = b"" if encoding == b"identity" else encoding
        self.accepted_encoding = _preferred_encoding(headers.get(b"accept-encoding", b""))
        self.timeout_ns = timeout_ns(headers, ENVOY)
        stated = headers.get(JSON_LENGTH)
        if stated is not None and not (stated.isdigit() and len(stated) < 19):
            raise HttpError("Inference-Header-Content-Length must be a number of bytes", 400)
        self.json_length = None if stated is None else int(stated)


def combined(fields: list[tuple[bytes, bytes]]) -> dict[bytes, bytes]:
    """The headers by name in lower case. Repeated ones are joined, so no value hides another."""
    headers: dict[bytes, bytes] = {}
    for name, value in fields:
        name, value = name.lower(), value.strip()
        headers[name] = value if headers.get(name, value) == value else headers[name] + b"," + value
    return headers


def _preferred_encoding(accepted: bytes) -> bytes:
    best, best_weight = b"", 0.0
    for choice in accepted.lower().replace(b" ", b"").split(b","):
        name, _, weight_text = choice.partition(b";q=")
        try:
            weight = float(weight_text or 1)
        except ValueError:
            continue
        if weight > best_weight and (name in WINDOW_BITS or name == b"identity"):
            best, best_weight = name, weight
    return best if best in WINDOW_BITS else b""
