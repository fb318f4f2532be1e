"""When the server itself runs out of memory, the client is told, and nothing stays counted."""

import grpc
import pytest

from tests.support.waiting import wait_until
from tests.support.wire import (
    MIRROR,
    bytes_in_flight,
    call,
    document,
    http_head,
    http_request,
    infer_message,
    raw_http,
    stream,
)

ROOM = 1_000_000

# Each of these runs out of memory when it meets the word that asks for it.
SHORTAGES = """
from stubd.protocols.grpc import methods, rpc
from stubd.protocols.http import head

def short_of_memory(owner, name, word):
    function = getattr(owner, name)

    def wrapped(*arguments):
        if any(word in repr(getattr(each, "fields", each)) for each in arguments):
            raise MemoryError
        return function(*arguments)

    setattr(owner, name, wrapped)

short_of_memory(head.Head, "interpret", "in-head")
short_of_memory(head.ChunkParser, "feed", "in-chunk")
short_of_memory(methods.Metadata, "__init__", "in-metadata")
short_of_memory(rpc.Rpc, "send", "in-answer")
"""


@pytest.fixture(scope="module")
def shared_server(serve_for_module, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(SHORTAGES)
    flag = f"--max-bytes-in-flight={ROOM}"
    return serve_for_module({"mirror": MIRROR}, flag, env={"PYTHONPATH": str(folder)})


@pytest.fixture
def server(shared_server):
    yield shared_server
    wait_until(lambda: bytes_in_flight(shared_server, ROOM) == 0, "all bytes to be given back")


@pytest.mark.parametrize("pipelined", [False, True])
@pytest.mark.parametrize(
    "wire",
    [
        http_request(document(), "A: in-head"),
        http_head("Transfer-Encoding: chunked") + b"8\r\nin-chunk\r\n",
    ],
    ids=["head", "chunk"],
)
def test_a_request_that_cannot_be_read_gets_an_error(server, wire, pipelined):
    with raw_http(server) as client:
        client.socket.settimeout(10)
        client.send(http_request(document()) * pipelined + wire)
        *_, reply = [client.reply() for _ in range(1 + pipelined)]
        assert (reply.status, b"out of memory" in reply.body) == (503, True)


def test_a_call_whose_metadata_cannot_be_read_gets_an_error(server):
    with pytest.raises(grpc.RpcError, match="out of memory"):
        call(server, infer_message(), metadata=[("a", "in-metadata")], timeout=10)


def test_a_stream_whose_answer_and_error_both_fail_gets_a_status(server):
    with pytest.raises(grpc.RpcError, match="out of memory"):
        stream(server, [infer_message(id="in-answer")])
