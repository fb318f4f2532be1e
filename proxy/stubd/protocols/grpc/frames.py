"""HTTP/2 frames (RFC 9113), as far as a gRPC server needs them. Integers are big-endian.

    0              3          4           5                9
    +--------------+----------+-----------+----------------+---------+
    | length: u24  | type: u8 | flags: u8 | stream: u31    | payload |
    +--------------+----------+-----------+----------------+---------+

We read and write these ourselves because an HTTP/2 library copies every DATA payload, in and out.
Here a tensor goes from the socket into the heap, and from the heap to the socket.
"""

import struct

HEADER = struct.Struct(">IBI")  # length << 8 | type, flags, stream
U32 = struct.Struct(">I")
SETTING = struct.Struct(">HI")
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
LOW_31_BITS = (1 << 31) - 1
DEFAULT_WINDOW_BYTES = 65_535
SMALLEST_FRAME_LIMIT, LARGEST_FRAME_LIMIT = 1 << 14, (1 << 24) - 1

# Types.
DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS = range(5)
PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(5, 10)
_LENGTHS = {PRIORITY: 5, RST_STREAM: 4, PING: 8, WINDOW_UPDATE: 4}

# Flags.
END_STREAM = ACK = 0x01
END_HEADERS, PADDED, HAS_PRIORITY = 0x04, 0x08, 0x20

# Settings.
HEADER_TABLE_SIZE, ENABLE_PUSH, MAX_CONCURRENT_STREAMS, INITIAL_WINDOW_SIZE = 1, 2, 3, 4
MAX_FRAME_SIZE, MAX_HEADER_LIST_SIZE = 5, 6

# Error codes.
NO_ERROR, PROTOCOL_ERROR, INTERNAL_ERROR, FLOW_CONTROL_ERROR = range(4)
STREAM_CLOSED, FRAME_SIZE_ERROR = 5, 6
REFUSED_STREAM, CANCEL, COMPRESSION_ERROR, ENHANCE_YOUR_CALM = 7, 8, 9, 11


class Http2Error(Exception):
    """The peer has broken the protocol, or a limit: the connection is over."""

    def __init__(self, message: str, code: int = PROTOCOL_ERROR) -> None:
        super().__init__(message)
        self.code = code


def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return HEADER.pack(len(payload) << 8 | kind, flags, stream) + payload


def go_away(last_stream: int, code: int = NO_ERROR, reason: str = "") -> bytes:
    return frame(GOAWAY, 0, 0, U32.pack(last_stream) + U32.pack(code) + reason.encode()[:1000])


def header_block(flags: int, payload: bytes) -> bytes:
    """The payload of a HEADERS frame without its padding and priority."""
    start = bool(flags & PADDED) + 5 * bool(flags & HAS_PRIORITY)
    end = len(payload) - (payload[0] if flags & PADDED and payload else 0)
    if end < start:
        raise Http2Error("a HEADERS frame is shorter than its padding")
    return payload[start:end]


def check_control(kind: int, flags: int, stream: int, length: int) -> None:
    """Checks the rules of RFC 9113, section 6, on where a frame may be and on its length.

    A reset of a stream that was never opened is let pass: it would cost every other call.
    """
    if kind in (SETTINGS, PING, GOAWAY) and stream:
        raise Http2Error(f"a frame of type {kind} cannot be on a stream")
    if kind in (PRIORITY, RST_STREAM) and not stream:
        raise Http2Error(f"a frame of type {kind} needs a stream")
    if kind == SETTINGS:
        is_right = not length if flags & ACK else not length % SETTING.size
    else:
        is_right = length == _LENGTHS.get(kind, length)
    if not is_right:
        raise Http2Error(f"a frame of type {kind} cannot have {length} bytes", FRAME_SIZE_ERROR)
