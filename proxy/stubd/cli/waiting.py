"""Says what a server is waiting for while it restarts, loads or unloads a model."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stubd.cli.common import complain
from stubd.cli.screen import counted
from stubd.status.servers import RunningServer, posted_servers

_LOOK_SECONDS = 1.0


@contextmanager
def telling_of_waits(
    command: str, server: RunningServer, name: str, remedy: str = ""
) -> Iterator[None]:
    """Prints each wait once. `remedy` follows the first wait for an old stub."""
    done = threading.Event()

    def watch() -> None:
        told: set[str] = set()
        while not done.wait(_LOOK_SECONDS):
            for line in (each for now in posted_servers(server.pid) for each in waits(now)):
                if line not in told:
                    told.add(line)
                    complain(command, line)

    def waits(now: RunningServer) -> Iterator[str]:
        for model in now.models_named(name):
            for stub in model["instances"]:
                subject = f"waiting for {stub['name']} (pid {stub['pid']})"
                if stub["pid"] and stub["state"] in ("starting", "restarting"):
                    yield f"{subject} to import the model, initialize it and warm it up"
                elif stub["pid"] and (stub["state"] == "stopping" or model["state"] == "unloading"):
                    yield f"{subject} to {_last_work(stub)}"
                    yield f"`stubd stack {name}` shows where it is. {remedy}".rstrip()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    except KeyboardInterrupt:
        complain(command, f"the server goes on with the {command}; `stubd health` shows how far")
        raise
    finally:
        done.set()
        watcher.join()


def _last_work(stub: dict[str, Any]) -> str:
    if stub["batches"]:
        return "return from execute"
    if stub["sequences"]:
        return f"finish {counted(stub['sequences'], 'sequence')}, for up to --exit-timeout-secs"
    if stub["open_requests"]:
        return f"finish {counted(stub['open_requests'], 'open stream')}"
    return "run finalize and exit"
