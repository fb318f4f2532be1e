"""However much one read holds, the event loop gets its turns. The clock is the only fake."""

import asyncio
import itertools
import time
from functools import partial

import hpack
import pytest

from fuzz.rig import Rig
from stubd.protocols.grpc.connection import GrpcConnection
from stubd.protocols.http.connection import HttpConnection
from stubd.protocols.http.reading import Router
from stubd.protocols.http.routes import find_api_route
from tests.support.http2 import DATA, END_HEADERS, END_STREAM, HEADERS, PREFACE, frame
from tests.support.wire import SERVICE, document, framed, http_request, infer_message

COUNT = 2000


@pytest.fixture
def rig(monkeypatch):
    """Each look at the time takes a millisecond, whatever the machine."""
    clock = partial(next, itertools.count(time.monotonic(), 0.001))
    monkeypatch.setattr("stubd.protocols.slicing.monotonic", clock)
    rig = Rig()
    yield rig
    rig.shut_down()


def opening(method, stream):
    fields = {":method": "POST", ":path": SERVICE + method, "content-type": "application/grpc"}
    unindexed = [hpack.NeverIndexedHeaderTuple(*field) for field in fields.items()]
    return frame(HEADERS, END_HEADERS, stream, hpack.Encoder().encode(unindexed))


def pipelined_requests():
    connect = partial(HttpConnection, router=Router(find_api_route))
    return connect, http_request(document(), model="echo") * COUNT


def unary_calls():
    message = framed(infer_message(model="echo"))
    calls = (
        opening("ModelInfer", stream) + frame(DATA, END_STREAM, stream, message)
        for stream in range(1, 2 * COUNT, 2)
    )
    return GrpcConnection, PREFACE + b"".join(calls)


def messages_in_one_frame():
    messages = frame(DATA, END_STREAM, 1, framed(infer_message(model="echo")) * COUNT)
    return GrpcConnection, PREFACE + opening("ModelStreamInfer", 1) + messages


@pytest.mark.parametrize("flood", [pipelined_requests, unary_calls, messages_in_one_frame])
def test_a_read_of_thousands_of_requests_takes_many_turns(rig, flood):
    totals = [0]

    def note_turn():
        totals.append(len(rig.model.accepted))
        rig.loop.call_soon(note_turn)

    rig.loop.call_soon(note_turn)
    connect, data = flood()
    rig.converse(connect, [data])
    assert len(rig.model.accepted) == COUNT
    assert max(after - before for before, after in itertools.pairwise(totals)) < COUNT // 3


def test_the_look_at_all_connections_takes_many_turns(rig):
    looked = []

    class Counted(HttpConnection):
        def check_stalled(self):
            looked.append(self)

    async def tick():
        for _ in range(COUNT):
            rig.frontend.admission.admitted.add(Counted(rig.frontend, Router(find_api_route)))
        rig.frontend.tick()
        in_first_turn = len(looked)
        while len(looked) < COUNT:
            await asyncio.sleep(0)
        return in_first_turn

    assert rig.loop.run_until_complete(tick()) < COUNT // 3
