"""How a model reports failure, and how the API refuses a wrong argument."""

from __future__ import annotations

from typing import Final

from stubd_shm.codes import Code

_HIGHEST_MODEL_CODE = Code.CANCELLED


class TritonModelException(Exception):
    """Raised by the API, and by a model to fail its load or its whole batch."""


class TritonError:
    """The error of one response. It is a value, not an exception."""

    __slots__ = ("_code", "_message")

    UNKNOWN: Final = Code.UNKNOWN
    INTERNAL: Final = Code.INTERNAL
    NOT_FOUND: Final = Code.NOT_FOUND
    INVALID_ARG: Final = Code.INVALID_ARG
    UNAVAILABLE: Final = Code.UNAVAILABLE
    UNSUPPORTED: Final = Code.UNSUPPORTED
    ALREADY_EXISTS: Final = Code.ALREADY_EXISTS
    CANCELLED: Final = Code.CANCELLED

    def __init__(self, message: str | bytes, code: int = Code.INTERNAL) -> None:
        if not isinstance(code, int) or not 0 <= code <= _HIGHEST_MODEL_CODE:
            raise TypeError(f"code must be a constant such as TritonError.INTERNAL, not {code!r}")
        self._message = text_argument("message", message)
        self._code = Code(code)

    def message(self) -> str:
        return self._message

    def code(self) -> Code:
        return self._code

    def __repr__(self) -> str:
        return f"TritonError({self._message!r}, TritonError.{self._code.name})"


def text_argument(name: str, value: object) -> str:
    """Returns an argument as str. Triton's classes take bytes wherever they take a string."""
    if type(value) is str:
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    raise TypeError(f"{name} must be a str, not {type(value).__name__}")


def integer_argument(name: str, value: object, lowest: int = 0) -> int:
    """Returns an argument as an int of at most 64 bits. NumPy's integers are taken too."""
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    number: int = value.__index__()
    if not lowest <= number < 1 << 64:
        raise TypeError(f"{name} must be between {lowest} and 2**64 - 1, not {number}")
    return number
