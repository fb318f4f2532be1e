"""A real `stubd serve`, on free ports."""

import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import requests
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import np_to_triton_dtype

from tests.support.waiting import wait_until

STUBD = [sys.executable, "-m", "stubd"]
PROTOCOLS = {"http": tritonclient.http, "grpc": tritonclient.grpc}


def tensors(protocol, **arrays):
    """Arrays as inputs for tritonclient."""
    inputs = []
    for name, value in arrays.items():
        array = np.asarray(value)
        tensor = PROTOCOLS[protocol].InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
        inputs.append(tensor.set_data_from_numpy(array))
    return inputs


class Server:
    def __init__(self, repository, scratch, *flags, env=None):
        self.repository, self.scratch = repository, scratch
        scratch.mkdir(parents=True, exist_ok=True)
        self.env = os.environ | {"TEST_SCRATCH": str(scratch), "XDG_STATE_HOME": str(scratch)}
        self.env.setdefault("STUBD_FRONT_ENDS", "0")  # the default depends on the machine
        self.env |= env or {}
        self._log_file = scratch / "server.log"
        self._clients = ExitStack()
        ports = [f"--{name}-port=0" for name in ("http", "grpc", "metrics")]
        with self._log_file.open("wb") as log:
            self.process = subprocess.Popen(
                [*STUBD, "serve", str(repository), *ports, *flags],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self.env,
                start_new_session=True,
            )
        self.pid = self.process.pid

    @property
    def log(self):
        return self._log_file.read_text(errors="replace")

    def wait_for_log(self, text):
        wait_until(lambda: text in self.log, f"{text!r} in the log", seen=lambda: self.log[-4000:])

    def wait_until_started(self, seconds=60):
        """Until its first loads are over, or it has exited."""

        def has_started():
            return "\nModel " in self.log or self.process.poll() is not None

        wait_until(has_started, "the server to start", seconds)

    def address(self, protocol):
        """host:port, known as soon as it listens."""
        pattern = rf"(?m)(?:listening for {protocol} on |^{protocol} +)(?:https?://)?([^\s\"]+:\d+)"
        return wait_until(lambda: re.search(pattern, self.log), f"the {protocol} port")[1]

    def url(self, path="", protocol="http"):
        return f"http://{self.address(protocol)}{path}"

    def get(self, path):
        return requests.get(self.url(path), timeout=60)

    def post(self, path, json=None, **keywords):
        return requests.post(self.url(path), json=json, timeout=60, **keywords)

    def client(self, protocol):
        """A tritonclient, closed with the server. The HTTP one is for the calling thread only."""
        client = PROTOCOLS[protocol].InferenceServerClient(self.address(protocol))
        return self._clients.enter_context(client) if protocol == "grpc" else client

    def infer(self, model, protocol="grpc", options=None, **arrays):
        """The outputs by name, or an InferenceServerException. It may be called from any thread."""
        with PROTOCOLS[protocol].InferenceServerClient(self.address(protocol)) as client:
            result = client.infer(model, tensors(protocol, **arrays), **options or {})
        response = (
            result.get_response(as_json=True) if protocol == "grpc" else result.get_response()
        )
        return {each["name"]: result.as_numpy(each["name"]) for each in response.get("outputs", [])}

    def is_ready(self, model=None):
        return self.get(f"/v2/models/{model}/ready" if model else "/v2/health/ready").ok

    def statistics(self, model):
        return self.get(f"/v2/models/{model}/stats").json()["model_stats"][0]

    def stubs(self):
        return [child for child in psutil.Process(self.pid).children() if is_stub(child)]

    def front_ends(self):
        children = psutil.Process(self.pid).children()
        return [child for child in children if runs_module(child, "stubd.front_ends.main")]

    def socket_owners(self):
        """The processes that serve clients' connections."""
        return self.front_ends() or [psutil.Process(self.pid)]

    def limit_socket_owners(self, resource, most):
        for process in self.socket_owners():
            process.rlimit(resource, (most, most))

    def has_connections(self):
        sockets = (each for process in self.socket_owners() for each in process.net_connections())
        return any(each.status == "ESTABLISHED" for each in sockets)

    def converters(self):
        family = psutil.Process(self.pid).children(recursive=True)
        return [each for each in family if runs_module(each, "stubd.protocols.converter")]

    def segments(self):
        return list(Path("/dev/shm").glob(f"stubd-segment-{self.pid}-*"))

    def marks(self, name):
        """The lines that models have left with mark(name)."""
        path = self.scratch / name
        return path.read_text().splitlines() if path.exists() else []

    def wait_at_gate(self, gate, count=1):
        """Until hold(gate) has been called that often. Gives the pids of the callers."""
        wait_until(lambda: len(self.marks(f"at-{gate}")) >= count, f"a model to reach {gate}")
        return [int(pid) for pid in self.marks(f"at-{gate}")]

    def open_gate(self, gate):
        (self.scratch / gate).touch()

    def stop(self):
        """Stops it as a user would, and checks that nothing outlives it."""
        self._clients.close()
        family = []
        with suppress(psutil.NoSuchProcess):
            family = psutil.Process(self.pid).children(recursive=True)
        self.process.terminate()
        try:
            self.process.wait(45)
        finally:
            self.process.kill()
        wait_until(lambda: not any(map(is_alive, family)), "the server's processes to end")
        if self.process.returncode == -signal.SIGKILL:
            for segment in self.segments():
                segment.unlink(missing_ok=True)
        assert not self.segments()
        for fault in "internal error", "background task failed", "Exception in callback":
            assert fault not in self.log, self.log


def is_stub(process):
    try:
        return process.cmdline()[:1] == ["stubd-stub"]
    except psutil.NoSuchProcess:
        return False


def runs_module(process, module):
    try:
        return module in process.cmdline()
    except psutil.NoSuchProcess:
        return False


@contextmanager
def suspended(*processes):
    try:
        for process in processes:
            process.suspend()
            wait_until(lambda p=process: p.status() == psutil.STATUS_STOPPED, "a process to stop")
        yield
    finally:
        for process in processes:
            process.resume()


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
