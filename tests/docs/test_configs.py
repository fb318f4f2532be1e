"""Each config snippet, in a real model that shows its effect."""

from textwrap import indent

import numpy as np
import pytest

import stubd
from stubd.base.settings import ResourceLimit, Settings
from stubd.config.limits import Limits
from stubd.scheduling.grouping import grouping_for
from tests.support.embedded import Scratch
from tests.support.manual import runs
from tests.support.models import ECHO, model, signature, write_models
from tests.support.scheduling import config_of
from tests.support.waiting import wait_until

SCHEDULING = "docs/scheduling.md"
REPORTER = """
class TritonPythonModel:
    def initialize(self, args):
        self.sizes = []

    def execute(self, requests):
        self.sizes.append(len(requests))
        return [answer(OUT=np.float32([self.sizes])) for _ in requests]
"""
STATEFUL = """
class TritonPythonModel:
    def execute(self, requests):
        new = given(requests[0], "OLD") + given(requests[0])
        return [answer(NEW=new, OUT=new)]
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_SCRATCH", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))

    def start(models, **settings):
        write_models(tmp_path / "models", models)
        return stubd.Server(tmp_path / "models", **settings)

    return start


@runs(SCHEDULING, text="preferred_batch_size")
def test_the_dynamic_batcher_takes_up_to_its_maximum(start, text):
    with start({"m": model(config=text + signature())}) as server:
        assert server.infer("m", {"IN": np.ones((16, 1), np.float32)})["OUT"].shape == (16, 1)
        with pytest.raises(stubd.ServingError, match="16"):
            server.infer("m", {"IN": np.ones((17, 1), np.float32)})


@runs(SCHEDULING, text="priority_levels")
def test_only_the_default_priority_times_out_behind_a_busy_instance(start, text, tmp_path):
    code = ECHO.replace("return", "hold('gate'); return")
    scratch = Scratch(tmp_path)
    with start({"m": model(code, f"max_batch_size: 1 {text}{signature()}")}) as server:
        running = server.stream("m", {"IN": 1}, priority=1)
        scratch.wait_for("at-gate")
        urgent = server.stream("m", {"IN": 2}, priority=1)
        with pytest.raises(stubd.ServingError, match="timeout"):
            server.infer("m", {"IN": 3})
        scratch.open_gate("gate")
        assert [each["OUT"].item() for each in (*running, *urgent)] == [1, 2]


@runs(SCHEDULING, text="initial_state")
def test_implicit_state_starts_as_zeros_and_is_carried_on(start, text):
    with start({"m": model(STATEFUL, text + signature())}) as server:
        server.infer("m", {"IN": 2}, sequence_id=1, sequence_start=True)
        assert server.infer("m", {"IN": 3}, sequence_id=1)["OUT"].tolist() == [5] * 128


@runs(SCHEDULING, text="sequence_expired")
def test_the_hook_frees_an_idle_sequence(start, text, tmp_path):
    code = f"""{ECHO}
    class Session:
        def __del__(self):
            mark("freed")

    sessions = {{7: Session()}}
{indent(text, " " * 4)}"""
    config = "sequence_batching { max_sequence_idle_microseconds: 1000 }"
    with start({"m": model(code, config + signature())}) as server:
        server.infer("m", {"IN": 1}, sequence_id=7, sequence_start=True)
        Scratch(tmp_path).wait_for("freed")


@runs(SCHEDULING, text="rate_limiter")
def test_an_instance_needs_its_resource(start, text):
    models = {"m": model(config=text)}
    with start(models, rate_limit="execution_count") as server:
        assert server.infer("m", {"IN": 1})["OUT"] == 1
    too_little = [ResourceLimit("memory", 3)]
    with pytest.raises(stubd.ServingError, match="memory"):
        start(models, rate_limit="execution_count", rate_limit_resource=too_little)


@runs(SCHEDULING, text="ensemble_scheduling")
def test_the_ensemble_runs_its_steps(start, text):
    tokenize = ECHO.replace("given(request)", "np.int32(list(given(request)[0]))")
    classify = ECHO.replace("given(request)", "np.float32([given(request).mean()])")
    models = {
        "tokenize": model(tokenize, signature("BYTES", output="INT32")),
        "classify": model(classify, signature("INT32", output="FP32")),
        "m": {"config.pbtxt": text},
    }
    with start(models) as server:
        assert server.infer("m", {"TEXT": "ac"})["SCORE"].tolist() == [ord("b")]


@runs("docs/repository.md", text="model_warmup")
def test_two_full_batches_come_before_the_first_request(start, text):
    with start({"m": model(REPORTER, f"max_batch_size: 8 {text}{signature()}")}) as server:
        assert server.infer("m", {"IN": [0] * 128})["OUT"].tolist() == [[8, 8, 1]]


@runs("docs/configuration.md", text="MAX_REQUESTS")
def test_a_stub_is_replaced_after_its_requests(start, text):
    code = ECHO.replace("given(request)", "os.getpid()")
    with start({"m": model(code, text.replace("10000", "2"))}) as server:
        first = server.infer("m", {})["OUT"]
        wait_until(lambda: server.infer("m", {})["OUT"] != first, "another stub")


@runs("docs/debugging.md", text="EXECUTE_TIMEOUT_SECONDS")
def test_a_stuck_batch_is_ended(start, text):
    code = ECHO.replace("return", "hold('never'); return")
    with (
        start({"m": model(code, text.replace('"10"', '"0.1"'))}) as server,
        pytest.raises(stubd.ServingError, match="time limit"),
    ):
        server.infer("m", {"IN": 1})


@runs("docs/writing-models.md", text="MAX_CONCURRENT_EXECUTES")
def test_eight_calls_of_execute_overlap(start, text):
    code = """
        import asyncio

        class TritonPythonModel:
            running = 0

            async def execute(self, requests):
                self.running += 1
                while self.running < 8:
                    await asyncio.sleep(0.005)
                return [answer(OUT=self.running)]
    """
    with start({"m": model(code, text)}) as server:
        streams = [server.stream("m", {}, timeout=60) for _ in range(8)]
        assert [each["OUT"] for stream in streams for each in stream] == [8] * 8


@runs("docs/gpu.md", text='key: "FORCE_CPU_ONLY_INPUT_TENSORS"')
def test_a_model_that_takes_device_inputs_still_takes_a_clients(start, text):
    with start({"m": model(config=text)}) as server:
        assert server.infer("m", {"IN": 1})["OUT"] == 1


FASTER = "docs/faster-models.md"
BLAS_THREADS = """
import threadpoolctl

