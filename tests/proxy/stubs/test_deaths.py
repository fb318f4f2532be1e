"""Each way of dying, at each moment: only what was running fails, and the model comes back."""

import os
import re
import signal

import psutil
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
    kill,
    wait_for_end,
)
from tests.support.waiting import wait_until

DEATHS = {
    "segfault": "killed by SIGSEGV",
    "abort": "killed by SIGABRT",
    "kill": "killed by SIGKILL",
    "os_exit:0": "exited with code 0",
    "os_exit:7": "exited with code 7",
    "sys_exit:3": "exited with code 3",
}
each_death = pytest.mark.parametrize(("death", "cause"), DEATHS.items())


@pytest.fixture(scope="module")
def server(serve_for_module):
    models = {
        "plain": faulty(),
        "caller": faulty(),
        "pair": faulty(TWO),
        "stream": faulty(STREAMS),
        "open": faulty(STREAMS, signature=""),
        "sequence": faulty("sequence_batching { max_sequence_idle_microseconds: 60000000 }\n"),
    }
    return serve_for_module(models)


@each_death
def test_a_death_in_execute_fails_the_request_with_the_cause(server, protocol, death, cause):
    before = ask(server, "plain")
    with pytest.raises(InferenceServerException, match=rf"'plain'.*{cause}.*\(crash \w+\)"):
        ask(server, "plain", death, protocol)
    assert ask(server, "plain") != before


@pytest.mark.parametrize("death", ["segfault", "abort", "os_exit:0", "sys_exit:3"])
def test_the_log_shows_the_line_of_the_model_that_died(server, death):
    with pytest.raises(InferenceServerException) as error:
        ask(server, "plain", death)
    crash = re.search(r"crash (\w+)", str(error.value))[1]
    assert re.search(rf'(?s)crashes {crash}.*model\.py", line \d+ in execute', server.log)


def test_a_model_is_not_ready_until_its_new_stub_is(server):
    ask(server, "plain")
    at_start(server, "plain", "hold:restart")
    with pytest.raises(InferenceServerException, match="exited with code 0"):
        ask(server, "plain", "os_exit:0")
    assert not server.is_ready("plain") and not server.is_ready()
    assert server.is_ready("caller") and server.get("/v2/health/live").ok
    waiting = in_background(ask, server, "plain")
    [successor] = server.wait_at_gate("restart")
    assert not server.is_ready("plain")
    at_start(server, "plain", "ok")
    server.open_gate("restart")
    assert waiting.result() == successor
    assert server.is_ready("plain")


def test_a_model_with_another_instance_stays_ready(server):
    wait_until(lambda: server.is_ready("pair"), "the model")
    at_start(server, "pair", "hold:sibling")
    kill(ask(server, "pair"))
    assert server.is_ready("pair") and ask(server, "pair")
    at_start(server, "pair", "ok")
    server.open_gate("sibling")


def test_a_death_while_idle_fails_nothing(server):
    before = ask(server, "plain")
    kill(before)
    assert ask(server, "plain") != before


def test_of_twenty_queued_requests_none_fails_or_runs_twice(server):
    with Stream(server) as stream:
        running = stream.send("plain", "hold:queue,segfault")
        server.wait_at_gate("queue")
        scripts = [f"ok:queued{number}" for number in range(20)]
        queued = [stream.send("plain", script) for script in scripts]
        stream.wait_until_accepted()
        server.open_gate("queue")
        stream.finish()
    assert "SIGSEGV" in stream.error(running)
    assert [stream.error(each) for each in queued] == [""] * 20
    ran = [script for script in server.marks("ran-plain") if "queue" in script]
    assert ran == ["hold:queue,segfault", *scripts]


def test_batches_staged_behind_the_fatal_one_run_once_in_the_next_stub(server):
    scripts = [f"ok:staged{number}" for number in range(600)]
    scripts[150::150] = [f"ok:staged{number},kill" for number in range(3)]
    with Stream(server) as stream:
        # With all of them waiting, quick executes are what has the proxy stage batches.
        stream.send("plain", "hold:staging")
        requests = [stream.send("plain", script) for script in scripts]
        stream.wait_until_accepted()
        server.open_gate("staging")
        stream.finish()
    failed = [script for script, each in zip(scripts, requests, strict=True) if stream.error(each)]
    assert failed == scripts[150::150]
    assert [script for script in server.marks("ran-plain") if "staged" in script] == scripts


