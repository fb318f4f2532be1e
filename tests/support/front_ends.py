"""Finding and killing a server's front ends."""

import os
from pathlib import Path

import pytest

from tests.support.commands import stubd_json
from tests.support.waiting import wait_until


def owner_of(server, client):
    def find():
        for process in server.front_ends():
            if any(each.raddr == client.socket.getsockname() for each in process.net_connections()):
                return process
        return None

    return wait_until(find, "a front end to take the connection")


def front_ends(server):
    return stubd_json(server, "health")["servers"][0]["front_ends"]


def kill_and_await_successor(server, process):
    process.kill()

    def is_replaced():
        rows = front_ends(server)
        return all(each["state"] == "ready" and each["pid"] != process.pid for each in rows)

    wait_until(is_replaced, "another front end")


def heap_bytes(server):
    for path in Path(f"/proc/{server.pid}/fd").iterdir():
        if path.exists() and "stubd-tensors" in os.readlink(path):
            return path.stat().st_blocks * 512
    pytest.fail("the server has no heap")
