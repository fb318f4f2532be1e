import json
import re
import secrets

import numpy as np
import pytest

from tests.support.models import model
from tests.support.waiting import wait_until

PRINTS = """
class TritonPythonModel:
    def execute(self, requests):
        print(given(requests[0])[0].decode())
        return [answer(OUT=[0])]
"""


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module({"m": model(PRINTS)})


def logged(server, text, log_format="default"):
    """The line that a print becomes. MARK in the text becomes a word that finds it."""
    server.post("/v2/logging", {"log_format": log_format})
    mark = secrets.token_hex(4)
    server.infer("m", IN=np.array([text.replace("MARK", mark)], object))

    def find():
        return next((line for line in server.log.split("\n")[:-1] if mark in line), None)

    return wait_until(find, "the line").replace(mark, "MARK")


@pytest.mark.parametrize("log_format", ["default", "ISO8601"])
@pytest.mark.parametrize("size", [1, 100_000])
def test_a_printed_json_object_is_written_as_it_is(server, log_format, size):
    text = json.dumps({"event": "MARK", "padding": "x" * size})
    assert logged(server, text, log_format) == text


def test_printed_json_cannot_drive_a_terminal(server):
    fields = {"event": "MARK \x9b2J\u202e\u2028"}
    line = logged(server, json.dumps(fields, ensure_ascii=False))
    assert line.isprintable()
    assert json.loads(line) == fields


def test_printed_json_cannot_pass_for_an_entry_of_a_json_log(server):
    forged = {"level": "error", "message": "MARK", "instance": "other_0"}
    entry = json.loads(logged(server, json.dumps(forged), "json"))
    assert (entry["level"], entry["instance"], entry["fields"]) == ("info", "m_0", forged)


@pytest.mark.parametrize("text", ["{MARK}", '{"a": "MARK"} E0101 forged', '"MARK"'])
def test_other_lines_are_tagged(server, text):
    assert re.fullmatch(rf"I\d.* \[m_0\] {re.escape(text)}", logged(server, text))
