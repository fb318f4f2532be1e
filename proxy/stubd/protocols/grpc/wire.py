"""Just enough of protobuf's wire format to keep tensors from the parser, which copies them."""

from __future__ import annotations

from collections.abc import Iterator

from stubd.base.errors import ServingError

RAW_INPUT_CONTENTS = 7  # its field in ModelInferRequest
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_VARINT32_BYTES, _VARINT64_BYTES = 5, 10
_MOST_FIELDS = 20_000
_NAME_TAG, _VERSION_TAG, _ID_TAG, _RAW_TAG = (
    field << 3 | _DELIMITED for field in (1, 2, 3, RAW_INPUT_CONTENTS)
)
_MOST_GUESSES = 256
_SHORT_VARINTS = [bytes([number]) for number in range(0x80)]


def varint(number: int) -> bytes:
    if number < 0x80:
        return _SHORT_VARINTS[number]
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def _read_varint(data: bytes | memoryview, position: int, longest: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 7 * longest, 7):
        byte = data[position]
        position += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, position
    raise ServingError(f"malformed protobuf message: a varint is longer than {longest} bytes")


def _fields(
    data: bytes | memoryview, raw_field: int = RAW_INPUT_CONTENTS
) -> Iterator[tuple[bool, int, int, int]]:
    """Whether each top-level field is a raw tensor, its start, its value's start, and its end.

    The data may be only the start of a message: then the last end lies beyond it.
    """
    position = 0
    for _ in range(_MOST_FIELDS):
        if position >= len(data):
            return
        try:
            tag, value = _read_varint(data, position, _VARINT32_BYTES)
            kind = tag & 7
            if kind == _DELIMITED:
                size, value = _read_varint(data, value, _VARINT32_BYTES)
                end = value + size
            elif kind == _VARINT:
                end = _read_varint(data, value, _VARINT64_BYTES)[1]
            elif kind in (_FIXED64, _FIXED32):
                end = value + (8 if kind == _FIXED64 else 4)
            else:
                raise ServingError(
                    f"malformed protobuf message: wire type {kind} at byte {position}"
                )
        except IndexError:
            tag, value, end = 0, len(data), len(data) + 1
        yield tag == raw_field << 3 | _DELIMITED, position, value, end
        position = end
    raise ServingError(f"the request has more than {_MOST_FIELDS} tensors and parameters")


def first_tensor_offset(start: bytes | memoryview) -> int:
    """Where a request's first raw tensor begins, or 0 if this much of it does not show that."""
    try:
        return next((value for is_raw, _, value, _ in _fields(start) if is_raw), 0)
    except ServingError:
        return 0


def before_tensors(start: memoryview) -> memoryview:
    """The whole fields with which a request begins, up to its first raw tensor."""
    cut = (at for is_raw, at, _, end in _fields(start) if is_raw or end > len(start))
    return start[: next(cut, len(start))]


def end_of_tensors(start: memoryview) -> int:
    """Where the last raw tensor that begins in this much of a request says that it ends."""
    return max((end for is_raw, _, _, end in _fields(start) if is_raw), default=0)


def size_without_tensors(message: bytes | memoryview) -> int:
    return sum(end - start for is_raw, start, _, end in _fields(message) if not is_raw)


def split_request(
    message: bytes | memoryview, raw_field: int = RAW_INPUT_CONTENTS
) -> tuple[bytes, list[bytes | memoryview]]:
    """A ModelInferRequest without its raw tensors, and those as slices of it."""
    rest, tensors, kept_from = [], [], 0
    for is_raw, start, value, end in _fields(message, raw_field):
        if end > len(message):
            raise ServingError("malformed protobuf message: a field runs past its end")
        if is_raw:
            rest.append(message[kept_from:start])
            tensors.append(message[value:end])
            kept_from = end
    return b"".join([*rest, message[kept_from:]]), tensors


def guess_parts(
    message: bytes | memoryview, longest_rest: int
) -> tuple[bytes, str, list[bytes | memoryview]] | None:
    """A request's other fields, id and raw tensors, if it is in the order that serializers use.

    | model name | version, if any | id, if any | parameters, inputs, outputs | raw tensors |

    Walking the middle would take longer than protobuf does, so this tries each byte there that
    could begin the tensors. The guess is right only if the other fields parse by themselves.
    """
    start, end = message if type(message) is bytes else bytes(message[:longest_rest]), len(message)
    try:
        if start[0] != _NAME_TAG or start[1] > 0x7F:
            return None
        at, request_id = start[1] + 2, ""
        if start[at] == _VERSION_TAG and start[at + 1] <= 0x7F:
            at += start[at + 1] + 2
        after = at
        if start[at] == _ID_TAG and start[at + 1] <= 0x7F:
            after += start[at + 1] + 2
            request_id = start[at + 2 : after].decode()
        position = cut = start.index(_RAW_TAG, after, longest_rest)
        tensors, guesses = [], _MOST_GUESSES
        while guesses := guesses - 1:
            if (size := message[position + 1]) <= 0x7F:
                position += 2
            else:
                size, position = _read_varint(message, position + 1, _VARINT32_BYTES)
            tensors.append(message[position : (position := position + size)])
            if position == end:
                return start[:at] + start[after:cut], request_id, tensors
            if position > end or message[position] != _RAW_TAG:
                position = cut = start.index(_RAW_TAG, cut + 1, longest_rest)
                tensors = []
    except (IndexError, ValueError, ServingError):
        pass
    return None
