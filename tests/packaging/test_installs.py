"""What a user installs, run from outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from unittest import mock

import numpy as np
import pytest

from tests.support.embedded import run_program
from tests.support.installs import ROOT
from tests.support.pythons import find_python, make_venv, uv
from tests.support.server import PROTOCOLS, Server

pytestmark = pytest.mark.timeout(600)

OLDEST, NEWEST = "3.10", "3.13"
# Each layer once, and what leans most on the interpreter: threads, signals, ctypes and asyncio.
SUBSET = [
    "tests/proxy/embedded/test_calls.py",
    "tests/proxy/embedded/test_host_program.py",
    "tests/proxy/embedded/test_streams.py",
    "tests/proxy/cli/test_serve_flags.py",
    "tests/proxy/server/test_first_request.py",
    "tests/shm/test_strings.py",
    "tests/stub/test_async_execute.py",
    "tests/stub/api/test_bls.py",
]
SUBSET_NEEDS = [
    "hypothesis",
    "prometheus_client",
    "pytest",
    "pytest-timeout",
    "requests",
    "tritonclient[http]",
]
IMPORT_ALL = """
    import importlib, pkgutil, sys
    for name in "stubd", "stubd_shm":
        package = importlib.import_module(name)
        assert package.__file__.startswith(sys.prefix), package.__file__
        for module in pkgutil.walk_packages(package.__path__, f"{name}."):
            try:
                if not module.name.endswith("__main__"):
                    importlib.import_module(module.name)
            except ModuleNotFoundError as error:
                print(error.name)
"""
FROM_EXTRAS = {"cupy", "opentelemetry", "pytest", "ray"}


def run(*command, folder, env=None):
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from no more than the Dockerfile copies, by way of a source distribution."""
    folder = tmp_path_factory.mktemp("wheel")
    let_in = re.findall(r"(?m)^!(.+)", (ROOT / ".dockerignore").read_text())
    for names in re.findall(r"(?m)^COPY ([^-].*) \S+$", (ROOT / "Dockerfile").read_text()):
        for name in names.split():
            assert name in let_in
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    uv("build", "--python", sys.executable, folder)
    [built] = (folder / "dist").glob("*.whl")
    return built


def check_that_it_serves(venv, folder):
    """With the Dockerfile's own command and health check, as far as they run without Docker."""
    dockerfile = (ROOT / "Dockerfile").read_text()
    command, _, *flags = json.loads(re.search(r"(?m)^CMD (.*)", dockerfile)[1])
    health_check = re.search(r"(?m)^HEALTHCHECK .* CMD (.*)", dockerfile)[1]
    assert command == "serve"
    shutil.copytree(ROOT / "models", folder / "models")
    with mock.patch("tests.support.server.STUBD", ["env", "-C", folder, venv / "bin" / "stubd"]):
        server = Server("models", folder / "scratch", *flags, "--host=127.0.0.1")
    check = ["sh", "-c", health_check.replace("health", f"health --pid={server.pid}")]
    env = server.env | {"PATH": f"{venv / 'bin'}:{os.defpath}"}
    try:
        server.wait_until_started()
        ones = np.ones((1, 4), np.float32)
        for protocol in PROTOCOLS:
            outputs = server.infer("sum_of_three", protocol, A=ones, B=ones, C=ones)
            assert outputs["SUM"].tolist() == [[3, 3, 3, 3]]
        assert "add_sub" in run(*check, folder=folder, env=env)
    finally:
        server.stop()
    assert subprocess.run(check, env=env, capture_output=True).returncode == 1


def test_the_wheel_holds_the_packages_and_nothing_else(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.partition("/")[0] for name in names if ".dist-info" not in name} == {
        each.parent.name
        for side in ("proxy", "shm", "stub")
        for each in ROOT.glob(f"{side}/*/__init__.py")
    }
    assert "stubd/py.typed" in names and not [name for name in names if name.endswith(".pyc")]


@pytest.mark.parametrize("version", [OLDEST, NEWEST])
def test_the_wheel_alone_serves_and_passes_a_subset_of_the_tests(wheel, version, tmp_path):
    # No source builds, since the image has no compiler.
    venv = make_venv(tmp_path / "venv", find_python(version), "--only-binary=:all:", wheel)
    missing = run_program(tmp_path, IMPORT_ALL, venv / "bin" / "python").stdout.split()
    assert set(missing) <= FROM_EXTRAS
    check_that_it_serves(venv, tmp_path)

    uv("pip", "install", "--python", venv, *SUBSET_NEEDS)
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    options = ["-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 't'}"]
    run(venv / "bin" / "pytest", *options, *SUBSET, folder=ROOT, env=env)


def test_pip_installs_from_a_git_url(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    # pip only checks the dependencies, which uv installs in a tenth of the time.
    venv = make_venv(tmp_path / "venv", sys.executable, "pip", "-r", ROOT / "pyproject.toml")
    run(venv / "bin" / "pip", "install", "--no-compile", f"git+{ROOT.as_uri()}", folder=tmp_path)
    check_that_it_serves(venv, tmp_path)
