"""Environments of their own for heavy test dependencies, and a fence around what runs in them."""

import os
import sys

from tests.support.commands import ROOT
from tests.support.pythons import make_venv

# Cloud and cluster libraries look for metadata services unasked. This stops the attempt before
# anything is sent, in every Python process, and leaves a line for the test to fail on.
_FENCE = """
import socket, sys

def fence(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    host = host.decode() if isinstance(host, bytes) else host
    if host and not host.startswith("127.") and host not in ("localhost", "::1"):
        with open({record!r}, "a") as record:
            print(event, host, sys.argv[:1], file=record)
        raise ConnectionRefusedError("tests stay on loopback")

sys.addaudithook(fence)
"""


def install_stubd(folder, *requirements, extra=None):
    """The Python of a new environment with this checkout in it."""
    target = f"{ROOT}[{extra}]" if extra else ROOT
    return make_venv(folder, sys.executable, "--editable", target, *requirements) / "bin" / "python"


class Fence:
    """`env` is for a process with a home of its own, no credentials, and only loopback."""

    def __init__(self, folder):
        self._record = folder / "attempts"
        self._record.touch()
        (folder / "sitecustomize.py").write_text(_FENCE.format(record=str(self._record)))
        self.env = {name: os.environ[name] for name in ("PATH", "LANG") if name in os.environ}
        self.env |= {"HOME": str(folder), "PYTHONPATH": str(folder)}

    def check(self):
        assert self._record.read_text() == ""
