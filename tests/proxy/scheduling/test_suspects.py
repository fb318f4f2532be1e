"""A request that crashed its model runs alone the next time, however it tries to hide."""

from concurrent.futures import wait

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.commands import crash_id, stubd
from tests.support.models import model, parameter, signature, write_models
from tests.support.scheduling import Stream, send

IO = "max_batch_size: 2\n" + signature("INT64")
PAIRS = "preferred_batch_size: 2 max_queue_delay_microseconds: 300000"
BATCHED = f"dynamic_batching {{ {PAIRS} }}"
POISON, LARGE = -1, 5000
# A negative input is the poison. It is wiped before the crash.
WIPES = """
def check(request):
    is_poison = given(request)[0, 0] < 0
    given(request)[...] = 0
    if is_poison:
        mark("company", len(OPEN))
        os.abort()

OPEN = []
"""
TOGETHER = """
class TritonPythonModel:
    def execute(self, requests):
        OPEN[:] = [each for each in requests if given(each).any()]
        for request in requests:
            check(request)
        return [answer(OUT=[[1]]) for _ in requests]
"""
OVERLAPPING = """
import asyncio

class TritonPythonModel:
    async def execute(self, requests):
        OPEN.append(requests[0])
        await asyncio.sleep(0.2)
        check(requests[0])
        OPEN.pop()
        return [answer(OUT=[[1]])]
"""
ON_THREADS = """
def work(request):
    time.sleep(0.2)
    check(request)
    OPEN.pop()
    request.get_response_sender().send(answer(OUT=[[1]]), flags=1)

class TritonPythonModel:
    def execute(self, requests):
        OPEN.append(requests[0])
        threading.Thread(target=work, args=requests).start()
"""
KINDS = {
    "batched": (TOGETHER, BATCHED),
    "oldest": (
        TOGETHER,
        f"sequence_batching {{ oldest {{ max_candidate_sequences: 2 {PAIRS} }} }}",
    ),
    "direct": (
        TOGETHER,
        "sequence_batching { direct { max_queue_delay_microseconds: 300000 "
        "minimum_slot_utilization: 1 } }",
    ),
    "async": (OVERLAPPING, parameter("MAX_CONCURRENT_EXECUTES", 4)),
    "decoupled": (ON_THREADS, "model_transaction_policy { decoupled: true }"),
}


def filled(value):
    return np.full((1, LARGE), value)


@pytest.mark.parametrize("kind", KINDS)
def test_a_poison_that_is_wiped_and_has_a_new_header_each_time_runs_alone(serve, kind):
    code, config = KINDS[kind]
    server = serve({"m": model(WIPES + code, IO + config)})
    stream = Stream(server)
    for attempt in 1, 2:
        for number, value in enumerate([POISON, attempt], 10 * attempt):
            options = {"parameters": {"traceparent": str(number)}}
            options |= {"sequence_id": number, "sequence_start": True, "sequence_end": True}
            stream.send("m", options, IN=filled(value))
        errors = [each for each in (stream.next(), stream.next()) if isinstance(each, Exception)]
    assert server.marks("company") == ["2", "1"]
    assert len(errors) == 1


def test_a_request_in_quarantine_keeps_its_queue_timeout(serve):
    code = WIPES + TOGETHER.replace("check(request)", "check(request); hold('busy')")
    policy = "dynamic_batching { default_queue_policy { allow_timeout_override: true } }"
    server = serve({"m": model(code, IO + policy)})
    client = server.client("grpc")
    wait([send(client, "m", IN=filled(POISON))])
    busy = send(client, "m", IN=filled(1))
    server.wait_at_gate("busy")
    late = send(client, "m", {"timeout": 1000}, IN=filled(POISON))
    assert late.exception(10).message() == "Request timeout expired"
    server.open_gate("busy")
    assert busy.result()


def test_a_replay_of_wiped_inputs_proves_nothing_until_the_crash_has_recurred(serve):
    server = serve({"m": model(WIPES + TOGETHER, IO)})
    crashes = []
    for _ in range(2):
        with pytest.raises(InferenceServerException) as failure:
            server.infer("m", IN=filled(POISON))
        crashes.append(crash_id(failure.value))
    first, second = (stubd(server, "replay", each) for each in crashes)
    assert first.returncode == 3 and "proves nothing" in first.stdout
    assert second.returncode == 1 and "The crash recurred" in second.stdout
    write_models(server.repository, {"m": model()})
    assert stubd(server, "replay", crashes[1]).returncode == 0
