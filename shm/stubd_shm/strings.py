"""The wire form of BYTES tensors. Lengths are little-endian, and nothing is aligned.

    +-------------+--------------+-------------+--------------+--
    | length: u32 | length bytes | length: u32 | length bytes | ...
    +-------------+--------------+-------------+--------------+--

A step of Python costs more than copying a short string, so many short strings are handled in
bulk. Timings in the comments are per string, for 256,000 words of 3 to 14 bytes.
"""

from __future__ import annotations

import struct
from types import SimpleNamespace
from typing import Any

import numpy as np

LENGTH = struct.Struct("<I")

_BULK_ELEMENTS = 64  # fewer do not repay NumPy's fixed cost when packing
_CHUNK_ELEMENTS = 8192  # stay in the cache through the passes of packing, which saves 8 ns
_FIRST_WINDOW = 1 << 10  # bytes; the same when reading
_WINDOW = 1 << 16  # keeps a guess in the cache, and bounds what a wrong one wastes
_STEP = 1 << 18  # bytes; at most 5 ms of counting
_SHORT = 128  # mean bytes an element, above which searching costs more than walking

# Every CPython object's header ends with its type. In bytes and str, the length comes next.
_WORD_SHIFT = struct.calcsize("P").bit_length() - 1
_LENGTH_FIELD = object.__basicsize__
_TYPE_FIELD = _LENGTH_FIELD - struct.calcsize("P")

# Never part of UTF-8. It cannot overlap itself, so a stray one can only add a split, not move one.
_SEPARATOR = b"\xfc\xfd\xfe\xff"


def pack_strings(elements: list[Any] | np.ndarray[Any, Any]) -> bytes | bytearray:
    """Serialise `bytes` elements as they are, and any other through str() and UTF-8.

    An array must be flat.
    """
    if len(elements) < _BULK_ELEMENTS:
        parts: list[bytes] = []
        for element in _encode(elements if isinstance(elements, list) else elements.tolist()):
            parts += (LENGTH.pack(len(element)), element)
        return b"".join(parts)

    if len(elements) > _CHUNK_ELEMENTS:
        starts = range(0, len(elements), _CHUNK_ELEMENTS)
        return b"".join([pack_strings(elements[at : at + _CHUNK_ELEMENTS]) for at in starts])

    # Join with gaps, then fill in all the lengths at once: 25 ns, against 90 for the loop above.
    objects = (
        np.fromiter(elements, object) if isinstance(elements, list) else elements.astype(object)
    )
    types = _header_field(objects, _TYPE_FIELD)
    packed = None
    if (types == id(str)).all():
        text = "\0\0\0\0".join(_after("", objects))
        if text.isascii():  # characters are bytes, so one encode does for all
            packed = bytearray(text, "ascii")
        else:
            objects = np.fromiter(map(str.encode, objects.tolist()), object, len(objects))
    elif not (types == id(bytes)).all():
        objects = np.fromiter(_encode(objects.tolist()), object, len(objects))
    if packed is None:
        packed = bytearray(4).join(_after(b"", objects))
    lengths = _header_field(objects, _LENGTH_FIELD)
    sizes = lengths + 4
    _u32_at_every_byte(packed)[sizes.cumsum() - sizes] = lengths
    return packed


def _after(first: Any, objects: np.ndarray[Any, Any]) -> list[Any]:
    elements: list[Any] = objects.tolist()
    elements.insert(0, first)
    return elements


def _header_field(objects: np.ndarray[Any, Any], offset: int) -> np.ndarray[Any, Any]:
    """Reads one machine word of each object: 2 ns, where type() or len() takes 10 to 20.

    An object array is an array of addresses. The caller's must be its own, so that no other thread
    can drop an element meanwhile. `words` spans gaps too, but only the objects' words are read.
    """
    addresses = np.frombuffer(objects.tobytes(), np.intp)
    lowest = int(addresses.min())
    indexes = (addresses - lowest) >> _WORD_SHIFT
    window = SimpleNamespace(
        __array_interface__={
            "data": (lowest + offset, True),
            "shape": (int(indexes.max()) + 1,),
            "typestr": addresses.dtype.str,
            "version": 3,
        }
    )
    words: np.ndarray[Any, Any] = np.asarray(window)
    return words.take(indexes)


