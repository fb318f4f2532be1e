"""One instance of a model: a name and a device. Its stub is replaced from time to time."""

from __future__ import annotations

import asyncio
import enum
import time
from collections import Counter
from dataclasses import dataclass, field

from stubd.config.placement import Placement
from stubd.instances.model_files import ModelFiles
from stubd.instances.restart_policy import RestartPolicy
from stubd.scheduling.limiter import Claim
from stubd.stubs.crashes import Crash
from stubd.stubs.stub import Stub


class State(enum.Enum):
    """What an instance is doing. A model can take requests while any instance is in `HEALTHY`."""

    READY = "ready"  # its stub can take work
    COLD = "cold"  # it has no stub, on purpose, until the load calls for one
    STARTING = "starting"  # its stub was retired on purpose, and the next one is starting
    UNRESPONSIVE = "unresponsive"  # its stub does not answer the health flag
    RESTARTING = "restarting"  # its stub died, and the next one is starting
    FAILED = "failed"  # its stubs cannot start; the pool keeps trying


HEALTHY = {State.READY, State.COLD, State.STARTING}


@dataclass(frozen=True)
class Order:
    """A demand for an instance's next stub, by a load or a restart. The start gets one try."""

    outcome: asyncio.Future[None]
    files: ModelFiles | None  # to load in place of the pool's
    imported: Stub | None = None  # a stub that has already imported the model


@dataclass(eq=False)
class Instance:
    """What the pool knows of an instance. Only the pool changes it."""

    placement: Placement
    is_spare: bool
    reservation: Claim | None = None  # at the rate limiter
    stub: Stub | None = None  # only ever one that has become ready
    previous: Stub | None = None  # the stub that it had before, perhaps still retiring
    absence: State = State.STARTING  # the state while it has no stub

    # Its next stub.
    worn_out: str | None = None  # the cause for which a living stub is to be replaced
    order: Order | None = None
    starting: asyncio.Task[None] | None = None
    next_start: float = 0.0  # no sooner than this, on the event loop's clock
    paused_until: float = 0.0  # a worn-out stub gets no new work until then
    policy: RestartPolicy = field(default_factory=RestartPolicy)

    # Its history.
    restarts: Counter[str] = field(default_factory=Counter)  # by cause
    last_crash: Crash | None = None
    failure: str | None = None  # why it is FAILED
    changed_ns: int = field(default_factory=time.monotonic_ns)  # when it gained or lost a stub

    @property
    def name(self) -> str:
        return self.placement.name

    @property
    def serves(self) -> bool:
        """Whether the instance gets requests, unlike a spare or a passive instance."""
        return not self.is_spare and not self.placement.group.passive

    @property
    def state(self) -> State:
        if self.stub is None:
            return self.absence
        return State.READY if self.stub.responsive else State.UNRESPONSIVE

    @property
    def needs_stub(self) -> bool:
        is_missing = self.stub is None and self.absence is not State.COLD
        return is_missing or self.worn_out is not None or self.order is not None
