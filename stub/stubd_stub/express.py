"""Answers a batch of the express lane (proxy/stubd/stubs/express.py) in a front end's own form."""

from __future__ import annotations

import msgpack

from stubd_shm import messages
from stubd_stub.link import Link, Message

_LONGEST_QUIET_NS = 200_000


class ExpressAnswers:
    """It is for the stub's main thread only."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._pack = msgpack.Packer(unicode_errors="backslashreplace").pack
        self._quiet_until_ns = 0

    def send(self, done: Message, requests: int, has_more_work: bool) -> None:
        """Sends a DONE message, as PASSED if it is plain.

        Waking the proxy costs it more than several of these batches do. So while the stub has more
        to run, it lets answers gather. If that turns out slow, the proxy's recall finds them.
        """
        _, key, responses, again, times, isolated = done
        if again or isolated or len(responses) != requests:
            return self._link.send(done)
        for _, outputs, _, _, _ in responses:
            if not outputs:
                return self._link.send(done)
            for record in outputs:
                if type(record[3]) is not bytes or len(record[3]) > messages.INLINE_BYTES:
                    return self._link.send(done)
        if not self._quiet_until_ns:
            self._quiet_until_ns = times[0] + _LONGEST_QUIET_NS
        if not (quietly := has_more_work and times[3] < self._quiet_until_ns):
            self._quiet_until_ns = 0
        results = self._pack((messages.RESULTS, responses))
        return self._link.send((messages.PASSED, key, times, results), quietly)
