"""Boards that the tests post themselves, in a folder of their own."""

import fcntl
import json
import os
import secrets
from contextlib import ExitStack

import pytest

from stubd.base.errors import ServingError
from stubd.memory import segments
from stubd.status import status_segment
from stubd.status.servers import find_servers, server_with_model


@pytest.fixture
def post(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_FOLDER", tmp_path)
    with ExitStack() as stack:

        def post(pid, *models):
            path = tmp_path / f"{segments.PREFIX}{pid}-0.{status_segment.SUFFIX}"
            file = stack.enter_context(path.open("w+b", buffering=0))
            fcntl.flock(file, fcntl.LOCK_EX)
            snapshot = {
                "pid": pid,
                "pid_namespace": 0,
                "started_ns": pid,
                "control": f"nobody-listens-{secrets.token_hex()}",
                "models": [{"name": name} for name in models],
            }
            status_segment.post(file.fileno(), json.dumps(snapshot).encode())
            return file

        yield post


def test_every_live_server_is_found_and_pid_picks_one(post):
    post(12), post(1), post(7).close()
    assert [(server.pid, server.hang) for server in find_servers()] == [(1, None), (12, None)]
    assert [server.pid for server in find_servers(1)] == [1]


def test_a_model_picks_its_server_unless_several_have_it(post):
    post(1, "shared"), post(2, "shared", "own")
    assert server_with_model("own", None).pid == 2
    with pytest.raises(ServingError, match="--pid 1 or --pid 2"):
        server_with_model("shared", None)


def test_a_board_grows_and_shrinks_and_a_torn_one_is_never_believed(post):
    descriptor = post(1).fileno()
    for snapshot in {"large": "x" * 200_000}, {"small": 1}:
        status_segment.post(descriptor, json.dumps(snapshot).encode())
        assert status_segment.read(descriptor)[0] == snapshot
    os.pwrite(descriptor, b"X", 23)
    assert status_segment.read(descriptor) is None


def test_a_newer_board_is_refused(post):
    os.pwrite(post(1).fileno(), b"\x02", 0)
    with pytest.raises(ServingError, match="newer stubd"):
        find_servers()
