"""Measure a server at a usual size and at ten times that, each time a new one.

It needs about 12 GB of memory, 6,000 descriptors and leave to make a mount namespace.
"""

import argparse
import json
import resource
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from chaos.clients import GrpcClient, HttpClient, Question, StreamClient
from chaos.meter import metered
from chaos.server import Server, start

Figures = dict[str, object]

_ECHO = """
import pathlib, time
import triton_python_backend_utils as pb_utils

HOLD = pathlib.Path(__file__).parents[2] / "hold"

class TritonPythonModel:
    def execute(self, requests):
        while requests[0].request_id() == "held" and HOLD.exists():
            time.sleep(0.01)
        return [
            pb_utils.InferenceResponse(each.inputs() if each.request_id() != "drop" else [])
            for each in requests
        ]
"""
_SMALL = Question("echo", "1", bytes(16))
_INFER = "/v2/models/echo/infer"


@contextmanager
def _server(
    *flags: str, instances: int = 1, wrapper: Sequence[str] = (), code: str = ""
) -> Iterator[Server]:
    """With a model that is not loaded yet. Its files are kept if anything goes wrong."""
    folder = Path(tempfile.mkdtemp(prefix="stubd-scale-"))
    model = folder / "models" / "echo"
    (model / "1").mkdir(parents=True)
    (model / "1" / "model.py").write_text(code + _ECHO)
    (model / "config.pbtxt").write_text(f"instance_group {{ count: {instances} kind: KIND_CPU }}")
    with start(folder, *flags, wrapper=wrapper) as server:
        yield server
    shutil.rmtree(folder)


@contextmanager
def _serving(*flags: str) -> Iterator[tuple[Server, HttpClient]]:
    with _server(*flags) as server, closing(HttpClient(server.http_port)) as client:
        assert not client.reload("echo")
        yield server, client


def instances(count: int, wrapper: Sequence[str] = (), code: str = "") -> Figures:
    with (
        _server(instances=count, wrapper=wrapper, code=code) as server,
        closing(HttpClient(server.http_port)) as client,
    ):
        with metered(server) as figures:
            error = client.reload("echo")
        if error:
            return {"refused": json.loads(error)["error"]}
        assert client.ask(_SMALL).answers == [_SMALL.data]
        stubs = [stub for _, stub in server.stubs()]
        assert len(stubs) == count
        return figures | {
            "stubs' PSS, MB": sum(each.memory_full_info().pss for each in stubs) >> 20
        }


def connections(count: int) -> Figures:
    with _serving() as (server, _), ExitStack() as stack, metered(server) as figures:
        for _ in range(count):
            client = stack.enter_context(closing(HttpClient(server.http_port)))
            assert client.ask(_SMALL).answers == [_SMALL.data]
    return figures


def queued(count: int) -> Figures:
    with (
        _serving(f"--max-queued-requests={count}") as (server, client),
        closing(StreamClient(server.grpc_port)) as stream,
        metered(server) as figures,
    ):
        (server.models / "hold").touch()
        errors = stream.ask_many(Question("echo", "held", _SMALL.data), count + 1)  # one runs
        server.wait_until_queued(count)
        began = time.monotonic()
        status, _ = client.call("POST", _INFER, b'{"inputs": []}')
        figures["refusal"] = f"{status} in {(time.monotonic() - began) * 1000:.0f} ms"
        (server.models / "hold").unlink()
        assert list(errors) == [""] * (count + 1)
    return figures


def tensor(kind: type[HttpClient | GrpcClient], megabytes: int) -> Figures:
    question = Question("echo", "1", bytes(range(250)) * (4000 * megabytes))
    with _serving() as (server, _):
        port = server.http_port if kind is HttpClient else server.grpc_port
        with closing(kind(port)) as client, metered(server) as figures:
            reply = client.ask(question)
    is_right = reply.answers == [question.data]
    assert is_right, reply.error
    return figures


def computing(count: int) -> Figures:
    return instances(count, code="sum(range(10_000_000))  # a tenth of a second, as imports take\n")


def json_both_ways(megabytes: int) -> Figures:
    count = megabytes * 100_000
    data = b"[" + b"123456789," * (count - 1) + b"123456789]"
    body = b'{"inputs":[{"name":"IN","datatype":"INT32","shape":[%d],"data":%b}]}' % (count, data)
    with _serving() as (server, client), metered(server) as figures:
        _, answer = client.call("POST", _INFER, body)
    is_right = answer.endswith(data + b"}]}")
    assert is_right, answer[:200]
    return figures


def strings(millions: int) -> Figures:
    count = millions * 1_000_000
    data = b"\4\0\0\0word" * count
    entry = {"name": "IN", "datatype": "BYTES", "shape": [count]}
    entry["parameters"] = {"binary_data_size": len(data)}
    text = json.dumps({"id": "drop", "inputs": [entry]}).encode()
    with _serving() as (server, client), metered(server) as figures:
        status, answer = client.call("POST", _INFER, text + data, len(text))
    assert status == 200, answer
    return figures


def _with_small_shm(megabytes: int, count: int) -> Figures:
    script = f'mount -t tmpfs -o size={megabytes}m shm /dev/shm && exec "$@"'
    return instances(count, ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"])


def _with_few_descriptors(count: int) -> Figures:
    return instances(count, ["prlimit", "--nofile=256"])


# Each with its usual size.
CASES: dict[str, tuple[Callable[[int], Figures], int]] = {
    "instances": (instances, 20),
    "instances-that-compute": (computing, 20),
    "connections": (connections, 500),
    "queued-requests": (queued, 10_000),
    "http-tensor-mb": (partial(tensor, HttpClient), 150),
    "grpc-tensor-mb": (partial(tensor, GrpcClient), 150),
    "json-mb": (json_both_ways, 20),
    "million-strings": (strings, 2),
    "instances-in-64-mb-shm": (partial(_with_small_shm, 64), 20),
    "instances-in-2-mb-shm": (partial(_with_small_shm, 2), 2),
    "instances-with-256-descriptors": (_with_few_descriptors, 10),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m chaos.scale", description=__doc__)
    parser.add_argument("--only", action="append", choices=CASES, help="default: every case")
    names = parser.parse_args().only or CASES
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for name in names:
        case, usual = CASES[name]
        for size in usual, 10 * usual:
            figures = "; ".join(f"{key}: {value}" for key, value in case(size).items())
            print(f"{name} {size:,}\n    {figures}", flush=True)


if __name__ == "__main__":
    main()
