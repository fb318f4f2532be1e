import re
import signal
import subprocess
import sysconfig
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.commands import crash, crash_id, crash_model, run_stubd, stubd
from tests.support.models import model, parameter, signature, write_models
from tests.support.server import STUBD

SCRIBBLES = """
class TritonPythonModel:
    def initialize(self, args):
        self.name = args["model_instance_name"]

    async def execute(self, requests):
        (request,) = requests
        array = given(request)
        print("got", self.name, request.request_id(), request.parameters(), array[0], array[-1])
        array[0] += 1
        os.abort()
"""
CALLS = """
class TritonPythonModel:
    def execute(self, requests):
        callee = given(requests[0], "HOW")[0].decode()
        call = pb_utils.InferenceRequest(
            model_name=callee, requested_output_names=["OUT"],
            inputs=[pb_utils.Tensor("IN", np.array([42]))],
        )
        response = call.exec()
        print("callee said", response.error() and response.error().message()
              or response.output_tensors()[0].as_numpy())
        os.abort()
"""
CALLEE = """
class TritonPythonModel:
    def execute(self, requests):
        mark("callee", os.getppid())
        return [answer(OUT=given(request)) for request in requests]
"""
STREAMS = """
class TritonPythonModel:
    def execute(self, requests):
        sender = requests[0].get_response_sender()
        threading.Thread(target=self.stream, args=[sender]).start()

    def stream(self, sender):
        sender.send(answer(OUT=[1]))
        time.sleep(0.1)
        os.abort()
"""
FORKED = """
class TritonPythonModel:
    def after_fork(self, args):
        self.name = args["model_instance_name"]

    def execute(self, requests):
        print("forked as", self.name)
        os.abort()
"""
HANGS_LATER = """
class TritonPythonModel:
    def execute(self, requests):
        if not (SCRATCH / "hung").exists():
            mark("hung")
            os.abort()
        hold("never")
"""


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(
        {
            "crash": crash_model(),
            "scribbles": model(SCRIBBLES),
            "calls": model(CALLS),
            "callee": model(CALLEE),
            "forked": model(FORKED, parameter("SHARE_WEIGHTS", "true")),
            "hangs_later": model(HANGS_LATER),
        }
    )


def scribbled(server, size):
    options = {"request_id": "r7", "parameters": {"depth": 3}}
    with pytest.raises(InferenceServerException) as failure:
        server.infer("scribbles", options=options, IN=np.arange(size))
    return crash_id(failure.value)


def test_a_replay_gets_the_same_request_and_exits_1_when_the_crash_recurs(server):
    result = stubd(server, "replay", scribbled(server, 4))
    assert re.search(r'got scribbles_0\S* r7 {"depth": ?3} 0 3\n', result.stdout)
    assert "SIGABRT" in result.stdout and "os.abort()" in result.stdout
    assert "The crash recurred." in result.stdout and result.returncode == 1
    assert "as the dead stub left them" not in result.stdout


def test_a_replay_of_a_model_that_shares_its_weights_runs_after_fork(server):
    with pytest.raises(InferenceServerException) as failure:
        server.infer("forked", IN=[0])
    shown = stubd(server, "replay", crash_id(failure.value)).stdout
    assert "forked as forked_0" in shown and "The crash recurred." in shown


def test_a_large_input_is_as_the_stub_left_it_and_the_replay_says_so(server):
    first = scribbled(server, 1 << 18)
    scribbled(server, 1 << 17)  # which would overwrite it, were its memory free
    shown = stubd(server, "replay", first).stdout
    assert "as the dead stub left them: 'IN'" in shown
    assert f" 1 {(1 << 18) - 1}\n" in shown


def test_pdb_stops_at_the_start_of_an_async_execute_and_goes_on_to_the_crash(server):
    typed = "p 'size', given(requests[0]).size\ncontinue\n"
    result = stubd(server, "replay", scribbled(server, 5), "--pdb", typed=typed)
    assert "-> (request,) = requests\n(Pdb) ('size', 5)" in result.stdout
    assert result.returncode == 1


def test_leaving_pdb_is_no_verdict(server):
    result = stubd(server, "replay", crash(server), "--pdb", typed="quit\n")
    assert (result.returncode, result.stderr) == (130, "")
    assert "stopped before its end" in result.stdout


def test_a_bls_call_reaches_a_private_copy_of_its_callee(server):
    crashed = crash(server, "callee", "calls")
    assert "callee said [42]" in stubd(server, "replay", crashed).stdout
    assert [int(pid) == server.pid for pid in server.marks("callee")] == [True, False]


