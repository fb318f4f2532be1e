import pytest

from tests.support.fixtures import served, server_fixtures
from tests.support.server import PROTOCOLS

serve, serve_for_module = server_fixtures(served)


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return request.param
