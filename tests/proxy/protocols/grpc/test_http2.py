"""The HTTP/2 layer, against frames written by hand. grpcio and libnghttp2 drive the other tests."""

import random
import struct

import hpack
import pytest

from tests.support.http2 import (
    CONTINUATION,
    DATA,
    END_HEADERS,
    END_STREAM,
    GOAWAY,
    HEADERS,
    PADDED,
    PING,
    PRIORITY,
    RST_STREAM,
    SETTINGS,
    WINDOW_UPDATE,
    Peer,
    frame,
)
from tests.support.wire import MIRROR, SERVICE, framed, infer_message


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module({"mirror": MIRROR})


@pytest.mark.parametrize("seed", range(20))
def test_any_framing_of_a_request_gives_the_same_answer(server, seed):
    chance = random.Random(seed)
    data = chance.randbytes(chance.choice([1, 500, 40_000, 400_000]))
    with Peer(server, window=1 << 20) as peer:
        block, message = peer.block(), framed(infer_message(data))
        cut = chance.randrange(len(block))
        wire = frame(WINDOW_UPDATE, 0, 0, struct.pack(">I", 1 << 20)) + frame(
            0xEE, 0, 0, b"unknown"
        )
        wire += frame(HEADERS, PADDED | PRIORITY, 1, b"\2" + bytes(5) + block[:cut] + b"..")
        wire += frame(CONTINUATION, END_HEADERS, 1, block[cut:])
        while message:
            size, padding = chance.randint(0, len(data) + 20), chance.choice([None, 0, 1, 255])
            piece, message = message[:size], message[size:]
            if padding is not None:
                piece = bytes([padding]) + piece + bytes(padding)
            wire += frame(DATA, PADDED * (padding is not None), 1, piece)
        wire += frame(DATA, END_STREAM, 1)
        while wire:
            size = chance.choice([1, 2, 9, 10, 1000, 70_000])
            peer.send(wire[:size])
            wire = wire[size:]
        assert peer.answer() == data


def test_an_answer_keeps_within_the_window_and_goes_on_when_it_widens(server):
    with Peer(server, window=100) as peer:
        peer.send(peer.request(1, b"x" * 1000))
        first = peer.next(DATA)[3]
        peer.send(frame(PING, 0, 0, b"12345678"))
        assert (len(first), peer.next(DATA, PING)) == (100, (PING, 1, 0, b"12345678"))
        peer.send(frame(WINDOW_UPDATE, 0, 1, struct.pack(">I", 5000)))
        assert peer.answer(first) == b"x" * 1000


def test_no_frame_is_longer_than_the_peer_allows(server):
    with Peer(server) as peer:
        peer.send(peer.request(1, b"x" * 40_000))
        assert [len(peer.next(DATA)[3]) for _ in range(2)] == [16_384, 16_384]


@pytest.mark.parametrize("table", [0, 64, 4096])
def test_calls_stay_right_while_the_header_tables_change(server, table):
    with Peer(server, table=table) as peer:
        peer.decoder.max_allowed_table_size = table
        for number in range(200):
            timeout = ("grpc-timeout", f"{100 + number // 3}S")
            peer.send(peer.request(2 * number + 1, b"%d" % number, timeout))
            assert peer.answer() == b"%d" % number


def test_a_repeated_block_that_changes_the_table_is_decoded_each_time(server):
    with Peer(server) as peer:
        block, message = peer.block(), framed(infer_message(b"x"))
        # Each copy inserts :path and content-type anew, so the first :path ends up at index 65.
        for stream, each in (1, block), (3, block), (5, bytes([0x83, 0x86, 0x80 | 65, 0x80 | 64])):
            peer.send(frame(HEADERS, END_HEADERS, stream, each))
            peer.send(frame(DATA, END_STREAM, stream, message))
            assert peer.answer() == b"x"


