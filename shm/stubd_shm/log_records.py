"""How `Logger`'s records travel in the pipe that is a stub's stdout, so that both stay in order.

    announcement:  ANNOUNCEMENT secret \\n             once, before any of the model's code runs
    piece:         secret writer level last text \\n   the fields are separated by spaces

The secret is random, so nothing that a model prints, a client's text included, can pass for a
record. Threads and workers share the pipe, and the kernel keeps a write whole only up to PIPE_BUF.
So a long record goes in pieces, which the proxy joins by their writer, a thread's id.
"""

from collections.abc import Iterator
from select import PIPE_BUF

ANNOUNCEMENT = b"\0stubd log records: "
NEWLINE = b"\xff"  # within a text; UTF-8 has no such byte
_PIECE_BYTES = PIPE_BUF - 64  # the rest is for the other fields


def pieces(secret: bytes, writer: int, level: int, text: str) -> Iterator[bytes]:
    data = text.encode(errors="backslashreplace").replace(b"\n", NEWLINE)
    for start in range(0, len(data) or 1, _PIECE_BYTES):
        end = start + _PIECE_BYTES
        yield b"%b %d %d %d %b\n" % (secret, writer, level, end >= len(data), data[start:end])
