"""A server of our own on loopback, and what it holds."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.request import urlopen

import psutil

from chaos.ledger import Ledger
from chaos.log_reader import LogReader
from chaos.repository import write_repository
from stubd_shm.launch import STUB_TITLE

_SECONDS_TO_START_OR_STOP = 90
_SECONDS_TO_QUEUE = 60
_FRONT_END = "stubd.front_ends.main"
_HEAP = "/memfd:stubd-tensors"


class ServerGone(Exception):
    pass


class Usage(NamedTuple):
    memory_bytes: int  # the proxy's own
    heap_bytes: int
    heap_mappings: int  # each holds a descriptor
    descriptors: int  # all others
    segments: int
    processes: int


class Server:
    def __init__(self, process: subprocess.Popen[bytes], log: LogReader, ledger: Ledger) -> None:
        self._process = process
        self.proxy = psutil.Process(process.pid)
        self.log_reader, self.log = log, log.path
        self.models = log.path.with_name("models")
        self.ledger = ledger
        self.http_port, self.grpc_port = self._port("http"), self._port("grpc")

    def require_running(self) -> None:
        if self._process.poll() is not None:
            self.log_reader.wait_for_end()
            ending = self.log.read_text(errors="replace")[-3000:]
            raise ServerGone(f"the server exited with status {self._process.returncode}:\n{ending}")

    def stubs(self) -> list[tuple[str, psutil.Process]]:
        """With the name of each one's instance, in the order of those names."""
        self.require_running()
        found = []
        for child in self.proxy.children():
            with suppress(psutil.NoSuchProcess):
                words = child.cmdline()
                if words[:1] == [STUB_TITLE]:
                    found.append((words[1], child))
        return sorted(found, key=lambda each: each[0])

    def front_ends(self) -> list[psutil.Process]:
        found = []
        for child in self.proxy.children():
            with suppress(psutil.NoSuchProcess):
                if _FRONT_END in child.cmdline():
                    found.append(child)
        return found

    def clients_not_with(self, processes: set[psutil.Process]) -> int:
        """How many connections the server has, other than those that these processes hold."""
        ports, pids = (self.http_port, self.grpc_port), {each.pid for each in processes}
        return sum(
            each.laddr.port in ports and each.status == "ESTABLISHED" and each.pid not in pids
            for each in psutil.net_connections("tcp")
        )

    def wait_until_queued(self, count: int) -> None:
        """For a server with one model."""
        url = f"http://127.0.0.1:{self._port('metrics')}/metrics"
        pattern = re.compile(rb"^nv_inference_pending_request_count\S* %d(\.0)?$" % count, re.M)
        deadline = time.monotonic() + _SECONDS_TO_QUEUE
        while True:
            with urlopen(url) as metrics:
                if pattern.search(metrics.read()):
                    return
            if time.monotonic() > deadline:
                raise TimeoutError(f"{count} requests were not queued in {_SECONDS_TO_QUEUE} s")
            time.sleep(0.1)

    def count_in_log(self, pattern: str) -> int:
        with self.log.open(errors="replace") as lines:
            return sum(bool(re.search(pattern, line)) for line in lines)

    def usage(self) -> Usage:
        self.require_running()
        heap_sizes, descriptors = [], 0
        for path in Path(f"/proc/{self.proxy.pid}/fd").iterdir():
            with suppress(FileNotFoundError):  # closed since it was listed
                if os.readlink(path).startswith(_HEAP):
                    heap_sizes.append(path.stat().st_blocks * 512)
                else:
                    descriptors += 1
        descriptors += sum(each.num_fds() for each in self.front_ends())
        memory = self.proxy.memory_info()
        return Usage(
            memory.rss - memory.shared,
            max(heap_sizes),
            len(heap_sizes) - 1,
            descriptors,
            len(list(Path("/dev/shm").glob(f"stubd-segment-{self.proxy.pid}-*"))),
            sum(_family_size(stub) for _, stub in self.stubs()) + len(self.front_ends()),
        )

    def _port(self, protocol: str) -> int:
        """From the banner, which comes once the models have loaded."""
        pattern = re.compile(rf"^{protocol} +\S*127\.0\.0\.1:(\d+)\s", re.MULTILINE)
        deadline = time.monotonic() + _SECONDS_TO_START_OR_STOP
        while not (found := pattern.search(self.log.read_text(errors="replace"))):
            self.require_running()
            if time.monotonic() > deadline:
                raise ServerGone(f"the server did not start in {_SECONDS_TO_START_OR_STOP} s")
            time.sleep(0.05)
        return int(found[1])


def _family_size(stub: psutil.Process) -> int:
    try:
        return 1 + len(stub.children(recursive=True))
    except psutil.NoSuchProcess:  # it was scaled down just now
        return 0


@contextmanager
def serve(folder: Path, model_source: str, flags: Sequence[str] = ()) -> Iterator[Server]:
    """Keeps its models, log, ledger and crash records in `folder`."""
    write_repository(folder / "models", model_source)
    with start(folder, *(flags or ["--load-model=*"])) as server:
        yield server


@contextmanager
def start(folder: Path, *extra_flags: str, wrapper: Sequence[str] = ()) -> Iterator[Server]:
    """On the models that `folder` has already. `wrapper` is a command that ends in an exec."""
    ledger, log = Ledger(folder / "ledger"), LogReader(folder / "server.log")
    flags = ["--host=127.0.0.1", *(f"--{name}-port=0" for name in ("http", "grpc", "metrics"))]
    flags += ["--model-control-mode=explicit", *extra_flags]
    with open(log.writing_end, "wb") as output:
        process = subprocess.Popen(
            [*wrapper, sys.executable, "-m", "stubd", "serve", folder / "models", *flags],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=os.environ | {"CHAOS_LEDGER": str(ledger.folder), "XDG_STATE_HOME": str(folder)},
        )
    try:
        yield Server(process, log, ledger)
    finally:
        process.terminate()
        try:
            process.wait(_SECONDS_TO_START_OR_STOP)
        finally:
            process.kill()
            log.wait_for_end()
