"""Many requests that a front end has packed, which a quick model can take all at once."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from stubd.inference.request import Request


class Parcel(ABC):
    """Requests for one model that have been checked, and that could all share a batch.

    Making and following a `Request` for each takes the core 7 µs, as long as a trivial model takes.
    So where there is nothing to decide, they go straight to stubs: see stubs/express.py.
    """

    __slots__ = ("batch_size", "keeps_order", "keys", "received_ns", "records", "revision", "rows")

    revision: int  # of the model that they were checked against
    keys: Sequence[int]
    records: Sequence[bytes]  # see `Request.packed`
    rows: int  # of each
    keeps_order: bool  # they may be on a stream, so must not pass requests that wait for a batch
    # Set by whoever takes it.
    received_ns: int
    batch_size: int  # in requests

    @abstractmethod
    def request(self, index: int) -> Request:
        """Makes one of them into an ordinary request, which must then be given an ending."""

    @abstractmethod
    def note_holder(self, holder: ParcelHolder, requests: int) -> None:
        """Notes that a stub holds this many more of them, or fewer if the number is negative."""

    @abstractmethod
    def pass_on(self, results: Sequence[bytes]) -> None:
        """Gives the front end the RESULTS messages that a stub has packed for it."""


class ParcelHolder(ABC):
    __slots__ = ()

    @abstractmethod
    def unpack(self) -> None:
        """Turns all that it holds of any parcel into ordinary requests."""
