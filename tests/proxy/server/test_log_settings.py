import pytest

from tests.support.models import model

TALKER = model("""
class TritonPythonModel:
    def execute(self, requests):
        pb_utils.Logger.log_verbose(f"detail {requests[0].request_id()}")
        pb_utils.Logger.log_error(f"done {requests[0].request_id()}")
        return [answer(OUT=[1])]
""")


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module({"talker": TALKER})


def test_the_verbose_level_reaches_running_models(server, protocol):
    for level in 1, 0:
        server.client(protocol).update_log_settings({"log_verbose_level": level})
        assert server.get("/v2/logging").json()["log_verbose_level"] == level
        server.infer("talker", protocol, {"request_id": f"{protocol}{level}"}, IN=[1])
        server.wait_for_log(f"done {protocol}{level}")
        assert (f"detail {protocol}{level}" in server.log) == bool(level)


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({"log_format": "xml"}, 400),
        ({"log_verbose_level": -1}, 400),
        ({"log_error": "no"}, 400),
        ({"log_colour": True}, 400),
        ({"log_file": "chosen.log"}, 501),
    ],
)
def test_a_bad_change_changes_nothing(server, change, status):
    before = server.get("/v2/logging").json()
    assert server.post("/v2/logging", {"log_info": False, **change}).status_code == status
    assert server.get("/v2/logging").json() == before
