"""A model and its instances at one moment, for metrics, `stubd health` and the banner."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class InstanceStatus:
    """An instance, or a stub that belongs to none because it is starting or stopping."""

    name: str
    state: str  # as docs/debugging.md lists them
    device: str | None  # such as "cpu" or "gpu:0"
    is_instance: bool = False
    is_spare: bool = False
    is_up: bool = False  # it has a stub that answers
    since_ns: int | None = None
    restarts: Mapping[str, int] = field(default_factory=dict)  # by cause
    last_crash: Mapping[str, Any] | None = None

    # Of its stub, if it has one.
    pid: int | None = None
    segment: str | None = None
    requests: int = 0
    stall: str | None = None  # why it is stalled
    is_async: bool = False  # its `execute`, once that has been called
    batches: int = 0  # that it has been given, and has not finished
    open_requests: int = 0  # running, or streaming after their `execute` has returned
    sequences: int = 0  # counted only while it is stopping
    memory_bytes: int = 0  # its own
    shared_bytes: int = 0  # inherited through a fork and not written since, or mapped from files
    gpu_pool_bytes: int = 0
    gpu_memory_bytes: int | None = None


@dataclass(frozen=True)
class ModelStatus:
    in_flight: int
    queue_depth: int = 0
    staged: int = 0  # requests that have left the queue, and wait in a stub behind a running batch
    instances: Sequence[InstanceStatus] = ()
    interpreter: str = ""  # that its stubs run in, in words


@dataclass(frozen=True)
class UpstreamStatus:
    """The Triton behind this server, and those of its models that no local one hides."""

    address: str
    problem: str | None  # why it cannot be reached
    absent: Sequence[Mapping[str, Any]]  # its index's rows for the models that are not ready
