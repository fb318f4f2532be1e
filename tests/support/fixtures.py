"""What the fixtures that start servers share."""

from contextlib import ExitStack, contextmanager

import pytest

from tests.support.models import write_models
from tests.support.server import Server


def server_fixtures(running):
    """Two fixtures, for one test and for a module whose tests leave the server as they found it.

    Each gives a function that enters `running(a new folder, ...)` until the fixture ends.
    """

    def servers(tmp_path_factory):
        with ExitStack() as stack:

            def start(*arguments, **keywords):
                folder = tmp_path_factory.mktemp("server")
                return stack.enter_context(running(folder, *arguments, **keywords))

            yield start

    return pytest.fixture(servers), pytest.fixture(servers, scope="module")


@contextmanager
def served(folder, models, *flags, env=None, wait=True, seconds=60):
    """`models` is a repository's path, or files by model. `wait`: until it has started."""
    repository = folder / "models" if isinstance(models, dict) else models
    if isinstance(models, dict):
        write_models(repository, models)
    server = Server(repository, folder / "scratch", *flags, env=env)
    try:
        if wait:
            server.wait_until_started(seconds)
            assert server.process.poll() is None, server.log
        yield server
    finally:
        server.stop()
