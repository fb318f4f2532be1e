"""What a request asks for, apart from its id and its tensors."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

Parameters = Mapping[str, bool | int | float | str]

SEQUENCE_START, SEQUENCE_END = 1, 2


class Envelope(NamedTuple):
    """An envelope never changes, so requests that ask for the same thing can share one.

    To give a request another value, give it another envelope: `envelope._replace(flags=0)`.
    """

    outputs: tuple[str, ...] | None = None  # None: all of them

    # An ensemble's steps inherit these. Add a field here if they should inherit it too.
    parameters: Parameters | None = None  # for the model; the server's own have fields
    correlation_id: int | str = 0  # of its sequence
    flags: int = 0  # SEQUENCE_START and SEQUENCE_END
    priority: int = 0
    timeout_us: int = 0  # in the queue

    # How a client wants its answer.
    classes: Mapping[str, int] | None = None  # for each output to classify, how many classes
    binary: Mapping[str, bool] | None = None  # over HTTP, for the outputs that it names
    binary_by_default: bool = False
    wants_empty_final: bool = False
    wants_timings: bool = False

    def for_steps(self) -> tuple[Any, ...]:
        """The fields after `outputs` that an ensemble's steps inherit, or () if none is set."""
        inherited = self[1:_FIRST_OF_CLIENT]
        return () if inherited == _NOTHING else inherited


_FIRST_OF_CLIENT = Envelope._fields.index("classes")
PLAIN = Envelope()  # of a request that asks for nothing but all outputs
_NOTHING = PLAIN[1:_FIRST_OF_CLIENT]

# The envelope of a request that only names its outputs. Making one takes five times as long.
asking_for = lru_cache(256)(Envelope)
