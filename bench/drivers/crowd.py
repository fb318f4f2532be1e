"""Many gRPC clients of a slow model, each request with inputs or a deadline of its own."""

import itertools
import random
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import numpy as np

from bench import grpc_client
from bench.drivers import Run
from bench.servers import TIMEOUT_SECONDS, Server
from bench.workload import Tensors, Workload


def ask_all(
    server: Server, workloads: Iterable[Workload], clients: int
) -> tuple[Run, list[Tensors]]:
    """Each client sends the next request as soon as its last is answered."""
    requests = list(map(grpc_client.encode, workloads))
    with grpc_client.connect(server) as service, ThreadPoolExecutor(clients) as threads:

        def ask(request: Any) -> tuple[Any, float]:
            sent = time.perf_counter()
            response = service.ModelInfer(request, timeout=TIMEOUT_SECONDS)
            return response, time.perf_counter() - sent

        began = time.perf_counter()
        responses, latencies = zip(*threads.map(ask, requests), strict=True)
        seconds = time.perf_counter() - began
    p50, p99 = np.percentile(latencies, [50, 99]).tolist()
    run = Run(len(requests), len(requests) / seconds, p50, p99)
    return run, list(map(grpc_client.decode, responses))


def offer(
    server: Server, workload: Workload, rate: float, deadline: float, seconds: float
) -> list[float]:
    """Sends requests at random moments, answered or not. Returns when each timely answer came."""
    request, dice = grpc_client.encode(workload), random.Random(0)
    moments = itertools.accumulate(dice.expovariate(rate) for _ in itertools.count())
    answered: list[float] = []
    with grpc_client.connect(server) as service:

        def note(call: Any) -> None:
            if call.code() == grpc.StatusCode.OK:
                answered.append(time.perf_counter() - began)

        began, calls = time.perf_counter(), []
        for moment in itertools.takewhile(lambda each: each < seconds, moments):
            time.sleep(max(began + moment - time.perf_counter(), 0))
            calls.append(service.ModelInfer.future(request, timeout=deadline))
            calls[-1].add_done_callback(note)
        for call in calls:
            if call.code() not in (grpc.StatusCode.OK, grpc.StatusCode.DEADLINE_EXCEEDED):
                call.result()  # which raises
    return answered
