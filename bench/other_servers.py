"""Servers that stand in for one of the identity model: mosec, with its defaults, and the floor."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from bench import tools
from bench.repository import Model
from bench.servers import HOST, Server, scratch_folder

ANSWERS = re.compile(rb'^mosec_service_throughput_total\{.*code="(\d+).*\} (\d+)$', re.MULTILINE)


class MosecServer(Server):
    def flags(self) -> list[str]:
        return [f"--address={HOST}", f"--port={self.http_port}", f"--path={self.folder / 'ipc'}"]

    def ready_paths(self, models: Sequence[Model]) -> list[str]:
        return ["/"]

    def request_counts(self, model: str) -> tuple[int, int]:
        counts = ANSWERS.findall(self.request("GET", "/metrics")[1])
        succeeded = sum(int(count) for code, count in counts if code == b"200")
        return succeeded, sum(int(count) for _, count in counts) - succeeded


class FloorServer(Server):
    def flags(self) -> list[str]:
        return [HOST, str(self.http_port)]

    def request_counts(self, model: str) -> tuple[int, int]:
        return self.get("/"), 0


@contextmanager
def serve_other(name: str) -> Iterator[Server]:
    workers = tools.BENCH / "workers"
    with scratch_folder() as folder:
        server: Server
        if name == "mosec":
            server = MosecServer(name, [tools.peer(name), f"{workers}/mosec_identity.py"], folder)
        else:
            server = FloorServer(name, [sys.executable, f"{workers}/floor.py"], folder)
        with server.running([]):
            yield server
