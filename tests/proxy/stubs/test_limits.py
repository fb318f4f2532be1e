"""Time limits, the health flag, and recycling."""

import os
import re
import signal

import pytest
from tritonclient.utils import InferenceServerException

from tests.support.faults import (
    STREAMS,
    TWO,
    Stream,
    ask,
    at_start,
    faulty,
    freeze,
    in_background,
    wait_for_end,
)
from tests.support.waiting import wait_until

SEQUENCES = "sequence_batching { max_sequence_idle_microseconds: 60000000 }\n"
EXPLICIT = "--model-control-mode=explicit"


@pytest.fixture(scope="module")
def server(serve_for_module):
    models = {
        "timed": faulty(EXECUTE_TIMEOUT_SECONDS=1),
        "timed_stream": faulty(STREAMS, EXECUTE_TIMEOUT_SECONDS=1),
        "pair": faulty(TWO),
        "counted": faulty(MAX_REQUESTS=10),
        "counted_stream": faulty(STREAMS, MAX_REQUESTS=2),
        "counted_sequences": faulty(SEQUENCES, MAX_REQUESTS=2),
        "exclusive": faulty(STREAMS, MAX_REQUESTS=1),
        "leaky": faulty(MAX_MEMORY_MB=120),
    }
    return serve_for_module(models)


@pytest.fixture(scope="module")
def impatient(serve_for_module):
    models = {"plain": faulty(), "bystander": faulty(), "stream": faulty(STREAMS)}
    return serve_for_module(models, "--backend-config=python,stub-timeout-seconds=2")


def stack_shows(server, function):
    return re.search(rf'model\.py", line \d+ in {function}\b', server.log)


@pytest.mark.parametrize(("script", "function"), [("hold:ever", "hold"), ("deadlock", "deadlock")])
def test_an_execute_past_its_limit_fails_alone_and_leaves_its_stack(server, script, function):
    with Stream(server) as stream:
        stuck, queued = stream.send("timed", script), stream.send("timed")
        stream.finish()
    assert "time limit of 1 s (EXECUTE_TIMEOUT_SECONDS)" in stream.error(stuck)
    assert not stream.error(queued)
    assert stack_shows(server, function)


def test_the_limit_covers_a_stream_that_falls_silent_after_execute(server):
    with Stream(server) as stream:
        request = stream.send("timed_stream", "thread,send,hold:ever")
        stream.finish()
    assert "EXECUTE_TIMEOUT_SECONDS" in stream.error(request)


def test_the_execute_flag_is_the_default_and_a_parameter_of_0_lifts_it(serve):
    models = {"limited": faulty(), "free": faulty(EXECUTE_TIMEOUT_SECONDS=0)}
    server = serve(models, "--execute-timeout-seconds=0.5")
    free = in_background(ask, server, "free", "hold:free")
    server.wait_at_gate("free")
    with pytest.raises(InferenceServerException, match=r"time limit of 0\.5 s"):
        ask(server, "limited", "deadlock")
    server.open_gate("free")
    assert free.result()


@pytest.mark.parametrize(
    ("parameters", "flags"),
    [({"INITIALIZE_TIMEOUT_SECONDS": 3}, []), ({}, ["--initialize-timeout-seconds=3"])],
)
def test_an_initialize_past_its_limit_fails_the_load_and_leaves_its_stack(serve, parameters, flags):
    server = serve({"slow": faulty(**parameters)}, *flags, wait=False, env={"AT_START": "deadlock"})
    assert server.process.wait(60) == 1
    assert "time limit of 3 s (INITIALIZE_TIMEOUT_SECONDS)" in server.log
    assert stack_shows(server, "deadlock")


def test_a_limit_that_is_no_number_is_refused_by_name(serve):
    bad = [("EXECUTE_TIMEOUT_SECONDS", "nan"), ("MAX_REQUESTS", "1.5"), ("SPARE_INSTANCES", "-1")]
    server = serve({key: faulty(**{key: value}) for key, value in bad}, EXPLICIT)
    for key, value in bad:
        with pytest.raises(InferenceServerException, match=f"parameter {key} .* not '{value}'"):
            server.client("grpc").load_model(key)


