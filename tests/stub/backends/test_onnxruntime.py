import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import onnxruntime
import psutil
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.environments import load
from tests.support.models import parameter, signature, write_models
from tests.support.pythons import find_python, make_venv

RANDOM = np.random.default_rng(0)
# A batch leaves when it is full, and not before.
BATCH_OF_4 = "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 50000000 }\n"


def graph(text):
    header = '<ir_version: 9, opset_import: ["" : 20, "ai.onnx.ml" : 1]>\ng '
    return onnx.parser.parse_model(header + text).SerializeToString()


def files(content, config=None):
    return {"1/model.onnx": content} | ({} if config is None else {"config.pbtxt": config})


def own_answer(content, **inputs):
    session = onnxruntime.InferenceSession(content)
    names = [each.name for each in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


SOFTMAX = graph("(float[N, M] IN) => (float[N, M] OUT) { OUT = Softmax(IN) }")
DOWN_COLUMNS = graph("(float[N, 2] IN) => (float[N, 2] OUT) { OUT = Softmax<axis=0>(IN) }")
FIXED = graph("(float[2, 3] IN) => (float[2, 3] OUT) { OUT = Neg(IN) }")
# ROWS says how many rows the call had.
COUNTING = graph("""(float[N, M] IN) => (float[N, M] OUT, int64[N] ROWS) {
    OUT = Softmax(IN)   n = Shape<end=1>(IN)   ROWS = Expand(n, n) }""")
LOOKUP = graph("""(int64[N] IN) => (float[N] OUT) <float[3] table = {10, 20, 30}> {
    OUT = Gather(table, IN) }""")
DOUBLED_TEXT = graph("(string[N] IN) => (string[N] OUT) { OUT = StringConcat(IN, IN) }")
PICK = graph("(float[3] IN, int64 AT) => (float OUT) { OUT = Gather(IN, AT) }")
SUM = graph("""(float[N, 1] IN, float[N, 1] BEFORE) => (float[N, 1] OUT, float[N, 1] AFTER) {
    OUT = Add(IN, BEFORE)   AFTER = Identity(OUT) }""")
LAST_OF_EACH = graph("""(float[T] IN, int32[N] ENDS) => (float[N] OUT) <int32 one = {1}> {
    at = Sub(ENDS, one)   OUT = Gather(IN, at) }""")
WITH_MAP = graph("""(float[N, 2] IN) => (float[N, 2] OUT, seq(map(int64, float)) MAPS) {
    OUT = Neg(IN)   MAPS = ai.onnx.ml.ZipMap<classlabels_int64s=[0, 1]>(IN) }""")
STATE = """max_batch_size: 2 sequence_batching { state {
    input_name: "BEFORE" output_name: "AFTER" data_type: TYPE_FP32 dims: [1]
    initial_state { name: "zero" data_type: TYPE_FP32 dims: [1] zero_data: true } } }"""
RAGGED = """input { name: "IN" data_type: TYPE_FP32 dims: [-1] allow_ragged_batch: true }
    batch_input { kind: BATCH_ACCUMULATED_ELEMENT_COUNT target_name: "ENDS"
                  data_type: TYPE_INT32 source_input: "IN" }"""

WITHOUT_ONNXRUNTIME = """
import sys

class Hide:
    def find_spec(name, *_):
        if name == "onnxruntime":
            raise ModuleNotFoundError(f"No module named {name!r}")

sys.meta_path.insert(0, Hide)
"""


@pytest.fixture(scope="module")
def server(serve_for_module):
    models = {
        "bare": files(DOWN_COLUMNS),
        "flat": {"model.onnx": SOFTMAX},
        "counting": files(COUNTING, 'platform: "onnxruntime_onnx"\n' + BATCH_OF_4),
        "lookup": files(LOOKUP, 'backend: "onnxruntime"\n' + BATCH_OF_4),
        "text": files(DOUBLED_TEXT),
        "pick": files(PICK),
        "sum": files(SUM, STATE),
        "ragged": files(LAST_OF_EACH, BATCH_OF_4 + RAGGED),
        "with_map": files(WITH_MAP),
    }
    return serve_for_module(models, "--model-control-mode=explicit", "--load-model=*")


def add(server, name, model):
    write_models(server.repository, {name: model})
    return load(server, name)


def together(server, name, arrays):
    with ThreadPoolExecutor(len(arrays)) as pool:
        return [pool.submit(server.infer, name, IN=array) for array in arrays]


@pytest.mark.parametrize(
    ("name", "content"), [("bare", DOWN_COLUMNS), ("flat", SOFTMAX)], ids=[0, 1]
)
def test_a_file_alone_answers_as_onnxruntime_does(server, protocol, name, content):
    values = RANDOM.random((9, 2), np.float32)
    expected = own_answer(content, IN=values)["OUT"]
    np.testing.assert_array_equal(server.infer(name, protocol, IN=values)["OUT"], expected)


def test_the_signature_comes_from_the_file(server):
    metadata = server.get("/v2/models/counting").json()
    assert metadata["platform"] == "onnxruntime_onnx"
    assert metadata["inputs"] == [{"name": "IN", "datatype": "FP32", "shape": [-1, -1]}]
    assert metadata["outputs"][1] == {"name": "ROWS", "datatype": "INT64", "shape": [-1, 1]}


def test_a_free_first_axis_is_not_taken_for_a_batch(server):
    assert server.get("/v2/models/bare/config").json()["max_batch_size"] == 0


def test_dims_that_leave_the_first_axis_out_turn_batching_on(server):
    assert add(server, "hinted", files(SOFTMAX, signature())) is None
    config = server.get("/v2/models/hinted/config").json()
    assert config["max_batch_size"] == 4 and "dynamic_batching" in config


def test_the_default_batch_size_applies_where_the_file_allows(serve):
    models = {"free": files(SOFTMAX), "fixed": files(FIXED)}
    server = serve(models, "--backend-config=default-max-batch-size=16")
    sizes = [server.get(f"/v2/models/{name}/config").json()["max_batch_size"] for name in models]
    assert sizes == [16, 0]


def test_a_batch_is_one_call_and_each_request_gets_its_rows(server):
    arrays = [RANDOM.random((rows, 5), np.float32) for rows in (1, 2, 1)]
    for array, future in zip(arrays, together(server, "counting", arrays), strict=True):
        assert future.result()["ROWS"].tolist() == [[4]] * len(array)
        np.testing.assert_array_equal(future.result()["OUT"], own_answer(SOFTMAX, IN=array)["OUT"])


def test_one_requests_bad_value_does_not_fail_its_batch(server):
    *good, bad = together(server, "lookup", [[[2]], [[0]], [[1]], [[7]]])
    assert [each.result()["OUT"].item() for each in good] == [30, 10, 20]
    assert "out of data bounds" in str(bad.exception())


def test_ragged_inputs_are_joined_end_to_end(server):
    arrays = [np.arange(size, dtype=np.float32)[None] for size in (1, 5, 2, 9)]
    answers = [each.result()["OUT"].item() for each in together(server, "ragged", arrays)]
    assert answers == [0, 4, 1, 8]


def test_bytes_are_text_to_the_model(server):
    outputs = server.infer("text", IN=np.array(["né".encode(), b""], object))
    assert outputs["OUT"].tolist() == ["néné".encode(), b""]


def test_bytes_that_are_not_text_are_refused(server):
    with pytest.raises(InferenceServerException, match="input 'IN' must be UTF-8"):
        server.infer("text", IN=np.array([b"\xff"], object))


def test_scalars_travel_with_one_dimension(server):
    assert server.infer("pick", IN=np.float32([4, 5, 6]), AT=[1])["OUT"].tolist() == [5]


def test_an_output_that_is_no_tensor_is_left_out(server):
    assert list(server.infer("with_map", IN=np.float32([[1, 2]]))) == ["OUT"]


def test_a_sequence_keeps_its_state(server):
    totals = [
        server.infer(
            "sum", options={"sequence_id": 1, "sequence_start": step == 1}, IN=np.float32([[step]])
        )["OUT"].item()
        for step in (1, 2, 3)
    ]
    assert totals == [1, 3, 6]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (signature("INT32", "2, 3"), "expects datatype TYPE_INT32 for input 'IN'"),
        (signature(dims="2, 4"), "expects [2, 3] but the configuration specifies [2, 4]"),
        (signature().replace('"IN"', '"X"'), "input 'X', allowed inputs are: IN"),
        ("max_batch_size: 8", "Set max_batch_size to 0"),
        (parameter("intra_op_thread_count", "many"), "must be a whole number"),
        ('backend: "onnxruntime" default_model_filename: "a.onnx"', "unable to find"),
    ],
)
def test_a_config_that_contradicts_the_file_does_not_load(server, config, words):
    assert words in add(server, "contrary", files(FIXED, config))


