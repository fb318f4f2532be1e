"""The native HPACK decoder agrees with the hpack library, and no block makes it panic."""

import random

import hpack
import pytest

from stubd.protocols.grpc.frames import Http2Error
from stubd.protocols.grpc.header_blocks import BlockDecoder


def decoder():
    blocks = BlockDecoder(lambda fields: [field[:2] for field in fields])
    return lambda block: blocks.known.get(block) or blocks.decode(block)


def blocks_from(rng, count):
    encoder = hpack.Encoder()
    for _ in range(count):
        if rng.random() < 0.05:
            encoder.header_table_size = rng.choice([0, 100, 4096])
        fields = [
            (
                rng.choice([b":path", b"te", b"x-request-id", b"n" * 200]),
                rng.choice([b"", b"a", b"b", rng.randbytes(rng.choice([1, 126, 127, 128, 4100]))]),
                rng.random() < 0.2,
            )
            for _ in range(rng.randint(1, 4))
        ]
        yield [field[:2] for field in fields], encoder.encode(fields, huffman=rng.random() < 0.3)


@pytest.mark.parametrize("seed", range(3))
def test_blocks_decode_to_what_was_encoded(seed):
    decode = decoder()
    for fields, block in blocks_from(random.Random(seed), 200):
        assert decode(block) == fields


def test_a_damaged_block_is_refused_or_read_as_hpack_reads_it(capfd):
    rng = random.Random(0)
    short = [block for _, block in blocks_from(rng, 300) if len(block) < 300]
    damaged = [block[:end] for block in short[:40] for end in range(len(block))]
    damaged += [rng.randbytes(rng.randint(1, 8)) for _ in range(20_000)]
    accepted = 0
    for block in damaged:
        try:
            fields = decoder()(block)
            assert fields == hpack.Decoder().decode(block, raw=True)
            accepted += 1
        except (Http2Error, hpack.HPACKError):
            pass
    assert accepted > 100
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("field", [b"\x82", b"\x20", b"\0\0\0"])
def test_a_block_of_thousands_of_tiny_fields_is_refused(field):
    with pytest.raises(Http2Error, match="too many"):
        decoder()(field * 3000)
