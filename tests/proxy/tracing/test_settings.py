import pytest

from stubd.base.errors import ServingError
from stubd.tracing.options import DEFAULTS, TraceOptions
from stubd.tracing.sampling import Sampler
from tests.support.models import model

AT_START = {
    "trace_level": ["OFF"],
    "trace_rate": "7",
    "trace_count": "-1",
    "log_frequency": "0",
    "trace_file": "",
    "trace_mode": "triton",
}


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module({"m": model()}, "--trace-rate=7", "--trace-config=triton,file=t.json")


def test_both_protocols_give_tritons_settings(server):
    assert server.client("http").get_trace_settings() == AT_START
    settings = server.client("grpc").get_trace_settings().settings
    assert {key: list(each.value) for key, each in settings.items()} == {
        key: each if isinstance(each, list) else [each] for key, each in AT_START.items()
    }


def test_a_model_overrides_the_server_until_it_is_cleared(server, protocol):
    def rates():
        return [server.client("http").get_trace_settings(name)["trace_rate"] for name in ("", "m")]

    client = server.client(protocol)
    client.update_trace_settings("m", {"trace_rate": "2"})
    client.update_trace_settings(settings={"trace_rate": "3"})
    assert rates() == ["3", "2"]
    client.update_trace_settings("m", {"trace_rate": None})
    assert rates() == ["3", "3"]
    client.update_trace_settings(settings={"trace_rate": None})
    assert rates() == ["7", "7"]


@pytest.mark.parametrize(
    ("change", "status", "cause"),
    [
        ({"trace_count": "many"}, 400, "Unable to parse 'trace_count', got: many"),
        ({"trace_count": "-2"}, 400, "-1 or more"),
        ({"trace_level": ["OFF", "TIMESTAMPS"]}, 400, "OFF or TIMESTAMPS"),
        ({"trace_speed": None}, 400, "'trace_speed' is no trace setting"),
        ({"trace_file": "elsewhere.json"}, 501, "can not be updated"),
        ({"trace_level": ["TIMESTAMPS"]}, 501, "mode=opentelemetry"),
    ],
)
def test_a_bad_update_is_refused_whole(server, change, status, cause):
    response = server.post("/v2/trace/setting", {"trace_rate": "1", **change})
    assert (response.status_code, cause in response.json()["error"]) == (status, True)
    assert server.get("/v2/trace/setting").json() == AT_START


def test_an_unknown_model_has_no_settings(server):
    response = server.get("/v2/models/absent/trace/setting")
    assert response.status_code == 400
    assert "unknown model : absent" in response.text


def test_a_trace_file_is_never_ignored_in_silence(server):
    assert "--trace-config triton,file is ignored" in server.log


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["triton,file=t.json", "level=TIMESTAMPS"], "does not write Triton's trace files"),
        (["mode=opentelemetry", "level=TIMESTAMPS", "level=TENSORS"], "does not trace tensors"),
        (["mode=jaeger"], "expected triton or opentelemetry"),
        (["rate=-1"], "0 or more"),
        (["opentelemetry,uri=x"], "opentelemetry,uri: there is no such setting"),
        (["opentelemetry,url=grpc://collector"], "OTLP/HTTP address"),
        (["opentelemetry,url=collector:port"], "OTLP/HTTP address"),
        (["opentelemetry,resource=zone"], "KEY=VALUE"),
        (["opentelemetry,bsp_max_queue_size=0"], "1 or more"),
    ],
)
def test_a_bad_trace_config_is_refused_with_its_cause(flags, cause):
    with pytest.raises(ServingError, match=cause):
        TraceOptions.parse(flags)


def test_models_share_the_servers_count_unless_they_have_their_own():
    sampler = Sampler(DEFAULTS | {"trace_rate": 1, "trace_count": 2})
    sampler.update("own", {"trace_count": 1})
    turns = [sampler.takes_next(name) for name in ("own", "own", "a", "b", "a")]
    assert turns == [True, False, True, True, False]
    assert sampler.settings("a")["trace_count"] == 0
