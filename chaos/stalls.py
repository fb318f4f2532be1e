"""Stops reading a stream, a download or the log, and checks that everybody else goes on."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from chaos.checks import Row
from chaos.clients import HttpClient, StreamClient
from chaos.load import MIX, Outcome, ask_for_copies
from chaos.rounds import Rounds
from chaos.server import Server

HELD_UP = "stalls that held up others"
_COPIES = 48  # of a megabyte: more than the server's and the kernel's buffers hold
_SECONDS_TO_FILL = 0.7
_PATIENCE_SECONDS = 7  # less than the server's own patience with any of these readers
_ANSWERS_OF_EACH = 10  # more than can have been under way when the stall began

Stall = Callable[[threading.Event], Outcome]  # it reads on when the event is set


class Stalls:
    def __init__(self, server: Server, rounds: Rounds) -> None:
        self._server = server
        self._rounds = rounds
        self._count = 0
        self._held_up: list[str] = []

    def disturb(self) -> None:
        stalls = {"the log": self._log, "a download": self._download, "a stream": self._stream}
        for reader, stall in stalls.items():
            if waiting := self._who_waits_for(stall):
                self._held_up.append(f"the reader of {reader} held up {', '.join(waiting)}")
                self._rounds.tally.examples[HELD_UP] = "; ".join(dict.fromkeys(self._held_up))
            self._count += 1

    def end(self) -> None:
        pass

    def rows(self) -> list[Row]:
        return [
            Row("readers stalled", str(self._count), "1 or more", not self._count),
            Row(HELD_UP, str(len(self._held_up)), "0", bool(self._held_up)),
        ]

    def _who_waits_for(self, stall: Stall) -> list[str]:
        """The reader stays stalled until all others have gone on, or patience runs out."""
        outcomes, read_on = self._rounds.outcomes, threading.Event()
        with ThreadPoolExecutor(2) as pool:
            stalled = pool.submit(stall, read_on)
            time.sleep(_SECONDS_TO_FILL)
            probe, before = pool.submit(self._probe), len(outcomes)
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while True:
                answers = Counter(each.model for each in outcomes[before:] if not each.error)
                waiting = {each.model for each in MIX if answers[each.model] < _ANSWERS_OF_EACH}
                waiting.discard("scaled")  # whose own clients pause
                if not probe.done() or probe.exception() or not probe.result():
                    waiting.add("a probe")
                if not waiting or time.monotonic() > deadline:
                    break
                time.sleep(0.05)
            read_on.set()
        outcomes.append(stalled.result())
        return sorted(waiting)

    def _probe(self) -> bool:
        with closing(HttpClient(self._server.http_port)) as client:
            return client.call("GET", "/v2/health/live")[0] == 200

    def _stream(self, read_on: threading.Event) -> Outcome:
        with closing(StreamClient(self._server.grpc_port, read_on)) as client:
            return ask_for_copies(client, "stream", _COPIES)

    def _download(self, read_on: threading.Event) -> Outcome:
        with closing(HttpClient(self._server.http_port, read_on)) as client:
            return ask_for_copies(client, "plain", _COPIES)

    def _log(self, read_on: threading.Event) -> Outcome:
        client = HttpClient(self._server.http_port)
        with closing(client), ThreadPoolExecutor(1) as pool, self._server.log_reader.pause:
            printing = pool.submit(ask_for_copies, client, "loud", 1)
            read_on.wait()
        return printing.result()
