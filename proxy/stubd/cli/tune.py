"""Find the instances, threads and batch size that serve a model fastest.

The model runs in a private server with no open port, so
nothing else should be using the machine. Inputs are
written as for `stubd infer`. Each line of a --samples file
is one request, such as {"TEXT": "a cat", "IMAGE": "@a.jpg"}.
The command exits 1 if no setting meets --p99-ms.

example:
  stubd tune models/add_sub INPUT0=1,2,3,4 INPUT1=1,1,1,1
  stubd tune minilm --samples=texts.jsonl --p99-ms=50 --write
"""

from __future__ import annotations

import argparse
import math
import os
from pathlib import Path

from stubd.base.errors import ServingError
from stubd.cli.common import add_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="the model's folder, inside its repository")
    add("inputs", nargs="*", default=[], metavar="NAME=VALUE", help="an input")
    add("--samples", type=Path, metavar="FILE", help="requests to send in turn, as JSON lines")
    add("--p99-ms", type=float, default=math.inf, metavar="MS", help="a limit on the p99 latency")
    add("--seconds", type=float, default=60, metavar="N", help="how long to search (default: 60)")
    add("--max-instances", type=int, metavar="N", help="if not the cores, or at least 8")
    add("--max-batch-size", type=int, metavar="N", help="if not the config's max_batch_size")
    add("--write", action="store_true", help="put the best lines into config.pbtxt")
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    import uvloop

    from stubd.cli.tuning.session import tune

    for name in "p99_ms", "seconds", "max_instances", "max_batch_size":
        if (value := getattr(arguments, name)) is not None and not value > 0:
            raise ServingError(f"--{name.replace('_', '-')} must be above 0")
    if not math.isfinite(arguments.seconds):
        raise ServingError("--seconds must be finite")
    if not arguments.folder.is_dir():
        raise ServingError(f"{arguments.folder} is not a folder. Name one such as models/add_sub.")
    arguments.folder = Path(os.path.abspath(arguments.folder))
    return uvloop.run(tune(arguments))
