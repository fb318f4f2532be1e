"""What the API needs to know of the process that it runs in. Outside a stub all of it is empty."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field

from stubd_stub.api.errors import TritonModelException
from stubd_stub.connection import ProxyConnection


@dataclass(slots=True)
class Context:
    connect: Callable[[], ProxyConnection] | None = None
    model_dir: str = ""
    verbose: bool = False
    serving: bool = False  # between `initialize` and `finalize`
    forked: bool = False
    # Set at the first fork. Takes the seconds that a worker's call has waited; see worker_waits.py.
    holds_up_execute: Callable[[float], bool] | None = None
    loop_thread: threading.Thread | None = None  # where `async def execute` runs
    startup_threads: frozenset[threading.Thread] = frozenset()
    running: dict[int, list[int]] = field(default_factory=dict)  # batch key -> request keys
    open_senders: set[int] = field(default_factory=set)  # request keys
    # The keys of cancelled requests, and for each whether the model has been told.
    cancelled: dict[int, bool] = field(default_factory=dict)

    def connection(self, needed_by: str) -> ProxyConnection:
        if self.connect is None:
            raise TritonModelException(
                f"{needed_by} needs a server: it works in a model that stubd has loaded, and in "
                "processes forked from one."
            )
        return self.connect()

    def tell_cancelled(self, key: int) -> bool:
        """Whether a request is cancelled, which the model is about to learn."""
        if key not in self.cancelled:
            return False
        self.cancelled[key] = True
        return True


context = Context()
current_batch: ContextVar[int | None] = ContextVar("current_batch", default=None)
