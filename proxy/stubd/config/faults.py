"""A fault in a config, and the line of its file that holds it."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from stubd.base.errors import FieldPath
from stubd.config.reading import STRING_OR_COMMENT
from stubd_shm.codes import Code

_TOKEN = re.compile(rf"{STRING_OR_COMMENT.pattern}|[\w.+-]+|\S")


class Fault(NamedTuple):
    where: FieldPath
    message: str
    code: Code = Code.INVALID_ARG


Faults = Iterator[Fault]


@dataclass
class _Block:
    """The part of a config's text between a pair of braces."""

    path: FieldPath
    last_field: str = ""
    blocks_seen: Counter[str] = field(default_factory=Counter)


def line_of(text: str, where: FieldPath) -> int:
    """Return the line of a field in a config that parses, or that of the nearest block around it.

    The line is 0 if there is neither. Protobuf's parser keeps no positions, so this goes over the
    tokens again.
    """
    lines = _field_lines(text)
    path = _without_zeros(where)
    while path and path not in lines:
        path = path[:-1]
    return lines.get(path, 0)


def _field_lines(text: str) -> dict[FieldPath, int]:
    tokens = [
        (found[0], number)
        for number, line in enumerate(text.split("\n"), start=1)
        for found in _TOKEN.finditer(line)
        if not found[0].startswith("#")
    ]
    lines: dict[FieldPath, int] = {}
    blocks = [_Block(())]
    for (token, number), (following, _) in pairwise(tokens):
        block = blocks[-1]
        if token in ("{", "<"):
            index = block.blocks_seen[block.last_field]
            block.blocks_seen[block.last_field] += 1
            blocks.append(_Block(_without_zeros((*block.path, block.last_field, index))))
            lines[blocks[-1].path] = number
        elif token in ("}", ">"):
            blocks.pop()
        elif token.isidentifier() and following in (":", "{", "<", "["):
            block.last_field = token
            lines.setdefault((*block.path, token), number)
        elif token[0] in "\"'" and block.last_field in ("key", "name") and len(blocks) == 2:
            lines.setdefault((block.path[0], token[1:-1]), number)  # as in ("parameters", KEY)
    return lines


def _without_zeros(path: FieldPath) -> FieldPath:
    # The text does not show which fields repeat, so a first block goes without its index.
    return tuple(step for step in path if step != 0)
