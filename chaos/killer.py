"""Sends SIGKILL to the server's stubs: running, idle, spare, parents and those still starting."""

import random
import time
from collections import Counter
from contextlib import suppress

import psutil

from chaos.server import Server

_LONGEST_PAUSE_SECONDS = 0.3
_SHARE_OF_BLIND_KILLS = 0.2  # the rest pick a stub that has served
# The server rightly gives up on an instance whose stubs keep dying before they serve anything.
_MOST_FUTILE_IN_A_ROW = 3


class Killer:
    def __init__(self, server: Server, seed: int, spared: str = "") -> None:
        """`spared` is a model whose stubs are left alone."""
        self._spared = spared
        self._server = server
        self._random = random.Random(seed)
        self._futile: Counter[str] = Counter()  # by instance
        self._victims: set[psutil.Process] = set()  # which may take a while to vanish
        self.kills = 0
        self.killed_pids: set[int] = set()

    def kill_until(self, kills: int, deadline: float) -> None:
        while self.kills < kills and time.monotonic() < deadline:
            time.sleep(self._random.uniform(0, _LONGEST_PAUSE_SECONDS))
            with suppress(psutil.NoSuchProcess):
                self._kill_one()

    def _kill_one(self) -> None:
        is_blind = self._random.random() < _SHARE_OF_BLIND_KILLS
        stubs = self._server.stubs()
        self._victims &= {stub for _, stub in stubs}
        targets = [
            (name, stub, has_worked)
            for name, stub in stubs
            if stub not in self._victims
            and name.partition("_")[0] != self._spared
            and (
                (has_worked := self._server.ledger.has_worked(stub.pid))
                or (is_blind and self._futile[name] < _MOST_FUTILE_IN_A_ROW)
            )
        ]
        if not targets:
            return
        name, stub, has_worked = self._random.choice(targets)
        if name.endswith("_parent"):
            # A parent is replaced only when an instance needs it, so one of those dies with it.
            model = name.removesuffix("parent")
            forks = [each for each in targets if each[0].startswith(model) and each[0] != name]
            if not any(has_worked for _, _, has_worked in forks):
                return
            youngest = max(forks, key=lambda each: each[1].create_time())  # others may be retiring
            self._kill(stub)
            name, stub, has_worked = youngest
        self._kill(stub)
        self._futile[name] = 0 if has_worked else self._futile[name] + 1
        self.kills += 1

    def _kill(self, stub: psutil.Process) -> None:
        stub.kill()
        self._victims.add(stub)
        self.killed_pids.add(stub.pid)
