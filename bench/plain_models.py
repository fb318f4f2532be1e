"""Plain models over plain HTTP: against other servers, and against stubd's own tensor API."""

import base64
import json
import math
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench import tools
from bench.drivers import Run, run_tool
from bench.drivers.wrk import parse
from bench.figures import Sample
from bench.http_client import HEADER_LENGTH, decode
from bench.other_servers import MosecServer
from bench.probes import START_SECONDS, Measure, in_turn
from bench.real_models import ROOT, SENTENCE, VENV, WORKERS
from bench.repository import Model
from bench.servers import HOST, Server, scratch_folder, serve
from bench.workload import Tensors, compare

_WARM_UP_SECONDS = 1


@dataclass(frozen=True)
class Contender:
    """A server, what is posted to it, and how to find the numbers in its answer."""

    start: Callable[[], AbstractContextManager[Server]]
    path: str
    request: dict[str, Any]
    read: Callable[[Any, bytes], Any]  # takes the answer's headers and body


@dataclass(frozen=True)
class Posting:
    """wrk posts the same JSON over and over. All contenders must give the same numbers."""

    contenders: Mapping[str, Contender]
    concurrency: int
    _answers: list[Tensors] = field(default_factory=list)

    @contextmanager
    def prepare(self, server_name: str, seconds: float) -> Iterator[Measure]:
        tools.wrk()
        contender = self.contenders[server_name]
        body = json.dumps(contender.request).encode()
        with contender.start() as server:
            (server.folder / "body").write_bytes(body)
            with server.blamed():
                headers = {"Content-Type": "application/json"}
                numbers = contender.read(*server.request("POST", contender.path, body, headers))
                self._answers.append({"numbers": np.ravel(numbers).astype(float)})
                compare(self._answers[-1:], self._answers[:1], tolerance=1e-5)
                self._run(server, contender.path, _WARM_UP_SECONDS)
                server.wait_until_quiet()
            yield in_turn(server, lambda: self._measure(server, contender.path, seconds))

    def duration(self, server_name: str, rounds: int, seconds: float) -> float:
        return START_SECONDS + _WARM_UP_SECONDS + rounds * math.ceil(seconds)

    def _measure(self, server: Server, path: str, seconds: float) -> Sample:
        cpu_before = server.cpu_seconds()
        run = self._run(server, path, seconds)
        cpu = server.cpu_seconds() - cpu_before
        server.wait_until_quiet()  # or what wrk left under way would count in the next turn
        return run.sample() | {"cpu": cpu / run.requests, "requests": run.requests}

    def _run(self, server: Server, path: str, seconds: float) -> Run:
        command = [
            tools.wrk(),
            "--threads=1",
            f"--connections={self.concurrency}",
            f"--duration={math.ceil(seconds)}s",
            "--timeout=10s",
            "--header=Content-Type: application/json",
            f"--script={tools.BENCH / 'drivers' / 'wrk.lua'}",
            f"http://{HOST}:{server.http_port}{path}",
            *("--", str(server.folder / "body")),
        ]
        return parse(run_tool(command, seconds), self.concurrency)


class _LitServer(Server):
    def flags(self) -> list[str]:
        return [HOST, str(self.http_port)]

    def ready_paths(self, models: Sequence[Model]) -> list[str]:
        return ["/health"]


@contextmanager
def _serve_area(name: str, kind: type[Server]) -> Iterator[Server]:
    with scratch_folder() as folder:
        server = kind(name, [tools.peer(name), f"{WORKERS}/{name}_area.py"], folder)
        with server.running([]):
            yield server


def _stubd_with(model: str) -> AbstractContextManager[Server]:
    return serve("stubd", [Model(model)])


def _stubd_with_minilm() -> AbstractContextManager[Server]:
    def add_model(repository: Path) -> None:
        shutil.copytree(ROOT / "examples/plain/minilm", repository / "minilm")
        (repository / "minilm/config.pbtxt").write_text(
            f'parameters {{ key: "EXECUTION_ENV_PATH" value {{ string_value: "{VENV}" }} }}'
        )

    tools.peer("torch")
    return serve("stubd", [], add_models=add_model)


def _plain_json(headers: Any, body: bytes) -> Any:
    return json.loads(body)


def _only_tensor(headers: Any, body: bytes) -> Any:
    (tensor,) = decode(body, int(headers.get(HEADER_LENGTH, len(body)))).values()
    return tensor


def _base64_vectors(headers: Any, body: bytes) -> Any:
    texts = [each["embedding"] for each in json.loads(body)["data"]]
    return [np.frombuffer(base64.b64decode(text), np.float32) for text in texts]


def embeddings(model: str, concurrency: int, *, binary: bool) -> Posting:
    """OpenAI's client asks for base64. `binary` is how the tensor API's answer comes."""
    start = _stubd_with_minilm if model == "minilm" else partial(_stubd_with, model)
    texts = [SENTENCE.decode()[:length] for length in (20, 30, 40, 50)]
    tensor = {"name": "texts", "datatype": "BYTES", "shape": [len(texts), 1], "data": texts}
    as_openai = {"model": model, "input": texts, "encoding_format": "base64"}
    as_tensors = {"inputs": [tensor], "parameters": {"binary_data_output": binary}}
    contenders = {
        "stubd": Contender(start, "/v1/embeddings", as_openai, _base64_vectors),
        "tensors": Contender(start, f"/v2/models/{model}/infer", as_tensors, _only_tensor),
    }
    return Posting(contenders, concurrency)


_SIDES = {"width": 3.5, "height": 4.0}
_SIDES_AS_TENSORS = [
    {"name": name, "datatype": "FP64", "shape": [1], "data": [side]}
    for name, side in _SIDES.items()
]
SMALL_PREDICT = Posting(
    {
        "stubd": Contender(
            partial(_stubd_with, "area"), "/v2/models/area/predict", _SIDES, _plain_json
        ),
        "tensors": Contender(
            partial(_stubd_with, "area_classic"),
            "/v2/models/area_classic/infer",
            {"inputs": _SIDES_AS_TENSORS},
            _only_tensor,
        ),
        "mosec": Contender(
            partial(_serve_area, "mosec", MosecServer), "/predict", _SIDES, _plain_json
        ),
        "litserve": Contender(
            partial(_serve_area, "litserve", _LitServer), "/predict", _SIDES, _plain_json
        ),
    },
    concurrency=16,
)
