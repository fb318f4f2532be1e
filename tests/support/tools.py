"""The programs that `make tools` installs from conda-forge, and servers among them."""

import subprocess
from contextlib import contextmanager, suppress

import pytest
import requests

from tests.support.commands import ROOT
from tests.support.waiting import wait_until

_FOLDER = ROOT / ".venv" / "tools" / "bin"


def tool(name):
    """Its path. The test skips only if none of them is installed."""
    if not _FOLDER.exists():
        pytest.skip(f"it needs {name}, from `make tools`")
    assert (_FOLDER / name).exists(), f"`make tools` has not installed {name}"
    return _FOLDER / name


@contextmanager
def running(name, *flags, folder, ready_url, **request_options):
    """A server, from when `ready_url` answers."""
    log = folder / f"{name}.log"

    def is_ready():
        assert process.poll() is None, log.read_text()
        with suppress(requests.ConnectionError):
            return requests.get(ready_url, timeout=60, **request_options).ok

    with log.open("wb") as output:
        process = subprocess.Popen([tool(name), *flags], cwd=folder, stdout=output, stderr=output)
    try:
        wait_until(is_ready, f"{name} to be ready", 90)
        yield
    finally:
        process.kill()
        process.wait()
