"""The kinds of measurement. A probe readies one server, and then gives a sample per round."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Protocol

from bench.drivers import Driver, Run
from bench.errors import CaseFailed
from bench.figures import Sample
from bench.http_client import HttpClient
from bench.layouts import Layout, alone
from bench.repository import Model
from bench.servers import TIMEOUT_SECONDS, Server, process_cpu_seconds, serve
from bench.workload import Workload, compare

WARM_UP_SECONDS = 0.5
START_SECONDS = 1.2  # a rough guess, for the estimate of a run's length
# stubd keeps the process that it forks stubs from for 3 s. Most real crashes come later than that.
TEMPLATE_SECONDS = 3.2
Measure = Callable[[], Sample]


class Probe(Protocol):
    def prepare(self, server_name: str, seconds: float) -> AbstractContextManager[Measure]:
        """Checks the server's answers. It takes no CPU, except within the yielded function."""

    def duration(self, server_name: str, rounds: int, seconds: float) -> float:
        """Roughly how many seconds all of that takes."""


def in_turn(server: Server, measure: Measure) -> Measure:
    server.pause()
    return server.turn()(measure)


def start_seconds(server_name: str, models: tuple[Model, ...]) -> float:
    return START_SECONDS + (0.5 * len(models) if server_name == "triton" else 0)


def check_identities(server: Server, models: tuple[Model, ...]) -> None:
    with server.blamed():
        for model in models:
            workload = Workload(model.name)
            compare(HttpClient().ask(server, workload), workload.expect(workload.inputs()))


@dataclass(frozen=True)
class Load:
    workload: Workload
    driver: Driver
    concurrency: int = 1
    layout: Layout = alone  # of stubd's turn; Triton always runs alone in its own

    @contextmanager
    def prepare(self, server_name: str, seconds: float) -> Iterator[Measure]:
        workload = self.workload
        self.driver.require()
        callees = (Model(name, "", workload.callees_config) for name in workload.calls)
        models = [Model(workload.model, "", workload.extra_config), *callees]
        layout = self.layout if server_name == "stubd" else alone
        with layout(server_name, models, self.driver.client_shm) as server:
            with server.blamed():
                compare(self.driver.ask(server, workload), workload.expect(workload.inputs()))
            yield self.warmed_up(server, seconds)

    def warmed_up(self, server: Server, seconds: float) -> Measure:
        with server.blamed():
            run = self.driver.run(server, self.workload, self.concurrency, WARM_UP_SECONDS)
            self._settled_counts(server, run)
        return in_turn(server, lambda: self._measure(server, seconds))

    def duration(self, server_name: str, rounds: int, seconds: float) -> float:
        return START_SECONDS + WARM_UP_SECONDS + rounds * (seconds + 0.2)

    def _measure(self, server: Server, seconds: float) -> Sample:
        # A client sends a few requests outside the time that it reports on, so CPU is divided by
        # the server's own count, taken at the same two moments.
        succeeded_before, failed_before = server.request_counts(self.workload.model)
        cpu_before, client_cpu_before = server.cpu_seconds(), own_cpu_seconds()
        first_cpu_before = process_cpu_seconds(first := server.processes()[0])
        run = self.driver.run(server, self.workload, self.concurrency, seconds)
        first_cpu = process_cpu_seconds(first) - first_cpu_before
        client_cpu = own_cpu_seconds() - client_cpu_before
        succeeded, failed = self._settled_counts(server, run)
        cpu = server.cpu_seconds() - cpu_before
        succeeded, failed = succeeded - succeeded_before, failed - failed_before
        if failed > run.abandoned:
            raise CaseFailed(f"its statistics show {failed} failed requests")
        if succeeded < run.requests:
            raise CaseFailed(f"it counted {succeeded} requests, but the client saw {run.requests}")
        return run.sample() | {
            "cpu": cpu / succeeded,
            "first_cpu": first_cpu / succeeded,
            "client_cpu": client_cpu / succeeded,
            "requests": succeeded,
        }

    def _settled_counts(self, server: Server, run: Run) -> tuple[int, int]:
        """The server's counts, once the requests that the client abandoned have ended too.

        A Triton that is frozen in the middle of a request may stall in its next turn.
        """
        previous = None
        while (counts := server.request_counts(self.workload.model)) != previous:
            previous = counts
            time.sleep(0.03 + run.p50)
        return counts


def own_cpu_seconds() -> float:
    return sum(os.times()[:4])


@dataclass(frozen=True)
class Start:
    """The time from launch until every model is ready."""

    identities: tuple[Model, ...]

    @contextmanager
    def prepare(self, server_name: str, seconds: float) -> Iterator[Measure]:
        def measure() -> Sample:
            with serve(server_name, self.identities) as server:
                check_identities(server, self.identities)
                return {"time": server.seconds_to_ready}

        with serve(server_name, self.identities[:1]):
            pass  # fills the page cache
        yield measure

    def duration(self, server_name: str, rounds: int, seconds: float) -> float:
        return START_SECONDS + rounds * start_seconds(server_name, self.identities)


@dataclass(frozen=True)
class AtRest:
    """What a server costs once each model has answered one request."""

    identities: tuple[Model, ...]
    read: Callable[[Server, float], Sample]

    @contextmanager
    def prepare(self, server_name: str, seconds: float) -> Iterator[Measure]:
        with serve(server_name, self.identities) as server:
            check_identities(server, self.identities)

            def measure() -> Sample:
                server.wait_until_quiet()
                return self.read(server, seconds)

            yield in_turn(server, measure)

    def duration(self, server_name: str, rounds: int, seconds: float) -> float:
        return start_seconds(server_name, self.identities) + rounds * seconds


def memory(server: Server, seconds: float) -> Sample:
    return {"memory": server.pss_bytes()}


def idle_cpu(server: Server, seconds: float) -> Sample:
    return {"idle_cpu": server.cores_used(seconds)}


@dataclass(frozen=True)
class Recovery:
    """The time from SIGKILL of a model's stub until the model answers again."""

    extra_config: str = ""

    @contextmanager
    def prepare(self, server_name: str, seconds: float) -> Iterator[Measure]:
        with serve(server_name, [Model("pid", extra_config=self.extra_config)]) as server:
            yield in_turn(server, lambda: self._measure(server))

    def duration(self, server_name: str, rounds: int, seconds: float) -> float:
        return START_SECONDS + rounds * (TEMPLATE_SECONDS + 0.5)

    def _measure(self, server: Server) -> Sample:
        time.sleep(TEMPLATE_SECONDS)
        server.wait_until_quiet()
        pid = self._ask_pid(server)
        stub = next((child for child in server.processes()[1:] if child.pid == pid), None)
        if stub is None:
            raise CaseFailed(f"the model reported pid {pid}, which is no child of the server")
        start = time.perf_counter()
        stub.kill()
        while time.perf_counter() - start < TIMEOUT_SECONDS:
            with suppress(CaseFailed):  # a request that reached the dying stub dies with it
                if self._ask_pid(server) != pid:
                    return {"time": time.perf_counter() - start}
            time.sleep(0.001)
        raise CaseFailed(f"the model did not answer within {TIMEOUT_SECONDS} s of the kill")

    def _ask_pid(self, server: Server) -> int:
        return int(HttpClient().ask(server, Workload("pid"))[0]["OUTPUT"][0])
