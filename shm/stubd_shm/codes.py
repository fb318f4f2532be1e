"""Why a request failed. The first eight have the numbers of Triton's error codes."""

from enum import IntEnum


class Code(IntEnum):
    UNKNOWN = 0
    INTERNAL = 1
    NOT_FOUND = 2
    INVALID_ARG = 3
    UNAVAILABLE = 4
    UNSUPPORTED = 5
    ALREADY_EXISTS = 6
    CANCELLED = 7
    # Only the server raises these.
    TOO_LARGE = 8
    OVERLOADED = 9
    DEADLINE_EXCEEDED = 10
    FORBIDDEN = 11
    UNAUTHENTICATED = 12
