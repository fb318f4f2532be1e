"""One process's conversation with the proxy: a stub's, or that of a worker forked from it."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from stubd_shm import messages
from stubd_shm.channel import Channel
from stubd_shm.heap import Heap
from stubd_stub.api.errors import TritonModelException
from stubd_stub.link import Link, Message
from stubd_stub.transfer import Transfer

FOREVER = 1e6  # seconds; poll() takes no more than 24 days


class ProxyConnection:
    def __init__(self, channel: Channel, heap: Heap, zone: int) -> None:
        self.link = link = Link(channel)
        self.transfer = Transfer(link, heap, zone, self.ask)
        self.keys = itertools.count(1)
        self.calls: dict[int, Callable[[Message], None]] = {}  # who takes each call's responses
        self._answers: dict[int, Message] = {}
        link.handlers |= {
            messages.FREE: lambda message: self.transfer.allocator.free(message[1]),
            messages.ANSWER: lambda message: self._answers.update({message[1]: message}),
            messages.CALL_RESPONSE: lambda message: self.calls[message[1]](message),
        }

    def ask(self, method: str, *arguments: object) -> Any:
        key = next(self.keys)
        self.link.send((messages.ASK, key, method, arguments))
        self.link.wait(lambda: key in self._answers, FOREVER)
        _, _, value, error = self._answers.pop(key)
        if error:
            raise TritonModelException(error[0])
        return value

    def tell(self, method: str, *arguments: object) -> None:
        self.link.send((messages.TELL, method, arguments))
