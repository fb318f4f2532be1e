"""The interface of all batchers. A batcher does no I/O, and takes the time as an argument."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

from stubd.base.errors import ServingError
from stubd.base.schemas import ModelConfig
from stubd.inference.request import Request

Ending = tuple[Request, ServingError]  # a request that the caller must now fail


class Alone:
    """A `batch_shape` that equals no other, so that its request gets a batch to itself."""


class Batcher(ABC):
    """Queues requests and forms batches. A `seat` is the number of one stub (see worker.py)."""

    size = 0  # requests waiting

    @abstractmethod
    def add(self, request: Request, now_ns: int) -> None:
        """Queues a request, or raises."""

    @abstractmethod
    def take(self, seat: int, now_ns: int, full_only: bool) -> list[Request]:
        """The next batch for a seat, or []. With `full_only`, only a batch that cannot grow."""

    @abstractmethod
    def put_back(self, batch: Sequence[Request]) -> None:
        """Takes back a batch that never started, ahead of all that waits."""

    @abstractmethod
    def withdraw(self, request: Request) -> list[Ending]:
        """Forgets a cancelled request, whether waiting or running."""

    @abstractmethod
    def expire(self, now_ns: int) -> list[Ending]: ...

    @abstractmethod
    def next_due_ns(self, now_ns: int, can_take: bool = True) -> int | None:
        """When to call `expire` next, or `take` if some seat `can_take`. None means never."""

    @abstractmethod
    def waiting(self) -> list[Request]: ...

    def full_batch_of(self, rows: int) -> int:
        """How many equal requests of `rows` rows may now run as a batch without queueing, or 0."""
        return 0

    # The rest matters only where requests are tied to seats.

    def finish(self, batch: Sequence[Request], again: Collection[int], now_ns: int) -> list[Ending]:
        """Notes that a batch has run. `again` has the keys of requests to be rescheduled."""
        message = (
            "Request is released with TRITONSERVER_REQUEST_RELEASE_RESCHEDULE, while the model is "
            "not configured to handle such request. Set sequence_batching { iterative_sequence: "
            "true } in its config."
        )
        return (
            [(each, ServingError(message)) for each in batch if each.key in again] if again else []
        )

    def set_open(self, seat: int, is_open: bool) -> None:  # noqa: B027
        """Says whether a seat may be given new sequences."""

    def sequence_ids(self, seat: int | None = None) -> Collection[int | str]:
        """The sequences whose state a seat's instance holds; with no seat, all sequences."""
        return ()

    def seat_of(self, request: Request) -> int | None:
        """The only seat that can run a waiting request, if there is just one."""
        return None

    def remove_seat(self, seat: int, cause: str) -> list[Ending]:
        """Forgets a seat. The sequences that its instance still held end, for this cause."""
        return []


def ragged_inputs(config: ModelConfig) -> frozenset[str]:
    return frozenset(tensor.name for tensor in config.input if tensor.allow_ragged_batch)


def ragged_shape(request: Request, ragged: frozenset[str]) -> object:
    """What requests must have in common to share a batch, if `ragged` inputs may differ."""
    return frozenset(
        (name, None if name in ragged else shape[1:]) for name, _, shape, _ in request.inputs
    )
