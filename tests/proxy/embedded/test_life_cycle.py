import gc
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import stubd
from tests.support.embedded import MIRROR, WAITER
from tests.support.models import model, write_models
from tests.support.waiting import wait_until

BROKEN = model("import no_such_package")


def constant(value):
    return model(f"""
        class TritonPythonModel:
            def execute(self, requests):
                return [answer(OUT={value}) for _ in requests]
    """)


def footprint():
    gc.collect()
    me = psutil.Process()
    segments = set(Path("/dev/shm").glob(f"stubd-segment-{os.getpid()}-*"))
    return {each.pid for each in me.children()}, segments, me.num_fds()


def test_a_failed_load_raises_with_its_cause_and_leaves_nothing(embed):
    embed({}).close()  # the first event loop of a process opens descriptors for good
    before = footprint()
    with pytest.raises(stubd.ServingError, match=r"(?s)'broken'.*no_such_package"):
        embed({"broken": BROKEN, "mirror": MIRROR})
    assert footprint() == before


def test_a_closed_server_leaves_nothing_and_refuses_calls(embed):
    embed({}).close()
    before = footprint()
    server = embed({"mirror": MIRROR})
    server.infer("mirror", {"X": 1})
    server.close()
    server.close()
    assert footprint() == before
    for call in server.index, lambda: server.infer("mirror", {"X": np.ones(1 << 20)}):
        with pytest.raises(stubd.ServingError, match="the server is closed"):
            call()


def test_it_listens_on_no_port(embed):
    embed({"mirror": MIRROR})
    assert not [each for each in psutil.Process().net_connections() if each.status == "LISTEN"]


def test_other_models_serve_beside_a_broken_one_if_asked(embed):
    server = embed({"broken": BROKEN, "mirror": MIRROR}, exit_on_error=False)
    assert [server.is_ready(name) for name in ("mirror", "broken", "")] == [True, False, False]
    assert "no_such_package" in server.index()[0]["reason"]


def test_a_missing_repository_or_model_is_named(embed, tmp_path):
    with pytest.raises(stubd.ServingError, match="nowhere: No such file"):
        stubd.Server(tmp_path / "nowhere")
    with pytest.raises(stubd.ServingError, match="'absent': the model repository has no such"):
        embed({}, load_model=["absent"])


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"load_models": []}, TypeError, "Did you mean 'load_model'"),
        ({"http_port": 8000}, TypeError, "for `stubd serve` only"),
        ({"load_model": "one"}, TypeError, "must be of type list"),
        ({"model_control_mode": "pol"}, ValueError, "must be one of"),
        ({"model_control_mode": "poll", "load_model": ["a"]}, ValueError, "explicit"),
        ({"exit_timeout_secs": -1}, ValueError, "0 or more"),
        ({"max_queued_requests": 0}, ValueError, "must be above 0"),
        ({"watch": True, "model_control_mode": "explicit"}, ValueError, "loads every model"),
        ({"load_model": [1]}, TypeError, "in load_model must be of type str"),
        ({"cache_config": {"local": {"size": 1}}}, TypeError, "must be of type str, not int"),
    ],
)
def test_a_wrong_setting_is_explained(tmp_path, settings, error, words):
    with pytest.raises(error, match=words):
        stubd.Server(tmp_path, **settings)


def test_models_load_reload_and_unload_on_request(embed):
    server = embed({"m": constant(1)}, load_model=[])
    assert not server.is_ready("m")
    server.load("m")
    assert server.infer("m", {})["OUT"] == 1
    write_models(server.repository, {"m": constant(2)})
    server.load("m", config={"parameters": {"a": {"string_value": "b"}}})
    assert server.infer("m", {})["OUT"] == 2
    assert server.config("m")["parameters"] == {"a": {"string_value": "b"}}
    server.unload("m")
    with pytest.raises(stubd.ServingError, match="not loaded"):
        server.infer("m", {})


def test_a_watched_repository_follows_an_edit(embed):
    server = embed({"m": constant(1)}, watch=True)
    write_models(server.repository, {"m": constant(2)})
    wait_until(lambda: server.infer("m", {})["OUT"] == 2, "the new code")


def test_a_failed_reload_raises_and_the_old_code_serves_on(embed):
    server = embed({"m": constant(1)})
    write_models(server.repository, {"m": BROKEN})
    with pytest.raises(stubd.ServingError, match="no_such_package"):
        server.load("m")
    assert server.infer("m", {})["OUT"] == 1


def test_closing_finishes_a_call_under_way_and_runs_finalize(embed):
    server = embed({"waiter": WAITER})

    def is_closing():
        try:
            server.index()
        except stubd.ServingError:
            return True
        return False

    with ThreadPoolExecutor() as pool:
        call = pool.submit(server.infer, "waiter", {"IN": "gate"})
        [pid] = server.scratch.wait_for("at-gate")
        closing = pool.submit(server.close)
        wait_until(is_closing, "the server to refuse calls")
        server.scratch.open_gate("gate")
        assert call.result()["OUT"] == int(pid)
        closing.result()
    assert server.scratch.marks("finalized") == [pid]


def test_calls_that_race_with_closing_all_end(embed):
    server = embed({"mirror": MIRROR})

    def call_until_refused(size):
        with pytest.raises(stubd.ServingError, match=r"closed|shutting down"):
            while True:
                assert server.infer("mirror", {"X": np.ones(size)})["X"].all()

    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(call_until_refused, size) for size in (1, 1, 9999, 99999)]
        wait_until(lambda: server.statistics()[0]["inference_count"] > 50, "some calls")
        server.close()
        for caller in callers:
            caller.result(30)


def test_closing_ends_a_load_under_way(embed):
    server = embed({"slow": model("hold('never')")}, load_model=[])
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(server.load, "slow")
        server.scratch.wait_for("at-never")
        server.close()
        assert isinstance(loading.exception(30), stubd.ServingError)


def test_two_servers_are_independent(embed):
    first, second = embed({"m": constant(1)}), embed({"m": constant(2)})
    assert [each.infer("m", {})["OUT"] for each in (first, second)] == [1, 2]
    first.close()
    assert second.infer("m", {})["OUT"] == 2
