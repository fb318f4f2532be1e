import gc
import os
import platform
import subprocess
import sys
import sysconfig
from contextlib import ExitStack, contextmanager

import pytest

from bench.tools import BENCH
from tests.support.fixtures import served, server_fixtures
from tests.support.gpu import ENV
from tests.support.models import write_models
from tests.support.server import PROTOCOLS
from tests.support.tiers import is_slow, is_wholly_slow
from tests.support.triton import Triton

gc.set_threshold(50_000, 20, 20)  # with torch and every test in memory, a collection is slow


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="leave out what tests/slow.txt lists")


def pytest_ignore_collect(collection_path, config):
    """A slow file is not even imported, since it may import torch."""
    if config.option.fast and collection_path.is_file() and is_wholly_slow(collection_path):
        return True
    return None  # False would overrule --ignore


def pytest_collection_modifyitems(config, items):
    if config.option.fast:
        items[:] = [item for item in items if not is_slow(item.path, item.originalname)]


@contextmanager
def _on_gpu(folder, models, *flags, **variables):
    with served(folder, models, *flags, env=ENV | variables) as server:
        yield server
    assert server.marks("cuda-violations") == []


serve, serve_for_module = server_fixtures(served)
serve_gpu, serve_gpu_for_module = server_fixtures(_on_gpu)


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return request.param


@pytest.fixture(scope="session")
def tritonserver():
    if platform.machine() != "x86_64":
        pytest.skip("Triton's wheel is tested on x86-64 only")
    if sys.version_info >= (3, 13) or not sysconfig.get_config_var("Py_ENABLE_SHARED"):
        pytest.skip("Triton's stub needs a shared libpython with NumPy 1, so 3.12 at the most")
    command, env = [BENCH / "install-peers", "tritonserver"], {"PYTHON": sys.executable}
    return subprocess.check_output(command, env=os.environ | env, text=True).strip()


def _tritons(tritonserver, tmp_path_factory):
    with ExitStack() as stack:

        def triton(models, *flags, program=tritonserver):
            """`models` is a repository's path, or files by model. It is not yet started."""
            folder = tmp_path_factory.mktemp("triton")
            repository = folder / "models" if isinstance(models, dict) else models
            if isinstance(models, dict):
                write_models(repository, models)
            server = Triton(program, repository, folder / "scratch", *flags)
            stack.callback(server.stop)
            return server

        yield triton


@pytest.fixture
def make_triton(tritonserver, tmp_path_factory):
    yield from _tritons(tritonserver, tmp_path_factory)


@pytest.fixture(scope="module")
def make_triton_for_module(tritonserver, tmp_path_factory):
    yield from _tritons(tritonserver, tmp_path_factory)
