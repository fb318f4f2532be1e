"""Drives HTTP with wrk, where perf_analyzer 2.60 cannot.

That garbles JSON and strings, and spends longer on a 16 MB body than a server does.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from bench import tools
from bench.drivers import Run, run_tool
from bench.errors import CaseFailed
from bench.http_client import HEADER_LENGTH, HttpClient, infer_path
from bench.servers import HOST, Server
from bench.traffic import varied
from bench.workload import Tensors, Workload

# Varied requests come round again after this many: ten times what any cache of stubd holds.
VARIED_REQUESTS, VARIED_BYTES = 12_000, 200 << 20


@dataclass(frozen=True)
class Wrk:
    client: HttpClient
    varies: bool = False  # see traffic.py
    threads: int = 1
    client_shm = False

    def require(self) -> None:
        tools.wrk()

    def ask(self, server: Server, workload: Workload) -> list[Tensors]:
        return self.client.ask(server, workload)

    def run(self, server: Server, workload: Workload, concurrency: int, seconds: float) -> Run:
        threads, script, headers = min(self.threads, concurrency), "wrk.lua", {}
        if workload.sequence_length:
            threads, script, body = concurrency, "wrk_sequences.lua", server.folder / "steps"
            self._write_sequences(body, workload, concurrency)
        elif self.varies:
            script, body = "wrk_varied.lua", server.folder / "requests"
            if not body.exists():
                self._write_varied(body, workload)
        else:
            content, headers = self.client.encode(workload, {})
            body = server.folder / "body"
            body.write_bytes(content)
        command = [
            tools.wrk(),
            f"--threads={threads}",
            f"--connections={concurrency}",
            f"--duration={math.ceil(seconds)}s",  # it takes no fractions
            "--timeout=10s",
            *(f"--header={name}: {value}" for name, value in headers.items()),
            f"--script={Path(__file__).with_name(script)}",
            f"http://{HOST}:{server.http_port}{infer_path(workload)}",
            *("--", str(body)),
        ]
        return parse(run_tool(command, seconds), concurrency)

    def _write_varied(self, path: Path, workload: Workload) -> None:
        with path.open("wb") as file:
            for each in varied(workload, VARIED_REQUESTS):
                content, headers = self.client.encode(each.workload, {}, each.id)
                fields = {
                    "Host": HOST,
                    "User-Agent": "gateway/1.0",
                    "X-Request-Id": each.id,
                    "traceparent": each.traceparent,
                    "X-Envoy-Expected-Rq-Timeout-Ms": each.deadline_ms,
                    **headers,
                    "Content-Length": len(content),
                }
                lines = [f"{name}: {value}\r\n" for name, value in fields.items()]
                head = f"POST {infer_path(workload)} HTTP/1.1\r\n{''.join(lines)}\r\n".encode()
                file.write(b"%d\n" % (len(head) + len(content)) + head + content)
                if file.tell() > VARIED_BYTES:
                    break

    def _write_sequences(self, folder: Path, workload: Workload, count: int) -> None:
        folder.mkdir(exist_ok=True)
        for number in range(1, count + 1):
            for step, parameters in enumerate(workload.parameters()):
                content, headers = self.client.encode(
                    workload, parameters | {"sequence_id": number}
                )
                (folder / f"{number}-{step}").write_bytes(
                    f"{headers[HEADER_LENGTH]}\n".encode() + content
                )


def parse(output: str, concurrency: int) -> Run:
    summary = json.loads(output.splitlines()[-1])
    if summary["errors"] or not summary["requests"]:
        raise CaseFailed(f"wrk saw failed requests, or no answer:\n{output}")
    return Run(
        requests=summary["requests"],
        throughput=summary["requests"] / summary["duration_us"] * 1e6,
        p50=summary["p50_us"] / 1e6,
        p99=summary["p99_us"] / 1e6,
        abandoned=concurrency,
    )
