"""HPACK, the compression of HTTP/2's headers: jh2 decodes a client's, and hpack encodes ours.

Calls on a connection often have the same headers. A block that leaves the dynamic table as it was
will mean the same the next time, so it is remembered until the table changes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import hpack
from jh2._hazmat import Decoder, HPACKError, OversizedHeaderListError

from stubd.protocols.grpc.frames import COMPRESSION_ERROR, Http2Error

MAX_HEADER_BYTES = 64 << 10
_MOST_FIELDS = MAX_HEADER_BYTES // 32  # the protocol counts 32 bytes for each
_REMEMBERED_BLOCKS, _REMEMBERED_BLOCK_BYTES = 8, 4 << 10

Fields = list[tuple[bytes, bytes, bool]]  # a name, a value, and whether that is a secret
Headers = tuple[tuple[bytes, bytes], ...]
_Meaning = TypeVar("_Meaning")


def _table_state(encoder: hpack.Encoder) -> tuple[int, int, Any]:
    """Enough to see a change of the table: an insertion makes a new entry, all else a new size."""
    entries = encoder.header_table.dynamic_entries
    return encoder.header_table_size, len(entries), entries[0] if entries else None


def _has_changed(encoder: hpack.Encoder, before: tuple[int, int, Any]) -> bool:
    after = _table_state(encoder)
    return after[:2] != before[:2] or after[2] is not before[2]


def _read_long_integer(block: bytes, position: int, number: int) -> tuple[int, int]:
    """Adds the bytes that follow an integer's first to its `number`. Also returns their end."""
    for shift in 0, 7, 14, 21:
        byte, position = block[position], position + 1
        number += (byte & 0x7F) << shift
        if byte < 0x80:
            return number, position
    raise Http2Error("cannot decode headers: an integer is too large", COMPRESSION_ERROR)


def _kind_of_field(first: int) -> tuple[bool, int, bool]:
    """By its first byte: whether its number goes on, its strings, whether it changes the table."""
    mask = 0x7F if first > 0x7F else 0x3F if first > 0x3F else 0x1F if first > 0x1F else 0x0F
    strings = 0 if mask in (0x7F, 0x1F) else 1 if first & mask else 2
    return first & mask == mask, strings, mask in (0x3F, 0x1F)


_FIELD_KINDS = list(map(_kind_of_field, range(0x100)))
_ONLY_INDEXES = bytes(range(0x80, 0xFF))  # whole fields, each naming an entry of a table


def _changes_table(block: bytes) -> bool:
    """Walks a block's fields (RFC 7541, section 6), and raises unless they are few and whole.

    jh2 does not show its table. It also panics, and prints, if a block ends where a string is due.
    """
    end = len(block)
    position = fields = end - len(block.lstrip(_ONLY_INDEXES))
    changes = False
    try:
        while position < end and fields < _MOST_FIELDS:
            goes_on, strings, is_change = _FIELD_KINDS[block[position]]
            position, fields, changes = position + 1, fields + 1, changes or is_change
            if goes_on:
                _, position = _read_long_integer(block, position, 0)
            while strings:
                length, position, strings = block[position] & 0x7F, position + 1, strings - 1
                if length == 0x7F:
                    length, position = _read_long_integer(block, position, length)
                position += length
    except IndexError:
        position = -1
    if position != end or fields > _MOST_FIELDS:
        problem = "there are too many" if fields >= _MOST_FIELDS else "the block is cut short"
        raise Http2Error(f"cannot decode headers: {problem}", COMPRESSION_ERROR)
    return changes


class BlockDecoder(Generic[_Meaning]):
    def __init__(self, interpret: Callable[[Fields], _Meaning]) -> None:
        self.known: dict[bytes, _Meaning] = {}
        self._interpret = interpret
        self._decode: Callable[[bytes, bool], Any] = Decoder(MAX_HEADER_BYTES).decode

    def decode(self, block: bytes) -> _Meaning:
        changes_table = _changes_table(block)
        try:
            meaning = self._interpret(self._decode(block, True))
        except OversizedHeaderListError:
            message = f"cannot decode headers: they exceed {MAX_HEADER_BYTES} bytes"
            raise Http2Error(message, COMPRESSION_ERROR) from None
        except HPACKError as error:
            raise Http2Error(f"cannot decode headers: {error}", COMPRESSION_ERROR) from None
        if changes_table or len(self.known) == _REMEMBERED_BLOCKS:
            self.known.clear()
        elif len(block) <= _REMEMBERED_BLOCK_BYTES:
            self.known[block] = meaning
        return meaning


class BlockEncoder:
    def __init__(self) -> None:
        self.known: dict[Headers, bytes] = {}
        self._encoder = hpack.Encoder()

    def limit_table(self, size: int) -> None:
        """Shrinks the table. Only the last size is announced, where hpack would keep them all."""
        if size < self._encoder.header_table_size:
            self._encoder.table_size_changes.clear()
            self._encoder.header_table_size = size
            self.known.clear()

    def encode(self, headers: Headers) -> bytes:
        """Encodes a block. Blocks must go on the wire in the order in which they were encoded."""
        before, resized = _table_state(self._encoder), self._encoder.header_table.resized
        # Messages differ from call to call, and would push the lasting entries out.
        fields = [(name, value, name == b"grpc-message") for name, value in headers]
        block = self._encoder.encode(fields, huffman=False)
        if resized or _has_changed(self._encoder, before) or len(self.known) == _REMEMBERED_BLOCKS:
            self.known.clear()
        else:
            self.known[headers] = block
        return block
