"""Drives binary tensors with NVIDIA's perf_analyzer."""

import re
from dataclasses import dataclass
from typing import Literal

from bench import grpc_client, tools
from bench.drivers import Run, run_tool
from bench.errors import CaseFailed
from bench.http_client import HttpClient
from bench.servers import HOST, Server
from bench.workload import Tensors, Workload

# perf_analyzer reports on three windows, each 1.2 times the interval that it was given. With any
# spread counted as stable, those are the first three. --request-count would give one window, but
# rounds its length up to whole seconds, and the throughput with it.
INTERVALS_PER_RUN = 3 * 1.2
ANY_SPREAD = "--stability-percentage=1000000"
# Over HTTP it takes a thread for each request in flight. With 64 and a quick server they starve
# the thread that ends the run, for minutes at times.
MOST_THREADS = 16


@dataclass(frozen=True)
class PerfAnalyzer:
    protocol: Literal["http", "grpc"]
    client_shm: bool = False  # over gRPC only

    def require(self) -> None:
        tools.peer("perf_analyzer")

    def ask(self, server: Server, workload: Workload) -> list[Tensors]:
        if self.client_shm:
            return grpc_client.ask_through_shared_memory(server, workload)
        if self.protocol == "grpc":
            return grpc_client.ask_unary(server, workload)
        return HttpClient().ask(server, workload)

    def run(self, server: Server, workload: Workload, concurrency: int, seconds: float) -> Run:
        port = server.grpc_port if self.protocol == "grpc" else server.http_port
        command = [
            tools.peer("perf_analyzer"),
            *("-m", workload.model, "-i", self.protocol, "-u", f"{HOST}:{port}"),
            f"--concurrency-range={concurrency}",
            f"--measurement-interval={round(1000 * seconds / INTERVALS_PER_RUN)}",
            ANY_SPREAD,
            "--max-trials=100",  # a window in which no request ended is tried again
            *(f"--shape={name}:{workload.shape[-1]}" for name in workload.input_names),
        ]
        if workload.sequence_length:
            # Left asynchronous, it ends a sequence on one connection while its last request is
            # still on its way on another, and the server then rightly refuses that one.
            command += [f"--sequence-length={workload.sequence_length}", "--sync"]
        elif concurrency > MOST_THREADS:
            command.append("--async")
        if self.client_shm:
            size = workload.inputs()["INPUT"].nbytes
            command += ["--shared-memory=system", f"--output-shared-memory-size={size}"]
        return parse(run_tool(command, seconds))


def parse(output: str) -> Run:
    def number(label: str) -> float:
        match = re.search(rf"^ +{label}: ([\d.e+]+)", output, re.MULTILINE)
        # It exits with 0 when a worker fails after the last window has been checked.
        if match is None or "had error" in output:
            raise CaseFailed(f"perf_analyzer failed:\n{output}")
        return float(match[1])

    return Run(
        requests=int(number("Request count")),
        throughput=number("Throughput"),
        p50=number("p50 latency") / 1e6,
        p99=number("p99 latency") / 1e6,
    )
