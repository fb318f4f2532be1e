"""A request that crashed its model runs alone the next time, however it tries to hide."""

from concurrent.futures import wait

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support import faults
from tests.support.commands import crash_id, stubd
from tests.support.faults import STREAMS, TWO, ask, faulty, in_background, kill
from tests.support.models import model, parameter, signature, write_models
from tests.support.scheduling import Stream, send
from tests.support.waiting import wait_until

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
    # The first crash must find both requests open, however late the second one arrives.
    while not (SCRATCH / "company").exists() and (given(request)[0, 0] > 0 or len(OPEN) < 2):
        time.sleep(0.005)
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


RECURSES = """
class TritonPythonModel:
    async def execute(self, requests):
        depth = given(requests[0])
        if depth[0]:
            tensor = pb_utils.Tensor("IN", depth - 1)
            call = pb_utils.InferenceRequest(
                model_name="m", inputs=[tensor], requested_output_names=[]
            )
            response = await call.async_exec()
            if response.has_error():
                raise RuntimeError(response.error().message())
            if (SCRATCH / "crash").exists():
                (SCRATCH / "crash").unlink()
                os.abort()
        return [answer(OUT=depth)]
"""


def test_a_suspect_that_calls_its_own_model_does_not_hang_it(serve):
    config = signature("INT64") + parameter("MAX_CONCURRENT_EXECUTES", 8)
    server = serve({"m": model(RECURSES, config)}, "--exit-timeout-secs=1")
    assert server.infer("m", IN=[1])["OUT"] == 1
    (server.scratch / "crash").touch()
    with pytest.raises(InferenceServerException):
        server.infer("m", IN=[1])
    server.wait_for_log("ready again")
    assert server.infer("m", options={"client_timeout": 10}, IN=[1])["OUT"] == 1


def test_a_suspect_whose_call_is_a_suspect_too_does_not_hang(serve):
    server = serve({"m": faulty(TWO)}, "--exit-timeout-secs=1")
    script = "call:m:hold:inner"
    first = in_background(ask, server, "m", script)
    server.wait_at_gate("inner")
    stubs = server.stubs()
    for act in "suspend", "kill":
        for stub in stubs:
            getattr(stub, act)()
    assert first.exception(10)
    server.open_gate("inner")
    wait_until(lambda: server.log.count("ready again") == 2, "both replacements")
    assert ask(server, "m", script, client_timeout=10)


POISONED = """
class TritonPythonModel:
    def execute(self, requests):
        if any(given(request).any() for request in requests):
            os.abort()
        return [answer(OUT=[[0]]) for _ in requests]
"""


def test_a_poison_request_is_not_cleared_by_another_that_differs_in_its_middle(serve):
    config = "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 300000 }"
    server = serve({"m": model(POISONED, config + signature("INT64"))})
    client, innocent = server.client("grpc"), np.zeros((1, 10_000), np.int64)
    poison = innocent.copy()
    poison[0, 5000] = 1
    assert send(client, "m", IN=poison).exception(10)
    assert send(client, "m", IN=innocent).result(10)
    retry, mate = send(client, "m", IN=poison), send(client, "m", IN=innocent)
    assert retry.exception(10) and mate.exception(10) is None


def test_a_suspect_stream_does_not_keep_its_instance_until_it_ends(serve):
    server = serve({"m": faulty(STREAMS)}, "--exit-timeout-secs=1")
    with faults.Stream(server) as stream:
        first = stream.send("m", "thread,send,hold:g")
        server.wait_at_gate("g")
        kill(server.stubs()[0].pid)
        assert stream.error(first)
        server.wait_for_log("ready again")
        stream.send("m", "thread,send,hold:g")
        server.wait_at_gate("g", 2)
        assert stream.error(stream.send("m", "send")) == ""
        server.open_gate("g")
