"""Every test here that starts a server runs twice: with no front end, and with two."""

import pytest


def pytest_generate_tests(metafunc):
    if any(name.startswith("serve") for name in metafunc.fixturenames):
        counts = [0] if metafunc.config.option.fast else [0, 2]
        metafunc.parametrize("front_ends", counts, indirect=True, scope="module")


@pytest.fixture(scope="module", autouse=True)
def front_ends(request):
    count = getattr(request, "param", 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STUBD_FRONT_ENDS", str(count))
        yield count


# These depend on `front_ends`, so that a module's server is started again for each count.


@pytest.fixture(scope="module")
def serve_for_module(serve_for_module, front_ends):
    return serve_for_module


@pytest.fixture(scope="module")
def serve_gpu_for_module(serve_gpu_for_module, front_ends):
    return serve_gpu_for_module
