"""What only a real GPU can show: PyTorch's tensors, tritonclient's regions and placement."""

import numpy as np
import pytest
import tritonclient.grpc

from tests.support.gpu import ADD_ONE, IS_REAL, gpu_cases, gpu_model, run
from tests.support.models import model

pytestmark = pytest.mark.skipif(not IS_REAL, reason="needs a GPU: make test-gpu")

MODELS = {
    "add_one": ADD_ONE,
    "slow_double": gpu_model("""
        import torch

        def respond(request):
            with torch.cuda.stream(torch.cuda.Stream()):
                values = torch.from_dlpack(tensor(request))
                torch.cuda._sleep(200_000_000)
                return reply(OUT=values.mul_(2))
    """),
    "cases": gpu_cases("""
        import torch

        def dtypes(request):
            found = []
            for dtype in torch.float16, torch.bfloat16, torch.float32, torch.int64, torch.uint8:
                sent = torch.full((N,), 3, dtype=dtype, device="cuda")
                back = torch.from_dlpack(output(calling("slow_double", IN=sent).exec()))
                found.append(back.is_cuda and back.dtype == dtype and bool((back == 6).all()))
            return found

        def to_cupy(request):
            return seen(output(calling("add_one", IN=torch.ones(N, device="cuda")).exec()))
    """),
    "placed": model(
        """
        class TritonPythonModel:
            def initialize(self, args):
                mark("placed", f"{args['model_instance_kind']} {args['model_instance_device_id']}")

            def execute(self, requests):
                import torch
                torch.ones(2, device="cuda")[torch.tensor([5], device="cuda")].cpu()
        """,
        "instance_group { kind: KIND_GPU gpus: 0 }",
    ),
}


@pytest.fixture(scope="module")
def server(serve_gpu_for_module):
    return serve_gpu_for_module(MODELS, "--allow-client-shm=true")


def test_torch_tensors_make_the_round_trip_behind_a_slow_kernel(server):
    assert run(server, "dtypes") == [True] * 5


def test_a_torch_tensor_reaches_a_cupy_model(server):
    assert run(server, "to_cupy") == ["gpu", 2]


def test_an_instance_is_told_its_gpu(server):
    assert server.marks("placed")[0] == "GPU 0"


def test_a_device_side_assert_in_a_model_without_cupy_is_a_crash(server):
    with pytest.raises(tritonclient.grpc.InferenceServerException, match="met a device-side"):
        server.infer("placed", IN=[1])


def test_a_region_made_by_tritonclient_is_read_and_written(server):
    from tritonclient.utils import cuda_shared_memory as regions

    client, region = server.client("grpc"), regions.create_shared_memory_region("r", 12, 0)
    regions.set_shared_memory_region(region, [np.float32([1, 2, 3])])
    client.register_cuda_shared_memory("r", regions.get_raw_handle(region), 0, 12)
    given = tritonclient.grpc.InferInput("IN", [3], "FP32").set_shared_memory("r", 12)
    wanted = tritonclient.grpc.InferRequestedOutput("OUT")
    wanted.set_shared_memory("r", 12)
    client.infer("add_one", [given], outputs=[wanted])
    client.unregister_cuda_shared_memory("r")
    assert regions.get_contents_as_numpy(region, np.float32, [3]).tolist() == [2, 3, 4]
    regions.destroy_shared_memory_region(region)
