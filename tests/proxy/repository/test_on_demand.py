"""--model-control-mode=on-demand."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from tritonclient.utils import InferenceServerException

import stubd as embedded
from tests.support.commands import run_stubd, stubd_json
from tests.support.models import model, signature, write_models
from tests.support.waiting import wait_until

ON_DEMAND = "--model-control-mode=on-demand"
TENSORS = signature("INT64")
NOTING = """
class TritonPythonModel:
    def initialize(self, args):
        self.name, self.total = args["model_name"], 0
        mark(f"{self.name}-loaded")
        if self.name == "broken" and not (SCRATCH / "mended").exists():
            raise ValueError("no good")
        self.weights = np.ones(100 << 20 if self.name.startswith("heavy") else 1, np.uint8)

    def execute(self, requests):
        value = given(requests[0])
        if value[0] < 0:
            hold(self.name)
        self.total += value * bool(requests[0].correlation_id())
        return [answer(OUT=value + self.total)]

    def finalize(self):
        mark(f"{self.name}-unloaded")
"""
CALLER = """
def call(name, value):
    request = pb_utils.InferenceRequest(
        model_name=name, inputs=[pb_utils.Tensor("IN", value)], requested_output_names=["OUT"]
    )
    return pb_utils.get_output_tensor_by_name(request.exec(), "OUT").as_numpy()

class TritonPythonModel:
    def execute(self, requests):
        return [answer(OUT=100 + call("callee", given(requests[0])))]