def test_a_repeated_block_that_resizes_the_table_is_decoded_each_time(server):
    message = framed(infer_message(b"x"))
    path = hpack.Encoder().encode([(":path", SERVICE + "ModelInfer", True)])
    grow, shrink = b"\x3f\xe1\x1f" + path, b"\x20" + path
    with Peer(server) as peer:
        blocks = [grow, shrink, grow, peer.block(), peer.block()]
        for stream, block in zip(range(1, 10, 2), blocks, strict=True):
            peer.send(frame(HEADERS, END_HEADERS, stream, block))
            peer.send(frame(DATA, END_STREAM, stream, message))
            assert peer.answer() == b"x"


def test_metadata_may_end_in_a_space_as_grpc_clients_send_it(server):
    options = {"headers": {"authorization": "Bearer "}}
    assert server.infer("mirror", "grpc", options, IN=[7])["IN"].tolist() == [7]


@pytest.mark.parametrize(
    ("wire", "code"),
    [
        (frame(DATA, 0, 7, b"x"), 1),
        (frame(HEADERS, END_HEADERS, 2, b"\x83"), 1),
        (frame(HEADERS, END_HEADERS, 1, b"\xff\xff\x7f"), 9),
        (frame(HEADERS, END_HEADERS | PADDED, 1, b"\x09\x83"), 1),
        (frame(HEADERS, 0, 1, b"\x83") + frame(PING, 0, 0, bytes(8)), 1),
        (frame(HEADERS, 0, 1, bytes(40_000)) + frame(CONTINUATION, 0, 1, bytes(40_000)), 11),
        (frame(CONTINUATION, END_HEADERS, 1), 1),
        (frame(PING, 0, 0, b"short"), 6),
        (frame(PING, 0, 1, bytes(8)), 1),
        (frame(RST_STREAM, 0, 0, bytes(4)), 1),
        (frame(WINDOW_UPDATE, 0, 0, bytes(4)), 1),
        (frame(SETTINGS, 1, 0, bytes(6)), 6),
        (frame(SETTINGS, 0, 0, struct.pack(">HI", 2, 2)), 1),
        (frame(SETTINGS, 0, 0, struct.pack(">HI", 5, 10)), 1),
        (frame(WINDOW_UPDATE, 0, 0, b"\x7f\xff\xff\xff"), 3),
        ((1 << 20).to_bytes(3, "big") + bytes([HEADERS, 0, 0, 0, 0, 1]), 6),
    ],
    ids=lambda value: f"{value[3]}-{len(value)}" if isinstance(value, bytes) else None,
)
def test_a_breach_of_the_protocol_ends_the_connection_with_its_code(server, wire, code):
    with Peer(server) as peer:
        peer.send(wire)
        assert int.from_bytes(peer.next(GOAWAY)[3][4:8], "big") == code
        assert peer.next(DATA) is None


def test_streams_beyond_the_limit_are_refused_and_resets_make_room(server):
    with Peer(server) as peer:
        opened = range(1, 2 * 10_001, 2)
        peer.send(b"".join(frame(HEADERS, END_HEADERS, each, peer.block()) for each in opened))
        assert peer.next(RST_STREAM)[2:] == (opened[-1], struct.pack(">I", 7))
        peer.send(b"".join(frame(RST_STREAM, 0, each, struct.pack(">I", 8)) for each in opened))
        peer.send(peer.request(opened[-1] + 2, b"x"))
        assert peer.answer() == b"x"


@pytest.mark.parametrize("seed", range(20))
def test_a_corrupted_conversation_harms_no_other(server, seed):
    chance = random.Random(seed)
    with Peer(server) as peer:
        wire = bytearray(b"".join(peer.request(stream, b"abc") for stream in (1, 3, 5)))
        for _ in range(3):
            wire[chance.randrange(len(wire))] = chance.randrange(256)
        peer.send(wire)
    assert server.infer("mirror", "grpc", IN=[seed])["IN"].tolist() == [seed]
