"""The run on a server that loads on demand, and unloads each model as soon as it may."""

import time
from contextlib import closing
from functools import partial

from chaos.checks import Row
from chaos.clients import HttpClient
from chaos.killer import Killer
from chaos.report import Findings
from chaos.repository import MODELS
from chaos.rounds import Rounds
from chaos.server import Server

# No model fits this budget, so each goes whenever it is between two requests.
FLAGS = "--model-control-mode=on-demand", "--memory-budget-mb=1", "--idle-unload-seconds=0.2"
_KILLS_PER_ROUND = 100
_SECONDS_TO_RECOVER = 90  # more than the longest delay after a failed load


def run(server: Server, kills: int, seed: int, deadline: float) -> Findings:
    # With its stubs spared, a sequence that breaks off can only be the fault of an unload.
    rounds, killer = Rounds(server, seed), Killer(server, seed, spared="sequence")
    rounds.play()
    before = rounds.usage_at_rest()
    rounds.tally.loads_may_be_killed = True
    while killer.kills < kills and time.monotonic() < deadline:
        goal = min(killer.kills + _KILLS_PER_ROUND, kills)
        rounds.play(partial(killer.kill_until, goal, deadline))
    _wait_until_ready(server)
    rounds.tally.loads_may_be_killed = False
    rows = rounds.finish(before, killer)
    unloads = server.count_in_log(r"unloading '\w+' until")
    return [
        Row("stubs killed", str(killer.kills), f"{kills} due", killer.kills < kills),
        Row("models unloaded", str(unloads), "1 or more", not unloads),
        *rows,
    ], rounds.tally.examples


def _wait_until_ready(server: Server) -> None:
    """Waits out the delay after each killed load. The last round shows any that still fails."""
    deadline = time.monotonic() + _SECONDS_TO_RECOVER
    with closing(HttpClient(server.http_port)) as client:
        for model in MODELS:
            path = f"/v2/models/{model}/ready"
            while client.call("GET", path)[0] != 200 and time.monotonic() < deadline:
                time.sleep(0.1)
