"""What the server keeps, and whom it tells."""

import ctypes
import os
import socket
import subprocess

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from stubd.crashes.recorder import MOST_BATCHES
from stubd.status.servers import posted_servers
from tests.support.commands import crash, crash_id, crash_model, stubd
from tests.support.models import model
from tests.support.server import STUBD

DIES = model("class TritonPythonModel:\n    def execute(self, requests): os._exit(1)")
UNREADABLE = model(
    """
    import ctypes

    class TritonPythonModel:
        def initialize(self, args):
            ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE

        def execute(self, requests):
            pass
    """
)
NOBODY = 65534


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module({"crash": crash_model(), "dies": DIES, "unreadable": UNREADABLE})


def is_kept(server, crashed, tmp_path):
    result = stubd(server, "crashes", crashed, "--save", tmp_path / "saved")
    assert result.returncode == 0 or "are not kept" in result.stderr, result.stderr
    return result.returncode == 0


def test_inputs_are_bounded_in_count_and_repeats_go_first(server, tmp_path):
    rare = crash(server, "exit")
    often = [crash(server, str(number), "dies") for number in range(MOST_BATCHES)]
    kept = [is_kept(server, each, tmp_path) for each in (rare, often[0], often[-1])]
    assert kept == [True, False, True]


def test_inputs_are_bounded_in_bytes(serve, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nif 'serve' in sys.orig_argv:\n"
        "    from stubd.crashes import recorder\n    recorder.MOST_BYTES = 3 << 20\n"
    )
    server = serve({"dies": DIES}, env={"PYTHONPATH": str(tmp_path)})
    crashes = []
    for number, mebibytes in enumerate([2, 2, 4]):
        with pytest.raises(InferenceServerException) as failure:
            server.infer("dies", IN=np.full(mebibytes << 20, number, np.uint8))
        crashes.append(crash_id(failure.value))
    assert [is_kept(server, each, tmp_path) for each in crashes] == [False, True, False]


def answer_to(server, request, user=None):
    address = "\0" + posted_servers(server.pid)[0].snapshot["control"]
    with socket.socket(socket.AF_UNIX) as connection:
        ours = os.geteuid()
        os.seteuid(user or ours)
        try:
            connection.connect(address)
        finally:
            os.seteuid(ours)
        try:
            connection.sendall(request)
            return connection.makefile("rb").read()
        except ConnectionError:
            return b""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")
def test_the_control_socket_tells_another_user_nothing(server):
    assert b'"models"' in answer_to(server, b'["snapshot", ""]\n')
    assert answer_to(server, b'["snapshot", ""]\n', NOBODY) == b""


@pytest.mark.parametrize("request_line", [b"\n", b"7\n", b'["later", ""]\n', b"[[], 1]\n"])
def test_the_control_socket_refuses_what_it_does_not_know(server, request_line):
    assert b"does not know this request" in answer_to(server, request_line)


def test_stack_says_what_to_do_where_ptrace_is_not_allowed(server):
    def drop_ptrace():  # which only root has, and only root may drop
        ctypes.CDLL(None).prctl(24, 19, 0, 0, 0)  # PR_CAPBSET_DROP, CAP_SYS_PTRACE

    command = [*STUBD, "stack", "unreadable", f"--pid={server.pid}"]
    result = subprocess.run(command, preexec_fn=drop_ptrace, capture_output=True, text=True)
    assert result.returncode == 1 and "--cap-add=SYS_PTRACE" in result.stderr, result.stderr
