import sys

import numpy as np
import pytest

from tests.support.environments import load
from tests.support.manual import runs
from tests.support.models import parameter, write_models
from tests.support.pythons import make_venv, uv

BACKEND = runs("docs/backends.md", code="matrix.txt")
PACKAGE = runs("docs/backends.md", code="matrix.txt", entry_point="project.entry-points")
EXPLICIT = "--model-control-mode=explicit"


@pytest.fixture
def wheel(tmp_path, code, entry_point):
    files = {
        "matrices/__init__.py": "",
        "matrices/code.py": code,
        "matrices/backend.py": "from .code import TritonPythonModel",
    }
    files["pyproject.toml"] = f'''{entry_point}
        [project]
        name = "matrices"
        version = "1.0"
        [build-system]
        requires = ["hatchling"]
        build-backend = "hatchling.build"'''
    write_models(tmp_path, {"project": files})
    uv("build", "--wheel", "--python", sys.executable, tmp_path / "project")
    return next(tmp_path.glob("project/dist/*.whl"))


def matrix_model(config=""):
    return {"config.pbtxt": f'backend: "matrix"\n{config}', "1/matrix.txt": "1 2\n3 4"}


def assert_multiplies(server):
    assert server.infer("m", X=np.array([[1.0, 1.0]]))["Y"].tolist() == [[4, 6]]


@BACKEND
def test_a_backend_in_the_backend_directory_serves(serve, tmp_path, code):
    write_models(tmp_path, {"matrix": {"model.py": code}})
    assert_multiplies(serve({"m": matrix_model()}, f"--backend-directory={tmp_path}"))


@PACKAGE
def test_a_backend_installed_beside_the_server_serves(serve, wheel, tmp_path):
    uv("pip", "install", "--python", sys.executable, "--target", tmp_path / "site", wheel)
    assert_multiplies(serve({"m": matrix_model()}, env={"PYTHONPATH": str(tmp_path / "site")}))


@PACKAGE
def test_a_backend_installed_in_the_models_environment_serves(serve, wheel, tmp_path):
    venv = make_venv(tmp_path / "venv", sys.executable, "numpy", wheel)
    model = matrix_model(parameter("EXECUTION_ENV_PATH", venv))
    assert_multiplies(serve({"m": model}, f"--environment-cache={tmp_path / 'cache'}"))


def test_a_backend_gets_its_settings_and_can_replace_a_built_in_one(serve, tmp_path):
    code = "import os; raise ValueError(os.environ['STUB_BACKEND_CONFIG'])"
    write_models(tmp_path, {"onnxruntime": {"model.py": code}})
    flags = f"--backend-directory={tmp_path}", "--backend-config=onnxruntime,colour=red"
    server = serve({"m": {"1/model.onnx": ""}}, EXPLICIT, *flags)
    assert '{"colour": "red"}' in load(server, "m")


def test_a_backend_that_is_nowhere_is_named(serve):
    server = serve({"m": matrix_model(), "engine": {"1/model.plan": ""}}, EXPLICIT)
    assert "needs the backend 'matrix'" in load(server, "m")
    assert "needs the backend 'tensorrt'" in load(server, "engine")
