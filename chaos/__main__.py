"""Kill the stubs of a server under mixed load, and check that it keeps its promises.

After a first round of kills alone, each round adds one trouble: the models' files are edited, the
server's limits are lowered, readers stall, or front ends are killed. Then a quarter as many kills
hit a second server, which loads its models on demand.

The seed fixes the payloads and the pauses between kills; the kernel's scheduling still varies.
Exits with 1 on any breach, and then keeps the server's log.
"""

import argparse
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle
from pathlib import Path

from chaos import on_demand
from chaos.checks import Row
from chaos.edits import Edits
from chaos.front_ends import FrontEndKills
from chaos.killer import Killer
from chaos.report import Findings, judge
from chaos.repository import MODEL_SOURCE
from chaos.rounds import Rounds
from chaos.server import Server
from chaos.shortages import Shortages
from chaos.stalls import Stalls

_KILLS_PER_ROUND = 100
_SECONDS_PER_KILL = 2  # a bound: it is about a tenth of this
_SECONDS_TO_SPARE = 90
_SECONDS_TO_REPLACE = 0.5
_FRONT_ENDS = "front-ends"  # a trouble that needs a server which has some
_TROUBLES = ["edits", "limits", "stalls", _FRONT_ENDS]
_UNLOADS = "unloads"  # a trouble that needs a server of its own

Trouble = Edits | Shortages | Stalls | FrontEndKills


def main() -> int:
    arguments = _parse_arguments()
    kills, seed, source = arguments.kills, arguments.seed, arguments.model.read_text()
    names = arguments.trouble or [*_TROUBLES, _UNLOADS]
    flag, absent = (
        f"--front-ends={arguments.front_ends}",
        "" if arguments.front_ends else _FRONT_ENDS,
    )
    if troubles := [name for name in names if name not in (_UNLOADS, absent)]:
        trial = partial(_run, kills=kills, seed=seed, trouble_names=troubles)
        if judge(trial, source, seed, ["--load-model=*", flag]):
            return 1
        kills //= 4
    if _UNLOADS not in names:
        return 0
    trial = partial(on_demand.run, kills=kills, seed=seed, deadline=_deadline_for(kills))
    return judge(trial, source, seed, [*on_demand.FLAGS, flag])


def _deadline_for(kills: int) -> float:
    return time.monotonic() + _SECONDS_TO_SPARE + kills * _SECONDS_PER_KILL


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m chaos", description=__doc__)
    parser.add_argument("--kills", type=int, default=1000, help="how many (default: 1000)")
    parser.add_argument("--seed", type=int, default=1, help="default: 1")
    parser.add_argument("--front-ends", type=int, default=2, help="the server's (default: 2)")
    parser.add_argument(
        "--model", type=Path, default=MODEL_SOURCE, help="an altered copy of chaos/model.py"
    )
    parser.add_argument(
        "--trouble",
        action="append",
        choices=[*_TROUBLES, _UNLOADS],
        help="may be repeated (default: all)",
    )
    arguments = parser.parse_args()
    if min(arguments.kills, arguments.seed, arguments.front_ends) < 0:
        parser.error("--kills, --seed and --front-ends must be 0 or more")
    if not arguments.model.is_file():
        parser.error(f"--model: {arguments.model} is not a file")
    return arguments


def _run(server: Server, kills: int, seed: int, trouble_names: list[str]) -> Findings:
    rounds, killer = Rounds(server, seed), Killer(server, seed)
    deadline = _deadline_for(kills)
    offered: list[Trouble] = [
        Edits(server, seed),
        Shortages(server, rounds, seed),
        Stalls(server, rounds),
        FrontEndKills(server, rounds.tally, seed),
    ]
    troubles = [offered[_TROUBLES.index(name)] for name in dict.fromkeys(trouble_names)]
    rounds.play(partial(killer.kill_until, min(kills // 4, _KILLS_PER_ROUND), deadline))
    before = rounds.usage_at_rest()
    per_round = min(max((kills - killer.kills) // len(troubles), 1), _KILLS_PER_ROUND)
    played = []
    for trouble in cycle(troubles):
        if killer.kills >= kills or time.monotonic() > deadline:
            break
        goal = min(killer.kills + per_round, kills)
        meanwhile = partial(_kill_amid, trouble, killer, goal, deadline)
        is_short, may_be_cut = isinstance(trouble, Shortages), isinstance(trouble, FrontEndKills)
        rounds.play(meanwhile, is_short=is_short, may_be_cut=may_be_cut)
        played.append(trouble)
        print(f"{killer.kills} kills, {rounds.tally.answered} answers", file=sys.stderr)
    done = Row("stubs killed", str(killer.kills), f"{kills} due", killer.kills < kills)
    rows = [row for trouble in dict.fromkeys(played) for row in trouble.rows()]
    rows += rounds.finish(before, killer)
    scalings = server.count_in_log(r"scaling '\w+' from")
    scaled = Row("instance counts changed", str(scalings), "1 or more", not scalings)
    return [done, scaled, *rows], rounds.tally.examples


def _kill_amid(trouble: Trouble, killer: Killer, goal: int, deadline: float) -> None:
    # One kill comes first, so that the stubs' template does not start under a lowered limit.
    killer.kill_until(killer.kills + 1, deadline)
    time.sleep(_SECONDS_TO_REPLACE)
    with ThreadPoolExecutor(1) as pool:
        killing = pool.submit(killer.kill_until, goal, deadline)
        trouble.disturb()
        while not killing.done():
            trouble.disturb()
    killing.result()
    time.sleep(_SECONDS_TO_REPLACE)
    trouble.end()


if __name__ == "__main__":
    sys.exit(main())
