"""Caches around the hpack library, which takes longer than all the rest of a small request.

Calls on a connection mostly have the same headers. A block that leaves the dynamic table as it was
will mean the same the next time, so it is remembered until the table changes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import hpack

from stubd.protocols.grpc.frames import COMPRESSION_ERROR, Http2Error

MAX_HEADER_BYTES = 64 << 10
_REMEMBERED_BLOCKS, _REMEMBERED_BLOCK_BYTES = 8, 4 << 10

Headers = tuple[tuple[bytes, bytes], ...]
_Meaning = TypeVar("_Meaning")


def _table_state(codec: hpack.Decoder | hpack.Encoder) -> tuple[int, int, Any]:
    """Enough to see a change of the table: an insertion makes a new entry, all else a new size."""
    entries = codec.header_table.dynamic_entries
    return codec.header_table_size, len(entries), entries[0] if entries else None


def _has_changed(codec: hpack.Decoder | hpack.Encoder, before: tuple[int, int, Any]) -> bool:
    after = _table_state(codec)
    return after[:2] != before[:2] or after[2] is not before[2]


class BlockDecoder(Generic[_Meaning]):
    def __init__(self, interpret: Callable[[Headers], _Meaning]) -> None:
        self.known: dict[bytes, _Meaning] = {}
        self._interpret = interpret
        self._decoder = hpack.Decoder(MAX_HEADER_BYTES)

    def decode(self, block: bytes) -> _Meaning:
        before = _table_state(self._decoder)
        try:
            fields: Any = self._decoder.decode(block, raw=True)
        except hpack.HPACKError as error:
            raise Http2Error(f"cannot decode headers: {error}", COMPRESSION_ERROR) from None
        meaning = self._interpret(tuple(fields))
        if _has_changed(self._decoder, before) or len(self.known) == _REMEMBERED_BLOCKS:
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
