"""Mixed load: clients that each ask one model, one request after another, and judge the answers."""

from __future__ import annotations

import itertools
import threading
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from chaos.clients import GrpcClient, HttpClient, Question, StreamClient
from chaos.repository import stages_of
from chaos.server import Server

# In values: within a message, in the heap, and large enough to be read straight into the heap.
_SMALL, _MIXED = [16], [16, 16, 2_000, 20_000, 250_000]
LARGEST_BYTES = 4 * max(_MIXED)
_STREAM_RESPONSES = 3
_SEQUENCE_STEPS = 4
PAUSE_SECONDS = 0.002  # leaves a core for the stubs that are starting
_WAVE_SECONDS, _LULL_SECONDS = 4.5, 1.5  # the scaled model's load comes and goes
_next_number = itertools.count(1).__next__


class Traffic(NamedTuple):
    model: str
    client: type[HttpClient | GrpcClient]
    sizes: list[int]

    def connect(self, server: Server) -> HttpClient | GrpcClient:
        return self.client(server.http_port if self.client is HttpClient else server.grpc_port)


MIX = [
    Traffic(model, client, sizes)
    for model, sizes in [
        ("plain", _MIXED),
        ("spared", _SMALL),
        ("batched", _SMALL),
        ("batched", _SMALL),
        ("shared", _MIXED),
        ("scaled", _SMALL),
        ("scaled", _SMALL),
        ("caller", _MIXED),
        ("ensemble", _MIXED),
        ("sequence", _SMALL),
    ]
    for client in (HttpClient, GrpcClient)
] + [Traffic("stream", StreamClient, _SMALL), Traffic("stream", StreamClient, _MIXED)]


class Outcome(NamedTuple):
    model: str
    id: str
    is_right: bool = True  # all that came; a failed stream may have come only in part
    error: str = ""
    endings: int = 1
    has_history: bool = False  # it continues a sequence
    is_cut: bool = False


@contextmanager
def load(server: Server, seed: int, pause: float) -> Iterator[list[Outcome]]:
    """Runs while the block does. The list grows meanwhile, and is whole after it."""
    outcomes: list[Outcome] = []
    stop = threading.Event()

    def run(traffic: Traffic, random: np.random.Generator) -> None:
        with closing(traffic.connect(server)) as client:
            sequence = _next_number()
            while True:
                conversation = list(_converse(client, traffic, sequence, random))
                outcomes.extend(conversation)
                # A sequence that a shortage broke off holds its place until it is started again.
                if not conversation[-1].error or "SIGKILL" in conversation[-1].error:
                    sequence = _next_number()
                if stop.wait(max(pause, _rest_of_lull()) if traffic.model == "scaled" else pause):
                    return

    with ThreadPoolExecutor(len(MIX)) as pool:
        clients = list(zip(MIX, np.random.SeedSequence(seed).spawn(len(MIX)), strict=True))
        running = [pool.submit(run, each, np.random.default_rng(own)) for each, own in clients]
        try:
            yield outcomes
        finally:
            stop.set()
    for each in running:
        each.result()


def _rest_of_lull() -> float:
    return _LULL_SECONDS - time.monotonic() % _WAVE_SECONDS


def stray_question(model: str, size: int) -> Question:
    """A valid request whose answer nobody will read."""
    return Question(model, str(_next_number()), _sealed(np.zeros(size, np.uint32)))


def ask_for_copies(client: HttpClient | GrpcClient, model: str, copies: int) -> Outcome:
    """A request for its answer many times over: in one tensor, or as the responses of a stream."""
    values = np.arange(max(_MIXED), dtype=np.uint32)
    question = Question(model, str(_next_number()), _sealed(values), {"copies": copies})
    reply = client.ask(question)
    whole, expected = b"".join(reply.answers), _sealed(values + np.uint32(1))
    is_right = whole == expected * (len(reply.answers) if reply.error else copies)
    return Outcome(model, question.id, is_right, reply.error, reply.endings, is_cut=reply.is_cut)


def _converse(
    client: HttpClient | GrpcClient, traffic: Traffic, sequence: int, random: np.random.Generator
) -> Iterator[Outcome]:
    """One request, or one sequence up to its end or its first failure."""
    model = traffic.model
    for step in range(1, _SEQUENCE_STEPS + 1 if model == "sequence" else 2):
        values = random.integers(1 << 32, size=random.choice(traffic.sizes), dtype=np.uint32)
        parameters: dict[str, int | bool] = {}
        additions = [len(stages_of(model))]
        if model == "stream":
            additions = list(range(1, _STREAM_RESPONSES + 1))
        elif model == "sequence":
            additions = [step]
            parameters = {
                "sequence_id": sequence,
                "sequence_start": step == 1,
                "sequence_end": step == _SEQUENCE_STEPS,
            }
        question = Question(model, str(_next_number()), _sealed(values), parameters)
        reply = client.ask(question)
        expected = [_sealed(values + np.uint32(each)) for each in additions]
        is_right = reply.answers == (expected[: len(reply.answers)] if reply.error else expected)
        yield Outcome(
            model, question.id, is_right, reply.error, reply.endings, step > 1, reply.is_cut
        )
        if reply.error:
            return


def _sealed(values: NDArray[np.uint32]) -> bytes:
    data = values.tobytes()
    return np.uint32(zlib.crc32(data)).tobytes() + data
