"""The status segment: shared memory to which a server writes a snapshot twice a second.

    0          4        8       12              20                 20 + length
    +----------+--------+-------+---------------+------------------+
    | version  | length | crc32 | heartbeat ns  | snapshot as JSON |      little-endian
    +----------+--------+-------+---------------+------------------+

A snapshot is written with one `pwrite`, so a stopped server never leaves half of one. A reader may
still overlap the write; the checksum, over the heartbeat and the snapshot, tells it to read again.
"""

from __future__ import annotations

import json
import os
import struct
import time
import zlib
from typing import Any

from stubd.base.errors import ServingError

SUFFIX = "board"
_VERSION = 1
_HEADER = struct.Struct("<III")  # version, length, crc32
_HEARTBEAT = struct.Struct("<q")  # CLOCK_MONOTONIC
_ROOM_BYTES = 32 << 10  # claimed at a time, so that a /dev/shm that fills up rarely matters
_TRIES = 50

Snapshot = dict[str, Any]


def post(descriptor: int, snapshot: bytes) -> None:
    body = _HEARTBEAT.pack(time.monotonic_ns()) + snapshot
    data = _HEADER.pack(_VERSION, len(snapshot), zlib.crc32(body)) + body
    if len(data) > os.fstat(descriptor).st_size:
        os.posix_fallocate(descriptor, 0, len(data) + _ROOM_BYTES)
    os.pwrite(descriptor, data, 0)


def read(descriptor: int) -> tuple[Snapshot, float] | None:
    """Returns the snapshot and its age in seconds, or None if none has been posted."""
    for _ in range(_TRIES):
        data = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
        if len(data) < _HEADER.size:
            return None
        version, length, checksum = _HEADER.unpack_from(data)
        if version > _VERSION:
            raise ServingError("it is a newer stubd. Use the stubd command that started it.")
        body = data[_HEADER.size : _HEADER.size + _HEARTBEAT.size + length]
        if version and zlib.crc32(body) == checksum:
            age_ns = time.monotonic_ns() - _HEARTBEAT.unpack_from(body)[0]
            return json.loads(body[_HEARTBEAT.size :]), age_ns / 1e9
        time.sleep(0.001)
    return None