"""
WARM_UP = """model_warmup {
  name: "w" batch_size: 1
  inputs { key: "IN" value { data_type: TYPE_INT64 dims: 1 zero_data: true } }
}"""
STREAM = """
class TritonPythonModel:
    def execute(self, requests):
        def send(sender):
            hold("stream")
            sender.send(answer(OUT=[1]), pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

        threading.Thread(target=send, args=[requests[0].get_response_sender()]).start()

    def finalize(self):
        mark("stream-unloaded")
"""


def noting(more=""):
    return model(NOTING, TENSORS + more)


def ensemble(first, second):
    steps = "".join(
        f'step {{ model_name: "{name}" model_version: -1 '
        f'input_map {{ key: "IN" value: "{source}" }} '
        f'output_map {{ key: "OUT" value: "{sink}" }} }}'
        for name, source, sink in [(first, "IN", "middle"), (second, "middle", "OUT")]
    )
    return {"config.pbtxt": f'platform: "ensemble" {TENSORS} ensemble_scheduling {{ {steps} }}'}


@pytest.fixture(scope="module")
def server(serve_for_module):
    names = "untouched counted clock busy callee first second broken pinned racing"
    models = {name: noting() for name in names.split()} | {
        "sequence": noting("sequence_batching { max_sequence_idle_microseconds: 600000000 }"),
        "stream": model(STREAM, TENSORS + "model_transaction_policy { decoupled: true }"),
        "caller": model(CALLER, TENSORS + WARM_UP),
        "inner": ensemble("first", "second"),
        "outer": ensemble("inner", "first"),
    }
    flags = "--idle-unload-seconds=0.05", "--load-model=pinned", "--model-load-thread-count=1"
    return serve_for_module(models, ON_DEMAND, *flags)


def ask(server, name, value=1, protocol="grpc", **options):
    return server.infer(name, protocol, options, IN=[value])["OUT"][0]


def wait_until_unloaded(server, name):
    def is_unloaded():
        return len(server.marks(f"{name}-loaded")) == len(server.marks(f"{name}-unloaded"))

    wait_until(is_unloaded, f"{name} to be unloaded")


def let_idle_time_pass(server):
    stops = server.log.count("stopped 'clock'")
    ask(server, "clock")
    wait_until_unloaded(server, "clock")
    wait_until(lambda: server.log.count("stopped 'clock'") > stops, "the log to catch up")


def test_an_unloaded_model_is_ready_and_looking_at_it_loads_nothing(server):
    assert server.is_ready() and server.is_ready("untouched")
    assert server.is_ready("untouched/versions/1") and not server.is_ready("untouched/versions/2")
    assert {"name": "untouched", "state": "READY"} in server.post("/v2/repository/index").json()
    assert server.get("/v2/models/untouched/stats").json() == {"model_stats": []}
    (health,) = stubd_json(server, "health")["servers"]
    assert [row["state"] for row in health["models"] if row["name"] == "untouched"] == ["cold"]
    assert not server.marks("untouched-loaded")


def test_a_request_loads_a_model_again_after_an_idle_unload_and_its_statistics_go_on(server):
    for loads, protocol in enumerate(["grpc", "http"], 1):
        assert ask(server, "counted", 7, protocol) == 7
        wait_until_unloaded(server, "counted")
        assert server.statistics("counted")["inference_count"] == loads
        assert len(server.marks("counted-loaded")) >= loads


def test_asking_for_the_metadata_loads_a_model(server):
    assert server.get("/v2/models/clock").json()["inputs"][0]["name"] == "IN"


def test_a_model_with_a_request_a_stream_or_a_sequence_or_in_load_model_stays(server):
    with ThreadPoolExecutor() as pool:
        request = pool.submit(ask, server, "busy", -1)
        stream = pool.submit(server.post, "/v2/models/stream/generate_stream", {"IN": [1]})
        ask(server, "sequence", 5, sequence_id=1, sequence_start=True)
        for gate in "busy", "stream":
            server.wait_at_gate(gate)
        before = len(server.log)
        let_idle_time_pass(server)
        unloaded = [
            name
            for name in ("busy", "stream", "sequence")
            if f"unloading '{name}'" in server.log[before:]
        ]
        for gate in "busy", "stream":
            server.open_gate(gate)
    assert unloaded == [] and not server.marks("pinned-unloaded")
    assert request.result() == -1 and '"OUT":1' in stream.result().text
    assert ask(server, "sequence", 0, sequence_id=1, sequence_end=True) == 5
    wait_until_unloaded(server, "sequence")


def test_a_call_loads_its_callee_even_from_a_warm_up_with_one_load_at_a_time(server):
    assert ask(server, "caller") == 101
    wait_until_unloaded(server, "callee")
    assert ask(server, "caller") == 101


def test_nested_ensembles_load_their_steps_and_load_them_again(server):
    for _ in range(2):
        assert ask(server, "outer", 3) == 3
        wait_until_unloaded(server, "first")
        assert server.is_ready("outer") and server.is_ready()


def test_no_request_fails_however_it_meets_an_unload(server):
    def client(seed):
        pauses = random.Random(seed)
        for value in range(8):
            assert ask(server, "racing", value, ("grpc", "http")[seed % 2]) == value
            time.sleep(pauses.uniform(0.04, 0.25))  # to land on either side of the unload

    with ThreadPoolExecutor() as pool:
        list(pool.map(client, range(2)))


def test_a_failed_load_is_reported_and_tried_again_only_after_a_delay(server):
    def is_backing_off():
        with pytest.raises(InferenceServerException, match=r"failed to load.*no good"):
            ask(server, "broken")
        asked.append(len(server.marks("broken-loaded")))
        return len(asked) > asked[-1]

    asked = []
    wait_until(is_backing_off, "a request that is refused without a load")
    assert server.is_ready() and not server.is_ready("broken")
    (server.scratch / "mended").touch()
    wait_until(lambda: server.is_ready("broken"), "a probe to bring the next try about")
    assert ask(server, "broken") == 1


def test_a_model_that_is_added_later_is_found(server):
    assert server.get("/v2/models/later").status_code in (400, 404)
    write_models(server.repository, {"later": noting()})
    wait_until(lambda: server.is_ready("later"), "the new model")
    assert ask(server, "later") == 1


def test_the_budget_unloads_the_least_recently_used_model_and_the_ensemble_above_it(serve):
    models = {f"heavy_{each}": noting() for each in "abc"} | {"e": ensemble("heavy_b", "heavy_b")}
    server = serve(models, ON_DEMAND, "--memory-budget-mb=280")
    for name in "heavy_a", "e", "heavy_a", "heavy_c":
        ask(server, name)
    wait_until_unloaded(server, "heavy_b")
    assert not server.marks("heavy_a-unloaded")
    assert ask(server, "e") == 1
    wait_until_unloaded(server, "heavy_a")
    assert not server.marks("heavy_c-unloaded")


def test_a_program_can_embed_an_on_demand_server(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    write_models(tmp_path / "models", {"m": model(config=TENSORS)})
    with embedded.Server(tmp_path / "models", model_control_mode="on-demand") as server:
        assert server.infer("m", {"IN": [4]})["OUT"] == 4


def test_the_limits_are_refused_in_another_mode(tmp_path):
    refusal = run_stubd("serve", tmp_path, "--memory-budget-mb=100").stderr
    assert "--memory-budget-mb needs --model-control-mode=on-demand" in refusal
