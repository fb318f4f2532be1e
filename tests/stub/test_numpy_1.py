"""A stub in an environment that has NumPy 1 and nothing else."""

import sys

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from stubd_shm.datatypes import BY_NUMPY
from tests.support.inside import cases, run
from tests.support.models import model, parameter
from tests.support.pythons import make_venv

pytestmark = pytest.mark.skipif(sys.version_info >= (3, 13), reason="NumPy 1 ends at Python 3.12")

CODE = """
    def versions(request):
        import importlib.util
        return [np.__version__[0], sys.prefix, importlib.util.find_spec("grpc") is None]

    def echo(request):
        return answer(OUT=got(asking("echo", IN=given(request)).exec()))

    def dlpack(request):
        tensor = pb_utils.get_input_tensor_by_name(request, "IN")
        return pb_utils.InferenceResponse([pb_utils.Tensor.from_dlpack("OUT", tensor)])

    def empty(request):
        array = pb_utils.empty(100_000, np.int32)
        array += 3
        return answer(OUT=array)
"""


@pytest.fixture(scope="session")
def numpy_1(tmp_path_factory):
    return make_venv(tmp_path_factory.mktemp("numpy-1"), sys.executable, "numpy<2")


@pytest.fixture(scope="module")
def server(serve_for_module, numpy_1):
    old = cases(CODE, parameter("EXECUTION_ENV_PATH", numpy_1))
    return serve_for_module({"old": old, "echo": model()})


def test_the_model_runs_in_its_own_environment(server, numpy_1):
    assert run(server, "old", "versions") == ["1", str(numpy_1), True]


@pytest.mark.parametrize("rows", [0, 3, 10_000])
@pytest.mark.parametrize("dtype", BY_NUMPY, ids=str)
def test_each_datatype_makes_the_round_trip(server, dtype, rows):
    data = np.random.default_rng(0).integers(0, 100, (rows, 2))
    data = (data.astype(bytes) if dtype.hasobject else data).astype(dtype)
    output = run(server, "old", "echo", IN=data)["OUT"]
    assert output.dtype == dtype
    assert np.array_equal(output, data)


@pytest.mark.parametrize("size", [3, 10_000])
def test_bf16_makes_the_round_trip(server, size):
    bits = np.arange(size, dtype=np.uint16)
    request = service_pb2.ModelInferRequest(model_name="old")
    request.inputs.add(name="CASE", datatype="BYTES", shape=[1])
    request.inputs.add(name="IN", datatype="BF16", shape=[size])
    request.raw_input_contents.extend([b"\6\0\0\0dlpack", bits.tobytes()])
    with grpc.insecure_channel(server.address("grpc")) as channel:
        response = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request)
    assert response.outputs[0].datatype == "BF16"
    assert response.raw_output_contents == [bits.tobytes()]


def test_an_output_is_allocated_in_shared_memory(server):
    assert np.array_equal(run(server, "old", "empty")["OUT"], np.full(100_000, 3))
