"""Signals to the server: it drains and finalizes, and nothing outlives it."""

import os
import signal

import pytest

from tests.support.faults import Stream, ask, faulty, in_background, wait_for_end
from tests.support.waiting import wait_until


def signal_proxy(server, number):
    os.kill(server.pid, number)


def signal_group(server, number):
    os.killpg(server.pid, number)


def signal_everyone(server, number):
    for stub in server.stubs():
        stub.send_signal(number)
    signal_proxy(server, number)


@pytest.mark.parametrize(
    ("send", "number"),
    [
        (signal_proxy, signal.SIGTERM),
        (signal_group, signal.SIGTERM),
        (signal_everyone, signal.SIGTERM),
        (signal_group, signal.SIGINT),
    ],
)
def test_a_signal_drains_requests_and_runs_finalize(serve, send, number):
    server = serve({"plain": faulty()})
    with Stream(server) as stream:
        requests = [stream.send("plain", "fork,hold:drain"), stream.send("plain")]
        [stub] = server.wait_at_gate("drain")
        stream.wait_until_accepted()
        send(server, number)
        wait_until(lambda: not server.is_ready(), "the server to stop being ready")
        server.open_gate("drain")
        assert [stream.error(each) for each in requests] == ["", ""]
    assert server.process.wait(30) == 0
    assert server.marks("finalized-plain") == [str(stub)]
    wait_for_end(int(*server.marks("workers")))


def test_a_crash_while_draining_still_costs_only_the_running_request(serve):
    server = serve({"plain": faulty()})
    with Stream(server) as stream:
        fatal, queued = stream.send("plain", "hold:drain,abort"), stream.send("plain")
        stream.wait_until_accepted()
        signal_proxy(server, signal.SIGTERM)
        wait_until(lambda: not server.is_ready(), "the server to stop being ready")
        server.open_gate("drain")
        assert "SIGABRT" in stream.error(fatal) and not stream.error(queued)
    assert server.process.wait(30) == 0


def test_a_thread_left_running_is_ended_at_the_exit_timeout(serve):
    server = serve({"plain": faulty()}, "--exit-timeout-secs=1")
    ask(server, "plain", "thread,hold:ever")
    signal_proxy(server, signal.SIGTERM)
    assert server.process.wait(30) == 0
    assert server.marks("finalized-plain")
    assert "after it was told to stop" in server.log and "in hold" in server.log


def test_a_second_ctrl_c_stops_at_once(serve):
    server = serve({"plain": faulty()}, "--exit-timeout-secs=600")
    stuck = in_background(ask, server, "plain", "deadlock")
    [stub] = server.wait_at_gate("deadlock")
    signal_group(server, signal.SIGINT)
    server.wait_for_log("SIGINT")
    signal_group(server, signal.SIGINT)
    server.process.wait(30)
    assert "shutting down" in str(stuck.exception())
    assert not server.marks("finalized-plain")
    wait_for_end(stub)


def test_the_exit_timeout_ends_requests_and_then_their_stub(serve):
    server = serve({"plain": faulty(), "idle": faulty()}, "--exit-timeout-secs=1")
    stuck = in_background(ask, server, "plain", "deadlock")
    [stub] = server.wait_at_gate("deadlock")
    signal_proxy(server, signal.SIGTERM)
    assert "shutting down" in str(stuck.exception(30))
    server.process.wait(30)
    assert server.marks("finalized-idle")
    assert "in deadlock" in server.log
    wait_for_end(stub)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_during_loading_does_not_wait_for_initialize(serve, number):
    server = serve({"plain": faulty()}, wait=False, env={"AT_START": "deadlock"})
    [stub] = server.wait_at_gate("deadlock")
    signal_proxy(server, number)
    assert server.process.wait(20) == 0
    assert "crash" not in server.log
    wait_for_end(stub)


def test_no_stub_or_worker_survives_a_sigkill_of_the_proxy(serve):
    server = serve({"stuck": faulty(), "stopped": faulty(), "idle": faulty(SPARE_INSTANCES=1)})
    os.kill(ask(server, "stopped"), signal.SIGSTOP)
    in_background(ask, server, "stuck", "fork,deadlock")
    server.wait_at_gate("deadlock")
    family = [stub.pid for stub in server.stubs()] + [int(*server.marks("workers"))]
    assert len(family) >= 5
    signal_proxy(server, signal.SIGKILL)
    for pid in family:
        wait_for_end(pid)


def test_the_next_start_removes_stale_segments_and_never_a_live_servers(serve):
    dead, live = (serve({"plain": faulty()}) for _ in range(2))
    stub, kept = ask(dead, "plain"), set(live.segments())
    assert dead.segments() and kept
    signal_proxy(dead, signal.SIGKILL)
    dead.process.wait()
    wait_for_end(stub)
    serve({})
    assert not dead.segments()
    assert set(live.segments()) == kept and ask(live, "plain")
