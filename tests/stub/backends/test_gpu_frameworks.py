"""PyTorch and ONNX Runtime on a GPU: device tensors in the backends, and CUDA graphs."""

import numpy as np
import onnx.parser
import onnxruntime
import pytest

from tests.support.gpu import IS_REAL, calls, gpu_cases, on_stand_in, run, wait_for_empty_pool
from tests.support.manual import block, runs
from tests.support.models import signature

ON_GPU = "instance_group { kind: KIND_GPU gpus: 0 }\n"
THREE_ROWS = """
    max_batch_size: 8
    dynamic_batching { preferred_batch_size: 3 max_queue_delay_microseconds: 60000000 }
"""
ROW = signature(dims="2")
NET = """
import torch

class Net(torch.nn.Module):
    def forward(self, x):
        assert x.is_cuda
        return (x * 2).t().contiguous().t()
"""
NEGATE = onnx.parser.parse_model(
    '<ir_version: 9, opset_import: ["" : 20]>'
    "g (float[N, 2] IN) => (float[N, 2] OUT) { OUT = Neg(IN) }"
).SerializeToString()
CHAIN = """
    platform: "ensemble" max_batch_size: 8
    ensemble_scheduling { step [
      { model_name: "torch" model_version: -1
        input_map { key: "IN" value: "IN" } output_map { key: "OUT" value: "doubled" } },
      { model_name: "onnx" model_version: -1
        input_map { key: "IN" value: "doubled" } output_map { key: "OUT" value: "OUT" } } ] }
"""
CASES = """
    import torch

    def together(name):
        async def both():
            parts = cupy.asarray(np.float32([[1, 1]])), np.float32([[2, 2], [3, 3]])
            return await asyncio.gather(*(calling(name, IN=each).async_exec() for each in parts))
        return [seen(output(each)) for each in asyncio.run(both())]

    def call_torch(request):
        return together("torch")

    def call_onnx(request):
        return together("onnx")

    def rows(count, width=2, start=1):
        return torch.arange(start, start + count * width).float().reshape(count, width).cuda()

    class Counted:
        def __init__(self, function=lambda x: x * x + 1):
            self.function, self.runs = function, 0

        def __call__(self, *arguments, **keywords):
            self.runs += 1
            return self.function(*arguments, **keywords)

    def equal(one, other):
        return one.shape == other.shape and one.cpu().tolist() == other.cpu().tolist()

    def eager_runs(counted, graphed, *arguments, **keywords):
        before = counted.runs
        assert equal(graphed(*arguments, **keywords), counted.function(*arguments, **keywords))
        return counted.runs - before

    def every_size(request):
        counted = Counted()
        graphed = pb_utils.cuda_graphs(counted, 12)
        graphed(rows(3))
        return [eager_runs(counted, graphed, rows(count, start=count)) for count in range(14)]

    def other_forms(request):
        counted = Counted(lambda x, scale=1: x * scale)
        graphed = pb_utils.cuda_graphs(counted, 4, batch_sizes=[4], shapes=2)
        graphed(rows(1), scale=2), graphed(rows(1, 3), scale=2)
        return [
            eager_runs(counted, graphed, rows(2), scale=2),
            eager_runs(counted, graphed, rows(2, 3), scale=2),
            eager_runs(counted, graphed, rows(2, 4), scale=2),
            eager_runs(counted, graphed, rows(2), scale=3),
            eager_runs(counted, graphed, rows(2).half(), scale=2),
            eager_runs(counted, graphed, rows(2).cpu(), scale=2),
        ]

    def no_batch_axis(request):
        counted = Counted(lambda x: x.sum())
        graphed = pb_utils.cuda_graphs(counted, 0)
        graphed(rows(3))
        return [eager_runs(counted, graphed, rows(count, start=7)) for count in (3, 2)]

    def results_are_private(request):
        graphed = pb_utils.cuda_graphs(lambda x, y: {"same": x, "sum": (x + y, None)}, 2)
        with torch.inference_mode():
            first = graphed(rows(1), y=rows(1))
        graphed(rows(1, start=50), y=rows(1))
        return [first["same"].cpu().tolist(), first["sum"][0].cpu().tolist(), first["sum"][1]]

    def padding_holds_no_earlier_request(request):
        graphed = pb_utils.cuda_graphs(lambda x: x.flip(0), 4, batch_sizes=[4])
        graphed(rows(4, start=100))
        return graphed(rows(1)).cpu().tolist()

    def cannot_be_captured(request):
        found = []
        for function in (
            lambda x: x * x.sum().item() + torch.rand_like(x).floor(),
            lambda x: x.sum(1)[:1],
            lambda x: x @ x.T,
        ):
            counted = Counted(function)
            graphed = pb_utils.cuda_graphs(counted, 2)
            eager_runs(counted, graphed, rows(2))
            found.append(eager_runs(counted, graphed, rows(2, start=5)))
        return [found, torch.cuda.current_stream().cuda_stream]

    def not_the_current_device(request):
        values = rows(1)
        with torch.cuda.device(1):
            sent = pb_utils.Tensor.from_dlpack("OUT", values)
        return torch.from_dlpack(sent).cpu().tolist()

    def bad_first_request(request):
        counted = Counted(lambda x: x.reshape(len(x), 2) + 1)
        graphed = pb_utils.cuda_graphs(counted, 2)
        try:
            graphed(rows(1, 3))
        except RuntimeError:
            graphed(rows(1))
            return eager_runs(counted, graphed, rows(2))
"""
needs_onnx_on_gpu = pytest.mark.skipif(
    IS_REAL and "CUDAExecutionProvider" not in onnxruntime.get_available_providers(),
    reason="needs onnxruntime-gpu",
)


