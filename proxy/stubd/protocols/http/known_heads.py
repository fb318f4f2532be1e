"""Recognizes a head that means what an earlier one meant, so that it need not be parsed and routed.

Behind a gateway no two heads are equal: each has its own id, trace header, deadline and lengths.
But the server reads few headers. So a head that has been parsed becomes a pattern, in which those
numbers and the values that nobody read are left open. Matching that takes a tenth of the time.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from stubd.base.memo import Memo
from stubd.protocols.frontend import forwarded
from stubd.protocols.http.head import JSON_LENGTH, LENGTH, Head
from stubd.protocols.http.timeouts import ENVOY
from stubd.protocols.slicing import LIGHT_COST
from stubd_shm.messages import INLINE_BYTES

LONGEST_KNOWN_HEAD = 2 << 10
_MOST_FIELDS = 32
_PATTERNS_A_LINE, _PATTERN_WEIGHT = 8, 16  # the weight leaves room for 64 request lines
# Making a pattern takes as long as parsing 20 heads. Where patterns do not help, few are made.
_COST_OF_PATTERN, _MOST_CREDIT = 200, 4000  # in heads parsed
_MATCHES_TO_REMEMBER_ONE = 31  # so a head that does repeat soon needs no pattern
_READ_BY_PARSER = b"connection", b"proxy-connection", b"transfer-encoding", b"upgrade"
# The headers that are read, and yet differ from request to request.
_NUMBERS = {
    LENGTH: rb": (?P<length>\d{1,18})",
    JSON_LENGTH: rb": (?P<json_length>\d{1,18})",
    ENVOY[0]: rb": (?P<timeout>\d{1,9})",
}
_ANY_VALUE = rb":[ -~]*"

# A head's request line, and each field's name with the rest of its line, or None if that is open.
_Outline = tuple[bytes, tuple[tuple[bytes, bytes | None], ...]]


class WatchedHeaders(Mapping[bytes, bytes]):
    """Notes which headers are read while a head is interpreted and routed."""

    def __init__(self, headers: dict[bytes, bytes]) -> None:
        self.headers = headers
        self.names_read = set(_READ_BY_PARSER)

    def __getitem__(self, name: bytes) -> bytes:
        self.names_read.add(name)
        return self.headers[name]

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.headers)

    def __len__(self) -> int:
        return len(self.headers)


def _size_class(length: int, json_length: int | None) -> tuple[bool, bool]:
    """All that routing may know of a head's lengths."""
    return length > INLINE_BYTES, (length if json_length is None else json_length) > LIGHT_COST


class _UnparsedHeaders(Mapping[bytes, bytes]):
    """The headers of a head that has matched a pattern, and so has each on a line of its own."""

    __slots__ = ("_text",)

    def __init__(self, text: bytes) -> None:
        self._text = text

    def get(self, name: bytes, default: Any = None) -> Any:
        if (start := self._text.lower().find(b"\r\n%b:" % name)) < 0:
            return default
        return self._text[start + len(name) + 3 :].partition(b"\r")[0].strip()

    def __getitem__(self, name: bytes) -> bytes:
        if (value := self.get(name)) is None:
            raise KeyError(name)
        return bytes(value)

    def __iter__(self) -> Iterator[bytes]:
        return (name.lower() for name, _ in _fields_in(self._text))

    def __len__(self) -> int:
        return self._text.count(b"\r\n")


def _fields_in(text: bytes) -> list[tuple[bytes, bytes]]:
    lines = (line.partition(b":") for line in text.split(b"\r\n")[1:])
    return [(name, value.lstrip()) for name, _, value in lines]


class _MatchedHead(Head):
    """A copy of a parsed head, with its own numbers and headers."""

    text: bytes

    @property
    def headers(self) -> Mapping[bytes, bytes]:  # type: ignore[override]
        return _UnparsedHeaders(self.text)


class _Pattern:
    __slots__ = ("attributes", "has_timeout", "match", "size_class")

    def __init__(self, outline: _Outline, head: Head) -> None:
        lines = [
            re.escape(name + rest)
            if rest is not None
            else re.escape(name) + _NUMBERS.get(name.lower(), _ANY_VALUE)
            for name, rest in outline[1]
        ]
        self.match = re.compile(b"\r\n".join([re.escape(outline[0]), *lines])).fullmatch
        self.has_timeout = ENVOY[0] in head.headers
        self.size_class = _size_class(head.length, head.json_length)
        self.attributes = {
            name: value for name, value in vars(head).items() if name not in ("fields", "headers")
        }


class KnownHeads:
    """Heads are given as `text`: their bytes, less the blank line."""

    def __init__(self) -> None:
        self.equal = Memo[bytes, Head]()
        self._patterns = Memo[bytes, deque[_Pattern]]()  # by request line, newest first
        self._seen_once = Memo[int, None]()  # the hashes of outlines
        self._credit = _MOST_CREDIT
        self._matches = 0

    def alike(self, text: bytes, forward_pattern: str) -> Head | None:
        for pattern in self._patterns.get(text[: text.find(b"\r")], ()):
            if (found := pattern.match(text)) is None:
                continue
            attributes = pattern.attributes
            length, json_length = int(found["length"]), attributes["json_length"]
            if json_length is not None:
                json_length = int(found["json_length"])
            if _size_class(length, json_length) == pattern.size_class:
                head = object.__new__(_MatchedHead)
                head.__dict__ = attributes.copy()
                head.text, head.length, head.json_length = text, length, json_length
                if pattern.has_timeout:
                    head.timeout_ns = int(found["timeout"]) * ENVOY[1]
                if head.forwarded:
                    head.forwarded = forwarded(_fields_in(text), forward_pattern)
                self._matches += 1
                if not self._matches % _MATCHES_TO_REMEMBER_ONE:
                    self.equal.remember(text, head)
                return head
        return None

    def remember(self, text: bytes, head: Head, names_read: set[bytes]) -> None:
        """Keeps a head that has been parsed and routed. The second of a kind makes a pattern."""
        if len(head.fields) > _MOST_FIELDS:
            return
        self.equal.remember(text, head)
        self._credit = min(self._credit + 1, _MOST_CREDIT)
        if self._credit < _COST_OF_PATTERN:
            return
        if (outline := _outline_of(text, head, names_read)) is None:
            return
        if (
            kind := hash((outline, _size_class(head.length, head.json_length)))
        ) not in self._seen_once:
            self._seen_once.remember(kind, None)
            return
        self._credit -= _COST_OF_PATTERN
        if (pattern := _Pattern(outline, head)).match(text):
            del self._seen_once[kind]
            if (patterns := self._patterns.get(outline[0])) is None:
                patterns = deque(maxlen=_PATTERNS_A_LINE)
                self._patterns.remember(outline[0], patterns, _PATTERN_WEIGHT)
            patterns.appendleft(pattern)


def _outline_of(text: bytes, head: Head, names_read: set[bytes]) -> _Outline | None:
    """None unless the head has one line for each field, no field twice, and a stated length."""
    request_line, *lines = text.split(b"\r\n")
    if head.is_chunked or LENGTH not in head.headers or len(lines) != len(head.headers):
        return None
    fields = []
    for line in lines:
        name, _, value = line.partition(b":")
        is_open = name.lower() in _NUMBERS or name.lower() not in names_read
        fields.append((name, None if is_open else b":" + value))
    return request_line, tuple(fields)
