"""What shared weights, --preload, on-demand loading and scaling save, and what they cost."""

import shutil
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from bench import tools
from bench.errors import CaseFailed
from bench.figures import Sample
from bench.http_client import HttpClient
from bench.probes import START_SECONDS, Measure, Recovery, in_turn
from bench.real_models import VENV
from bench.repository import Model, build_repository
from bench.servers import TIMEOUT_SECONDS, Server, serve
from bench.workload import Workload, compare

TORCH_SECONDS = 2  # a rough guess at one import, for the estimate of a run's length
ON_DEMAND = "--model-control-mode=on-demand", "--preload=torch"
EXPLICIT = "--model-control-mode=explicit"
EVERY_WEIGHT = Workload("heavy", (4096,))


def parameter(key: str, value: object) -> str:
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n'


SHARED = parameter("SHARE_WEIGHTS", "true")


def with_torch(
    name: str, models: Sequence[Model], flags: Sequence[str] = ()
) -> AbstractContextManager[Server]:
    """A server whose models run in the peers' Python with torch. They need not have loaded."""
    tools.peer("torch")
    command = []
    if name == "triton":  # completing a config would import torch once more for each model
        command = [tools.peer("tritonserver-torch"), "--disable-auto-complete-config"]
    else:
        environment = parameter("EXECUTION_ENV_PATH", VENV)
        models = [replace(each, extra_config=each.extra_config + environment) for each in models]

    def add_models(folder: Path) -> None:
        folder.rmdir()
        build_repository(folder, models)

    return serve(name, [], flags=flags, add_models=add_models, command=command)


def ask_pid(server: Server, workload: Workload) -> int:
    return int(HttpClient().ask(server, workload)[0]["OUTPUT"][0])


def ask_until_pids(server: Server, workload: Workload, pids: int, clients: int) -> None:
    """Keeps that many clients asking until that many different stubs have answered."""
    seen: set[int] = set()
    deadline = time.perf_counter() + TIMEOUT_SECONDS

    def ask(_: int) -> None:
        while len(seen) < pids:
            seen.add(ask_pid(server, workload))
            if time.perf_counter() > deadline:
                raise CaseFailed(f"only {len(seen)} of {pids} instances answered")

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(ask, range(clients)))


@dataclass(frozen=True)
class SharedWeights:
    """The memory of several instances, over that of one instance with nothing set."""

    instances: int

    @contextmanager
    def prepare(self, server_name: str, seconds: float) -> Iterator[Measure]:
        one = self._memory(server_name, 1, "")
        several = self._memory(server_name, self.instances, SHARED * (server_name == "stubd"))
        yield lambda: {"growth": several / one, "memory": several}  # rounds would all be the same

    def duration(self, server_name: str, rounds: int, seconds: float) -> float:
        return 2 * START_SECONDS + TORCH_SECONDS * (1 + self.instances)

    def _memory(self, server_name: str, instances: int, config: str) -> int:
        config += f"instance_group {{ count: {instances} kind: KIND_CPU }}\n"
        with with_torch(server_name, [Model("heavy", "", config)]) as server, server.blamed():
            ask_until_pids(server, EVERY_WEIGHT, instances, instances)
            return server.pss_bytes()


@dataclass(frozen=True)
class SharedRecovery(Recovery):
    """As `Recovery`, for the only instance of a model with 1 GiB of shared weights."""

    @contextmanager
    def prepare(self, server_name: str, seconds: float) -> Iterator[Measure]:
        with with_torch(server_name, [Model("pid", "heavy", SHARED)]) as server:
            yield in_turn(server, lambda: self._measure(server))


def small_models(number: int) -> list[Model]:
    return [Model(f"small_{index}", "small_torch") for index in range(number)]


def check_small(server: Server, model: Model) -> None:
    workload = Workload(model.name, (1024,))
    compare(HttpClient().ask(server, workload), workload.expect(workload.inputs()))


@dataclass(frozen=True)
class ManyModels:
    """The memory of a server once each of its small torch models has answered. All stay loaded."""

    models: int

    @contextmanager
    def prepare(self, server_name: str, seconds: float) -> Iterator[Measure]:
        models = small_models(self.models)
        flags = ON_DEMAND if server_name == "stubd" else ()
        with with_torch(server_name, models, flags) as server, server.blamed():
            for model in models:
                check_small(server, model)
            memory = server.pss_bytes()
        yield lambda: {"memory": memory}  # rounds would all be the same

    def duration(self, server_name: str, rounds: int, seconds: float) -> float:
        return START_SECONDS + TORCH_SECONDS * (self.models if server_name == "triton" else 3)


@dataclass(frozen=True)
class ColdRequest:
    """The first request to a torch model, less its `initialize`. Triton gets a load call first."""

    @contextmanager
    def prepare(self, server_name: str, seconds: float) -> Iterator[Measure]:
        flags = ON_DEMAND if server_name == "stubd" else [EXPLICIT]
        with with_torch(server_name, small_models(1), flags) as server:
            folder, numbers = server.folder / "models", count()

            def measure() -> Sample:
                model = Model(f"cold_{next(numbers)}")
                shutil.copytree(folder / "small_0", folder / model.name)
                server.wait_until_quiet()
                began = time.perf_counter()
                if server_name == "triton":
                    server.request("POST", f"/v2/repository/models/{model.name}/load")
                check_small(server, model)
                took = time.perf_counter() - began
                asking = Workload(model.name, (1024,), output_name="INITIALIZE")
                return {"time": took - float(HttpClient().ask(server, asking)[0]["INITIALIZE"][0])}

            with server.blamed():
                measure()  # which starts this environment's template, and fills the page cache
            yield in_turn(server, measure)

    def duration(self, server_name: str, rounds: int, seconds: float) -> float:
        return START_SECONDS + TORCH_SECONDS * (1 + rounds if server_name == "triton" else 2)


@dataclass(frozen=True)
class ScaleUp:
    """The time from the start of a queue at one instance until the most instances have answered."""

    most: int

    @contextmanager
    def prepare(self, server_name: str, seconds: float) -> Iterator[Measure]:
        def measure() -> Sample:
            model = Model("sleepy", "", parameter("MAX_INSTANCES", self.most))
            with serve(server_name, [model]) as server, server.blamed():
                began = time.perf_counter()
                ask_until_pids(server, Workload("sleepy"), self.most, 2 * self.most)
                return {"time": time.perf_counter() - began}

        yield measure

    def duration(self, server_name: str, rounds: int, seconds: float) -> float:
        return rounds * (START_SECONDS + self.most)
