"""Stubs that are replaced on purpose: by a limit, a restart or a reload."""

import asyncio
import json
import shutil

import pytest
from tritonclient.utils import InferenceServerException

from stubd.base.settings import Settings
from stubd.server.runtime import Runtime
from tests.support.commands import stubd
from tests.support.faults import TWO, ask, at_start, faulty, in_background, kill
from tests.support.models import model, signature, write_models
from tests.support.scheduling import Probe, control
from tests.support.waiting import wait_until

SEQUENCES = "sequence_batching { max_sequence_idle_microseconds: 600000000 oldest { max_candidate_sequences: 4 } }\n"  # noqa: E501
EXPLICIT = "--model-control-mode=explicit", "--load-model=*"
SUMS = """
class TritonPythonModel:
    def initialize(self, args):
        self.sums, self.version = {}, int(args["model_version"])

    def execute(self, requests):
        (request,) = requests
        key = request.correlation_id()
        self.sums[key] = given(request)[0] + (0 if request.flags() & 1 else self.sums[key])
        return [answer(OUT=[self.sums[key], self.version, os.getpid()])]
"""


def sums(version="1"):
    return model(SUMS, signature("INT64") + SEQUENCES + "version_policy { all {} }", version)


def step(server, value, **options):
    return server.infer("m", options={"sequence_id": 7} | options, IN=[value])["OUT"].tolist()


def test_a_worn_out_stub_serves_until_its_slow_successor_is_ready(serve):
    server = serve({"m": faulty(MAX_REQUESTS=2)})
    at_start(server, "m", "hold:successor")
    old = ask(server, "m")
    assert ask(server, "m") == old
    server.wait_at_gate("successor")
    assert server.is_ready() and stubd(server, "health").returncode == 0
    assert ask(server, "m") == old
    server.open_gate("successor")
    wait_until(lambda: ask(server, "m") != old, "the successor to serve")


def test_a_new_sequence_is_served_while_a_worn_out_stub_finishes_an_old_one(serve):
    server = serve({"m": faulty(SEQUENCES, MAX_REQUESTS=2)})
    old = ask(server, "m", sequence_id=1, sequence_start=True)
    assert ask(server, "m", sequence_id=1) == old
    server.wait_for_log("replacing the stub")
    assert ask(server, "m", sequence_id=2, sequence_start=True, client_timeout=10)
    server.wait_for_log("ready again")
    assert ask(server, "m", sequence_id=3, sequence_start=True) != old
    assert ask(server, "m", sequence_id=1, sequence_end=True) == old


def test_a_restart_that_ends_a_sequence_says_so_and_fails(serve):
    server = serve({"m": sums()}, "--exit-timeout-secs=0.3")
    step(server, 1, sequence_start=True)
    result = stubd(server, "restart", "m")
    assert result.returncode == 1 and "ended 1 sequence(s)" in result.stderr
    assert result.stderr.rstrip().endswith(": 7")


def test_a_sequence_that_was_started_again_never_falls_back_to_the_abandoned_one(serve):
    server = serve({"m": sums()}, *EXPLICIT)
    step(server, 1000, sequence_start=True)
    assert control(server, "load", "m").ok
    kill(step(server, 1, sequence_start=True)[2])
    with pytest.raises(InferenceServerException, match="its state was lost"):
        step(server, 1)


def test_a_refused_start_leaves_a_sequence_from_before_a_reload_alone(serve):
    server = serve({"m": sums()}, *EXPLICIT)
    step(server, 1000, sequence_start=True)
    assert control(server, "load", "m").ok
    with pytest.raises(InferenceServerException, match="unexpected shape"):
        step(server, [1], sequence_start=True)
    assert step(server, 1, sequence_end=True)[0] == 1001


SLOW_TO_END = """
class TritonPythonModel:
    def finalize(self):
        hold("finalize")
"""


@pytest.mark.parametrize("action", ["load", "unload"])
def test_a_restart_ends_if_its_model_is_reloaded_or_unloaded_meanwhile(serve, action):
    server = serve({"m": model(SLOW_TO_END, TWO)}, *EXPLICIT)
    restart = in_background(stubd, server, "restart", "m")
    server.wait_at_gate("finalize")
    assert control(server, action, "m").ok
    server.wait_at_gate("finalize", 3)
    server.open_gate("finalize")
    result = restart.result(30)
    assert result.returncode == 1 and "was unloaded or reloaded meanwhile" in result.stderr
    assert "keeps its old stubs" not in result.stderr


