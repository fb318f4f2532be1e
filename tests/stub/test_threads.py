"""The thread budget. The server is told that it has 12 cores, and its stubs take its word."""

import json
import subprocess
import sys
import textwrap

import onnx.parser
import pytest

from tests.support.models import model, parameter, write_models

TWELVE_CORES = """
import psutil
from stubd.base import cgroups
cgroups.usable_cores = lambda: 12
psutil.cpu_count = lambda logical=True: 12
from stubd.cli.main import main
main()
"""
REPORTS = """
import ctypes, threadpoolctl

getenv = ctypes.CDLL(None).getenv
getenv.restype = ctypes.c_char_p

def blas():
    pools = threadpoolctl.threadpool_info()
    return next(each["num_threads"] for each in pools if each["user_api"] == "blas")

class TritonPythonModel:
    def initialize(self, args):
        %s

    def execute(self, requests):
        return [answer(OUT=[%s])]
"""
OPENMP = 'int(getenv(b"OMP_NUM_THREADS"))'


@pytest.fixture(scope="module")
def server(serve_for_module):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("tests.support.server.STUBD", [sys.executable, "-c", TWELVE_CORES])
        return serve_for_module({}, "--model-control-mode=explicit")


def instances(count):
    return f"instance_group {{ count: {count} kind: KIND_CPU }}\n"


def load(server, name, files):
    write_models(server.repository, {name: files})
    server.client("grpc").load_model(name)
    return server.infer(name, IN=[0])["OUT"].tolist()


@pytest.mark.parametrize(
    ("name", "config", "threads"),
    [
        ("one", "", 12),
        ("five", instances(5), 2),
        ("spares", instances(2) + parameter("SPARE_INSTANCES", 1), 6),
        ("chosen", instances(2) + parameter("THREADS_PER_INSTANCE", 9), 9),
    ],
)
def test_each_instance_gets_its_share_of_the_cores(server, name, config, threads):
    seen = f'blas(), {OPENMP}, int(getenv(b"TF_NUM_INTRAOP_THREADS"))'
    assert load(server, name, model(REPORTS % ("pass", seen), config)) == [threads] * 3


def test_a_model_that_multiplies_no_matrices_starts_no_threads(server):
    seen = 'len(os.listdir("/proc/self/task"))'
    assert load(server, "light", model(REPORTS % ("pass", seen))) == [1]


def test_importing_onnx_runtime_starts_no_thread_for_telemetry(server):
    seen = 'len(os.listdir("/proc/self/task"))'
    assert load(server, "quiet", model(REPORTS % ("import onnxruntime", seen))) == [1]


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_running_stubs_follow_a_new_instance_count(server, kind):
    name = kind.replace(" ", "_")
    code = REPORTS.replace("def execute", f"{kind} execute") % ("pass", "os.getpid(), blas()")
    first, threads = load(server, name, model(code, instances(1)))
    assert threads == 12
    load(server, name, {"config.pbtxt": instances(3)})
    seen = dict(server.infer(name, IN=[0])["OUT"].tolist() for _ in range(6))
    assert first in seen
    assert set(seen.values()) == {4}


def test_counts_that_the_model_sets_stay(server):
    choice = 'threadpoolctl.threadpool_limits(5); os.environ.setdefault("OMP_NUM_THREADS", "7")'
    assert load(server, "own", model(REPORTS % (choice, f"blas(), {OPENMP}"))) == [5, 7]
    load(server, "own", {"config.pbtxt": instances(2)})
    assert [server.infer("own", IN=[0])["OUT"].tolist() for _ in range(2)] == [[5, 7]] * 2


def test_the_servers_variable_beats_the_share_and_the_parameter_beats_both(serve):
    code = REPORTS % ("pass", f"blas(), {OPENMP}")
    models = {"plain": model(code), "chosen": model(code, parameter("THREADS_PER_INSTANCE", 3))}
    server = serve(models, env={"OMP_NUM_THREADS": "1"})
    assert server.infer("plain", IN=[0])["OUT"].tolist() == [1, 1]
    assert server.infer("chosen", IN=[0])["OUT"].tolist() == [3, 3]


ONNX = """
import onnxruntime

def threads_started(count):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = count
    before = len(os.listdir("/proc/self/task"))
    path = Path(__file__).with_name("graph.onnx")
    SESSIONS.append(onnxruntime.InferenceSession(path, sess_options=options if count else None))
    return len(os.listdir("/proc/self/task")) - before

SESSIONS = []

class TritonPythonModel:
    def execute(self, requests):
        threads_started(1)  # the first session may start a thread that all of them share
        seen = threads_started(0), threads_started(3)
        options = SESSIONS[1].get_session_options()
        stops = options.get_session_config_entry("session.force_spinning_stop")
        return [answer(OUT=[*seen, int(stops)])]
"""


def test_a_models_own_onnx_session_gets_the_share_unless_it_has_a_count(server):
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (float[1] y) { y = Neg(x) }'
    graph = {"1/graph.onnx": onnx.parser.parse_model(text).SerializeToString()}
    assert load(server, "onnx", model(ONNX, instances(2)) | graph) == [6 - 1, 3 - 1, 1]


def test_torch_follows_the_budget_across_a_fork_until_the_model_chooses():
    script = """
        import os, pickle
        from stubd_stub.threads import thread_budget

        def in_child():
            if not os.fork():
                thread_budget.begin(2)
                torch.ones(1 << 20).sum()  # hangs if the parent has used OpenMP's threads
                os._exit(torch.get_num_threads())
            return os.waitstatus_to_exitcode(os.wait()[1])

        thread_budget.install()
        thread_budget.begin(2)
        thread_budget.hold()
        import torch

        torch.ones(1 << 20).sum()
        seen = [torch.get_num_threads(), in_child()]
        pickle.loads(pickle.dumps(torch.set_num_threads))(3)  # as a pool's initializer travels
        torch.ones(1 << 20).sum()
        seen += torch.get_num_threads(), in_child()
        thread_budget.begin(2)
        thread_budget.set_count(5)
        print([*seen, torch.get_num_threads()])
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    assert json.loads(subprocess.check_output(command, env={})) == [1, 2, 1, 3, 3]
