"""The exceptions that reach clients."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from stubd_shm.codes import Code

# A field of a model's config. One that repeats is followed by an index, a name or a map's key:
# ("input", 1, "dims"), ("output", "SCORES") or ("parameters", "MAX_REQUESTS").
FieldPath = tuple[str | int, ...]


class ServingError(Exception):
    """A refusal or failure whose message is fit for a client to read."""

    others: Sequence["ServingError"] = ()  # further faults that were found with this one

    def __init__(self, message: str, code: Code = Code.INVALID_ARG, field: FieldPath = ()) -> None:
        super().__init__(message)
        self.message = message
        self.code = code
        self.field = field  # the part of a model's config that is at fault, for `stubd check`


class FileError(ServingError):
    """A fault in one of a model's files. The message reads `FILE:LINE: REASON`."""

    def __init__(
        self, reason: str, code: Code = Code.INVALID_ARG, file: Path = Path(), line: int = 0
    ) -> None:
        super().__init__(f"{file}:{line}: {reason}" if line else f"{file}: {reason}", code)
        self.reason = reason
        self.file = file  # absolute, or relative to the model's repository
        self.line = line  # 0 if it is not known

    def __str__(self) -> str:
        return self.message  # `copy.copy` rebuilds `args` from the message, with no file


class ModelError(ServingError):
    """The model's own code failed the request, or died while it had it."""


class Rejection(ServingError):
    """A scheduler turned a valid request away: its queue was full, or its time ran out."""


class StubDied(ModelError):
    """A stub died while it had the request, or while it started."""


def shutting_down() -> ServingError:
    return ServingError("the server is shutting down", Code.UNAVAILABLE)


@contextmanager
def trying_to(action: str) -> Iterator[None]:
    """Turns an OSError into a message such as "cannot read a.txt: Permission denied"."""
    try:
        yield
    except OSError as error:
        raise ServingError(f"cannot {action}: {error.strerror}") from None
