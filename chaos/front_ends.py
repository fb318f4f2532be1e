"""Kills front ends, and checks that no more connections are cut than those had."""

import random
import time
from contextlib import suppress

import psutil

from chaos.checks import Row, Tally
from chaos.server import Server

CUT = "requests cut off by those kills"
_LONGEST_PAUSE_SECONDS = 1.5


class FrontEndKills:
    def __init__(self, server: Server, tally: Tally, seed: int) -> None:
        self._server = server
        self._tally = tally
        self._random = random.Random(seed)
        self._kills = self._connections = 0

    def disturb(self) -> None:
        time.sleep(self._random.uniform(0, _LONGEST_PAUSE_SECONDS))
        if not (front_ends := self._server.front_ends()):
            return
        victim = self._random.choice(front_ends)
        with suppress(psutil.NoSuchProcess):
            # Meanwhile no connection changes hands, so the count is exact.
            self._server.proxy.suspend()
            try:
                self._connections += self._server.clients_not_with(set(front_ends) - {victim})
                victim.kill()
                while victim.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.001)
            finally:
                self._server.proxy.resume()
            self._kills += 1

    def end(self) -> None:
        pass

    def rows(self) -> list[Row]:
        # grpcio may begin one more call on a connection whose end it has not yet dealt with.
        cut, most = self._tally.cut, self._connections + self._kills
        return [
            Row("front ends killed", str(self._kills), "1 or more", not self._kills),
            Row(CUT, str(cut), str(most), cut > most),
        ]
