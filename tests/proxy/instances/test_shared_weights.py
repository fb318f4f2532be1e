"""SHARE_WEIGHTS: one `initialize`, and instances that are forked from it."""

import json
import os
import shutil
import signal
import subprocess

import numpy as np
import psutil
import pytest

from tests.support.commands import instances, stubd
from tests.support.models import model, parameter, signature
from tests.support.waiting import wait_until

SHARED = parameter("SHARE_WEIGHTS", "true")
TWO = "instance_group { count: 2 kind: KIND_CPU }\n"
MIB = 1 << 20

PROBED = """
import random, socket, tempfile

class TritonPythonModel:
    def initialize(self, args):
        self.name = args["model_name"]
        if (SCRATCH / f"break-{self.name}").exists():
            raise ValueError("no good")
        mark(f"{self.name}-initialized", os.getpid())
        self.weights = np.ones(64 << 20 if self.name == "large" else 1, np.uint8)
        self.data = (Path(args["model_repository"]) / "data.txt").read_text()
        self.file = open(Path(args["model_repository"]) / "data.txt", "rb", 0)
        self.folder = tempfile.TemporaryDirectory(dir=SCRATCH)
        self.ours, self.theirs = socket.socketpair()
        self.session = socket.socketpair()  # that its library closes at a fork
        os.register_at_fork(after_in_child=lambda: [each.close() for each in self.session])
        self.unseeded, self.seeded = np.random.default_rng(), np.random.default_rng(1)
        self.family = pb_utils.MetricFamily(self.name, "", pb_utils.MetricFamily.COUNTER)
        self.metric = self.family.Metric()

    def after_fork(self, args):
        self.facts = {
            "pid": os.getpid(),
            "instance": args["model_instance_name"],
            "data": self.data,
            "read": self.file.read().decode(),
            "received": self.ours.recv(1).decode(),
            "draws": [random.random(), np.random.random(), self.unseeded.random()],
            "seeded": self.seeded.random(),
        }

    def execute(self, requests):
        self.metric.increment(1)
        pb_utils.Logger.log_info("executing")
        facts = self.facts | {
            "has_folder": os.path.isdir(self.folder.name),
            "fetched": int(np.arange(100_000).sum() - call(np.arange(100_000)).sum()),
            "count": self.metric.value(),
        }
        return [answer(OUT=np.array([json.dumps(facts)], object))]

    def finalize(self):
        mark(f"{self.name}-finalized", os.getpid())


def call(array):
    request = pb_utils.InferenceRequest(
        model_name="echo", inputs=[pb_utils.Tensor("IN", array)], requested_output_names=["OUT"]
    )
    return pb_utils.get_output_tensor_by_name(request.exec(), "OUT").as_numpy()
"""
HAZARDS = {
    "thread": (
        "threading.Thread(target=time.sleep, args=[99], name='poller', daemon=True).start()",
        "a thread is running ('poller')",
    ),
    "native": (
        "import ctypes; c = ctypes.CDLL(None); "
        "c.pthread_create(ctypes.byref(ctypes.c_ulong()), None, c.pause, None)",
        "a thread is running (a library's native thread)",
    ),
    "child": (
        "import subprocess; self.child = subprocess.Popen(['sleep', '99'])",
        "a child process is running (pid ",
    ),
    "loop": ("import asyncio; self.loop = asyncio.new_event_loop()", "an event loop is open"),
}
INITIALIZES = """
class TritonPythonModel:
    def initialize(self, args):
        {}

    def execute(self, requests):
        return [answer(OUT=given(request)) for request in requests]
"""
DRIVER = """
static int has_started;
int cuInit(int flags) { has_started = 1; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return has_started ? 0 : 3; }
"""
TORCH = """
import torch

class TritonPythonModel:
    def initialize(self, args):
        torch.set_num_threads(2)
        self.weights = torch.ones(512, 512)
        self.weights @ self.weights

    def execute(self, requests):
        total = (self.weights @ self.weights + 1).mean().item()
        return [answer(OUT=[total, torch.get_num_threads(), torch.rand(1, dtype=float).item()])]
"""


def probed(more=""):
    config = signature("INT64", output="BYTES") + SHARED + TWO + more
    return model(PROBED, config) | {"data.txt": "old"}


@pytest.fixture(scope="module")
def server(serve_for_module):
    models = {name: probed() for name in ("large", "crashing", "orphaned", "restarted")}
    models["worn"] = probed(parameter("MAX_REQUESTS", 1))
    for name, (line, _) in HAZARDS.items():
        models[name] = model(INITIALIZES.format(line), SHARED)
    models["maybe"] = model(config=parameter("SHARE_WEIGHTS", "maybe"))
    return serve_for_module(models | {"echo": model()}, "--exit-on-error=false")


def ask(server, name):
    return json.loads(server.infer(name, IN=[0])["OUT"][0])


def ask_both(server, name, unless=()):
    """What each of the two instances says, once neither has a pid in `unless`."""
    found = {}

    def has_both():
        facts = ask(server, name)
        if facts["pid"] not in unless:
            found[facts["instance"]] = facts
        return len(found) == 2

    wait_until(has_both, "both instances to answer")
    return list(found.values())


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not psutil.pid_exists(pid), "the server to reap the stub")