def unpack_strings(data: bytes | bytearray | memoryview) -> list[bytes]:
    """Return the elements, or raise ValueError if `data` is not a whole number of them."""
    elements: list[bytes] = []
    _read(data, elements)
    return elements


def count_strings(data: bytes | bytearray | memoryview) -> int:
    """Count the elements, with the checks of `unpack_strings` but without building any."""
    return _read(data, None)[0]


def count_more_strings(data: bytes | memoryview, count: int, offset: int) -> tuple[int, int]:
    """One step of `count_strings`. Start from (0, 0), and repeat until the offset is the end."""
    return _read(data, None, count, offset, offset + _STEP)


def _encode(elements: list[Any]) -> list[bytes]:
    return [each if isinstance(each, bytes) else str(each).encode() for each in elements]


def _read(
    data: bytes | bytearray | memoryview,
    elements: list[bytes] | None,
    count: int = 0,
    offset: int = 0,
    stop: int = 0,
) -> tuple[int, int]:
    """Check and count the elements, and add them to `elements` if that is a list.

    The walk from each length to the next defines the format, and raises every error. After a
    window of short elements, `_read_text` skips it ahead through as much of the next as it can.
    It returns the count and the offset that it reached: the end, or a window beyond any `stop`.
    """
    view = memoryview(data).cast("B")
    size = len(view)
    read_length = LENGTH.unpack_from
    stop = stop if 0 < stop < size else size
    window, short = _FIRST_WINDOW, False
    while offset < stop:
        window_start, count_before = offset, count
        window_end = offset + window if offset + window < size else size
        if short and size - offset >= _FIRST_WINDOW:
            skipped, skipped_bytes = _read_text(view[offset:window_end].tobytes(), elements)
            count += skipped
            offset += skipped_bytes
        while offset < window_end:
            start = offset + 4
            if start > size:
                raise ValueError(
                    f"element {count} has an incomplete length field: it takes 4 bytes, but only "
                    f"{size - offset} remain"
                )
            offset = start + read_length(view, offset)[0]
            if offset > size:
                raise ValueError(
                    f"element {count} states a length of {offset - start} bytes, but only "
                    f"{size - start} remain"
                )
            if elements is not None:
                elements.append(view[start:offset].tobytes())
            count += 1
        window, short = _WINDOW, offset - window_start < _SHORT * (count - count_before)
    return count, offset


def _read_text(window: bytes, elements: list[bytes] | None) -> tuple[int, int]:
    """Read leading elements in bulk, and return how many elements and bytes that covered.

    A guessed offset is believed only if the lengths lead to it from offset 0, so content can make
    this stop early but never make it wrong. Counting takes 20 ns, against 70 for the walk.
    """
    offsets = _guess_offsets(window)
    if len(offsets) < 2 or offsets[0] != 0:
        return 0, 0
    linked = offsets[:-1] + 4 + _u32_at_every_byte(window)[offsets[:-1]] == offsets[1:]
    count = len(linked) if linked.all() else int(linked.argmin())
    end = int(offsets[count])
    if elements is not None and count:
        # One split builds them all in 38 ns; slicing each takes 60.
        separated = bytearray(window[:end])
        _u32_at_every_byte(separated)[offsets[:count]] = LENGTH.unpack(_SEPARATOR)[0]
        pieces = bytes(separated).split(_SEPARATOR)
        if len(pieces) != count + 1:
            return 0, 0
        elements += pieces[1:]
    return count, end


def _guess_offsets(window: bytes) -> np.ndarray[Any, Any]:
    """Guess where elements begin: text has no zero bytes, and a length below 65,536 ends in two."""
    zero = np.frombuffer(window, np.uint8) == 0
    two_zeros = zero[:-1] & zero[1:]
    if (two_zeros[:-2] & two_zeros[2:]).any():
        # Empty strings run together. For the guess, give each a length that stands out.
        zero = np.frombuffer(window.replace(b"\0\0\0\0", b"\1\0\0\0"), np.uint8) == 0
        two_zeros = zero[:-1] & zero[1:]
    return np.flatnonzero(two_zeros[2:-1] & ~zero[4:])


def _u32_at_every_byte(buffer: bytes | bytearray) -> np.ndarray[Any, Any]:
    """Return a view whose item `i` is the u32 in bytes `i` to `i + 3`."""
    return np.ndarray((len(buffer) - 3,), "<u4", buffer, strides=(1,))
