"""A front end's link to the core."""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence
from functools import partial
from typing import Any

import msgpack

from stubd.front_ends.messages import QUESTION_BYTES, Launch
from stubd.front_ends.peer import Peer
from stubd.inference.request import Tensor
from stubd.memory.tensor_memory import TensorMemory
from stubd_shm.channel import Channel, Descriptors, close_all
from stubd_shm.heap import Block


class CoreLink(Peer):
    def __init__(self, memory: TensorMemory, launch: Launch) -> None:
        self._give_back = release = partial(memory.on_loop, self.release)
        super().__init__(
            memory,
            Channel(Descriptors(*launch.channel), proxy_side=False),
            partial(os._exit, os.EX_SOFTWARE),  # the core then starts another front end
            lambda address, size: memory.heap.block(address, size, release).data,
        )
        self.loop, self.memory = memory.loop, memory
        self._questions = socket.socket(fileno=launch.questions)

    def lend_data(self, data: Any, copies: bool = False) -> object:
        """Copies a block that the core has lent, since that loan would end if this process died."""
        block = data.obj if type(data) is memoryview else None
        is_borrowed = isinstance(block, Block) and block.release is self._give_back
        return Peer.lend_data(self, data, copies or is_borrowed)

    def take_moved(self, records: Sequence[Any], moved: dict[int, memoryview]) -> list[Tensor]:
        """Reads a stub's outputs, which may lie in blocks lent from here, and ends those loans.

        `moved` has the blocks that earlier outputs of the same message lay in, by address.
        """
        tensors = []
        for name, datatype, shape, data in records:
            if type(data) is tuple:
                address, _, offset, length = data
                if address not in moved:
                    moved[address] = self.lent.pop(address)
                data = moved[address][offset : offset + length]
            tensors.append((name, datatype, shape, data))
        return tensors

    def ask_now(self, method: str, *arguments: object) -> tuple[Any, list[int]]:
        """Calls a method of the core, and blocks. Returns its value, and descriptors to close.

        This is for what a request cannot be read without, and what is then remembered. The wait is
        short, since no turn of the core's loop is long.
        """
        self._questions.send(self.channel.pack(self.pickled((method, arguments))))
        answer, descriptors, _, _ = socket.recv_fds(
            self._questions, QUESTION_BYTES, 1, socket.MSG_CMSG_CLOEXEC
        )
        try:
            value, error = self.unpickled(msgpack.unpackb(answer, use_list=False))
            if error is not None:
                raise error
        except Exception:
            close_all(descriptors)
            raise
        return value, descriptors
