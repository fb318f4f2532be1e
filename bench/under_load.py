"""What the server can do for a model that is busy computing: threads, batches and deadlines."""

import os
import random
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from bench.drivers.crowd import ask_all, offer
from bench.errors import CaseFailed
from bench.figures import Sample
from bench.probes import START_SECONDS, Measure, in_turn
from bench.real_models import LOAD_SECONDS, MINILM, serve_example
from bench.repository import Model
from bench.servers import Server, serve
from bench.workload import Tensors, Workload, compare

CORES = len(os.sched_getaffinity(0))
INSTANCES = 2  # in the MiniLM example


def paragraphs(count: int) -> list[bytes]:
    """Real prose of every length: paragraphs of the language reference that comes with Python."""
    pieces = (each for topic in sorted(topics) for each in topics[topic].split("\n\n"))
    prose = {" ".join(each.split()): None for each in pieces if each[:1].isalpha()}
    return [text.encode() for text in random.Random(0).choices(list(prose), k=count)]


def embed(texts: Sequence[bytes], model: str = MINILM.model) -> list[Workload]:
    workload = replace(MINILM.workload(), model=model)
    return [replace(workload, given={"TEXT": np.array([[text]], object)}) for text in texts]


def measured(
    server: Server, workloads: list[Workload], clients: int
) -> tuple[Sample, list[Tensors]]:
    cpu_before = server.cpu_seconds()
    run, answers = ask_all(server, workloads, clients)
    return run.sample() | {"cpu": (server.cpu_seconds() - cpu_before) / run.requests}, answers


@dataclass(frozen=True)
class VariedTexts:
    """The MiniLM example as it is. Every round of either server embeds the same texts."""

    clients: int
    count: int = 384
    _first_answers: list[Tensors] = field(default_factory=list)

    @contextmanager
    def prepare(self, server_name: str, seconds: float) -> Iterator[Measure]:
        workloads = embed(paragraphs(self.count))
        with serve_example(MINILM, server_name) as server:

            def measure() -> Sample:
                sample, answers = measured(server, workloads, self.clients)
                self._first_answers[:] = self._first_answers or answers
                compare(answers, self._first_answers, tolerance=1e-4)
                return sample

            with server.blamed():
                measure()  # a warm-up, in which stubd learns that the model pads
            yield in_turn(server, measure)

    def duration(self, server_name: str, rounds: int, seconds: float) -> float:
        return LOAD_SECONDS + (1 + rounds) * self.count / 60


@dataclass(frozen=True)
class UnsetThreads:
    """The MiniLM example less its call of `torch.set_num_threads`.

    stubd also serves copies that set each likely count, and `share` is of the best of those.
    """

    clients: int = 2 * INSTANCES
    count: int = 100

    @contextmanager
    def prepare(self, server_name: str, seconds: float) -> Iterator[Measure]:
        counts = {1, max(CORES // INSTANCES, 1), CORES} if server_name == "stubd" else set()
        by_hand = {f"threads_{count}": count for count in sorted(counts)}
        texts = [MINILM.content()] * self.count

        def edit(repository: Path) -> None:
            for name, count in by_hand.items():
                shutil.copytree(repository / MINILM.model, repository / name)
                _set_threads(repository / name, f"torch.set_num_threads({count})")
            _set_threads(repository / MINILM.model, "pass")

        with serve_example(MINILM, server_name, edit) as server:

            def measure() -> Sample:
                sample = measured(server, embed(texts), self.clients)[0]
                runs = [ask_all(server, embed(texts, name), self.clients)[0] for name in by_hand]
                best = max((run.throughput for run in runs), default=0)
                return sample | ({"share": sample["throughput"] / best} if best else {})

            with server.blamed():
                for name in MINILM.model, *by_hand:
                    ask_all(server, embed(texts[: 2 * self.clients], name), self.clients)
            yield in_turn(server, measure)

    def duration(self, server_name: str, rounds: int, seconds: float) -> float:
        return 2 * LOAD_SECONDS + rounds * 4


def _set_threads(model: Path, statement: str) -> None:
    path = model / "1" / "model.py"
    code, found = re.subn(r"torch\.set_num_threads\(.*", statement, path.read_text())
    if not found:
        raise CaseFailed(f"{path.name} of the example no longer sets its threads")
    path.write_text(code)


@dataclass(frozen=True)
class Overload:
    """Requests with a deadline come faster than the model can answer. Only timely answers count."""

    times_capacity: float
    deadline: float = 1.0

    @contextmanager
    def prepare(self, server_name: str, seconds: float) -> Iterator[Measure]:
        workload = Workload("steady")
        filling, counted = self._seconds(seconds)
        with serve(server_name, [Model(workload.model)]) as server:
            with server.blamed():
                run, answers = ask_all(server, [workload] * 20, clients=2)
                compare(answers[:1], workload.expect(workload.inputs()))
            capacity = 2 / run.p50  # unlike the throughput, this leaves out connecting
            rate = self.times_capacity * capacity

            def measure() -> Sample:
                answered = offer(server, workload, rate, self.deadline, filling + counted)
                timely = sum(filling <= each < filling + counted for each in answered) / counted
                time.sleep(0.1)  # for the request that the model has begun
                return {"throughput": timely, "share": timely / capacity}

            yield in_turn(server, measure)

    def duration(self, server_name: str, rounds: int, seconds: float) -> float:
        return START_SECONDS + rounds * (sum(self._seconds(seconds)) + self.deadline)

    def _seconds(self, asked: float) -> tuple[float, float]:
        """The time in which the queue fills, and the time after it in which answers count."""
        return 2 * self.deadline, max(asked, 3 * self.deadline)
