"""Load generators. Each keeps a number of requests in flight for some seconds."""

import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from bench.errors import CaseFailed
from bench.figures import Sample
from bench.servers import TIMEOUT_SECONDS, Server
from bench.workload import Tensors, Workload


@dataclass(frozen=True)
class Run:
    """What the client saw."""

    requests: int
    throughput: float  # requests a second
    p50: float  # seconds
    p99: float
    abandoned: int = 0  # requests that may have been in flight when the client left

    def sample(self) -> Sample:
        return {"throughput": self.throughput, "p50": self.p50, "p99": self.p99}


class Driver(Protocol):
    @property
    def client_shm(self) -> bool: ...

    def require(self) -> None:
        """Raises CaseSkipped if the load generator is missing."""

    def ask(self, server: Server, workload: Workload) -> list[Tensors]:
        """Sends the workload once, the way that `run` will, and returns the responses."""

    def run(self, server: Server, workload: Workload, concurrency: int, seconds: float) -> Run: ...


def run_one_at_a_time(call: Callable[[], object], seconds: float) -> Run:
    times = [time.perf_counter()]
    while times[-1] - times[0] < seconds:
        call()
        times.append(time.perf_counter())
    return run_of(np.diff(times).tolist())


def run_of(latencies: list[float]) -> Run:
    """Sums up the latencies of requests that followed each other with no gap."""
    p50, p99 = np.percentile(latencies, [50, 99]).tolist()
    return Run(len(latencies), len(latencies) / sum(latencies), p50, p99)


def run_tool(command: list[str], seconds: float) -> str:
    tool = subprocess.run(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        timeout=seconds + TIMEOUT_SECONDS,
    )
    if tool.returncode:
        raise CaseFailed(f"{' '.join(command)} exited with {tool.returncode}:\n{tool.stdout}")
    return tool.stdout