def test_a_long_execute_that_holds_the_gil_outlasts_the_grace_of_a_stopped_stub(impatient):
    server = impatient
    bystander = ask(server, "bystander")
    running = in_background(ask, server, "plain", "hold_gil:gil")
    [holder] = server.wait_at_gate("gil")
    freeze(bystander)
    server.wait_for_log(f"(pid {bystander}) was stopped by a signal for 2 s")
    assert ask(server, "bystander") != bystander
    assert server.is_ready("plain")
    os.close(os.open(server.scratch / "gil", os.O_WRONLY))
    assert running.result() == holder


def test_an_idle_stub_that_stops_answering_gets_no_work_and_is_replaced(impatient):
    server = impatient
    stuck = ask(server, "plain", "thread,hold:idle,deadlock")
    server.open_gate("idle")
    server.wait_at_gate("deadlock")
    assert ask(server, "plain", "ok:patient") != stuck
    assert f"(pid {stuck}) did not answer its health flag" in server.log
    assert server.marks("ran-plain").count("ok:patient") == 1
    assert stack_shows(server, "deadlock")


def test_an_abandoned_stream_does_not_excuse_a_deadlocked_stub(impatient):
    server = impatient
    with Stream(server) as stream:
        stream.send("stream", "thread,hold:abandoned,deadlock")
        [stuck] = server.wait_at_gate("abandoned")
        assert not stream.error(stream.send("stream"))
        server.open_gate("abandoned")
    server.wait_for_log(f"(pid {stuck}) did not answer its health flag")


def test_one_stopped_stub_of_two_holds_up_nothing_and_works_again_when_continued(server):
    stopped = ask(server, "pair")
    freeze(stopped)
    try:
        with Stream(server) as stream:
            requests = [stream.send("pair", f"ok:stopped{number}") for number in range(20)]
            stream.finish()
        assert not any(map(stream.error, requests))
        server.wait_for_log(f"(pid {stopped}) does not answer")
        assert server.is_ready("pair")
    finally:
        os.kill(stopped, signal.SIGCONT)
    wait_until(lambda: ask(server, "pair") == stopped, "the stub to work again")
    ran = [script for script in server.marks("ran-pair") if "stopped" in script]
    assert len(ran) == len(set(ran)) == 20


def test_max_requests_recycles_with_no_failed_request(server):
    with Stream(server) as stream:
        requests = [stream.send("counted", f"ok:{number}") for number in range(35)]
        stream.finish()
    assert not any(map(stream.error, requests))
    pids = [stream.pids(each)[0] for each in requests]
    assert max(map(pids.count, pids)) <= 10
    assert len(server.marks("ran-counted")) == 35
    wait_until(lambda: str(pids[0]) in server.marks("finalized-counted"), "finalize")


def test_a_recycled_stub_finishes_its_streams_but_not_those_abandoned(server):
    with Stream(server) as stream:
        with Stream(server) as abandoned:
            kept = abandoned.send("counted_stream", "send,keep")
            [old] = wait_until(lambda: abandoned.pids(kept), "an answer")
        slow = stream.send("counted_stream", "thread,hold:recycled,send")
        server.wait_at_gate("recycled")
        later = stream.send("counted_stream", "send")
        assert not stream.error(later) and stream.pids(later) != [old]
        server.open_gate("recycled")
        stream.finish()
    assert stream.pids(slow) == [old] and not stream.error(slow)
    wait_for_end(old)


def test_recycling_waits_for_the_end_of_a_sequence(server):
    def step(**flags):
        return ask(server, "counted_sequences", **flags)

    first = step(sequence_id=1, sequence_start=True)
    assert [step(sequence_id=1) for _ in range(4)] == [first] * 4
    assert step(sequence_id=1, sequence_end=True) == first
    assert step(sequence_id=2, sequence_start=True, sequence_end=True) != first


def test_a_successor_that_cannot_start_beside_the_old_stub_fails_no_request(server):
    at_start(server, "exclusive", "lock")
    with Stream(server) as stream:
        stream.send("exclusive", "lock,thread,hold:exclusive")
        queued = stream.send("exclusive", "send")
        server.wait_for_log("waiting for the old stub to end")
        server.open_gate("exclusive")
        stream.finish()
    assert not stream.error(queued)


def test_max_memory_recycles_with_no_failed_request(server):
    leaking = ask(server, "leaky", "leak:130")
    wait_until(lambda: ask(server, "leaky") != leaking, "a new stub")
    assert "(MAX_MEMORY_MB)" in server.log
    wait_until(lambda: str(leaking) in server.marks("finalized-leaky"), "finalize")