def test_forked_workers_neither_hide_a_death_nor_outlive_it(server):
    with Stream(server) as stream:
        fatal, innocent = stream.send("plain", "fork,segfault"), stream.send("plain")
        stream.finish()
    assert "SIGSEGV" in stream.error(fatal) and not stream.error(innocent)
    wait_for_end(int(server.marks("workers")[-1]))


@pytest.mark.parametrize("script", ["send,send,segfault", "thread,send,send,hold:stream,segfault"])
def test_a_stream_keeps_what_was_sent_and_ends_with_the_error(server, script):
    with Stream(server) as stream:
        request = stream.send("stream", script)
        if "thread" in script:  # this answer shows that the first `execute` has returned
            assert not stream.error(stream.send("stream", "send"))
            server.open_gate("stream")
        stream.finish()
    assert len(stream.pids(request)) == 2
    assert "SIGSEGV" in stream.error(request)


def test_the_death_of_a_callee_is_an_error_that_its_caller_survives(server):
    caller = ask(server, "caller")
    with pytest.raises(InferenceServerException, match=r"the callee said: .*'plain'.*SIGABRT"):
        ask(server, "caller", "call:plain:abort")
    assert ask(server, "caller", "call:plain:ok") == caller


def test_the_death_of_a_caller_leaves_its_callee_alone(server):
    caller = ask(server, "caller")
    calling = in_background(ask, server, "caller", "call:plain:hold:callee")
    [callee] = server.wait_at_gate("callee")
    kill(caller)
    assert "SIGKILL" in str(calling.exception())
    server.open_gate("callee")
    assert ask(server, "plain") == callee


def test_half_a_message_is_never_delivered(server):
    with Stream(server) as stream:
        request = stream.send("open", "hold:flood,flood")
        [stub] = server.wait_at_gate("flood")
        segments = {path: path.read_bytes() for path in server.segments()}
        freeze(server.pid)  # so that nothing empties the ring
        try:
            server.open_gate("flood")
            ones = b"\x00\x00\x00\x00\x00\x00\xf0\x3f" * 900
            wait_until(lambda: any(ones in path.read_bytes() for path in segments), "a full ring")
            os.kill(stub, signal.SIGKILL)
        finally:
            os.kill(server.pid, signal.SIGCONT)
        after = stream.send("open", "send")
        stream.finish()
    assert "SIGKILL" in stream.error(request) and not stream.pids(request)
    assert not stream.error(after)


def test_a_sequence_learns_that_its_state_died(server):
    kill(ask(server, "sequence", sequence_id=1, sequence_start=True))
    with pytest.raises(InferenceServerException, match=r"state was lost.*SIGKILL"):
        ask(server, "sequence", sequence_id=1)
    assert ask(server, "sequence", sequence_id=1, sequence_start=True, sequence_end=True)


def test_a_stub_whose_segment_was_overwritten_still_ends_its_requests(server):
    running = in_background(ask, server, "plain", "hold:scribble")
    [stub] = server.wait_at_gate("scribble")
    maps = psutil.Process(stub).memory_maps()
    with open(next(each.path for each in maps if "stubd-segment" in each.path), "r+b") as segment:
        segment.write(b"\x7f" * 64)
    kill(stub)
    assert "SIGKILL" in str(running.exception(30))
    assert ask(server, "plain") != stub


def test_deaths_leave_no_descriptor_or_segment_behind(serve):
    server = serve({"plain": faulty()})
    proxy = psutil.Process(server.pid)

    def holdings():
        links = (os.readlink(each) for each in os.scandir(f"/proc/{proxy.pid}/fd"))
        try:
            return sum("socket" not in link for link in links), len(server.segments())
        except FileNotFoundError:
            return None

    ask(server, "plain")
    before = wait_until(holdings, "a count")
    for _ in range(3):
        kill(ask(server, "plain", "fork"))
    ask(server, "plain")
    wait_until(lambda: holdings() == before, f"descriptors and segments to be {before} again")
