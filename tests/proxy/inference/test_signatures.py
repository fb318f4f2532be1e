"""What a model declares: how the endpoints describe it, and how requests are fitted to it."""

import json

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.models import model, signature
from tests.support.server import PROTOCOLS
from tests.support.wire import PARAMETERS_CODE, document

SHAPES = model(
    """
    class TritonPythonModel:
        def execute(self, requests):
            return [self.describe(request) for request in requests]

        def describe(self, request):
            seen = {each.name(): each.shape() for each in request.inputs()}
            return answer(SEEN=np.array([[json.dumps(seen)]], object), OUT=given(request, "in:0"))
    """,
    """
    max_batch_size: 4
    input { name: "in:0" data_type: TYPE_INT32 dims: [1] reshape { shape: [] } }
    input {
      name: "EXTRA" data_type: TYPE_FP32 optional: true dims: [-1, 4] reshape { shape: [-1, 2, 2] }
    }
    output { name: "OUT" data_type: TYPE_INT32 dims: [1] reshape { shape: [] } }
    output { name: "SEEN" data_type: TYPE_STRING dims: [1] }
    """,
)
SCORES = """
max_batch_size: 2
input { name: "IN" data_type: TYPE_FP32 dims: [-1] }
output { name: "OUT" data_type: TYPE_FP32 dims: [-1] label_filename: "labels.txt" }
"""
ROWS = {"in:0": np.int32([[1], [2]])}


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(
        {
            "shapes": SHAPES,
            "liar": model(config=signature("INT32", output="FP64")),
            "scores": model(config=SCORES) | {"labels.txt": "cat\r\nchien é\r\nemu\r\n"},
            "plain": model(),
            "parameters": model(PARAMETERS_CODE),
        },
        "--http-header-forward-pattern=^x-user",
        "--grpc-header-forward-pattern=^x-user",
    )


def as_json(protocol):
    return {"as_json": True} if protocol == "grpc" else {}


def asking_for(protocol, name, **keywords):
    return {"outputs": [PROTOCOLS[protocol].InferRequestedOutput(name, **keywords)]}


def test_health_tells_a_model_from_an_absent_one(server, protocol):
    client = server.client(protocol)
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("shapes", "1")
    assert not client.is_model_ready("shapes", "2")
    assert not client.is_model_ready("absent")


def test_the_server_names_itself_and_its_extensions(server, protocol):
    metadata = server.client(protocol).get_server_metadata(**as_json(protocol))
    assert metadata["name"] == "stubd"
    assert {"binary_tensor_data", "classification"} <= set(metadata["extensions"])


def test_metadata_has_the_shapes_that_clients_send(server, protocol):
    metadata = server.client(protocol).get_model_metadata("shapes", **as_json(protocol))
    assert (metadata["versions"], metadata["platform"]) == (["1"], "python")
    assert [
        (each["name"], each["datatype"], list(map(int, each["shape"])))
        for each in metadata["inputs"]
    ] == [("in:0", "INT32", [-1, 1]), ("EXTRA", "FP32", [-1, -1, 4])]


def test_the_config_is_served_with_its_defaults(server, protocol):
    config = server.client(protocol).get_model_config("shapes", **as_json(protocol))
    config = config.get("config", config)
    assert (config["name"], config["backend"], config["max_batch_size"]) == ("shapes", "python", 4)


def test_statistics_count_rows_and_leave_out_refused_requests(server, protocol):
    def counts():
        found = server.client(protocol).get_inference_statistics("shapes", **as_json(protocol))
        (entry,) = found["model_stats"]
        failures = entry["inference_stats"]["fail"].get("count", 0)
        return np.int64(
            [entry.get("inference_count", 0), entry.get("execution_count", 0), failures]
        )

    before = counts()
    server.infer("shapes", protocol, **ROWS)
    with pytest.raises(InferenceServerException):
        server.infer("shapes", protocol, WRONG=[1])
    assert list(counts() - before) == [2, 1, 0]


@pytest.mark.parametrize(("name", "version"), [("absent", ""), ("shapes", "2")])
def test_an_absent_model_or_version_is_not_found(server, protocol, name, version):
    with pytest.raises(InferenceServerException, match=name) as caught:
        server.infer(name, protocol, {"model_version": version}, **ROWS)
    assert caught.value.status() in ("404", "StatusCode.NOT_FOUND")


def test_reshape_is_applied_on_the_way_in_and_undone_on_the_way_out(server, protocol):
    result = server.infer("shapes", protocol, **ROWS, EXTRA=np.zeros((2, 3, 4), np.float32))
    assert json.loads(result["SEEN"].item()) == {"in:0": [2], "EXTRA": [2, 3, 2, 2]}
    assert result["OUT"].tolist() == [[1], [2]]


