import os
import pty
import re
import select
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import requests

from tests.support.commands import run_stubd
from tests.support.models import model, parameter, write_models
from tests.support.server import STUBD
from tests.support.waiting import wait_until

PAUSING = """
class TritonPythonModel:
    def execute(self, requests):
        scale = [2]
        breakpoint()
        return [answer(OUT=given(request) * scale[0]) for request in requests]
"""
# As a shell does, so that Ctrl-C and job control apply to the server.
TAKE_TERMINAL = ["setsid", "--ctty"]


class Terminal:
    """`stubd serve` on a pty."""

    def __init__(self, stack, repository, *flags):
        self._ours, theirs = pty.openpty()
        stack.callback(os.close, self._ours)
        ports = ["--http-port=0", "--allow-grpc=false", "--allow-metrics=false"]
        self.process = subprocess.Popen(
            [*TAKE_TERMINAL, *STUBD, "serve", repository, *ports, *flags],
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            env=os.environ | {"XDG_STATE_HOME": str(repository.parent), "PYTHONBREAKPOINT": ""},
        )
        stack.callback(os.close, theirs)
        self._clients = stack.enter_context(ThreadPoolExecutor())
        stack.callback(self._stop)
        self.shown, self._seen = "", 0
        self._url = self.expect(r"listening for http on (\S+)\s")[1]

    def expect(self, pattern):
        """Searches past the last match. A log line may come before or after any line or prompt."""

        def has_come():
            while select.select([self._ours], [], [], 0)[0]:
                self.shown += os.read(self._ours, 65536).decode(errors="replace")
            return re.compile(pattern).search(self.shown, self._seen)

        found = wait_until(has_come, f"{pattern!r} on the terminal", seen=lambda: repr(self.shown))
        self._seen = found.end()
        return found

    def type(self, text):
        os.write(self._ours, text.encode())

    def ask(self, name="m"):
        body = {"inputs": [{"name": "IN", "datatype": "INT64", "shape": [1], "data": [21]}]}
        url = f"{self._url}/v2/models/{name}/infer"
        return self._clients.submit(lambda: requests.post(url, json=body, timeout=60).json())

    def _stop(self):
        if self.process.poll() is None:
            self.type("\x03")
            self.expect("SIGINT")
            self.type("\x03")
        try:
            self.process.wait(30)
        finally:
            self.process.kill()


@pytest.fixture
def debug(tmp_path):
    with ExitStack() as stack:

        def start(models, *flags):
            write_models(tmp_path / "models", models)
            return Terminal(stack, tmp_path / "models", "--debug", "m", *flags)

        yield start


def test_the_prompt_shows_and_changes_the_models_variables(debug):
    terminal = debug({"m": model(PAUSING)})
    reply = terminal.ask()
    terminal.expect(r"(?s)model\.py\(\d+\)execute\(\).*\(Pdb m_0\) ")
    terminal.type("p given(requests[0]) + 100\n")
    terminal.expect(r"(?s)array\(\[121\]\).*\(Pdb m_0\) ")
    terminal.type("scale[0] = 3\nc\n")
    assert reply.result()["outputs"][0]["data"] == [63]


def test_quitting_fails_the_request_and_the_next_one_prompts_again(debug):
    terminal = debug({"m": model(PAUSING)})
    first = terminal.ask()
    terminal.expect(r"\(Pdb m_0\) ")
    terminal.type("q\n")
    assert "BdbQuit" in first.result()["error"]
    second = terminal.ask()
    terminal.expect(r"\(Pdb m_0\) ")
    terminal.type("c\n")
    assert second.result()["outputs"][0]["data"] == [42]


