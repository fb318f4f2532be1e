import pytest
from tritonclient.utils import InferenceServerException

from tests.support.models import ECHO, model, signature, write_models
from tests.support.scheduling import Stream, adding, control, ensemble, index

SLOW_TO_START = f"""{ECHO}
    def initialize(self, args):
        hold("start")
"""
LOGS_BATCHES = """
class TritonPythonModel:
    def execute(self, requests):
        mark("batches", [given(request).tolist() for request in requests])
        return [answer(OUT=given(request)) for request in requests]
"""
WARM_UP = """max_batch_size: 2 model_warmup [
  { name: "a" batch_size: 2 count: 2
    inputs { key: "IN" value { data_type: TYPE_UINT8 dims: 1 zero_data: true } } },
  { name: "b" batch_size: 1
    inputs { key: "IN" value { data_type: TYPE_UINT8 dims: 2 input_data_file: "b" } } } ]"""


def versions(policy):
    return {path: text for n in (1, 2, 10) for path, text in adding(n, policy, str(n)).items()}


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory):
    second = tmp_path_factory.mktemp("second")
    write_models(second, {"elsewhere": adding(7)})
    renamed = adding(3, 'default_model_filename: "main.py"')
    renamed["1/main.py"], renamed["1/model.py"] = renamed["1/model.py"], "raise SystemExit"
    models = {
        "latest": versions(""),
        "some": versions("version_policy { specific { versions: [1, 2] } }"),
        "renamed": renamed,
        "bare": model(version=""),
        "warm": model(LOGS_BATCHES, signature("UINT8") + WARM_UP) | {"warmup/b": b"\4\5"},
        "spans": ensemble("elsewhere IN x", "some:1 x OUT"),
    }
    return serve_for_module(models, f"--model-repository={second}")


@pytest.mark.parametrize(
    ("name", "version", "expected"),
    [
        ("latest", "", 10),
        ("some", "", 2),
        ("some", "1", 1),
        ("renamed", "", 3),
        ("bare", "1", 0),
        ("elsewhere", "", 7),
        ("spans", "", 8),
    ],
)
def test_a_request_reaches_the_code_that_it_names(server, name, version, expected):
    assert server.infer(name, options={"model_version": version}, IN=[0])["OUT"] == expected


def test_a_version_outside_the_policy_is_not_found(server):
    with pytest.raises(InferenceServerException, match=r"NOT_FOUND.*loaded are \[1, 2\]"):
        server.infer("some", options={"model_version": "10"}, IN=[0])


def test_a_step_is_loaded_once(server):
    assert len(server.marks("started-elsewhere")) == 1


def test_warm_up_runs_before_the_model_is_ready_and_counts_nowhere(server):
    assert server.marks("batches") == ["[[[0]], [[0]]]"] * 2 + ["[[[4, 5]]]"]
    assert server.statistics("warm")["execution_count"] == 0


@pytest.mark.parametrize("action", ["load", "unload"])
def test_model_control_outside_explicit_mode_names_the_flag(server, action):
    reply = control(server, action, "latest")
    assert (reply.status_code, "--model-control-mode=explicit" in reply.text) == (503, True)


def test_models_load_side_by_side_and_early_requests_wait_for_them(serve):
    server = serve({"a": model(SLOW_TO_START), "b": model(SLOW_TO_START)}, wait=False)
    server.wait_at_gate("start", 2)
    assert server.get("/v2/health/live").ok
    assert not server.is_ready()
    assert index(server, "a") == [{"name": "a", "state": "LOADING"}]
    stream = Stream(server)
    for value in range(3):
        stream.send("a", IN=[value])
    with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
        server.infer("b", options={"client_timeout": 0.3}, IN=[0])
    server.open_gate("start")
    assert stream.values(3) == [[0], [1], [2]]


@pytest.fixture
def twin(tmp_path):
    """A second repository, with a model of the same name as one in the first."""
    write_models(tmp_path, {"m": adding(2), "second": ensemble("m IN OUT")})
    return {"m": adding(1), "first": ensemble("m IN OUT")}, f"--model-repository={tmp_path}"


def test_one_name_in_two_repositories_stops_the_start(serve, twin):
    server = serve(*twin, wait=False)
    assert server.process.wait(60) != 0
    assert "--model-namespacing=true" in server.log


def test_with_namespacing_an_ensemble_uses_the_model_of_its_own_repository(serve, twin):
    server = serve(*twin, "--model-namespacing=true")
    assert [server.infer(name, IN=[0])["OUT"] for name in ("first", "second")] == [1, 2]
    with pytest.raises(InferenceServerException, match="2 identifiers of model 'm'"):
        server.infer("m", IN=[0])


CALLS_M = """
class TritonPythonModel:
    def execute(self, requests):
        call = pb_utils.InferenceRequest(
            model_name="m", inputs=requests[0].inputs(), requested_output_names=["OUT"]
        )
        return [call.exec()]
"""


def test_with_namespacing_a_call_never_falls_back_to_another_repositorys_model(serve, twin):
    models = {"m": model("raise ValueError", signature("INT64")), "caller": model(CALLS_M)}
    server = serve(models, twin[1], "--model-namespacing=true", "--exit-on-error=false")
    assert server.infer("second", IN=[0])["OUT"] == 2
    with pytest.raises(InferenceServerException, match="it failed to load"):
        server.infer("caller", IN=[0])
