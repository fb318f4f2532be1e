"""Servers whose models use a GPU: the stand-in's, or with STUBD_TEST_GPU=1 a real one."""

import ast
import json
import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from tests.support.inside import TOOLS
from tests.support.models import model, parameter
from tests.support.scraping import samples
from tests.support.waiting import wait_until

IS_REAL = os.environ.get("STUBD_TEST_GPU") == "1"
STAND_IN = Path(__file__).with_name("stand_in")
ENV = {} if IS_REAL else {"PYTHONPATH": str(STAND_IN)}
on_stand_in = pytest.mark.skipif(IS_REAL, reason="it reads the stand-in's own records")

MIB = 1 << 20
TAKES_DEVICE = parameter("FORCE_CPU_ONLY_INPUT_TENSORS", "no")
_ON_CPU = "instance_group { kind: KIND_CPU }\n"  # one instance, however many GPUs there are

GPU_TOOLS = '''
import cupy

N = 1 << 18  # a MiB of FP32
kept = []


def ones(count=N):
    return cupy.asarray(np.ones(count, np.float32))


def tensor(request, name="IN"):
    return pb_utils.get_input_tensor_by_name(request, name)


def reply(**arrays):
    outputs = [pb_utils.Tensor.from_dlpack(name, each) for name, each in arrays.items()]
    return pb_utils.InferenceResponse(outputs)


def calling(name, options={}, **arrays):
    inputs = [pb_utils.Tensor.from_dlpack(key, each) for key, each in arrays.items()]
    return pb_utils.InferenceRequest(
        model_name=name, inputs=inputs, requested_output_names=[], **options
    )


def output(response, name="OUT"):
    assert not response.has_error(), response.error().message()
    return pb_utils.get_output_tensor_by_name(response, name)


def seen(tensor):
    """Where it is, and its distinct values."""
    values = tensor.as_numpy() if tensor.is_cpu() else cupy.from_dlpack(tensor).get()
    return ["cpu" if tensor.is_cpu() else "gpu", *np.unique(values).tolist()]


def fault():
    source = 'extern "C" __global__ void fault() { *(volatile int*)0 = 1; }'
    cupy.RawKernel(source, "fault")((1,), (1,), ())


class TritonPythonModel:
    def execute(self, requests):
        return [respond(request) for request in requests]
'''
_CASES = """
def respond(request):
    return answer(RESULT=[json.dumps(run_case(request)).encode()])
"""


def gpu_model(code, config=TAKES_DEVICE):
    """Its code defines respond(request), or a TritonPythonModel of its own."""
    return model(TOOLS + GPU_TOOLS + textwrap.dedent(code), _ON_CPU + config)


def gpu_cases(code):
    """A model each of whose functions can be run with `run`."""
    return gpu_model(textwrap.dedent(code) + _CASES, "")


def run(server, case, name="cases"):
    return json.loads(server.infer(name, CASE=np.array([case.encode()], object))["RESULT"][0])


ADD_ONE = gpu_model("""
    def respond(request):
        array = cupy.from_dlpack(tensor(request))
        array += 1
        return reply(OUT=array)
""")
TO_GPU = gpu_model("""
    def respond(request):
        return reply(OUT=cupy.asarray(given(request)))
""")
DESCRIBE = """
    def respond(request):
        return answer(OUT=[json.dumps(seen(tensor(request))).encode()])
"""


@contextmanager
def region_owner(server):
    """Calls a function of region_client.py, in a process that is not the server."""
    command = [sys.executable, STAND_IN.with_name("region_client.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=server.env, text=True, **pipes) as process:

        def call(name, *arguments):
            print(f"{name}(*{arguments!r})", file=process.stdin, flush=True)
            return ast.literal_eval(process.stdout.readline())

        yield call


def calls(server, kind, pid=None):
    """The argument of each such CUDA call so far, by any process or by one."""
    lines = map(str.split, server.marks("cuda-calls"))
    return [value for by, name, value in lines if name == kind and pid in (None, int(by))]


def pool(server, name="used_bytes"):
    return sum(each.value for each in samples(server, f"stubd_gpu_pool_{name}", gpu="0"))


def wait_for_empty_pool(server):
    def is_empty():
        return not pool(server) and not pool(server, "overflow_bytes")

    wait_until(is_empty, "every block of the pool to be free")