def test_no_limit_ends_a_paused_stub_or_its_caller(debug):
    starting = PAUSING + "    def initialize(self, args):\n        breakpoint()\n"
    caller = """
        class TritonPythonModel:
            def execute(self, requests):
                call = pb_utils.InferenceRequest(
                    model_name="m", inputs=requests[0].inputs(), requested_output_names=["OUT"]
                )
                return [pb_utils.InferenceResponse(call.exec().output_tensors())]
    """
    terminal = debug(
        {"m": model(starting, parameter("EXECUTE_TIMEOUT_SECONDS", 0.1)), "caller": model(caller)},
        "--initialize-timeout-seconds=0.1",
        "--execute-timeout-seconds=0.1",
        "--backend-config=python,stub-timeout-seconds=1",
    )
    reply = terminal.ask("caller")
    for function, seconds in ("initialize", 0.3), ("execute", 2):
        terminal.expect(rf"(?s){function}\(\).*?\(Pdb m_0\) ")
        terminal.type(f"time.sleep({seconds})\nc\n")
    assert reply.result()["outputs"][0]["data"] == [42]


def test_instances_take_turns_at_the_terminal(debug):
    terminal = debug({"m": model(PAUSING, "instance_group { count: 2 }")})
    replies = [terminal.ask(), terminal.ask()]
    prompts = set()
    for scale in 3, 5:
        prompts.add(terminal.expect(r"\(Pdb (\w+)\) ")[1])
        terminal.type(f"scale[0] = {scale}\nc\n")
        terminal.expect(r"\(Pdb \w+\) ")
    assert len(prompts) == 2
    assert sorted(reply.result()["outputs"][0]["data"] for reply in replies) == [[63], [105]]


def test_another_models_breakpoint_is_passed_over_with_a_warning(debug):
    terminal = debug({"m": model(), "other": model(PAUSING)})
    assert terminal.ask("other").result()["outputs"][0]["data"] == [42]
    terminal.expect(r"other/1/model\.py:\d+: breakpoint\(\) is ignored")


def test_ctrl_c_twice_ends_a_server_that_is_at_a_prompt(debug):
    terminal = debug({"m": model(PAUSING)})
    terminal.ask()
    terminal.expect(r"\(Pdb m_0\) ")
    terminal.type("\x03")
    terminal.expect("Ctrl-C to stop at once")
    terminal.type("\x03")
    assert terminal.process.wait(20) == 0


def test_debug_needs_a_terminal(tmp_path):
    result = run_stubd("serve", tmp_path, "--debug", "m")
    assert result.returncode == 2 and "needs a terminal" in result.stderr


def test_py_spy_finds_a_stub_by_its_title_and_profiles_it(serve, tmp_path):
    code = """
        class TritonPythonModel:
            def execute(self, requests):
                hold("gate")
                return [answer(OUT=[1]) for _ in requests]
    """
    server = serve({"busy": model(code)})
    (stub,) = server.stubs()
    assert (stub.name(), stub.cmdline()[:2]) == ("busy_0", ["stubd-stub", "busy_0"])
    with ThreadPoolExecutor() as pool:
        pool.submit(server.infer, "busy", IN=[1])
        server.wait_at_gate("gate")
        spy = [Path(sys.executable).with_name("py-spy"), "record", "--idle", "--duration=1"]
        spy += ["--format=raw", f"--output={tmp_path}/profile", f"--pid={stub.pid}"]
        result = subprocess.run(spy, capture_output=True, text=True, timeout=60)
        server.open_gate("gate")
    if "Permission" in result.stderr + result.stdout:
        pytest.skip("this machine does not let one process trace another")
    assert re.search(r"execute \(.*model\.py:\d+\);hold", (tmp_path / "profile").read_text())


def test_the_prompt_works_in_a_coroutine_and_in_finalize(debug):
    code = PAUSING.replace("def execute", "async def execute")
    terminal = debug({"m": model(code + "    def finalize(self):\n        breakpoint()\n")})
    reply = terminal.ask()
    terminal.expect(r"\(Pdb m_0\) ")
    terminal.type("c\n")
    assert reply.result()["outputs"][0]["data"] == [42]
    terminal.type("\x03")
    terminal.expect(r"(?s)finalize\(\).*\(Pdb m_0\) ")
    terminal.type("c\n")
    assert terminal.process.wait(20) == 0
