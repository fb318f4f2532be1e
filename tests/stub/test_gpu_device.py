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
        import gc, torch

        def to_torch_only(request):
            return seen(output(calling("torch_only", IN=ones()).exec()))

        def dtypes(request):
            found = []
            for dtype in torch.float16, torch.bfloat16, torch.float32, torch.int64, torch.uint8:
                sent = torch.full((N,), 3, dtype=dtype, device="cuda")
                back = torch.from_dlpack(output(calling("slow_double", IN=sent).exec()))
                found.append(back.is_cuda and back.dtype == dtype and bool((back == 6).all()))
            return found

        def to_cupy(request):
            return seen(output(calling("add_one", IN=torch.ones(N, device="cuda")).exec()))

        def dropped_in_capture(request):
            cycle = [torch.from_dlpack(pb_utils.empty(N, np.float32, device=0))]
            cycle.append(cycle)
            values, graph = torch.zeros(2, device="cuda"), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                del cycle
                gc.collect()
                values += 1
            graph.replay()
            return values.tolist()

        def stacked_dtypes(request):
            found = []
            for dtype in torch.bool, torch.float16, torch.bfloat16, torch.int64:
                parts = [torch.rand(count, 300_000).round().to(dtype) for count in (1, 5, 2)]
                requests = [calling("nobody", IN=each) for each in parts]
                batch = torch.from_dlpack(pb_utils.stack(requests, "IN", device=0))
                found.append(batch.is_cuda and torch.equal(batch.cpu(), torch.cat(parts)))
            return found

        def graphed_networks(request):
            layers = [torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.Flatten()]
            network = torch.nn.Sequential(*layers, torch.nn.Linear(8 * 36, 5)).cuda().eval()
            for function in network, torch.jit.script(network):
                graphed = pb_utils.cuda_graphs(function, 8)
                for count in 3, 1, 8, 5, 9:
                    images = torch.rand(count, 3, 8, 8, device="cuda")
                    with torch.cuda.stream(torch.cuda.Stream()):
                        torch.cuda.synchronize()
                        torch.testing.assert_close(
                            graphed(images), network(images).detach(), atol=1e-2, rtol=1e-2
                        )
    """),
    "torch_only": model(
        """
        sys.modules["cupy"] = None
        import torch

        class TritonPythonModel:
            def execute(self, requests):
                values = torch.from_dlpack(pb_utils.get_input_tensor_by_name(requests[0], "IN"))
                assert values.is_cuda
                output = pb_utils.Tensor.from_dlpack("OUT", values + 1)
                return [pb_utils.InferenceResponse([output])]
        """,
        ADD_ONE["config.pbtxt"],
    ),
    "last_gpu": model("""
        import torch

        class TritonPythonModel:
            def execute(self, requests):
                gpu = torch.cuda.device_count() - 1
                batch = torch.from_dlpack(pb_utils.stack(requests, "IN", device=gpu))
                return pb_utils.split(requests, {"OUT": batch + 1})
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


def test_a_model_with_torch_but_no_cupy_takes_and_gives_gpu_tensors(server):
    assert run(server, "to_torch_only") == ["gpu", 2]


def test_the_collector_may_drop_a_tensor_while_torch_captures(server):
    assert run(server, "dropped_in_capture") == [1, 1]


def test_stack_gives_torch_a_batch_of_any_datatype(server):
    assert run(server, "stacked_dtypes") == [True] * 4


def test_graphs_of_real_layers_give_the_eager_results_on_any_stream(server):
    run(server, "graphed_networks")
    assert "without CUDA graphs" not in server.log


def test_a_model_that_uses_only_the_last_gpu_returns_its_tensors(server):
    assert server.infer("last_gpu", IN=np.float32([1, 2]))["OUT"].tolist() == [2, 3]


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
