"""The code in docs/python-api.md, and the pytest plugin as it is described there."""

import shutil
import subprocess

import pytest

from tests.support.embedded import run_program
from tests.support.installs import ROOT, install_stubd
from tests.support.manual import runs

PAGE = "docs/python-api.md"


@pytest.fixture(scope="module")
def run_pytest(tmp_path_factory):
    """In a user's environment, with nothing but stubd and pytest."""
    command = [install_stubd(tmp_path_factory.mktemp("user"), "pytest"), "-m", "pytest", "-q"]

    def run(folder, tests):
        (folder / "test_models.py").write_text(tests)
        return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout

    return run


@runs(PAGE, first='result["OUTPUT0"]', second="import asyncio")
def test_each_example_runs(tmp_path, first, second):
    shutil.copytree(ROOT / "models", tmp_path / "models")
    for code in first, second:
        assert run_program(tmp_path, code).stderr == ""


@runs(PAGE, tests="stubd_server")
def test_the_fixture_serves_the_folder_models_with_the_given_settings(run_pytest, tmp_path, tests):
    shutil.copytree(ROOT / "models" / "add_sub", tmp_path / "models" / "add_sub")
    (tmp_path / "models" / "would_fail_to_load").mkdir()
    assert "1 passed" in run_pytest(tmp_path, tests)


@runs(PAGE, tests="stubd_server")
def test_the_fixture_serves_the_folder_that_the_configuration_names(run_pytest, tmp_path, tests):
    shutil.copytree(ROOT / "models", tmp_path / "serving" / "models")
    (tmp_path / "pytest.ini").write_text("[pytest]\nstubd_repository = serving/models\n")
    assert "1 passed" in run_pytest(tmp_path, tests)
