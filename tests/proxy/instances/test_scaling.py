"""MIN_INSTANCES and MAX_INSTANCES in a running server."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from stubd.base.cgroups import usable_cores
from tests.support.commands import instances, stubd
from tests.support.models import model, parameter, signature
from tests.support.waiting import wait_until

# Answers with its pid, its thread count, and the sum of its sequence so far.
CODE = """
from stubd_stub.threads import thread_budget

class TritonPythonModel:
    def initialize(self, args):
        self.name, self.sums = args["model_name"], {}
        if (SCRATCH / f"break-{self.name}").exists():
            raise ValueError("no good")
        mark(f"{self.name}-started", os.getpid())

    def execute(self, requests):
        return [self.answer(each) for each in requests]

    def answer(self, request):
        value, key = int(given(request)[0]), request.correlation_id()
        if value < 0:
            hold(f"{self.name}{value}")
        self.sums[key] = self.sums.get(key, 0) + value
        return answer(OUT=[os.getpid(), thread_budget.count, self.sums[key]])

    def finalize(self):
        mark(f"{self.name}-ended", os.getpid())
"""
CALLS_ITSELF = """
class TritonPythonModel:
    def execute(self, requests):
        if not given(requests[0])[0]:
            return [answer(OUT=[os.getpid()])]
        inputs = [pb_utils.Tensor("IN", np.array([0]))]
        call = pb_utils.InferenceRequest(
            model_name="recursive", inputs=inputs, requested_output_names=["OUT"]
        )
        return [call.exec()]
"""
# Answers with the threads of its ONNX Runtime session, and with its share of the cores.
WITH_SESSION = """
import onnx.parser, onnxruntime
from stubd_stub.threads import thread_budget

class TritonPythonModel:
    def initialize(self, args):
        text = '<ir_version: 9, opset_import: ["" : 20]> g (float x) => (float y) { y = Neg(x) }'
        session = onnxruntime.InferenceSession(onnx.parser.parse_model(text).SerializeToString())
        self.threads = session.get_session_options().intra_op_num_threads

    def execute(self, requests):
        time.sleep(0.05)
        return [answer(OUT=[os.getpid(), self.threads, thread_budget.count])]
