"""What an engineer on call sees of a failing, a hung and an absent model, and does about it."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support import scraping
from tests.support.commands import ask, crash_id, line_of, stubd, stubd_json
from tests.support.models import model, parameter, signature, write_models
from tests.support.scheduling import ensemble
from tests.support.server import STUBD
from tests.support.waiting import wait_until

PICKY = """
class TritonPythonModel:
    def execute(self, requests):
        if given(requests[0]).min() < 0:
            raise ValueError("too \\x1b[2J low")
        return [answer(OUT=given(request)) for request in requests]
"""
DEADLOCKS = """
class TritonPythonModel:
    def execute(self, requests):
        if given(requests[0], "HOW")[0] == b"hang":
            mark("at-lock", os.getpid())
            lock = threading.Lock()
            with lock, lock:
                pass
        return [answer(OUT=[1])]
"""
DEADLOCKS_ITS_LOOP = """
async def predict() -> int:
    if not (SCRATCH / "at-loop").exists():
        mark("at-loop", os.getpid())
        threading.Event().wait()
    return 1
"""
NEVER_CLOSES = """
class TritonPythonModel:
    def execute(self, requests):
        self.sender = requests[0].get_response_sender()
        mark("at-stream", os.getpid())
"""
MODELS = {
    "picky": model(PICKY, "max_batch_size: 8\n" + signature()),
    "deadlocks": model(DEADLOCKS, parameter("STALL_SECONDS", 0.5)),
    "overlaps": model(DEADLOCKS_ITS_LOOP, parameter("STALL_SECONDS", 0.5)),
    "streams": model(NEVER_CLOSES, signature() + "model_transaction_policy { decoupled: true }"),
}


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(MODELS, "--model-control-mode=explicit", "--load-model=*")


def health_of(server, name):
    models = stubd_json(server, "health")["servers"][0]["models"]
    return next((each for each in models if each["name"] == name), None)


@contextmanager
def started(server, *words):
    command = [*STUBD, *words, f"--pid={server.pid}"]
    with subprocess.Popen(command, env=server.env, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(process, words):
    return next(line for line in process.stderr if words in line)


def test_health_and_the_histogram_count_a_models_traffic(server):
    for rows in 1, 2, 6:
        server.infer("picky", IN=np.ones((rows, 1), np.float32))
    with pytest.raises(InferenceServerException):
        server.infer("picky", IN=np.full((3, 1), -1, np.float32))
    picky = health_of(server, "picky")
    assert (picky["errors"], picky["mean_batch_size"]) == (1, 3)
    assert picky["requests_per_second"] > 0 and 0 < picky["p50_ms"] <= picky["p99_ms"]
    assert "ValueError: too" in picky["last_error"]
    shown = stubd(server, "health")
    assert shown.returncode == 0 and "p99 ms" in shown.stdout
    assert "picky:1: last error" in shown.stdout and "too \\x1b[2J low" in shown.stdout
    name = "stubd_request_duration_seconds"
    assert scraping.value(server, f"{name}_bucket", model="picky", le="60") == 3
    assert scraping.value(server, f"{name}_count", model="picky") == 3
    total_us = scraping.value(server, "nv_inference_request_duration_us", model="picky")
    total = scraping.value(server, f"{name}_sum", model="picky")
    assert total == pytest.approx(total_us / 1e6, abs=1e-6)


def test_a_deadlock_is_reported_once_and_lasts_until_a_forced_restart(server):
    def is_stalled():
        return scraping.value(server, "stubd_stub_stalled", model="deadlocks")

    place = f"deadlocks/1/model.py:{line_of(MODELS['deadlocks'], 'lock, lock')} in "
    with ThreadPoolExecutor() as pool:
        try:
            hung = pool.submit(ask, server, "hang", "deadlocks")
            (pid,) = server.wait_at_gate("lock")
            assert not is_stalled()  # nobody waits for it
            behind = pool.submit(ask, server, "", "deadlocks")
            wait_until(is_stalled, "the stall")
            shown = stubd(server, "health")
            assert shown.returncode == 1 and "stubd restart deadlocks --force" in shown.stdout
            (instance,) = health_of(server, "deadlocks")["instances"]
            assert (instance["state"], instance["pid"]) == ("stalled", pid)
            server.wait_for_log(f"(pid {pid}) is stalled")
        finally:
            result = stubd(server, "restart", "deadlocks", "--force")
    assert result.returncode == 0 and behind.result().ok
    assert f"stubd crashes {crash_id(hung.result().text)}" in result.stdout
    assert server.log.count(f"(pid {pid}) is stalled") == 1
    assert place in server.log or "not allowed to read the memory" in server.log
    assert not is_stalled() and stubd(server, "health").returncode == 0


def test_an_async_model_is_stalled_though_its_requests_wait_in_its_stub(server):
    with ThreadPoolExecutor() as pool:
        try:
            calls = [pool.submit(server.post, "/v2/models/overlaps/predict", {}) for _ in range(2)]
            server.wait_at_gate("loop")
            value = partial(scraping.value, server, model="overlaps")
            wait_until(lambda: value("stubd_requests_in_flight") == 2, "both requests")
            wait_until(
                lambda: value("stubd_stub_stalled") and not value("stubd_queue_depth"), "the stall"
            )
        finally:
            stubd(server, "restart", "overlaps", "--force")
    assert any("--force" in call.result().text for call in calls)


def test_a_restart_says_that_it_waits_for_a_stream_and_force_takes_over(server):
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(server.post, "/v2/models/streams/generate_stream", {"IN": 1})
        (pid,) = server.wait_at_gate("stream")
        with started(server, "restart", "streams") as patient:
            try:
                assert f"(pid {pid})" in read_until(patient, "to finish 1 open stream")
                assert read_until(patient, "stubd restart streams --force")
            finally:
                forced = stubd(server, "restart", "streams", "--force")
            assert read_until(patient, "a forced restart took over") and patient.wait() == 1
    assert forced.returncode == 0 and f"(pid {pid}) was killed" in forced.stdout
    assert "--force" in stream.result().text
    assert [each["state"] for each in health_of(server, "streams")["instances"]] == ["ready"]


def test_a_restart_says_that_it_waits_for_execute_and_fails_no_request(server):
    code = """
    class TritonPythonModel:
        def execute(self, requests):
            hold("execute")
            return [answer(OUT=[1])]
    """
    write_models(server.repository, {"holds": model(code)})
    server.post("/v2/repository/models/holds/load").raise_for_status()
    with ThreadPoolExecutor() as pool:
        held = pool.submit(ask, server, "", "holds")
        (pid,) = server.wait_at_gate("execute")
        with started(server, "restart", "holds") as restart:
            try:
                assert f"holds_0 (pid {pid})" in read_until(restart, "to return from execute")
            finally:
                server.open_gate("execute")
            assert restart.wait() == 0 and held.result().ok


def test_load_and_unload_say_what_they_wait_for(server):
    code = """
    class TritonPythonModel:
        def initialize(self, args): hold("initialize")
        def finalize(self): hold("finalize")
    """
    write_models(server.repository, {"step": model(code), "whole": ensemble("step IN OUT")})
    with started(server, "load", "step") as load:
        assert "step_0" in read_until(load, "initialize")
        server.open_gate("initialize")
        assert load.wait() == 0 and server.is_ready("step")
    with started(server, "unload", "step") as unload:
        assert read_until(unload, "finalize") and unload.poll() is None
        server.open_gate("finalize")
        assert unload.wait() == 0 and not server.is_ready("step")
    assert stubd(server, "load", "whole").stdout == "Loaded 'whole'.\n"
    assert stubd(server, "unload", "whole", "--dependents").stdout == "Unloaded 'whole'.\n"
    assert health_of(server, "step") is None


def test_load_exits_1_for_a_broken_model_and_2_for_none(server):
    write_models(server.repository, {"broken": model("1 +")})
    broken, absent = stubd(server, "load", "broken"), stubd(server, "load", "pickie")
    assert stubd(server, "unload", "broken").returncode == 0
    assert broken.returncode == 1 and "SyntaxError" in broken.stderr
    assert absent.returncode == 2 and "Did you mean 'picky'?" in absent.stderr


def test_health_shows_the_upstream_and_is_degraded_without_it(serve):
    behind = serve({"far": model(config=signature())})
    front = serve({}, f"--upstream={behind.address('grpc')}")
    front.infer("far", IN=np.ones(1, np.float32))
    (health,) = stubd_json(front, "health")["servers"]
    (far,) = health["upstream"]["models"]
    assert (health["state"], far["name"], far["state"]) == ("healthy", "far", "ready")
    assert far["p50_ms"] > 0
    assert "--model-control-mode=explicit" in stubd(front, "unload", "far").stderr
    behind.stop()
    wait_until(lambda: not front.is_ready("far") and "will be served" in front.log, "the loss")
    shown = stubd(front, "health")
    assert shown.returncode == 1 and f"{behind.address('grpc')} is unavailable" in shown.stdout
    assert ["far:1", "(upstream)", "unavailable"] in map(str.split, shown.stdout.splitlines())
