"""Finds this user's servers on this host, and sends them commands."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

from stubd.base.errors import ServingError
from stubd.memory import segments
from stubd.status import control, status_segment
from stubd.status.processes import condition, pid_namespace

_HUNG_SECONDS = 3.0  # of silence: six heartbeats
_LEAST_SECONDS_TO_ANSWER = 0.2
_SECONDS_TO_ANSWER = 30.0


@dataclass
class RunningServer:
    snapshot: status_segment.Snapshot
    silent_seconds: float
    hang: str | None = None  # what is wrong with its proxy, if that does not run

    @property
    def pid(self) -> int:
        return int(self.snapshot["pid"])

    @property
    def shares_our_pids(self) -> bool:
        return bool(self.snapshot["pid_namespace"] == pid_namespace())

    def models_named(self, name: str) -> list[dict[str, Any]]:
        upstream = self.snapshot.get("upstream") or {"models": []}
        models = *self.snapshot["models"], *upstream["models"]
        return [model for model in models if model["name"] == name]

    def refresh(self) -> None:
        """Asks the proxy for a fresh snapshot, and sets `hang` if the proxy is not running."""
        if self.shares_our_pids and condition(self.pid) == "stopped":
            self.hang = f"is stopped by a signal; `kill -CONT {self.pid}` resumes it"
            return
        seconds = max(_HUNG_SECONDS - self.silent_seconds, _LEAST_SECONDS_TO_ANSWER)
        try:
            with control.ask(self.snapshot["control"], "snapshot", "", seconds) as (snapshot, _):
                self.snapshot, self.silent_seconds = snapshot, 0.0
                return
        except TimeoutError:
            self.silent_seconds += seconds
        except OSError:
            pass  # in another network namespace, or just exiting: the heartbeat decides
        if self.silent_seconds >= _HUNG_SECONDS:
            self.hang = f"has not run its event loop for {self.silent_seconds:.0f} s"

    def check_not_hung(self) -> None:
        if self.hang:
            raise ServingError(f"server {self.pid} is hung: its proxy {self.hang}")

    @contextmanager
    def ask(
        self, command: str, argument: str = "", seconds: float | None = _SECONDS_TO_ANSWER
    ) -> Iterator[tuple[Any, BinaryIO]]:
        self.check_not_hung()
        try:
            with control.ask(self.snapshot["control"], command, argument, seconds) as answer:
                yield answer
        except OSError as error:
            raise ServingError(f"server {self.pid} did not answer: {error}") from None


def posted_servers(pid: int | None = None) -> list[RunningServer]:
    """Lists live servers as their status segments describe them, oldest first."""
    servers = []
    pattern = f"{'*' if pid is None else pid}-*.{status_segment.SUFFIX}"
    for path, descriptor in segments.own_segments(pattern):
        try:
            if not segments.is_abandoned(descriptor) and (got := status_segment.read(descriptor)):
                servers.append(RunningServer(*got))
        except ServingError as error:
            raise ServingError(f"cannot read the server behind {path}: {error.message}") from None
    return sorted(servers, key=lambda server: server.snapshot["started_ns"])


def find_servers(pid: int | None = None) -> list[RunningServer]:
    servers = posted_servers(pid)
    for server in servers:
        server.refresh()
    return servers


def reachable(address: str) -> str:
    """Returns a listener's URL or address with loopback in place of "every interface"."""
    return re.sub(r"(^|//)0\.0\.0\.0:", r"\g<1>127.0.0.1:", address).replace("[::]", "[::1]")


def no_server_message(pid: int | None) -> str:
    if pid is None:
        return "no stubd server of this user is running on this host. Start one: stubd serve DIR"
    return f"no stubd server of this user has pid {pid}. `stubd health` lists those that run."


def only_server(pid: int | None) -> RunningServer:
    servers = find_servers(pid)
    if not servers:
        raise ServingError(no_server_message(pid))
    if len(servers) > 1:
        raise ServingError(f"several servers are running. Pick one with {_choices(servers)}.")
    return servers[0]


def _choices(servers: list[RunningServer]) -> str:
    return " or ".join(f"--pid {server.pid}" for server in servers)


def server_with_model(name: str, pid: int | None) -> RunningServer:
    servers = find_servers(pid)
    if not servers:
        raise ServingError(no_server_message(pid))
    having = [server for server in servers if server.models_named(name)]
    if len(having) > 1:
        raise ServingError(
            f"several servers have a model '{name}'. Pick one with {_choices(having)}."
        )
    if not having:
        known = {model["name"] for server in servers for model in server.snapshot["models"]}
        near = difflib.get_close_matches(name, known, n=1)
        advice = f"Did you mean '{near[0]}'?" if near else "`stubd health` lists the models."
        raise ServingError(f"no running server has loaded a model '{name}'. {advice}")
    return having[0]
