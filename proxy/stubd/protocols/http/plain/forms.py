"""What a body sent to `/predict` is, and the fields of one that is not JSON."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Literal
from urllib.parse import parse_qsl

from stubd.base.errors import ServingError
from stubd.protocols.converter import HEAVY_BYTES
from stubd.protocols.http.head import Body, Head
from stubd.protocols.slicing import COPIED_BYTES_PER_COST, Steps
from stubd_shm.codes import Code

Fields = list[tuple[str, Body]]
BodyKind = Literal["json", "multipart", "urlencoded", "text", "file", "unlabelled"]

MOST_FIELDS = 256
_STEP_BYTES = 256 << 10
_URLENCODED = b"application/x-www-form-urlencoded"
_OBJECT_START = re.compile(rb"(?:\xef\xbb\xbf)?[ \t\r\n]{0,4096}\{")
_FIRST_FIELD = re.compile(rb"([\w.-]{1,200})=")


def kind_of(head: Head, body: Body, names: Collection[str]) -> BodyKind:
    """`names` are the model's parameters.

    curl calls any body a form unless told otherwise, and a browser's fetch() calls it text. So for
    those types the first bytes decide.
    """
    media_type = head.headers.get(b"content-type", b"")
    if media_type == b"application/json":
        return "json"
    media_type = media_type.partition(b";")[0].strip().lower()
    if media_type == b"multipart/form-data":
        return "multipart"
    if media_type.endswith((b"/json", b"+json")):
        return "json"
    if media_type in (b"", b"text/plain", _URLENCODED) and (not body or _OBJECT_START.match(body)):
        return "json"
    if media_type in (b"", _URLENCODED):
        first = _FIRST_FIELD.match(body)
        return "urlencoded" if first and first[1].decode() in names else "unlabelled"
    return "text" if media_type.startswith(b"text/") else "file"


def urlencoded(text: Body) -> Fields:
    if len(text) > HEAVY_BYTES:
        raise ServingError(
            f"a URL-encoded form may have {HEAVY_BYTES} bytes. Send multipart/form-data or JSON.",
            Code.TOO_LARGE,
        )
    try:
        pairs = parse_qsl(str(text, "utf-8"), True, errors="strict", max_num_fields=MOST_FIELDS)
    except ValueError as error:
        raise ServingError(f"cannot read the form or the query string: {error}") from None
    return [(name, value.encode()) for name, value in pairs]


def multipart(head: Head, body: Body) -> Steps[Fields]:
    # Imported on first use, which keeps starts short.
    from multipart import (
        MultipartError,
        MultipartSegment,
        PushMultipartParser,
        parse_options_header,
    )

    _, options = parse_options_header(head.headers[b"content-type"].decode("latin-1"))
    parts: list[tuple[MultipartSegment, bytearray]] = []
    try:
        boundary = options.get("boundary", "")
        with PushMultipartParser(boundary, max_segment_count=MOST_FIELDS) as parser:
            for start in range(0, len(body), _STEP_BYTES):
                if start:
                    yield _STEP_BYTES // COPIED_BYTES_PER_COST
                for event in parser.parse(bytes(body[start : start + _STEP_BYTES])):
                    if isinstance(event, MultipartSegment):
                        parts.append((event, bytearray()))
                    elif event:
                        parts[-1][1].extend(event)
    except MultipartError as error:
        code = Code.TOO_LARGE if error.http_status == 413 else Code.INVALID_ARG
        raise ServingError(f"cannot read the multipart form: {error}", code) from None
    # A browser sends a file input that was left empty as a file with no name.
    return [
        (part.name or "", memoryview(data)) for part, data in parts if data or part.filename != ""
    ]