"""
CORES = usable_cores()
TWO_GET_FEWER = max(CORES // 2, 1) < min(CORES, psutil.cpu_count(logical=False) or CORES)
SEQUENCES = "sequence_batching { max_sequence_idle_microseconds: 600000000 }"


def scaled(least, most, more="", code=CODE, down=0.3):
    bounds = parameter("MIN_INSTANCES", least) + parameter("MAX_INSTANCES", most)
    return model(code, signature("INT64") + bounds + parameter("SCALE_DOWN_SECONDS", down) + more)


@pytest.fixture(scope="module")
def server(serve_for_module):
    models = {
        "queue": scaled(1, 3),
        "zero": scaled(0, 1, parameter("SPARE_INSTANCES", 1)),
        "shared": scaled(0, 2, parameter("SHARE_WEIGHTS", "true")),
        "sequences": scaled(0, 2, SEQUENCES),
        "broken": scaled(0, 2),
        "restarted": scaled(0, 2),
        "recursive": scaled(1, 2, code=CALLS_ITSELF),
        "backwards": scaled(3, 2),
    }
    return serve_for_module(models, "--exit-on-error=false", "--exit-timeout-secs=1")


def ask(server, name, value, **options):
    return server.infer(name, options=options, IN=[value])["OUT"].tolist()


def wait_for_stubs(server, name, count):
    def names():
        return [each.cmdline()[1:2] for each in server.stubs()]

    def has_count():
        try:
            return sum(each[0].startswith(f"{name}_") for each in names() if each) == count
        except psutil.NoSuchProcess:
            return False

    wait_until(has_count, f"{name} to have {count} stubs")


def test_the_count_and_the_thread_budget_follow_the_queue_up_and_down(server):
    _, all_cores, _ = ask(server, "queue", 0)
    with ThreadPoolExecutor(6) as pool:
        answers = [pool.submit(ask, server, "queue", -1) for _ in range(6)]
        pids = set(server.wait_at_gate("queue-1", 3))
        assert len(instances(server, "queue")) == len(pids) == 3
        server.open_gate("queue-1")
    assert {each.result()[0] for each in answers} == pids
    assert min(each.result()[1] for each in answers) == min(max(CORES // 3, 1), all_cores)
    wait_for_stubs(server, "queue", 1)
    assert len(server.marks("queue-ended")) == 2
    assert ask(server, "queue", 0)[1] == all_cores


@pytest.mark.skipif(not TWO_GET_FEWER, reason="two instances get as many threads here as one")
def test_a_stub_whose_threads_cannot_follow_the_count_is_replaced(serve):
    pytest.importorskip("onnxruntime")
    server = serve({"m": scaled(1, 2, code=WITH_SESSION, down=600)})
    first, threads, _ = ask(server, "m", 0)
    with ThreadPoolExecutor(4) as pool:

        def has_replaced_it():
            list(pool.map(lambda _: ask(server, "m", 0), range(16)))
            return not psutil.pid_exists(first)

        wait_until(has_replaced_it, "the first stub to go", 60)
    for _, session, share in (ask(server, "m", 0) for _ in range(2)):
        assert session == share < threads


@pytest.mark.parametrize("name", ["zero", "shared"])
def test_at_zero_a_model_has_no_process_but_is_ready_and_answers(server, name):
    wait_for_stubs(server, name, 0)
    assert server.is_ready(name)
    wait_until(lambda: [each["state"] for each in instances(server, name)] == ["cold"], "health")
    assert ask(server, name, 5)[2] == 5
    wait_for_stubs(server, name, 0)


def test_a_sequence_that_finds_no_slot_gets_a_further_instance(server):
    first = ask(server, "sequences", 1, sequence_id=1, sequence_start=True)
    second = ask(server, "sequences", 10, sequence_id=2, sequence_start=True)  # it needs a slot
    assert first[0] != second[0]
    assert ask(server, "sequences", 1, sequence_id=1, sequence_end=True)[2] == 2
    assert ask(server, "sequences", 10, sequence_id=2, sequence_end=True)[2] == 20
    wait_for_stubs(server, "sequences", 0)


def test_an_instance_that_is_scaled_away_first_finishes_its_sequence(serve):
    slots = SEQUENCES.replace("}", "oldest { max_candidate_sequences: 4 } }")
    server = serve({"m": scaled(0, 2, slots)}, "--exit-timeout-secs=0")
    pids = {
        key: ask(server, "m", key, sequence_id=key, sequence_start=True)[0] for key in range(1, 6)
    }
    assert pids[1] != pids[5]
    for key in 2, 3, 4:
        ask(server, "m", 0, sequence_id=key, sequence_end=True)
    server.wait_for_log("from 2 to 1")
    for key in 1, 5:
        assert ask(server, "m", 1, sequence_id=key, sequence_end=True)[::2] == [pids[key], key + 1]


def test_a_model_that_cannot_wake_fails_its_requests_and_recovers(server):
    wait_for_stubs(server, "broken", 0)
    (server.scratch / "break-broken").touch()
    body = {"inputs": [{"name": "IN", "datatype": "INT64", "shape": [1], "data": [1]}]}
    assert "no good" in server.post("/v2/models/broken/infer", body).text
    (server.scratch / "break-broken").unlink()
    wait_until(lambda: server.post("/v2/models/broken/infer", body).ok, "an answer")


def test_a_restart_at_zero_takes_up_new_code(server):
    wait_for_stubs(server, "restarted", 0)
    path = server.repository / "restarted/1/model.py"
    path.write_text(path.read_text().replace("self.sums[key]])", "-7])"))
    assert stubd(server, "restart", "restarted").returncode == 0
    assert ask(server, "restarted", 1)[2] == -7


def test_a_call_that_a_further_instance_can_serve_is_no_deadlock(server):
    assert ask(server, "recursive", 1)


def test_bounds_the_wrong_way_round_are_refused(server):
    assert "MIN_INSTANCES of model 'backwards' is 3, but its MAX_INSTANCES is 2" in server.log