def test_a_crash_during_a_rescale_promotes_no_spare_that_is_about_to_go(serve):
    one = "instance_group { count: 1 kind: KIND_CPU }"
    server = serve({"m": faulty(one, SPARE_INSTANCES=1)}, *EXPLICIT)
    config = server.get("/v2/models/m/config").json()
    # The spare is like the first group, so the old one has to go.
    config["instance_group"].insert(0, {"kind": "KIND_CPU", "count": 1, "host_policy": "other"})
    serving = ask(server, "m")
    at_start(server, "m", "hold:start")
    rescale = in_background(control, server, "load", "m", config=json.dumps(config))
    server.wait_at_gate("start", 2)
    kill(serving)
    server.open_gate("start")
    assert rescale.result(30).ok
    wait_until(lambda: len({ask(server, "m") for _ in range(4)}) == 2, "two stubs to serve", 20)


@pytest.mark.parametrize("named", ["", "1"])
def test_a_sequence_finishes_on_its_version_when_reloads_add_higher_ones(serve, named):
    server = serve({"m": sums()}, *EXPLICIT)
    step(server, 10, sequence_start=True, model_version=named)
    for total, version in (11, "2"), (12, "3"):
        write_models(server.repository, {"m": sums(version)})
        assert control(server, "load", "m").ok
        assert step(server, 1, model_version=named)[:2] == [total, 1]
    assert step(server, 5, sequence_start=True)[:2] == [5, 3]
    assert step(server, 5)[:2] == [10, 3]


COMPLETES = """
class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "IN", "data_type": "TYPE_INT64", "dims": [1]})
        return config

    def initialize(self, args):
        mark("started", os.getpid())
"""


def test_a_reload_keeps_the_instances_that_need_no_change(serve):
    server = serve({"m": model(COMPLETES, "instance_group { count: 1 }")}, *EXPLICIT)
    for count in 0, 0, 1:
        write_models(
            server.repository, {"m": {"config.pbtxt": f"instance_group {{count: {count}}}"}}
        )
        assert control(server, "load", "m").ok
    assert len(server.marks("started")) == 1
    config = server.get("/v2/models/m/config").json()
    config["instance_group"][0]["count"] = 2
    assert control(server, "load", "m", config=json.dumps(config)).ok
    assert {str(stub.pid) for stub in server.stubs()} == set(server.marks("started"))
    assert len(server.marks("started")) == 2


def test_a_pool_with_no_stub_is_healthy_and_starts_one_for_a_request(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    write_models(tmp_path / "models", {"m": model()})
    ports = {"allow_http": False, "allow_grpc": False, "allow_metrics": False}

    async def serve_cold():
        runtime = Runtime(Settings(model_repository=[tmp_path / "models"], **ports))
        try:
            await runtime.start()
            cold, request = runtime.repository.find("m"), Probe()
            cold.pool.scale_to(0)
            assert await cold.progress.until(lambda: not cold.stubs, 30)
            assert await runtime.repository.is_ready()
            runtime.frontend.gateway.submit(request, "m")
            await cold.drain(30)
            return request.responses
        finally:
            await runtime.stop()

    [response] = asyncio.run(serve_cold())
    assert response.error is None and response.outputs


def test_a_rollback_does_not_hand_a_sequence_to_an_abandoned_one(serve):
    server = serve({"m": sums()}, *EXPLICIT)
    step(server, 1000, sequence_start=True)
    write_models(server.repository, {"m": sums("2")})
    assert control(server, "load", "m").ok
    assert step(server, 1, sequence_start=True)[:2] == [1, 2]
    shutil.rmtree(server.repository / "m/2")
    assert control(server, "load", "m").ok
    assert step(server, 1)[:2] == [2, 2]


SLOW_SECOND = """
class TritonPythonModel:
    def initialize(self, args):
        if (SCRATCH / "slow").exists() and args["model_instance_name"].endswith("_1"):
            hold("second")
"""


def test_a_restart_ends_when_a_reload_removes_the_instance_that_it_is_starting(serve):
    server = serve({"m": model(SLOW_SECOND, TWO)}, *EXPLICIT)
    (server.scratch / "slow").touch()
    restart = in_background(stubd, server, "restart", "m")
    server.wait_at_gate("second")
    write_models(server.repository, {"m": {"config.pbtxt": TWO.replace("2", "1")}})
    assert control(server, "load", "m").ok
    server.open_gate("second")
    assert restart.result(8).returncode == 0


def test_a_deadlock_is_found_while_another_instance_cannot_start(serve):
    server = serve({"m": faulty(TWO)}, "--exit-timeout-secs=1")
    at_start(server, "m", "raise:no")
    kill(ask(server, "m"))
    server.wait_for_log("cannot start")
    with pytest.raises(InferenceServerException, match="deadlock"):
        ask(server, "m", "call:m:ok", client_timeout=6)
