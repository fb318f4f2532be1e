"""Runs a trial on a server of its own, and prints the verdict."""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from chaos.checks import Row
from chaos.server import Server, ServerGone, serve

Findings = tuple[list[Row], dict[str, str]]  # with the first example of each breach


def judge(
    trial: Callable[[Server], Findings], model_source: str, seed: int, flags: Sequence[str] = ()
) -> int:
    """Gives the exit status. The server's files are kept if it is not 0."""
    folder = Path(tempfile.mkdtemp(prefix="stubd-chaos-"))
    try:
        with serve(folder, model_source, flags) as server:
            rows, examples = trial(server)
    except ServerGone as error:
        print(f"FAILED: {error}\nIts files are in {folder}")
        return 1
    print(f"\n{'':<40}{'found':>20}{'allowed':>12}")
    for row in rows:
        line = f"{row.name:<40}{row.found:>20}{row.allowed:>12}{'  BREACH' * row.is_breach}"
        print(line.rstrip())
    for name, example in examples.items():
        print(f"first of the {name}: {example!a}")
    if any(row.is_breach for row in rows):
        print(f"\nFAILED with seed {seed}. The server's log is {server.log}")
        return 1
    shutil.rmtree(folder)
    print(f"\nPASSED with seed {seed}")
    return 0
