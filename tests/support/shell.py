"""Runs the manual's commands in bash, beside the servers of other tests.

They run as written, but for this:

- `stubd serve` takes free ports, and the next command waits until it is ready.
- The usual ports, and commands that would find every server of this host, lead to that server.
- curl fails on an error status.
- `pip install` is resolved, in the checkout, and installs nothing.
"""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest import mock

from uv import find_uv_bin

from tests.support.manual import ROOT
from tests.support.server import Server

_PORTS = {"8000": "http", "8001": "grpc", "8002": "metrics"}
_SERVE = re.compile(r"(?:^|[ /])stubd serve\b")


def commands_in(text):
    command = ""
    for line in text.replace("\\\n", "").splitlines(keepends=True):
        command += line
        with suppress(ValueError):  # a quote goes on in the next line
            if shlex.split(command, comments=True):
                yield command.strip()
            command = ""
    assert not command


def _resolve(words):
    command = [find_uv_bin(), *words, "--dry-run", "--python", sys.executable]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "does not have an extra" not in done.stderr, done.stderr


class Shell(ExitStack):
    def __init__(self, folder, server=None):
        """`server` runs already, and stands for a `stubd serve` of its repository."""
        super().__init__()
        self.folder, self.server, self._is_given = folder, server, server is not None
        (folder / ".curlrc").write_text("fail-with-body\nsilent\nshow-error\n")
        self.env = {f"STUBD_{name.upper()}_PORT": "0" for name in _PORTS.values()} | {
            "CURL_HOME": str(folder),
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
            "STUBD_ENVIRONMENT_CACHE": str(folder / "environments"),
            "UV_PYTHON_DOWNLOADS": "never",
        }

    def run(self, text, replacing=None):
        """All that the commands print. Each must succeed."""
        for old, new in (replacing or {}).items():
            assert old in text, f"{old!r} is not in {text}"
            text = text.replace(old, str(new))
        return "".join(self._run(command) or "" for command in commands_in(text))

    def _run(self, command):
        words = shlex.split(command, comments=True)
        if words[:2] == ["pip", "install"]:
            return _resolve(words)
        if _SERVE.search(command):
            return self._serve(command, words)
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-c", self._aimed(command) if self.server else command],
            cwd=self.folder,
            env=(self.server.env if self.server else os.environ) | self.env,
            capture_output=True,
            text=True,
            timeout=110,
        )
        assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
        return done.stdout

    def _serve(self, command, words):
        if self._is_given:
            [repository] = words[2:]
            assert (self.folder / repository).samefile(self.server.repository)
            return
        line = ["env", "-C", self.folder, "bash", "-c", f"exec env {command}"]
        with mock.patch("tests.support.server.STUBD", line):  # bash passes over what follows
            self.server = Server(self.folder / "models", self.folder / "scratch", env=self.env)
        self.callback(self.server.stop)
        self.server.wait_until_started()
        assert self.server.process.poll() is None, self.server.log
        assert "is ignored" not in self.server.log
        assert "is healthy" in self._run("stubd health")

    def _aimed(self, command):
        server = self.server
        command = re.sub(
            r"(?:localhost|127\.0\.0\.1):(800[012])\b",
            lambda found: server.address(_PORTS[found[1]]),
            command,
        )
        command = re.sub(r"stubd (crashes|health|infer)\b", rf"\g<0> --pid={server.pid}", command)
        return re.sub(r"client\.py", lambda _: f"client.py --url={server.address('grpc')}", command)
