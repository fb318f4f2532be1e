"""One repository, whose native models run in Triton and whose others run in stubd."""

import numpy as np
import onnx.parser
import pytest

from tests.support import sidecar
from tests.support.models import model, signature, write_models
from tests.support.native import build_backends, native_model, repeated, runs
from tests.support.sidecar import pipeline, with_parameters
from tests.support.waiting import wait_until

NEGATE = onnx.parser.parse_model(
    '<ir_version: 9, opset_import: ["" : 20]> g (float[N] IN) => (float[N] OUT) { OUT = Neg(IN) }'
).SerializeToString()
SIZES = pytest.mark.parametrize("count", [3, 1 << 20], ids=["small", "large"])


@pytest.fixture(scope="module")
def triton(make_triton_for_module, tmp_path_factory):
    repository = tmp_path_factory.mktemp("shared")
    models = {
        "native": native_model(),
        "either": native_model("onnxruntime") | {"1/model.onnx": NEGATE},
        "caller": model(sidecar.CALLER, signature()),
        "local": sidecar.ECHO,
        "mixed": pipeline("local", "native", "local"),
    }
    write_models(repository, models)
    flags = "--model-control-mode=explicit", "--load-model=native", "--load-model=either"
    triton = make_triton_for_module(repository, *flags)
    triton.add_backends(build_backends(tmp_path_factory.mktemp("lib"), "repeat", "onnxruntime"))
    return triton.start()


@pytest.fixture(scope="module")
def stubd(serve_for_module, triton):
    stubd = serve_for_module(triton.repository, *sidecar.sharing_upstream(triton))
    large = repeated(1, 1 << 20)[0]
    wait_until(lambda: stubd.infer("native", IN=large) and len(triton.regions()) >= 2, "regions")
    return stubd


@SIZES
def test_a_client_reaches_a_native_model(stubd, protocol, count):
    values, expected = repeated(2, count)
    assert np.array_equal(stubd.infer("native", protocol, IN=values)["OUT"], expected)


@SIZES
def test_a_python_model_calls_a_native_one(stubd, count):
    values, expected = repeated(3, count)
    answer = stubd.infer("caller", options=with_parameters(callee="native"), IN=values)
    assert np.array_equal(answer["OUT"], expected + 1)


@SIZES
def test_an_ensemble_has_a_native_step_between_python_ones(stubd, triton, count):
    (values, expected), before = repeated(4, count), runs(triton)
    assert np.array_equal(stubd.infer("mixed", IN=values)["OUT"], expected)
    assert runs(triton) == before + 1
    assert not triton.is_ready("mixed") and not triton.is_ready("local")


def test_a_backend_that_both_servers_have_runs_in_triton(stubd):
    assert stubd.infer("either", IN=np.float32([2, 5]))["OUT"].tolist() == [2, 5, 2, 5]


def test_a_local_backend_runs_in_stubd_although_triton_has_loaded_the_model(serve, triton):
    stubd = serve(triton.repository, sidecar.upstream(triton), "--local-backend=onnxruntime")
    values = np.float32([2, 5])
    assert stubd.infer("either", IN=values)["OUT"].tolist() == [-2, -5]
    called = stubd.infer("caller", options=with_parameters(callee="either"), IN=values)
    assert called["OUT"].tolist() == [-1, -4]
    assert stubd.infer("native", IN=values)["OUT"].tolist() == [2, 5, 2, 5]
    names = [row["name"] for row in stubd.post("/v2/repository/index").json()]
    assert names == ["caller", "either", "local", "mixed", "native"]


def test_a_local_backend_that_stubd_lacks_fails_the_load_and_says_so(serve, triton):
    flags = "--local-backend=repeat", "--model-control-mode=explicit"
    stubd = serve(triton.repository, sidecar.upstream(triton), *flags)
    error = stubd.post("/v2/repository/models/native/load").json()["error"]
    assert "'repeat'" in error and not stubd.is_ready("native")
    assert "--local-backend=repeat is not one of onnxruntime" in stubd.log
