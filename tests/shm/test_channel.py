import os
import random
import select
import time

import pytest

from stubd_shm.channel import RING_BYTES, Channel, Descriptors, close_all
from stubd_shm.ring import RingReader, RingWriter


@pytest.fixture
def descriptors():
    opened = Descriptors.around(os.memfd_create("test-segment"))
    yield opened
    close_all(opened)


def ring(descriptors, capacity):
    parts = memoryview(bytearray(capacity)), descriptors.requests_filled, descriptors.requests_freed
    return RingWriter(*parts), RingReader(*parts)


def is_readable(descriptor):
    return bool(select.select([descriptor], [], [], 0)[0])


def test_what_is_written_quietly_comes_with_the_next_write_or_when_asked_for(descriptors):
    stub, proxy = (Channel(descriptors, proxy_side=side) for side in (False, True))
    stub.writer.write(b"a", quietly=True)
    assert not is_readable(proxy.reader.filled)
    stub.writer.write(b"b")
    assert proxy.reader.read() == b"ab"
    stub.writer.write(b"c", quietly=True)
    proxy.reader.expect_quiet()
    assert proxy.reader.read() == b"c"
    stub.writer.write(bytes(RING_BYTES + 1), quietly=True)  # a full ring must wake the reader
    assert is_readable(proxy.reader.filled)


@pytest.mark.parametrize("seed", range(20))
def test_a_ring_gives_back_its_bytes_in_order_however_the_sides_interleave(descriptors, seed):
    chance = random.Random(seed)
    capacity = chance.choice([1, 2, 7, 64, 1000])
    writer, reader = ring(descriptors, capacity)
    written, read = bytearray(), bytearray()
    for _ in range(1000):
        if chance.random() < 0.6:
            data = chance.randbytes(chance.randint(0, 2 * capacity))
            written += data[: writer.write(data)]
            assert len(written) - len(read) <= capacity
        else:
            read += reader.read()
            assert read == written
    assert len(read) > 20 * capacity


@pytest.mark.parametrize("seed", range(10))
def test_a_writer_that_found_the_ring_full_is_woken_by_the_next_read(descriptors, seed):
    chance = random.Random(seed)
    writer, reader = ring(descriptors, 256)
    for _ in range(200):
        for _ in range(chance.randint(0, 5)):
            writer.write(bytes(chance.randint(1, 40)))
            reader.read()
        assert writer.write(bytes(257)) < 257
        reader.read()
        assert is_readable(writer.freed)


def test_a_count_beyond_the_ring_is_refused(descriptors):
    _, reader = ring(descriptors, 64)
    os.eventfd_write(reader.filled, 65)
    with pytest.raises(ValueError, match="65 bytes published in a ring of 64"):
        reader.read()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("seed", range(3))
def test_messages_of_any_size_cross_between_processes_whole(descriptors, seed):
    chance = random.Random(seed)
    sizes = [0, 1, 100, RING_BYTES - 7, RING_BYTES, 3 * RING_BYTES]
    sent = [(index, "é", chance.randbytes(chance.choice(sizes))) for index in range(100)]
    stub, proxy = (Channel(descriptors, proxy_side=side) for side in (False, True))
    if not (child := os.fork()):
        try:
            for data in map(memoryview, map(stub.pack, sent)):
                while data := data[stub.writer.write(data) :]:
                    assert select.select([stub.writer.freed], [], [], 30)[0]
        finally:
            os._exit(0)
    received, deadline = [], time.monotonic() + 30
    while len(received) < len(sent) and time.monotonic() < deadline:
        select.select([proxy.reader.filled], [], [], 1)
        received += proxy.receive()
    os.waitpid(child, 0)
    assert received == sent


def test_half_a_message_is_never_delivered(descriptors):
    stub, proxy = (Channel(descriptors, proxy_side=side) for side in (False, True))
    stub.writer.write(stub.pack((1, "whole")) + stub.pack((2, "cut short"))[:-3])
    assert list(proxy.receive()) == [(1, "whole")]


def test_a_lone_surrogate_is_spelled_out(descriptors):
    stub, proxy = (Channel(descriptors, proxy_side=side) for side in (False, True))
    stub.writer.write(stub.pack(("a\ud800b",)))
    assert list(proxy.receive()) == [("a\\ud800b",)]
