"""Drives one model while another gets a trickle of small requests, each of which starts polling."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection

from bench.drivers import Driver, Run
from bench.errors import CaseFailed
from bench.http_client import HttpClient, infer_path
from bench.servers import HOST, TIMEOUT_SECONDS, Server
from bench.workload import Tensors, Workload


@dataclass(frozen=True)
class Beside:
    driver: Driver
    trickle: Workload
    period_seconds: float
    client_shm = False

    def require(self) -> None:
        self.driver.require()

    def ask(self, server: Server, workload: Workload) -> list[Tensors]:
        return self.driver.ask(server, workload)

    def run(self, server: Server, workload: Workload, concurrency: int, seconds: float) -> Run:
        is_over = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            trickling = pool.submit(self._trickle, server, is_over)
            try:
                return self.driver.run(server, workload, concurrency, seconds)
            finally:
                is_over.set()
                trickling.result()

    def _trickle(self, server: Server, is_over: threading.Event) -> None:
        body, headers = HttpClient().encode(self.trickle, {})
        due = time.monotonic()
        with closing(HTTPConnection(HOST, server.http_port, TIMEOUT_SECONDS)) as connection:
            while not is_over.wait((due := due + self.period_seconds) - time.monotonic()):
                connection.request("POST", infer_path(self.trickle), body, headers)
                answer = connection.getresponse()
                content = answer.read()
                if answer.status != 200:
                    raise CaseFailed(f"a request of the trickle gave {content[:500]!r}")
