"""Stubs that die or raise before they serve, the back-off, spares, and warm-up."""

import re

import pytest
from tritonclient.utils import InferenceServerException

from stubd.instances.restart_policy import RestartPolicy
from tests.support.faults import Stream, ask, at_start, faulty, in_background, kill, wait_for_end
from tests.support.models import model, signature
from tests.support.waiting import wait_until

WARM_UP = """
model_warmup {
  name: "sample" batch_size: 2 count: 3
  inputs { key: "IN" value { data_type: TYPE_STRING dims: [1] input_data_file: "script" } }
}
"""
RESCHEDULES = """
class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
        return [None] * len(requests)
"""
ZEROS = """
model_warmup {
  name: "zeros" batch_size: 1
  inputs { key: "IN" value { data_type: TYPE_FP32 dims: [1] zero_data: true } }
}
"""


def warming_up_with(script):
    data = len(script).to_bytes(4, "little") + script.encode()
    return faulty(WARM_UP) | {"warmup/script": data}


@pytest.fixture(scope="module")
def server(serve_for_module):
    models = {
        name: faulty() for name in ["dies", "killed", "raises", "crashes", "quick", "unloaded"]
    } | {
        "spared": faulty(SPARE_INSTANCES=1),
        "warm": warming_up_with("ok:warm"),
        "warm_raises": warming_up_with("raise:too cold"),
        "warm_crashes": warming_up_with("segfault"),
        "warm_bad_file": warming_up_with("ok") | {"warmup/script": b"\xff"},
        "warm_reschedules": model(RESCHEDULES, signature() + ZEROS),
    }
    return serve_for_module(models, "--model-control-mode=explicit")


def load(server, name):
    server.client("grpc").load_model(name)


@pytest.mark.parametrize(
    ("death", "cause"),
    [
        ("segfault", "SIGSEGV"),
        ("abort", "SIGABRT"),
        ("os_exit:0", "exited with code 0"),
        ("sys_exit:2", "exited with code 2"),
    ],
)
def test_a_death_in_initialize_fails_the_load_with_the_cause(server, death, cause):
    at_start(server, "dies", death)
    with pytest.raises(InferenceServerException, match=cause):
        load(server, "dies")
    assert not server.is_ready("dies")


def test_a_kill_while_initialize_sleeps_fails_the_load_and_a_later_one_works(server):
    at_start(server, "killed", "hold:initialize")
    loading = in_background(load, server, "killed")
    kill(*server.wait_at_gate("initialize"))
    assert "SIGKILL" in str(loading.exception())
    server.open_gate("initialize")
    load(server, "killed")
    assert ask(server, "killed")


@pytest.mark.parametrize(
    ("name", "fault", "reason"),
    [("raises", "raise:no weights", "no weights"), ("crashes", "segfault", "SIGSEGV")],
)
def test_a_model_that_can_no_longer_start_fails_fast_and_recovers(server, name, fault, reason):
    load(server, name)
    at_start(server, name, fault)
    kill(ask(server, name))
    for _ in "a request that waited", "one that came later":
        with pytest.raises(InferenceServerException, match=f"UNAVAILABLE.*cannot start.*{reason}"):
            ask(server, name)
    assert not server.is_ready(name)
    wait_until(lambda: re.search(f"{reason}.*next try in 0.2 s", server.log), "the back-off")
    at_start(server, name, "ok")
    wait_until(lambda: server.is_ready(name), "the model to recover")
    assert ask(server, name)


def test_a_stub_that_dies_at_work_again_and_again_is_never_given_up(server):
    load(server, "quick")
    for number in range(7):
        with pytest.raises(InferenceServerException, match="SIGKILL") as error:
            ask(server, "quick", f"ok:{number},kill")
        assert "cannot start" not in str(error.value)
    assert ask(server, "quick")


def test_an_unload_does_not_wait_for_a_restart_that_is_stuck(server):
    load(server, "unloaded")
    at_start(server, "unloaded", "hold:stuck")
    kill(ask(server, "unloaded"))
    [stuck] = server.wait_at_gate("stuck")
    server.client("grpc").unload_model("unloaded")
    wait_for_end(stuck)
    server.wait_for_log("stopped 'unloaded'")
    assert len(server.marks("started-unloaded")) == 2


def test_the_delay_doubles_to_a_limit_while_stubs_come_to_nothing():
    policy, delays = RestartPolicy(), []
    for _ in range(13):
        policy.died(worked=False, ready_seconds=1)
        delays.append(policy.delay_seconds)
    assert delays == [0, 0, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8, 25.6, 30, 30]


@pytest.mark.parametrize(("worked", "ready_seconds"), [(True, 0), (False, 60)])
def test_a_stub_that_worked_or_lasted_is_replaced_at_once(worked, ready_seconds):
    policy = RestartPolicy()
    for _ in range(9):
        policy.failed_to_start(raised=True)
    policy.died(worked=worked, ready_seconds=ready_seconds)
    assert policy.delay_seconds == 0 and not policy.is_broken


def test_a_spare_waits_unused_takes_over_at_once_and_is_replaced(server):
    load(server, "spared")
    [working] = {ask(server, "spared") for _ in range(5)}
    [spare] = set(map(int, server.marks("started-spared"))) - {working}
    at_start(server, "spared", "hold:slow")  # no new stub can be what answers
    with Stream(server) as stream:
        stream.send("spared", "segfault")
        queued = stream.send("spared")
        stream.finish()
    assert stream.pids(queued) == [spare]
    assert server.is_ready("spared")
    [next_spare] = server.wait_at_gate("slow")
    server.open_gate("slow")
    server.wait_for_log(f"ready again, as pid {next_spare}")
    kill(spare)
    assert ask(server, "spared") == next_spare


def test_each_new_stub_warms_up_before_it_serves(server):
    load(server, "warm")
    kill(ask(server, "warm", "ok:real"))
    ask(server, "warm", "ok:real")
    assert server.marks("ran-warm") == [*["ok:warm"] * 6, "ok:real"] * 2
    assert server.statistics("warm")["inference_count"] == 2


@pytest.mark.parametrize(
    ("name", "cause"),
    [("warm_raises", "too cold"), ("warm_crashes", "SIGSEGV"), ("warm_bad_file", "'IN'")],
)
def test_a_failed_warm_up_fails_the_load_with_the_sample_and_the_cause(server, name, cause):
    with pytest.raises(InferenceServerException, match=f"(?s)'sample'.*{cause}"):
        load(server, name)


def test_a_rescheduled_warm_up_request_does_not_hang_the_load(server):
    load(server, "warm_reschedules")
    assert server.is_ready("warm_reschedules")


def test_a_stub_is_replaced_after_the_working_directory_was_deleted(serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server = serve({"m": faulty()})
    monkeypatch.undo()
    tmp_path.rmdir()
    kill(old := ask(server, "m"))
    assert ask(server, "m") != old


def test_the_server_starts_in_a_working_directory_that_was_deleted(serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    assert ask(serve({"m": faulty()}), "m")
