"""A small process that copies large tensors between clients' regions and the heap.

A copy between mappings takes a third of the time of `preadv`, which looks up every page. But the
client can shrink its region under the copy, and the SIGBUS then ends whoever is copying. Here that
fails one request, and the next starts a new copier.
"""

from __future__ import annotations

import mmap
import os
import resource
import socket
import struct
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple

from stubd.base.helper_process import HelperProcess, channel_to_proxy
from stubd_shm.copying import copy_into
from stubd_shm.heap import Heap

_JOB = struct.Struct("QQQ?")
_UNMAP = b"u"
_DONE = b"d"
_PATIENCE_SECONDS = 20.0  # the proxy waits for each copy, as it would for its own


class Job(NamedTuple):
    address: int  # in the heap
    size: int
    position: int  # in the region's file
    into_region: bool


class Copier:
    def __init__(self, heap: int, *held: int) -> None:
        # Its end is waited for, since it might yet write to a block that is about to be reused.
        reap = subprocess.Popen.wait
        self._helper = HelperProcess(__name__, socket.SOCK_SEQPACKET, reap, heap, *held)
        self.stop = self._helper.stop

    def start(self) -> socket.socket:
        channel = self._helper.channel()
        channel.settimeout(_PATIENCE_SECONDS)
        return channel

    def copy(self, job: Job, region: int) -> bool:
        with suppress(OSError):
            channel = self.start()
            socket.send_fds(channel, [_JOB.pack(*job)], [region])
            if channel.recv(1) == _DONE:
                return True
        self.stop()
        return False

    def unmap(self) -> None:
        """Drops the copier's mappings, which would keep an unregistered region's memory alive."""
        if self._helper.was_started:
            with suppress(OSError):
                self.start().send(_UNMAP)


def _serve(channel: socket.socket, heap: Heap) -> None:
    mappings: dict[tuple[int, int], memoryview] = {}  # by device and inode
    while True:
        message, descriptors, _, _ = socket.recv_fds(channel, _JOB.size, 1)
        if not message:
            return
        if message == _UNMAP:
            mappings.clear()
            continue
        job, status = Job(*_JOB.unpack(message)), os.fstat(descriptors[0])
        key, end = (status.st_dev, status.st_ino), job.position + job.size
        if len(mappings.get(key, b"")) < end:
            mappings[key] = memoryview(mmap.mmap(descriptors[0], max(end, status.st_size)))
        os.close(descriptors[0])
        block = heap.block(job.address, job.size, lambda _: None).data
        place = mappings[key][job.position : end]
        copy_into(*((place, block) if job.into_region else (block, place)))
        del place  # or it would outlive an UNMAP
        channel.send(_DONE)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # its crash is routine, and has tensors in it
    _serve(channel_to_proxy(), Heap(int(sys.argv[1])))