def test_an_optional_input_may_be_left_out(server, protocol):
    assert json.loads(server.infer("shapes", protocol, **ROWS)["SEEN"].item()) == {"in:0": [2]}


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"EXTRA": np.zeros((1, 1, 4), np.float32)}, r"missing required input\(s\) \['in:0'\]"),
        ({"in": np.int32([[1]])}, r"input 'in' for model 'shapes'. Its inputs are \['in:0'"),
        (ROWS | {"EXTRA": np.zeros((1, 1, 4), np.float32)}, "it has 1, and 'in:0' has 2"),
    ],
)
def test_wrong_inputs_are_named(server, protocol, arrays, words):
    with pytest.raises(InferenceServerException, match=words):
        server.infer("shapes", protocol, **arrays)


def test_only_requested_outputs_are_sent(server, protocol):
    assert list(server.infer("shapes", protocol, asking_for(protocol, "OUT"), **ROWS)) == ["OUT"]


def test_an_unknown_output_is_refused_with_the_known_ones(server, protocol):
    with pytest.raises(InferenceServerException, match=r"'out' for model 'shapes'.*'OUT','SEEN'"):
        server.infer("shapes", protocol, asking_for(protocol, "out"), **ROWS)


def test_an_output_that_contradicts_the_config_is_labelled_truly_and_logged_once(server):
    for size, protocol in enumerate(PROTOCOLS, start=1):
        array = np.arange(size, dtype=np.int32)
        result = server.infer("liar", protocol, IN=array)["OUT"]
        np.testing.assert_array_equal(result, array, strict=True)
    assert server.log.count("model 'liar' returned output 'OUT' as INT32") == 1


def test_classification_gives_each_rows_best_with_their_labels(server, protocol):
    scores = np.float32([[0.25, 0.5, np.nan, 2], [1, 1, 3, -1]])
    result = server.infer("scores", protocol, asking_for(protocol, "OUT", class_count=2), IN=scores)
    assert result["OUT"].tolist() == [
        [b"2.000000:3", "0.500000:1:chien é".encode()],
        [b"3.000000:2:emu", b"1.000000:0:cat"],
    ]


@pytest.mark.parametrize(
    ("scores", "classes"),
    [
        (np.int8([-128, 127]), [b"127:1", b"-128:0"]),
        (np.uint64([0, 2**64 - 1]), [b"18446744073709551615:1", b"0:0"]),
        (np.array([False, True]), [b"1:1", b"0:0"]),
        (np.float32([]), []),
    ],
)
def test_classification_is_cut_to_the_number_of_classes(server, protocol, scores, classes):
    options = asking_for(protocol, "OUT", class_count=9)
    assert server.infer("plain", protocol, options, IN=scores)["OUT"].tolist() == classes


def test_classification_of_strings_is_an_error(server, protocol):
    options = asking_for(protocol, "OUT", class_count=1)
    with pytest.raises(InferenceServerException, match="output 'OUT': it is BYTES"):
        server.infer("plain", protocol, options, IN=np.array([b"a"], object))


def parameters_seen(server, protocol, **options):
    return json.loads(server.infer("parameters", protocol, options, IN=[1])["OUT"].item())


def test_the_model_gets_the_parameters_that_are_not_the_servers(server, protocol):
    parameters = {"flag": True, "count": -(2**63), "ratio": 0.1, "text": 'é"\n'}
    seen = parameters_seen(server, protocol, parameters=parameters, priority=1, sequence_id=5)
    assert json.dumps(seen, sort_keys=True) == json.dumps(parameters, sort_keys=True)


def test_only_matching_headers_are_forwarded(server, protocol):
    seen = parameters_seen(server, protocol, headers={"x-user": "ann", "x-secret": "s"})
    assert seen == {"x-user": "ann"}


def test_a_parameter_cannot_replace_a_forwarded_header(server, protocol):
    seen = parameters_seen(server, protocol, headers={"x-user": "ann"}, parameters={"x-user": "b"})
    assert seen == {"x-user": "ann"}


def test_a_parameter_stays_with_its_own_request(server):
    client, headers = server.client("http"), {"x-user": "ann"}
    for key in "ab":  # the same head both times, so the second is not parsed again
        result = client.infer("parameters", [], headers=headers, parameters={key: 1})
        assert json.loads(result.as_numpy("OUT").item()) == {key: 1, **headers}


@pytest.mark.parametrize(
    "parameters",
    [{"a": None}, {"a": [1]}, {"triton_a": 1}, {"priority": -1}, {"sequence_start": 1}],
)
def test_a_bad_parameter_is_named(server, parameters):
    response = server.post("/v2/models/parameters/infer", document(parameters=parameters))
    assert response.status_code == 400
    assert f"parameter '{next(iter(parameters))}'" in response.json()["error"]
