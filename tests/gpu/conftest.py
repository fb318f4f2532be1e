from contextlib import contextmanager

from tests.support.fixtures import served, server_fixtures
from tests.support.gpu import ENV


@contextmanager
def _on_gpu(folder, models, *flags):
    with served(folder, models, *flags, env=ENV) as server:
        yield server
    assert server.marks("cuda-violations") == []


serve_gpu, serve_gpu_for_module = server_fixtures(_on_gpu)
