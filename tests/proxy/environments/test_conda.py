"""A real conda environment, in its place and as conda-pack archives it."""

import shutil
import subprocess

import numpy as np
import pytest

from tests.support.commands import ROOT, crash, crash_model
from tests.support.environments import ask, reporter
from tests.support.manual import runs
from tests.support.models import model, write_models
from tests.support.pythons import make_venv
from tests.support.tools import tool

pytestmark = [
    pytest.mark.skipif(not shutil.which("micromamba"), reason="it needs micromamba"),
    pytest.mark.timeout(600),
]

# libxml2 has an activation script, and OpenSSL has the environment's path compiled into it.
PACKAGES = "python=3.12", "numpy", "libxml2<2.14"
FORKS = """
import multiprocessing

class TritonPythonModel:
    def execute(self, requests):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return [answer(OUT=pool.apply(np.negative, [given(each)])) for each in requests]
"""
CERTIFICATES = "__import__('ssl').get_default_verify_paths().openssl_cafile"


def assert_runs_in(server, prefix):
    assert ask(server, "m", "[sys.prefix, sys.version_info.minor]") == [prefix, 12]
    assert ask(server, "m", "np.linalg.inv([[2.0]]).item()") == 0.5  # through its own LAPACK
    assert ask(server, "m", CERTIFICATES).startswith(prefix)
    assert ask(server, "m", "os.environ['CONDA_PREFIX']") == prefix
    assert prefix in ask(server, "m", "os.environ['XML_CATALOG_FILES']")
    assert ask(server, "m", "importlib.util.find_spec('orjson')") is None


@pytest.fixture(scope="module")
def conda(tmp_path_factory):
    folder = tmp_path_factory.mktemp("conda") / "environment"
    options = "--quiet", "--yes", "--channel=conda-forge", f"--prefix={folder}"
    subprocess.run(["micromamba", "create", *options, *PACKAGES], check=True)
    return folder


def test_a_conda_environment_serves_in_its_place(serve, conda, cache_flag):
    assert_runs_in(serve({"m": reporter(conda)}, cache_flag), str(conda))


def test_the_server_itself_runs_on_condas_python(serve, conda, tmp_path, monkeypatch):
    """It is built for an old C library, and so lacks some of `os`, such as memfd_create."""
    venv = make_venv(tmp_path / "venv", conda / "bin" / "python", "--editable", ROOT)
    monkeypatch.setattr("tests.support.server.STUBD", [venv / "bin" / "stubd"])
    server = serve({"m": reporter(), "crash": crash_model(), "forks": model(FORKS)})
    assert ask(server, "m", "sys.base_prefix") == str(conda)
    assert crash(server, "kill") != crash(server, "segfault")  # so a second stub had started
    large = np.arange(1 << 18)
    np.testing.assert_array_equal(server.infer("forks", IN=large)["OUT"], -large)


@runs("docs/environments.md", config="env.tar.gz")
def test_a_conda_pack_archive_serves_once_its_origin_is_gone(
    serve, conda, tmp_path, cache_flag, config, request
):
    write_models(tmp_path / "models", {"m": reporter() | {"config.pbtxt": config}})
    archive = tmp_path / "models/m/env.tar.gz"
    options = "--quiet", "--compress-level=0", f"--prefix={conda}", f"--output={archive}"
    subprocess.run([tool("conda-pack"), *options], check=True)
    away = conda.rename(conda.with_name("away"))
    request.addfinalizer(lambda: away.rename(conda))
    server = serve(tmp_path / "models", cache_flag, seconds=300)
    [unpacked] = tmp_path.glob("cache/archive-*/bin")
    assert_runs_in(server, str(unpacked.parent))
