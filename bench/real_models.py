"""The examples' real models: on each server and called directly, always in the same Python."""

import os
import pickle
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import json_format, text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from bench import tools
from bench.drivers import run_of
from bench.drivers.light_grpc import LightGrpc
from bench.errors import CaseFailed
from bench.probes import WARM_UP_SECONDS, Load, Measure
from bench.servers import Server, scratch_folder, serve
from bench.workload import Tensors, Workload, compare

ROOT = tools.BENCH.parent
WORKERS = tools.BENCH / "workers"
VENV = tools.PEERS / "torch"
LOAD_SECONDS = 12  # a rough guess, for the estimate of a run's length


@dataclass(frozen=True)
class Example:
    folder: str
    model: str
    steps: tuple[str, ...]  # the Python models, in the order in which they run
    input_name: str
    content: Callable[[], bytes]
    output_name: str

    def workload(self) -> Workload:
        given = {self.input_name: np.array([[self.content()]], object)}
        return Workload(self.model, output_name=self.output_name, given=given)

    def copy_to(self, repository: Path, extra_config: str = "") -> None:
        """Adds what Triton needs and stubd does not."""
        shutil.copytree(
            ROOT / "examples" / self.folder,
            repository,
            ignore=shutil.ignore_patterns("__pycache__"),
            dirs_exist_ok=True,
        )
        (repository / self.model / "1").mkdir(exist_ok=True)
        for step in self.steps:
            with open(repository / step / "1" / "model.py", "a") as code:
                code.write((WORKERS / "portable_batching.py").read_text())
            path = repository / step / "config.pbtxt"
            config = text_format.Parse(path.read_text() + extra_config, ModelConfig())
            config.backend = "python"
            path.write_text(text_format.MessageToString(config))


def photograph() -> bytes:
    """A photograph that scikit-learn ships, of 640 by 427 pixels."""
    return next(VENV.glob("lib/*/site-packages/sklearn/datasets/images/china.jpg")).read_bytes()


SENTENCE = b"The quick brown fox jumps over the lazy dog."
MINILM = Example("embeddings", "minilm", ("minilm",), "TEXT", lambda: SENTENCE, "EMBEDDING")
IMAGE_STEPS = ("preprocess", "resnet18", "labels")
IMAGE_PIPELINE = Example(
    "image_pipeline", "classify", IMAGE_STEPS, "JPEG", photograph, "PROBABILITIES"
)


def serve_example(
    example: Example, server_name: str, edit: Callable[[Path], None] = lambda repository: None
) -> AbstractContextManager[Server]:
    """Both servers run the models in the same Python. `edit` may change the example's copy."""
    tools.peer("torch")
    command, config = [], ""
    if server_name == "triton":
        # Completing a config would import torch once more for each model.
        command = [tools.peer("tritonserver-torch"), "--disable-auto-complete-config"]
    else:
        config = f'parameters {{ key: "EXECUTION_ENV_PATH" value {{ string_value: "{VENV}" }} }}'

    def add_models(repository: Path) -> None:
        example.copy_to(repository, config)
        edit(repository)

    return serve(server_name, [], add_models=add_models, command=command)


@dataclass(frozen=True)
class RealModel:
    """One request at a time. No answer is known beforehand, so all must agree with the first."""

    example: Example
    _answers: list[list[Tensors]] = field(default_factory=list)

    @contextmanager
    def prepare(self, server_name: str, seconds: float) -> Iterator[Measure]:
        tools.peer("torch")
        ready = self._direct if server_name == "direct" else partial(self._served, server_name)
        with ready(self.example.workload(), seconds) as measure:
            yield measure

    def duration(self, server_name: str, rounds: int, seconds: float) -> float:
        return LOAD_SECONDS + rounds * seconds

    def _check(self, responses: list[Tensors]) -> None:
        self._answers.append(responses)
        compare(responses, self._answers[0], tolerance=1e-5)

    @contextmanager
    def _served(self, name: str, workload: Workload, seconds: float) -> Iterator[Measure]:
        load = Load(workload, LightGrpc())
        with serve_example(self.example, name) as server:
            with server.blamed():
                self._check(load.driver.ask(server, workload))
            yield load.warmed_up(server, seconds)

    @contextmanager
    def _direct(self, workload: Workload, seconds: float) -> Iterator[Measure]:
        with scratch_folder() as folder, _direct_caller() as ask:
            self.example.copy_to(folder)
            steps = [_step(folder / name) for name in self.example.steps]
            outputs = ask((steps, {name: x.tolist() for name, x in workload.inputs().items()}))
            self._check([{workload.output_name: np.float32(outputs[workload.output_name])}])
            ask(WARM_UP_SECONDS)
            yield lambda: run_of(ask(seconds)).sample()


def _step(folder: Path) -> tuple[str, dict[str, str]]:
    """The path of a model's code, and the argument of its `initialize`."""
    config = text_format.Parse((folder / "config.pbtxt").read_text(), ModelConfig())
    as_json = json_format.MessageToJson(config, preserving_proto_field_name=True)
    return str(folder / "1" / "model.py"), {"model_config": as_json, "model_instance_kind": "CPU"}


@contextmanager
def _direct_caller() -> Iterator[Callable[[object], Any]]:
    path = os.pathsep.join(str(ROOT / part) for part in ("stub", "shm"))
    with subprocess.Popen(
        [tools.peer("torch"), str(WORKERS / "direct.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""},
    ) as process:

        def ask(message: object) -> Any:
            assert process.stdin and process.stdout
            try:
                os.write(process.stdin.fileno(), pickle.dumps(message))
                return pickle.load(process.stdout)
            except (EOFError, BrokenPipeError) as error:
                raise CaseFailed(f"the direct call exited with {process.wait()}") from error

        try:
            yield ask
        finally:
            process.kill()
