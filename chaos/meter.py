"""What a piece of work costs a server, and how long health probes wait meanwhile."""

import multiprocessing
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

from chaos.clients import HttpClient
from chaos.server import Server

_PROBE_PAUSE_SECONDS = 0.005


@contextmanager
def metered(server: Server) -> Iterator[dict[str, object]]:
    """The figures are filled in after the block."""
    figures: dict[str, object] = {}
    # In a process of its own, since the clients here hold the GIL while they copy.
    ours, theirs = multiprocessing.Pipe()
    prober = multiprocessing.get_context("spawn").Process(
        target=_probe, args=(server.http_port, theirs), daemon=True
    )
    with ours:
        with theirs:
            prober.start()
        ours.recv()
        began, cpu, memory = time.monotonic(), server.proxy.cpu_times(), _peak_mb(server)
        yield figures
        seconds = time.monotonic() - began
        ours.send("stop")
        figures["seconds"] = f"{seconds:.2f}"
        after = server.proxy.cpu_times()
        figures["proxy CPU seconds"] = f"{after.user - cpu.user:.2f}"
        figures["and in the kernel"] = f"{after.system - cpu.system:.2f}"
        figures["proxy peak MB, added"] = _peak_mb(server) - memory
        figures["slowest probe, ms"] = round(ours.recv() * 1000)
    prober.join()


def _probe(port: int, parent: Connection) -> None:
    client, slowest = HttpClient(port), 0.0
    client.call("GET", "/v2/health/live")
    parent.send("ready")
    while not parent.poll(_PROBE_PAUSE_SECONDS):
        began = time.monotonic()
        status, _ = client.call("GET", "/v2/health/live")
        assert status == 200
        slowest = max(slowest, time.monotonic() - began)
    parent.send(slowest)


def _peak_mb(server: Server) -> int:
    """Resident, with the pages of the heap that it has touched."""
    status = Path(f"/proc/{server.proxy.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) >> 10
