"""Every syntax error of a config, where protobuf's parser stops at the first.

The parser is given the fields one after another, with the rest of the text blanked out. A field
that it refuses stays blank. So each error is the parser's own, and none follows from another.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from stubd.base.errors import ServingError
from stubd.config.faults import TOKEN
from stubd.config.reading import CURLY_STRING, STRING_OR_COMMENT, parse_config

_TOKEN_OR_TEMPLATE = re.compile(
    rf"\$\{{[^}}\n]*\}}|\{{\{{.*?\}}\}}|{STRING_OR_COMMENT.pattern}|-\s*[\w.]+"
    rf"|{CURLY_STRING.pattern}|{TOKEN.pattern}"
)
_CLOSERS = {"{": "}", "<": ">"}

_Tokens = deque[re.Match[str]]


class _Field(NamedTuple):
    start: int
    end: int
    inner: list[_Field]


def syntax_errors(path: Path, text: str) -> Iterator[str]:
    """In the file's order. None, if the punctuation is so amiss that fields run together."""
    tokens = deque(each for each in _TOKEN_OR_TEMPLATE.finditer(f"{text}\n}}") if each[0][0] != "#")
    try:
        fields = _fields(tokens, "}")
    except (ValueError, IndexError, RecursionError):
        return
    if len(tokens) > 1:
        return
    accepted = _blanked(text, fields)

    def refusal(field: _Field, source: str) -> str | None:
        nonlocal accepted
        trial = accepted[: field.start] + source[field.start : field.end] + accepted[field.end :]
        try:
            parse_config(path, text, only=trial)
        except ServingError as error:
            return error.message
        accepted = trial
        return None

    def errors_in(fields: list[_Field]) -> Iterator[str]:
        for field in fields:
            if refusal(field, text):
                own = refusal(field, _blanked(text, field.inner))
                yield from [own] if own else errors_in(field.inner)

    yield from errors_in(fields)


def _blanked(text: str, fields: list[_Field]) -> str:
    for start, end, _ in fields:
        text = text[:start] + re.sub(r"[^\n]", " ", text[start:end]) + text[end:]
    return text


def _fields(tokens: _Tokens, closer: str) -> list[_Field]:
    """Takes the tokens up to the closer, which it leaves."""
    fields = []
    while tokens[0][0] != closer:
        name = _word(tokens)
        if tokens[0][0] == ":":
            tokens.popleft()
        inner: list[_Field] = []
        last = _value(tokens, inner)
        if tokens[0][0] in (",", ";"):
            last = tokens.popleft()
        fields.append(_Field(name.start(), last.end(), inner))
    return fields


def _value(tokens: _Tokens, inner: list[_Field]) -> re.Match[str]:
    """Returns the value's last token, and adds the fields in it to `inner`."""
    if tokens[0][0] in _CLOSERS:
        inner += _fields(tokens, _CLOSERS[tokens.popleft()[0]])
        return tokens.popleft()
    if tokens[0][0] == "[":
        tokens.popleft()
        while tokens[0][0] != "]":
            tokens.popleft() if tokens[0][0] == "," else _value(tokens, inner)
        return tokens.popleft()
    last = _word(tokens)
    while last[0][0] in "\"'" and tokens[0][0][0] in "\"'":  # adjacent strings are one
        last = tokens.popleft()
    return last


def _word(tokens: _Tokens) -> re.Match[str]:
    if re.fullmatch(r"\W", tokens[0][0]):  # punctuation, a stray mark, or an unclosed quote
        raise ValueError(tokens[0][0])
    return tokens.popleft()
