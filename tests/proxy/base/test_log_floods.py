"""A log that nobody reads, or a model that floods it, slows only the model that prints."""

import json
import os
import re
import subprocess
import threading
from contextlib import ExitStack

import pytest
import requests

from bench.servers import free_ports
from tests.support.models import model, write_models
from tests.support.server import STUBD, Server
from tests.support.waiting import wait_until

LINES = 20_000  # more than the backlog and the pipes hold
TALKS = f"""
import multiprocessing

def flood(say):
    for number in range({LINES}):
        say(f"line {{number:060}}")
        if number % 500 == 0:
            mark("progress", number)
    mark("flooded")

def in_worker(say):
    multiprocessing.get_context("fork").Process(target=flood, args=(say,), daemon=True).start()

def call(name, code):
    names = {{"model_name": name, "inputs": [], "requested_output_names": []}}
    pb_utils.InferenceRequest(**names, parameters={{"code": code}}).exec()

def crash():
    os.write(1, b"x\\n" * 20_000 + b"my last line\\n")
    os.abort()

class TritonPythonModel:
    def execute(self, requests):
        exec(json.loads(requests[0].parameters())["code"])
        return [answer(OUT=[0])]
"""
FLOODS = {
    "print": "threading.Thread(target=flood, args=(print,), daemon=True).start()",
    "logger": "threading.Thread(target=flood, args=(pb_utils.Logger.log_info,)).start()",
    "worker": "in_worker(pb_utils.Logger.log_info)",
}


class PipedServer(Server):
    """Its log goes to a pipe, which is read only after `read_log()`."""

    def __init__(self, folder, to_file=False, is_full=False):
        self.scratch, self._log_file, self._clients = folder, folder / "copy", ExitStack()
        self._log_file.touch()
        write_models(folder / "models", {"loud": model(TALKS), "quiet": model(TALKS)})
        os.mkfifo(fifo := folder / "fifo")
        self._reader = os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)
        os.set_blocking(self._reader, True)
        (self._port,) = free_ports(1)
        flags = [f"--http-port={self._port}", "--grpc-port=0", "--metrics-port=0"]
        self.env = os.environ | {"TEST_SCRATCH": str(folder), "XDG_STATE_HOME": str(folder)}
        with fifo.open("wb", buffering=0) as pipe:
            pipe.write(b"\n" * 65536 * is_full)
            output = subprocess.DEVNULL if to_file else pipe
            self.process = subprocess.Popen(
                [*STUBD, "serve", folder / "models", *flags, *[f"--log-file={fifo}"] * to_file],
                stdout=output,
                stderr=output,
                env=self.env,
            )
            self.pid = self.process.pid
            self._pipe = os.dup(pipe.fileno())  # or the reader would see the end before the start

    def address(self, protocol):
        return f"127.0.0.1:{self._port}"

    def answers_probes(self):
        try:
            return requests.get(self.url("/v2/health/ready"), timeout=5).ok
        except requests.RequestException:
            return False

    def run(self, name, code):
        body = {"inputs": [], "parameters": {"code": code}}
        return requests.post(self.url(f"/v2/models/{name}/infer"), json=body, timeout=20)

    def wait_until_held_up(self):
        """Until the flood has filled the log's pipe, and then some."""
        wait_until(lambda: len(self.marks("progress")) >= 3, "the flood")

    def read_log(self):
        def copy():
            with self._log_file.open("ab", buffering=0) as file:
                while data := os.read(reader, 1 << 16):
                    file.write(data)
            os.close(reader)

        reader = os.dup(self._reader)
        threading.Thread(target=copy, daemon=True).start()

    def close(self):
        os.close(self._pipe)
        os.close(self._reader)
        self.stop()


@pytest.fixture
def piped(tmp_path):
    with ExitStack() as stack:

        def start(**options):
            server = PipedServer(tmp_path, **options)
            stack.callback(server.close)
            wait_until(server.answers_probes, "the server to be ready", 30)
            return server

        yield start


@pytest.mark.parametrize(
    ("way", "to_file"), [*((way, False) for way in FLOODS), ("print", True)], ids=str
)
def test_only_the_model_that_floods_waits_for_the_logs_reader(piped, way, to_file):
    server = piped(to_file=to_file)
    server.run("loud", FLOODS[way])
    server.wait_until_held_up()
    for number in range(30):
        assert server.answers_probes()
        assert server.run("quiet", f"print('quiet {number}')").ok
    assert not server.marks("flooded")

    server.read_log()
    server.wait_for_log(f"line {LINES - 1:060}")
    server.wait_for_log("quiet 29")
    assert list(map(int, re.findall(r"\] line (\d+)", server.log))) == list(range(LINES))


def test_a_server_starts_and_stops_though_its_output_is_full_and_never_read(piped):
    server = piped(is_full=True)
    assert server.run("quiet", "print('unread')").ok
    server.process.terminate()
    assert server.process.wait(20) == 0


def test_entries_that_wait_at_the_exit_reach_a_reader_that_goes_on(piped):
    server = piped(is_full=True)
    server.run("loud", "print('x\\n' * 5000 + 'the last one')")
    server.process.terminate()
    server.read_log()
    assert server.process.wait(20) == 0
    server.wait_for_log("the last one")
    assert server.log.count("] x\n") == 5000


def test_a_model_goes_on_when_the_reader_never_does_and_the_loss_is_counted(piped):
    server = piped()
    server.run("loud", FLOODS["print"])
    wait_until(lambda: server.marks("flooded"), "the flood to end", 40)
    server.read_log()

    def accounted_for():
        dropped = re.findall(r"(\d+) log entries were dropped", server.log)
        return dropped and sum(map(int, dropped)) + server.log.count("] line ") == LINES

    wait_until(accounted_for, "each line to be logged or counted")


def test_a_crash_record_has_the_last_lines_though_the_log_is_not_read(piped):
    server = piped(is_full=True)
    crash = re.search(r"crash (\w+)", server.run("loud", "crash()").text)[1]
    command = [*STUBD, "crashes", crash, "--json"]
    record = json.loads(subprocess.check_output(command, env=server.env))
    assert record["output"][-1] == "my last line"


def test_few_lines_of_a_flood_are_logged_between_two_requests_to_another_model(serve):
    server = serve({"loud": model(TALKS), "quiet": model(TALKS)})
    # The model makes the second request itself, since a client might come too late for the flood.
    code = "os.write(1, b'x\\n' * 30_000); call('quiet', 'print(\"in between\")')"
    assert server.post("/v2/models/loud/infer", {"inputs": [], "parameters": {"code": code}}).ok
    wait_until(lambda: server.log.count("] x\n") == 30_000, "the whole flood")
    assert server.log.index("in between") < server.log.rindex("] x\n")