def test_a_bls_call_to_a_missing_model_says_why_it_failed(server):
    shown = stubd(server, "replay", crash(server, "absent", "calls")).stdout
    assert re.search("callee said .*It could not be loaded: .*no such folder", shown)


def test_ctrl_c_shows_where_a_replay_hangs(server):
    crashed = crash(server, model="hangs_later")
    command = [*STUBD, "replay", crashed, f"--pid={server.pid}"]
    with subprocess.Popen(command, env=server.env, stdout=subprocess.PIPE, text=True) as replay:
        server.wait_at_gate("never")
        replay.send_signal(signal.SIGINT)
        assert 'hold("never")' in replay.stdout.read()
        assert replay.wait() == 130


@pytest.mark.parametrize(
    ("edit", "status", "words"),
    [
        ("pass", 0, "#1 (no id): PID INT64 [1]\nThe crash did not recur."),
        ("raise KeyError('oops')", 1, "KeyError: 'oops'"),
        ("os.abort()", 1, "It crashed, in another way or place."),
        ("(", 2, "the model does not start: crash/1/model.py:"),
    ],
)
def test_a_saved_batch_runs_against_edited_code(server, tmp_path, edit, status, words):
    stubd(server, "crashes", crash(server), "--save", tmp_path / "saved")
    files = crash_model()
    files["1/model.py"] = files["1/model.py"].replace("ctypes.string_at(0)", edit)
    write_models(tmp_path / "edited", {"crash": files})
    result = run_stubd("replay", tmp_path / "saved", "--model-repository", tmp_path / "edited")
    assert words in result.stdout + result.stderr
    assert result.returncode == status


def test_a_stream_that_dies_after_execute_has_returned_recurs(serve):
    server = serve({"streams": model(STREAMS, "model_transaction_policy { decoupled: true }")})
    crashed = crash_id(server.post("/v2/models/streams/generate_stream", {}).text)
    assert "The crash recurred." in stubd(server, "replay", crashed).stdout


def test_a_hang_recurs_at_the_servers_time_limit(serve):
    code = "class TritonPythonModel:\n    def execute(self, requests): time.sleep(600)"
    spare = parameter("SPARE_INSTANCES", 1)
    server = serve({"hangs": model(code, spare)}, "--execute-timeout-seconds=0.3")
    shown = stubd(server, "replay", crash(server, model="hangs")).stdout
    assert "time limit of 0.3 s" in shown and "The crash recurred." in shown


def test_a_crash_during_the_import_recurs(serve):
    server = serve({"dies": model("os.abort()")}, "--exit-on-error=false")
    result = stubd(server, "replay", "last")
    assert "The crash recurred." in result.stdout and result.returncode == 1


def test_a_replay_runs_in_the_models_own_python(serve, tmp_path):
    venv.create(tmp_path / "own", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "own"}))
    for each in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / each.name).symlink_to(each)
    code = """
    class TritonPythonModel:
        def execute(self, requests):
            print("prefix", sys.prefix)
            os.abort()
    """
    server = serve({"own": model(code, parameter("EXECUTION_ENV_PATH", tmp_path / "own"))})
    shown = stubd(server, "replay", crash(server, model="own")).stdout
    assert f"prefix {tmp_path / 'own'}\n" in shown and "The crash recurred." in shown


def test_a_whole_batch_is_replayed_with_its_sequence_ids_and_controls(serve):
    code = """
    class TritonPythonModel:
        def execute(self, requests):
            for each in requests:
                print("saw", each.correlation_id(), given(each, "START").item(), given(each).item())
            os.abort()
    """
    config = """
    max_batch_size: 2
    sequence_batching {
      oldest { max_candidate_sequences: 2 max_queue_delay_microseconds: 30000000 }
      control_input {
        name: "START"
        control { kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1] }
      }
    }
    """
    server = serve({"sequence": model(code, signature("INT64", "1") + config)})

    def start(number):
        with pytest.raises(InferenceServerException) as failure:
            options = {"sequence_id": number, "sequence_start": True}
            server.infer("sequence", options=options, IN=[[10 * number]])
        return crash_id(failure.value)

    with ThreadPoolExecutor() as pool:
        (crashed,) = set(pool.map(start, [1, 2]))
    shown = stubd(server, "replay", crashed).stdout
    assert "saw 1 1 10\n" in shown and "saw 2 1 20\n" in shown and "The crash recurred." in shown
