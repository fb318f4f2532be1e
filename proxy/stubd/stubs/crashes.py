"""What is known of a stub's death, and who wants to hear of it."""

from __future__ import annotations

import secrets
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from stubd.base.log import about, log
from stubd.inference.request import Request

if TYPE_CHECKING:
    from stubd.stubs.supervisor import StubOwner

Kind = Literal["signal", "exit", "out_of_memory", "time_limit", "unresponsive", "protocol", "cuda"]

_SIGNAL_MEANINGS = {
    signal.SIGSEGV: "a segmentation fault: native code touched memory that is not its own",
    signal.SIGABRT: "an abort: native code found an error that it could not go on from",
    signal.SIGBUS: "a bus error: often a mapped file that shrank, or a full /dev/shm",
    signal.SIGFPE: "an arithmetic fault in native code",
    signal.SIGILL: "an illegal instruction: a library may be built for another CPU",
    signal.SIGKILL: "sent from outside",
}


class Cause(NamedTuple):
    kind: Kind
    text: str  # completes "the stub ..."


@dataclass(kw_only=True)
class Crash:
    model: StubOwner
    instance: str
    args: dict[str, str]  # what `initialize` got; empty if the stub never came so far
    pid: int
    phase: str  # a StubState in lower case, or "unknown"
    cause: Cause
    status: int  # the exit code, or minus the signal
    stacks: str  # in faulthandler's layout; empty if the way of dying left none
    output: list[str]
    memory_bytes: int  # when last sampled
    requests: list[Request]  # those in hand; only listeners get them
    id: str = field(default_factory=lambda: secrets.token_hex(4))
    time: float = field(default_factory=time.time)

    @property
    def summary(self) -> str:
        return f"the stub of instance '{self.instance}' {self.cause.text} (crash {self.id})"


class Crashes:
    def __init__(self) -> None:
        self.listeners: list[Callable[[Crash], None]] = [log_crash]

    def report(self, crash: Crash) -> None:
        for listener in self.listeners:
            try:
                listener(crash)
            except Exception:  # the crash's requests are still owed their endings
                log.exception(f"internal error while reporting crash {crash.id}")


def log_crash(crash: Crash) -> None:
    headline = f"the stub (pid {crash.pid}) {crash.cause.text}; see `stubd crashes {crash.id}`"
    log.error(f"{headline}\n{crash.stacks}".rstrip(), extra=about(crash.instance))


def natural_cause(status: int, kernel_killed_lately: bool) -> Cause:
    """The cause of a death that the proxy did not bring about."""
    if status >= 0:
        return Cause("exit", f"exited with code {status}")
    if -status == signal.SIGKILL and kernel_killed_lately:
        return Cause("out_of_memory", "ran out of memory and was killed by the kernel (SIGKILL)")
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    meaning = next((text for each, text in _SIGNAL_MEANINGS.items() if each == -status), None)
    return Cause("signal", f"was killed by {name}" + (f", {meaning}" if meaning else ""))
