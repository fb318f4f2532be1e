"""Runs stubd and Triton in turn on the same models, and compares them."""

import argparse
import json
import shlex
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from bench import machine, report, tools
from bench.cases import CASES, CONTENDERS, Case, select
from bench.errors import CaseFailed, CaseSkipped
from bench.figures import Result
from bench.many_cores import MANY_CORES


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("--only", action="append", default=[], metavar="SUBSTRING", help="pick cases; repeatable")
    add("--rounds", type=int, default=3, help="turns of each server (default: 3)")
    add("--seconds", type=float, default=2, help="length of a turn (default: 2)")
    add("--servers", default=",".join(CONTENDERS), help="any of these (default: %(default)s)")
    add("--output", type=Path, help="the results file (default: a new one in bench/results)")
    add("--many-cores", action="store_true", help="run the cases for 16 cores or more instead")
    add("--list", action="store_true", help="print the cases and their goals")
    args = parser.parse_args()
    args.servers = args.servers.split(",")
    if not set(args.servers) <= set(CONTENDERS):
        parser.error(f"--servers takes any of {', '.join(CONTENDERS)}, with commas between")
    if args.rounds < 1 or args.seconds < 0.1:
        parser.error("--rounds must be at least 1, and --seconds at least 0.1")
    args.cases = select(args.only, args.servers, MANY_CORES if args.many_cores else CASES)
    if not args.cases:
        parser.error("no case matches; --list prints their names")
    return args


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def run_case(case: Case, servers: Sequence[str], rounds: int, seconds: float) -> Result:
    order = [name for name in case.servers if name in servers]
    result = Result({name: [] for name in order})
    try:
        with ExitStack() as stack:
            measure = {n: stack.enter_context(case.probe.prepare(n, seconds)) for n in order}
            for _ in range(rounds):
                for name in order:
                    sample = measure[name]()
                    result.rounds[name].append(sample)
                    say(f"  {name:6}  {report.describe_sample(sample)}")
                order.reverse()  # so that steady drift favours neither
    except CaseSkipped as reason:
        say(f"  skipped: {reason}")
        return Result(skipped=str(reason))
    except CaseFailed as error:
        say(f"  FAILED: {error}")
        return Result(failure=str(error))
    return result


def estimate(cases: Sequence[Case], args: argparse.Namespace) -> str:
    seconds = sum(
        case.probe.duration(name, args.rounds, args.seconds)
        for case in cases
        for name in case.servers
        if name in args.servers
    )
    return f"about {seconds / 60:.1f} min"


def main() -> int:
    args = parse_arguments()
    if args.list:
        for case in args.cases:
            print(f"{case.name:49} {report.describe_goals(case.goals)}")
    say(f"{len(args.cases)} cases: {estimate(args.cases, args)}, once the peers are installed")
    if args.list:
        return 0
    # Unwind as on Ctrl-C, or a frozen server would be left behind.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    path = args.output or tools.BENCH / "results" / time.strftime("%Y%m%d-%H%M%S.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    say(f"Writing {path} after every case")
    context = machine.describe() | {
        "command": shlex.join(["python", "-m", "bench", *sys.argv[1:]]),
        "rounds": f"{args.rounds} of {args.seconds:g} s for each server",
    }
    results: dict[str, Result] = {}
    for index, case in enumerate(args.cases, 1):
        left = estimate(args.cases[index - 1 :], args)
        say(f"[{index}/{len(args.cases)}] {case.name} ({left} left)")
        results[case.name] = run_case(case, args.servers, args.rounds, args.seconds)
        if case.relative_to:
            results[case.name].relate_to(results[case.relative_to])
        context["peers"] = machine.peer_versions()  # the case may have installed one
        path.write_text(json.dumps(report.as_json(args.cases, results, context), indent=2))
    print(report.markdown(args.cases, results, context))
    return int(any(result.failure for result in results.values()))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