def test_initialize_runs_once_and_each_instance_has_what_it_left(server):
    first, second = ask_both(server, "large")
    assert len(server.marks("large-initialized")) == 1
    assert {first["instance"], second["instance"]} == {"large_0_0", "large_0_1"}
    for facts in first, second:
        assert (facts["data"], facts["fetched"], facts["has_folder"]) == ("old", 0, True)
        server.wait_for_log(f"[{facts['instance']}] executing")
    assert ask(server, "large")["count"] > 2


def test_instances_share_no_file_position_connection_or_unseeded_generator(server):
    first, second = ask_both(server, "large")
    assert first["read"] == second["read"] == "old"
    assert first["received"] == second["received"] == ""
    assert "each instance finds the connection" in server.log
    assert all(one != other for one, other in zip(first["draws"], second["draws"], strict=True))
    assert first["seeded"] == second["seeded"]


def test_health_shows_the_weights_as_shared_and_not_as_private(server):
    def rows():
        found = instances(server, "large")
        return all(each["memory_bytes"] and each["shared_bytes"] for each in found) and found

    found = wait_until(rows, "a sample of each stub's memory")
    assert sorted(each["state"] for each in found) == ["parent", "ready", "ready"]
    assert all(each["memory_bytes"] < 32 * MIB < 64 * MIB < each["shared_bytes"] for each in found)


def test_a_crashed_instance_is_forked_again_whatever_is_on_disk(server):
    old = ask(server, "crashing")["pid"]
    (server.repository / "crashing/data.txt").write_text("new")
    kill(old)
    assert [each["data"] for each in ask_both(server, "crashing")] == ["old", "old"]
    assert len(server.marks("crashing-initialized")) == 1


def test_an_instance_that_retires_leaves_the_temporary_files_to_its_siblings(server):
    ask(server, "worn")
    pid = int(wait_until(lambda: server.marks("worn-finalized"), "finalize")[0])
    wait_until(lambda: not psutil.pid_exists(pid), "the instance to exit")
    assert ask(server, "worn")["has_folder"]
    assert len(server.marks("worn-initialized")) == 1


def test_instances_outlive_their_parent_and_then_move_to_the_next_one(server):
    pids = {each["pid"] for each in ask_both(server, "orphaned")}
    kill(int(server.marks("orphaned-initialized")[0]))
    assert {each["pid"] for each in ask_both(server, "orphaned")} == pids
    kill(min(pids))
    ask_both(server, "orphaned", unless=pids)
    assert len(server.marks("orphaned-initialized")) == 2


def test_a_restart_runs_initialize_again_and_keeps_the_old_parent_if_that_fails(server):
    (server.repository / "restarted/data.txt").write_text("new")
    (server.scratch / "break-restarted").touch()
    assert "no good" in stubd(server, "restart", "restarted").stderr
    kill(ask(server, "restarted")["pid"])
    assert [each["data"] for each in ask_both(server, "restarted")] == ["old", "old"]
    (server.scratch / "break-restarted").unlink()
    assert stubd(server, "restart", "restarted").returncode == 0
    assert [each["data"] for each in ask_both(server, "restarted")] == ["new", "new"]
    old, _ = map(int, server.marks("restarted-initialized"))
    wait_until(lambda: not psutil.pid_exists(old), "the old parent to exit")


def reason(server, name):
    rows = server.post("/v2/repository/index").json()
    return next(row.get("reason") for row in rows if row["name"] == name)


@pytest.mark.parametrize("name", HAZARDS)
def test_a_load_that_cannot_fork_safely_fails_and_names_the_cause(server, name):
    assert HAZARDS[name][1] in reason(server, name)


def test_a_value_other_than_true_or_false_is_refused(server):
    assert "must be true or false, not 'maybe'" in reason(server, "maybe")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_driver_that_has_started_fails_the_load_and_one_that_is_only_loaded_does_not(
    serve, tmp_path
):
    driver = tmp_path / "driver.so"
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", driver, "-xc", "-"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    load = f"import ctypes; ctypes.CDLL('{driver}')"
    lines = {"loaded": load, "started": f"{load}.cuInit(0)"}
    models = {name: model(INITIALIZES.format(line), SHARED) for name, line in lines.items()}
    server = serve(models, "--exit-on-error=false")
    assert server.infer("loaded", IN=[7])["OUT"] == 7
    assert "CUDA is in use" in reason(server, "started")


def test_onnx_runtime_is_preloaded_and_forked(serve):
    parser = pytest.importorskip("onnx.parser")
    graph = '<ir_version: 9, opset_import: ["" : 20]> g (float[N] IN) => (float[N] OUT)'
    content = parser.parse_model(graph + " { OUT = Neg(IN) }").SerializeToString()
    files = {"1/model.onnx": content, "config.pbtxt": SHARED + TWO}
    server = serve({"m": files}, "--preload=onnxruntime")
    assert server.infer("m", IN=np.float32([1, -2]))["OUT"].tolist() == [-1, 2]
    assert len(server.stubs()) == 3


def test_torch_has_its_threads_after_a_fork_and_draws_other_numbers_in_each_stub(serve):
    pytest.importorskip("torch")
    models = {"shared": model(TORCH, SHARED + TWO), "preloaded": model(TORCH, TWO)}
    server = serve(models, "--preload=torch")
    answers = [server.infer(name, IN=[0])["OUT"].tolist() for name in models for _ in range(2)]
    assert [each[:2] for each in answers] == [[513, 2]] * 4
    assert len({each[2] for each in answers}) == 4
