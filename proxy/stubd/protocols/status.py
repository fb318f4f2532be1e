"""Each error code as HTTP and gRPC say it."""

from urllib.parse import quote

from stubd_shm.codes import Code

_STATUSES = {
    Code.UNKNOWN: (400, 2),
    Code.INTERNAL: (500, 13),
    Code.NOT_FOUND: (404, 5),
    Code.INVALID_ARG: (400, 3),
    Code.UNAVAILABLE: (503, 14),
    Code.UNSUPPORTED: (501, 12),
    Code.ALREADY_EXISTS: (400, 6),
    Code.CANCELLED: (400, 1),
    Code.TOO_LARGE: (413, 8),
    Code.OVERLOADED: (503, 8),
    Code.DEADLINE_EXCEEDED: (504, 4),
    Code.FORBIDDEN: (403, 7),
    Code.UNAUTHENTICATED: (401, 16),
}
HTTP_STATUS = {code: http for code, (http, _) in _STATUSES.items()}
GRPC_STATUS = {code: grpc for code, (_, grpc) in _STATUSES.items()}

_LONGEST_MESSAGE = 2000  # a client's own text may be in it
# nginx answers 502 to headers over 4 KiB, and the other fields need room too.
_LONGEST_STATUS_BYTES = 3000
_PRINTABLE = "".join(map(chr, range(0x20, 0x7F))).replace("%", "")


def shortened(message: str, longest: int = _LONGEST_MESSAGE) -> str:
    if len(message) <= longest:
        return message
    half = longest // 2
    return f"{message[:half]} [...] {message[-half:]}"


def grpc_message(message: str) -> bytes:
    """Shortens and escapes text for `grpc-message`, where a character may take twelve bytes."""
    longest = _LONGEST_MESSAGE
    while True:
        text = quote(shortened(message, longest), _PRINTABLE, errors="replace").strip()
        if len(text) <= _LONGEST_STATUS_BYTES:
            return text.encode()
        longest = longest * 3 // 4