@pytest.fixture(scope="module")
def server(serve_gpu_for_module):
    graphs = "optimization { cuda { graphs: true graph_spec { batch_size: 4 } } }\n"
    torch = 'backend: "pytorch"' + ON_GPU + THREE_ROWS + ROW + graphs
    models = {
        "cases": gpu_cases(CASES),
        "torch": {"1/model.py": NET, "config.pbtxt": torch},
        "onnx": {"1/model.onnx": NEGATE, "config.pbtxt": ON_GPU + THREE_ROWS + ROW},
        **{
            name: {"1/model.py": block("docs/gpu.md", words).text, "config.pbtxt": ON_GPU}
            for name, words in [("doubles", ".cuda()"), ("busy", "cuda_graphs")]
        },
        "chain": {"1/.keep": "", "config.pbtxt": CHAIN + ROW},
    }
    return serve_gpu_for_module(models)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("call_torch", [["gpu", 2], ["gpu", 4, 6]]),
        pytest.param("call_onnx", [["gpu", -1], ["gpu", -3, -2]], marks=needs_onnx_on_gpu),
    ],
)
def test_a_backend_takes_and_gives_gpu_tensors_in_a_call(server, case, expected):
    assert run(server, case) == expected
    wait_for_empty_pool(server)


def test_a_tensor_goes_from_one_backend_to_the_next_and_to_the_client(server):
    values = np.arange(6, dtype=np.float32).reshape(3, 2)
    assert np.array_equal(server.infer("chain", IN=values)["OUT"], -2 * values)
    assert "does not apply" not in server.log


@on_stand_in
def test_a_chain_of_backends_crosses_to_the_gpu_once_and_back_once(server):
    server.infer("chain", IN=np.ones((3, 2), np.float32))
    before = len(server.marks("cuda-calls"))
    server.infer("chain", IN=np.ones((3, 2), np.float32))
    made = [line.split()[1] for line in server.marks("cuda-calls")[before:]]
    expected = ["upload", "device_copy", "download"]
    assert [each for each in made if each.endswith(("load", "copy"))] == expected
    assert made.count("replay") == 1
    assert calls(server, "download", server.pid) == []


@runs("docs/gpu.md", doubles=".cuda()", busy="cuda_graphs")
def test_the_models_of_the_manual_work(server, doubles, busy):
    assert server.infer("doubles", IN=np.float32([1, 2]))["OUT"].tolist() == [2, 4]
    rows = np.eye(4, dtype=np.float32)
    together, alone = (server.infer("busy", IN=each)["OUT"] for each in (rows[:3], rows[2:3]))
    np.testing.assert_allclose(together[2:], alone, atol=1e-2)
    assert not np.allclose(together[0], together[2])


def test_a_batch_of_any_size_up_to_the_most_is_replayed_with_the_eager_result(server):
    assert run(server, "every_size") == [1, *[0] * 12, 1]


def test_other_shapes_constants_datatypes_and_devices_run_eagerly(server):
    assert run(server, "other_forms") == [0, 0, 1, 1, 1, 1]


def test_without_a_batch_axis_only_the_exact_shape_is_replayed(server):
    assert run(server, "no_batch_axis") == [0, 1]


def test_the_next_replay_does_not_change_a_result(server):
    assert run(server, "results_are_private") == [[[1, 2]], [[2, 4]], None]


def test_padding_holds_nothing_of_an_earlier_request(server):
    assert run(server, "padding_holds_no_earlier_request") == [[1, 2]]


def test_a_bad_first_request_does_not_turn_graphs_off(server):
    assert run(server, "bad_first_request") == 0


def test_a_function_that_cannot_be_captured_runs_eagerly_with_a_warning(server):
    assert run(server, "cannot_be_captured") == [[1, 1, 1], 0]
    assert "without CUDA graphs, since the capture failed: CUDA error" in server.log
    assert "it returns shape [1] for a batch of 2" in server.log
    assert "depend on the batch size beyond their first axis" in server.log


@on_stand_in
def test_a_tensor_leaves_pytorch_from_a_gpu_that_is_not_its_current_one(server):
    assert run(server, "not_the_current_device") == [[1, 2]]
