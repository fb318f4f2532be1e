from contextlib import contextmanager

import pytest

import stubd
from tests.support.embedded import Scratch
from tests.support.fixtures import server_fixtures
from tests.support.models import write_models


@contextmanager
def _embedded(folder, models, **settings):
    """A stubd.Server on these files, with `repository` and `scratch` for the test."""
    write_models(folder / "models", models)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEST_SCRATCH", str(folder))
        patch.setenv("XDG_STATE_HOME", str(folder))
        with stubd.Server(folder / "models", **settings) as server:
            server.repository, server.scratch = folder / "models", Scratch(folder)
            yield server


embed, embed_for_module = server_fixtures(_embedded)
