"""Every tuning option in a config is either applied or named in the log."""

import json
import re

import numpy as np
import onnx.parser
import pytest

from tests.support.commands import ROOT
from tests.support.models import parameter, signature

NEGATE = onnx.parser.parse_model(
    '<ir_version: 9, opset_import: ["" : 20]> g (float[N] IN) => (float[N] OUT) { OUT = Neg(IN) }'
).SerializeToString()
IDENTITY = "import torch\nclass Net(torch.nn.Identity): ..."
ACCELERATED = """optimization { execution_accelerators {
    gpu_execution_accelerator { name: "tensorrt"
        parameters { key: "precision_mode" value: "FP16" }
        parameters { key: "trt_sparsity_enable" value: "1" }
        parameters { key: "trt_engine_cache_path" value: "/cache" } }
    gpu_execution_accelerator { name: "cuda"
        parameters { key: "use_tf32" value: "0" }
        parameters { key: "user_compute_stream" value: "1234" } }
    cpu_execution_accelerator { name: "openvino" } } }
"""
UNUSABLE = ACCELERATED.replace("{", "{ priority: PRIORITY_MAX cuda { graphs: true }", 1)
# Has the ONNX backend take the instance for a GPU's, and logs the providers that it asks for.
WITH_ALL_PROVIDERS = """
import json, onnxruntime
from stubd_stub.backends.onnxruntime import model

ALL = [f"{name}ExecutionProvider" for name in ("Tensorrt", "CUDA", "OpenVINO", "CPU")]

class Session(onnxruntime.InferenceSession):
    def __init__(self, path, options, providers):
        print("asked for", json.dumps(providers), flush=True)
        super().__init__(path, options, ALL[-1:])

    def get_providers(self):
        return ALL

onnxruntime.InferenceSession, onnxruntime.get_available_providers = Session, lambda: ALL

class TritonPythonModel(model.TritonPythonModel):
    def initialize(self, args):
        super().initialize(args | {"model_instance_kind": "GPU", "model_instance_device_id": "1"})
"""


def onnx_model(config):
    return {"1/model.onnx": NEGATE, "config.pbtxt": config}


def warnings(server, name):
    return "\n".join(line for line in server.log.splitlines() if name in line and "appl" in line)


@pytest.fixture(scope="module")
def server(serve_for_module):
    page = (ROOT / "docs/configuration.md").read_text().partition("| Parameter |")[2]
    ours = set(re.findall(r"(?m)^\| `([A-Z_]+)` \|", page.partition("\n\n")[0]))
    values = {"EXECUTE_TIMEOUT_SECONDS": 60, "MAX_CONCURRENT_EXECUTES": 1}
    values |= {"FORCE_CPU_ONLY_INPUT_TENSORS": "yes", "ISOLATE_ERRORS": "false"}
    values |= {"SHARE_WEIGHTS": "false", "BATCH_BY_SIZE": "auto", "THREADS_PER_INSTANCE": 1}
    values |= {"MIN_INSTANCES": 1, "MAX_INSTANCES": 1, "SCALE_DOWN_SECONDS": 60}
    quiet = "".join(parameter(key, values.get(key, 0)) for key in ours - {"EXECUTION_ENV_PATH"})
    quiet += parameter("memory.enable_memory_arena_shrinkage", "cpu:0")
    torch = 'backend: "pytorch" optimization { graph { level: 1 } }' + signature()
    torch += parameter("ENABLE_WEIGHT_SHARING", "true") + parameter("NUM_THREADS", 1)
    models = {
        "tuned": onnx_model(UNUSABLE + parameter("gpu_mem_limit", 9)),
        "quiet": onnx_model(quiet + "optimization { graph { level: 1 } }"),
        "torchy": {"1/model.py": IDENTITY, "config.pbtxt": torch},
    }
    return serve_for_module(models, "--backend-config=pytorch,no-such-option=1")


@pytest.mark.parametrize(
    "option",
    ["engine_cache_path", "precision_mode", "openvino", "priority", "cuda.graphs", "gpu_mem_limit"],
)
def test_an_option_that_onnx_runtime_does_not_get_is_logged(server, option):
    assert option in warnings(server, "tuned")


def test_an_option_that_pytorch_does_not_get_is_logged(server):
    logged = warnings(server, "torchy")
    assert all(each in logged for each in ("WEIGHT_SHARING", "graph.level", "no-such-option"))
    assert "NUM_THREADS" not in logged


def test_options_that_the_backend_or_the_server_applies_are_not_logged(server):
    assert server.infer("quiet", IN=np.float32([1]))["OUT"] == -1
    assert not warnings(server, "quiet")


def test_providers_get_their_options_but_no_path_or_pointer(serve, tmp_path):
    (tmp_path / "onnxruntime").mkdir()
    (tmp_path / "onnxruntime/model.py").write_text(WITH_ALL_PROVIDERS)
    config = ACCELERATED + parameter("cudnn_conv_algo_search", 1) + parameter("gpu_mem_limit", 9)
    server = serve({"tuned": onnx_model(config)}, f"--backend-directory={tmp_path}")
    asked = dict(json.loads(re.findall("asked for (.*)", server.log)[-1]))
    assert asked == {
        "TensorrtExecutionProvider": {
            "device_id": 1,
            "trt_fp16_enable": True,
            "trt_max_workspace_size": 1 << 30,
            "trt_sparsity_enable": True,
        },
        "CUDAExecutionProvider": {
            "device_id": 1,
            "cudnn_conv_algo_search": "HEURISTIC",
            "gpu_mem_limit": "9",
            "use_tf32": "0",
        },
        "OpenVINOExecutionProvider": {"device_type": "CPU"},
        "CPUExecutionProvider": {},
    }
    logged = warnings(server, "tuned")
    assert "trt_engine_cache_path" in logged and "user_compute_stream" in logged
    assert "precision_mode" not in logged and "openvino" not in logged
