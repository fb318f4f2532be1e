"""The exceptions that reach clients."""

from collections.abc import Sequence

from stubd_shm.codes import Code

# A field of a model's config. One that repeats is followed by an index, a name or a map's key:
# ("input", 1, "dims"), ("output", "SCORES") or ("parameters", "MAX_REQUESTS").
FieldPath = tuple[str | int, ...]


class ServingError(Exception):
    """A refusal or failure whose message is fit for a client to read."""

    others: Sequence[str] = ()  # further faults that were found with this one

    def __init__(self, message: str, code: Code = Code.INVALID_ARG, field: FieldPath = ()) -> None:
        super().__init__(message)
        self.message = message
        self.code = code
        self.field = field  # the part of a model's config that is at fault, for `stubd check`


class ModelError(ServingError):
    """The model's own code failed the request, or died while it had it."""


class Rejection(ServingError):
    """A scheduler turned a valid request away: its queue was full, or its time ran out."""


class StubDied(ModelError):
    """A stub died while it had the request, or while it started."""


def shutting_down() -> ServingError:
    return ServingError("the server is shutting down", Code.UNAVAILABLE)
