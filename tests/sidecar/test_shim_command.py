"""What `stubd shim` writes, and what it leaves alone."""

import subprocess

import pytest

from tests.support.models import model, signature, write_models
from tests.support.server import STUBD

ECHO = model(config=signature())


@pytest.fixture
def shim(tmp_path):
    def shim(models, *flags, into="triton"):
        write_models(tmp_path / "models", models)
        command = [*STUBD, "shim", "models", "--into", into, *flags]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return shim


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_a_second_run_replaces_what_the_first_wrote(shim, tmp_path):
    assert shim({"echo": ECHO}).returncode == 0
    write_models(tmp_path / "triton", {"echo": {"1/__pycache__/model.cpython-311.pyc": ""}})
    result = shim({"echo": model(version="2")}, "--address=localhost:9")
    assert result.returncode == 0 and "--http-port=9" in result.stdout
    files = contents(tmp_path / "triton")
    assert {name.split("/")[1] for name in files} == {"2", "config.pbtxt", ".stubd-shim.json"}
    assert "echo/2/model.py" in files
    assert b"localhost:9" in files["echo/config.pbtxt"]


def test_a_model_that_stubd_did_not_write_is_left_alone(shim, tmp_path):
    write_models(tmp_path / "triton", {"echo": ECHO})
    before = contents(tmp_path / "triton/echo")
    result = shim({"echo": ECHO, "other": ECHO})
    assert result.returncode == 1 and "stubd did not write it" in result.stderr
    assert contents(tmp_path / "triton/echo") == before
    assert (tmp_path / "triton/other/1/model.py").exists()


@pytest.mark.parametrize("path", ["config.pbtxt", "notes.txt"])
def test_a_shim_that_somebody_has_changed_is_left_alone(shim, tmp_path, path):
    shim({"echo": ECHO})
    (tmp_path / "triton/echo" / path).write_text("# mine")
    result = shim({})
    assert result.returncode == 1 and f"{path} is not as stubd wrote it" in result.stderr
    assert (tmp_path / "triton/echo" / path).read_text() == "# mine"


def test_a_model_with_a_whole_config_is_not_run(shim):
    assert shim({"heavy": model("raise SystemExit", signature())}).returncode == 0


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        (model(), "declares no inputs"),
        (model("import absent_module"), "absent_module"),
        ({"1/model.plan": ""}, "tensorrt"),
    ],
)
def test_a_model_that_can_have_no_shim_is_named_with_the_reason(shim, tmp_path, files, complaint):
    result = shim({"odd": files})
    assert result.returncode == 1 and "'odd'" in result.stderr and complaint in result.stderr
    assert not (tmp_path / "triton/odd").exists()


def test_shims_are_not_written_among_the_models_themselves(shim):
    result = shim({"echo": ECHO}, into="models")
    assert result.returncode == 2 and "outside DIR" in result.stderr


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [(["--client-key=k"], "needs --client-cert"), (["--use-ssl", "--address=./s"], "has no TLS")],
)
def test_tls_flags_that_cannot_work_are_refused(shim, flags, complaint):
    result = shim({"echo": ECHO}, *flags)
    assert result.returncode == 2 and complaint in result.stderr
