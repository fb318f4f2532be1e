"""Run mixed load for a long time, with kills, reloads, cancellations and disconnects.

Every answer is checked, and what the server holds at rest must stay as it was after the first
round. Exits with 1 on any breach, and then keeps the server's log.
"""

import argparse
import sys
import time
from functools import partial

from chaos.disturbances import FAILED_RELOADS, Disturbances
from chaos.load import PAUSE_SECONDS
from chaos.report import Findings, judge
from chaos.repository import MODEL_SOURCE
from chaos.rounds import Rounds
from chaos.server import Server

_ROUND_SECONDS = 60


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m chaos.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30, help="default: 30")
    parser.add_argument("--seed", type=int, default=1, help="default: 1")
    parser.add_argument(
        "--pause",
        type=float,
        default=PAUSE_SECONDS,
        help=f"seconds between one client's requests (default: {PAUSE_SECONDS})",
    )
    arguments = parser.parse_args()
    if not all(each >= 0 for each in vars(arguments).values()):
        parser.error("--minutes, --seed and --pause must be 0 or more")
    return judge(partial(_run, **vars(arguments)), MODEL_SOURCE.read_text(), arguments.seed)


def _run(server: Server, minutes: float, seed: int, pause: float) -> Findings:
    rounds, disturbances = Rounds(server, seed, pause), Disturbances(server, seed, pause)
    began = time.monotonic()
    usages = []
    seconds = min(_ROUND_SECONDS, minutes * 60 / 2)
    while len(usages) < 2 or time.monotonic() < began + minutes * 60:
        rounds.play(partial(disturbances.go_on_for, seconds))
        usages.append(rounds.usage_at_rest())
        passed = (time.monotonic() - began) / 60
        print(f"{passed:.1f} min, {rounds.tally.answered} answers, {usages[-1]}", file=sys.stderr)
    rows = [*disturbances.rows(), *rounds.finish(usages[0], disturbances.killer)]
    if disturbances.reload_errors:
        rounds.tally.examples[FAILED_RELOADS] = disturbances.reload_errors[0]
    return rows, rounds.tally.examples


if __name__ == "__main__":
    sys.exit(main())
