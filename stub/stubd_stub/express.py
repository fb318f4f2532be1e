"""Answers a batch of the express lane (proxy/stubd/stubs/express.py) in a front end's own form.

The proxy does not follow such a batch's large inputs. So while the batch runs, the stub sends no
RELEASE for them. The answer tells the front end of each: released, or moved back as an output.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgpack

from stubd_shm import messages
from stubd_stub.link import Link, Message
from stubd_stub.transfer import Transfer

_LONGEST_QUIET_NS = 200_000


class ExpressAnswers:
    """It is for the stub's main thread only."""

    def __init__(self, link: Link, transfer: Transfer) -> None:
        self._link = link
        self._transfer = transfer
        self._pack = msgpack.Packer(unicode_errors="backslashreplace").pack
        self._quiet_until_ns = 0
        self._large_inputs: list[int] = []  # the addresses of those of the running batch

    def begin(self, records: tuple[Any, ...]) -> None:
        for record in records:
            for _, _, _, data in record[2]:
                if type(data) is not bytes:
                    self._large_inputs.append(data[0])
                    self._transfer.watched.add(data[0])

    def leave(self) -> None:
        """Makes the running batch an ordinary one, which must then end with DONE."""
        self._release(self._take_inputs()[0])

    def send(self, done: Message, requests: int, has_more_work: bool) -> None:
        """Sends a DONE message, as PASSED if it is plain.

        Waking the proxy costs it more than several of these batches do. So while the stub has more
        to run, it lets answers gather. If that turns out slow, the proxy's recall finds them.
        """
        _, key, responses, again, times, isolated = done
        released, others = self._take_inputs() if self._large_inputs else ((), ())
        if again or isolated or len(responses) != requests or not _are_plain(responses, others):
            self._release(released)
            return self._link.send(done)
        if not self._quiet_until_ns:
            self._quiet_until_ns = times[0] + _LONGEST_QUIET_NS
        if not (quietly := has_more_work and times[3] < self._quiet_until_ns):
            self._quiet_until_ns = 0
        results = self._pack((messages.RESULTS, responses, released))
        return self._link.send((messages.PASSED, key, times, results), quietly)

    def _take_inputs(self) -> tuple[list[int], list[int]]:
        """The large inputs that have been released, and the others, which were kept or moved."""
        released: list[int] = []
        others: list[int] = []
        for address in self._large_inputs:
            (others if self._transfer.stop_watching(address) else released).append(address)
        self._large_inputs.clear()
        return released, others

    def _release(self, addresses: Sequence[int]) -> None:
        for address in addresses:
            self._link.post((messages.RELEASE, address))


def _are_plain(responses: Sequence[Message], unreleased: Sequence[int]) -> bool:
    """Whether all succeeded, and their large outputs lie in just the `unreleased` inputs."""
    moved = []
    for _, outputs, _, _, _ in responses:
        if not outputs:
            return False
        for _, _, _, data in outputs:
            if type(data) is tuple:
                moved.append(data[0])
            elif type(data) is not bytes or len(data) > messages.INLINE_BYTES:
                return False
    return not (moved or unreleased) or set(moved) == set(unreleased)
