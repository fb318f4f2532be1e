"""What `stubd shim` writes, and what it leaves alone."""

import shlex
import subprocess

import numpy as np
import pytest

from tests.support.models import model, signature, write_models
from tests.support.server import STUBD
from tests.support.sidecar import pipeline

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
    ],
)
def test_a_model_that_can_have_no_shim_is_named_with_the_reason(shim, tmp_path, files, complaint):
    result = shim({"odd": files})
    assert result.returncode == 1 and "'odd'" in result.stderr and complaint in result.stderr
    assert not (tmp_path / "triton/odd").exists()


MIXED = {
    "echo": ECHO,
    "onnx": {"1/model.onnx": ""},
    "plan": {"config.pbtxt": 'platform: "tensorrt_plan"', "1/model.plan": ""},
    "mixed": pipeline("echo", "onnx"),
    "outer": pipeline("mixed"),
    "twice": pipeline("echo", "echo"),
}


def test_native_models_and_ensembles_are_left_to_triton(shim, tmp_path):
    write_models(tmp_path / "triton", {name: MIXED[name] for name in MIXED.keys() - {"echo"}})
    before = contents(tmp_path / "triton")
    result = shim(MIXED)
    assert (result.returncode, result.stderr) == (0, "")
    after = contents(tmp_path / "triton")
    assert {name.split("/")[0] for name, _ in after.items() ^ before.items()} == {"echo"}


def test_the_printed_command_serves_all_that_needs_no_triton(shim, serve, tmp_path):
    result = shim(MIXED | {"broken": model("import absent_module"), "unsigned": model()})
    _, _, repository, *flags = shlex.split(result.stdout.splitlines()[-1])
    stubd = serve(tmp_path / repository, *flags, "--http-port=0")
    rows = stubd.post("/v2/repository/index", {"ready": True}).json()
    assert [row["name"] for row in rows] == ["echo", "twice", "unsigned"]
    assert stubd.is_ready() and stubd.infer("echo", "http", IN=np.float32([1]))["OUT"] == 1


def test_an_ensemble_gets_a_shim_if_it_is_named(shim, tmp_path):
    assert shim(MIXED, "--model=twice").returncode == 0
    assert [path.name for path in (tmp_path / "triton").iterdir()] == ["twice"]


def test_a_repository_without_python_models_is_refused(shim):
    result = shim({"onnx": MIXED["onnx"]})
    assert result.returncode == 2 and "no Python models" in result.stderr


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