def test_tritons_options_are_accepted(server):
    options = ["execution_mode", "enable_mem_arena", "session.intra_op.allow_spinning"]
    config = "optimization { graph { level: 2 } }" + "".join(parameter(n, 1) for n in options)
    assert add(server, "tuned", files(FIXED, config)) is None
    assert server.infer("tuned", IN=np.ones((2, 3), np.float32))["OUT"].sum() == -6


def test_a_framework_that_is_missing_is_named_with_its_extra(serve, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_ONNXRUNTIME)
    flag = "--model-control-mode=explicit"
    error = load(serve({"m": files(FIXED)}, flag, env={"PYTHONPATH": str(tmp_path)}), "m")
    assert "pip install 'stubd[onnx]'" in error


def test_a_corrupt_file_does_not_load(server):
    assert "INVALID_PROTOBUF" in add(server, "corrupt", files(b"not a model"))


def test_instances_share_the_cores_unless_told_otherwise(server):
    def threads(name, config):
        before = {each.pid for each in server.stubs()}
        assert add(server, name, files(SOFTMAX, config)) is None
        new = {each.pid for each in server.stubs()} - before
        return min(psutil.Process(pid).num_threads() for pid in new)

    single = threads("single", parameter("intra_op_thread_count", 1))
    assert threads("five", parameter("intra_op_thread_count", 5)) == single + 4
    share = max(len(os.sched_getaffinity(0)) // 2, 1)
    assert threads("pair", "instance_group { count: 2 kind: KIND_CPU }") == single + share - 1


def test_the_backend_runs_in_a_models_own_python(serve, tmp_path):
    venv = make_venv(tmp_path / "venv", find_python("3.10"), "numpy<2", "onnxruntime")
    model = files(FIXED, parameter("EXECUTION_ENV_PATH", venv))
    server = serve({"m": model}, f"--environment-cache={tmp_path / 'cache'}")
    values = RANDOM.random((2, 3), np.float32)
    np.testing.assert_array_equal(server.infer("m", IN=values)["OUT"], -values)
