import json
import re
import secrets
from datetime import datetime, timedelta, timezone

import numpy as np
import pytest

from tests.support.models import model
from tests.support.waiting import wait_until

LOGS_ITS_INPUT = """
class TritonPythonModel:
    def execute(self, requests):
        level, text = (each.decode() for each in given(requests[0]))
        getattr(pb_utils.Logger, f"log_{level}")(text)
        return [answer(OUT=[0])]
"""
FORGERY = 'é"\nE0101 00:00:00.000000 1 forged\r\x1b[2J\u202e'


def say(server, text, level="warn"):
    server.infer("m", IN=np.array([level, text], object))


def entry(server, text="", level="warn"):
    """Has the model log the text, and gives the whole entry."""
    mark = secrets.token_hex(4)
    say(server, f"{mark}{text}", level)
    pattern = rf"(?m)^.*{mark}.*\n(?:    .*\n)*"
    return wait_until(lambda: re.search(pattern, server.log), "the entry")[0]


@pytest.fixture(scope="module")
def shared_server(serve_for_module):
    return serve_for_module({"m": model(LOGS_ITS_INPUT)}, env={"TZ": "XXX-9"})


@pytest.fixture
def server(shared_server):
    before = shared_server.get("/v2/logging").json()
    yield shared_server
    del before["log_file"]
    shared_server.post("/v2/logging", before).raise_for_status()


def is_now(time):
    return abs(datetime.now(timezone.utc) - time) < timedelta(minutes=10)


def test_a_text_entry_has_level_time_pid_and_instance(server):
    assert re.match(rf"W\d{{4}} \d\d:\d\d:\d\d\.\d{{6}} {server.pid} \[m_0\] ", entry(server))


def test_an_iso8601_entry_has_the_time_in_utc(server):
    server.post("/v2/logging", {"log_format": "ISO8601"})
    stamp, level, pid, instance, _ = entry(server, level="error").split()
    assert is_now(datetime.strptime(stamp, "%Y-%m-%dT%H:%M:%S%z"))
    assert (level, int(pid), instance) == ("E", server.pid, "[m_0]")


@pytest.mark.parametrize("log_format", ["default", "ISO8601"])
def test_a_models_text_cannot_forge_an_entry_or_drive_a_terminal(server, log_format):
    server.post("/v2/logging", {"log_format": log_format})
    assert entry(server, FORGERY).endswith(
        'é"\n    E0101 00:00:00.000000 1 forged\\r\\x1b[2J\\u202e\n'
    )


def test_a_json_entry_is_one_line_with_the_exact_text(server):
    server.post("/v2/logging", {"log_format": "json"})
    line = entry(server, FORGERY + "\x85\x9b\u2028")
    assert line.rstrip("\n").isprintable()
    fields = json.loads(line)
    assert is_now(datetime.fromisoformat(fields.pop("time")))
    assert fields.pop("message").endswith(FORGERY + "\x85\x9b\u2028")
    assert fields == {"level": "warning", "instance": "m_0"}


def test_levels_are_turned_on_and_off_while_serving(server, protocol):
    say(server, "too detailed", "verbose")
    server.client(protocol).update_log_settings({"log_verbose_level": 1, "log_warning": False})
    say(server, "silenced", "warn")
    assert entry(server, level="verbose")
    assert "too detailed" not in server.log
    assert "silenced" not in server.log


def test_a_log_file_takes_the_entries_off_the_terminal(serve, tmp_path):
    path = tmp_path / "stubd.log"
    server = serve({"m": model(LOGS_ITS_INPUT)}, f"--log-file={path}", "--log-format=json")
    say(server, "to the file")
    server.stop()
    assert "to the file" in [json.loads(line)["message"] for line in path.read_text().splitlines()]
    assert "to the file" not in server.log


@pytest.mark.parametrize(
    ("path", "key"), [("/v2/logging", "log_info"), ("/v2/trace/setting", "trace_rate")]
)
def test_a_deeply_nested_setting_is_a_plain_refusal(server, path, key):
    response = server.post(path, data=f'{{"{key}": {"[" * 1010}{"]" * 1010}}}')
    assert response.status_code == 400