class TritonPythonModel:
    def execute(self, requests):
        return [answer(OUT=[threadpoolctl.threadpool_info()[0]["num_threads"]])]
"""


@runs(FASTER, text="THREADS_PER_INSTANCE")
def test_the_parameter_sets_each_instances_threads(start, text):
    with start({"m": model(BLAS_THREADS, text)}) as server:
        assert server.infer("m", {"IN": 0})["OUT"] == 3


@runs(FASTER, shared="SHARE_WEIGHTS", scaled="MAX_INSTANCES")
def test_shared_weights_are_initialized_once_within_the_bounds(start, shared, scaled, tmp_path):
    code = ECHO + "\n    def initialize(self, args):\n        mark('initialized')\n"
    with start({"m": model(code, shared + scaled)}) as server:
        assert server.infer("m", {"IN": 1})["OUT"] == 1
    assert (tmp_path / "initialized").read_text() == "\n"
    limits = Limits.of(config_of(scaled), Settings())
    assert (limits.min_instances, limits.max_instances) == (0, 8)


@runs(FASTER, text="on-demand")
def test_an_on_demand_server_starts_no_stub_before_a_request(shell, text):
    shell.run(text)
    assert shell.server.is_ready("echo") and not shell.server.stubs()


@runs(FASTER, text="BATCH_BY_SIZE")
def test_the_parameter_turns_grouping_on_before_any_batch_has_run(text):
    config = config_of(text)
    assert grouping_for(config, Limits.of(config, Settings()).batches_by_size).is_on
