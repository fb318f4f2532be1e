"""gzip and deflate. A request may expand only as far as its size or tensors make plausible."""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import Callable, Sequence

from stubd.base.errors import ServingError
from stubd.protocols.slicing import LIGHT_COST, Steps, awaited
from stubd_shm.codes import Code

WINDOW_BITS = {b"gzip": 31, b"deflate": 15}  # "deflate" has zlib's framing, in HTTP and gRPC alike

_FREE_BYTES, _FREE_RATIO = 8 << 20, 16
_INPUT_STEP, _OUTPUT_STEP = 64 << 10, 1 << 20
_THREAD_COST = 64 << 10  # above this, compressing moves to a thread, where zlib frees the GIL

# Tells from the start of a body how large its tensors say that it is.
Declared = Callable[[memoryview], int]


def inflate(
    body: bytes | memoryview,
    encoding: bytes,
    limit: int,
    declared: Declared,
    check_room: Callable[[int], None],
) -> bytearray:
    free = _FREE_BYTES + _FREE_RATIO * len(body)
    allowed = min(free, limit)
    inflater, result = zlib.decompressobj(WINDOW_BITS[encoding]), bytearray()
    try:
        for start in range(0, len(body), _INPUT_STEP):
            pending = body[start : start + _INPUT_STEP]
            while pending:
                if inflater.eof:  # gzip allows several members, one after another
                    inflater = zlib.decompressobj(WINDOW_BITS[encoding])
                result += inflater.decompress(pending, _OUTPUT_STEP)
                pending = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                if len(result) > allowed:
                    with memoryview(result) as so_far:
                        allowed = min(free + declared(so_far), limit)
                    if len(result) > allowed:
                        raise _too_large(len(body), allowed, limit)
                check_room(len(result))
        result += inflater.flush()
    except zlib.error as error:
        raise ServingError(f"the request is not valid {encoding.decode()}: {error}") from None
    if not inflater.eof:
        raise ServingError(f"the request is not valid {encoding.decode()}: it is cut short")
    return result


def deflate(parts: Sequence[bytes | memoryview], encoding: bytes, level: int = 1) -> Steps[bytes]:
    if (cost := level * sum(map(len, parts))) > _THREAD_COST:
        return (yield from awaited(asyncio.to_thread(_deflate, parts, encoding, level)))
    if cost > LIGHT_COST:
        yield cost
    return _deflate(parts, encoding, level)


def _deflate(parts: Sequence[bytes | memoryview], encoding: bytes, level: int) -> bytes:
    deflater = zlib.compressobj(level, wbits=WINDOW_BITS[encoding])
    # In pieces, since zlib holds the GIL while it gathers the output of one call.
    pieces = (
        memoryview(part)[start : start + _OUTPUT_STEP]
        for part in parts
        for start in range(0, len(part), _OUTPUT_STEP)
    )
    return b"".join([*map(deflater.compress, pieces), deflater.flush()])


def _too_large(size: int, allowed: int, limit: int) -> ServingError:
    reason = (
        "the limit for the same request uncompressed"
        if allowed == limit
        else "more than its tensors declare. Send it uncompressed."
    )
    return ServingError(
        f"the compressed request of {size} bytes expands beyond {allowed} bytes, {reason}",
        Code.TOO_LARGE,
    )
