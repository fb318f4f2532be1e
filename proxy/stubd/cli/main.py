"""The `stubd` command: parses the command line, and runs the subcommand that it names."""

from __future__ import annotations

import argparse
import gc
import importlib
import io
import os
import signal
import sys
from typing import NoReturn

from stubd.base.version import __version__

# Each is a module of this package with `add_arguments` and `run`, and its docstring is its --help.
# Only the one that is named is imported, since some take a third of a second.
_COMMANDS = {
    "serve": "Serve a model repository over HTTP and gRPC.",
    "new": "Write a working model, to edit into your own.",
    "check": "Load every model with no port open, and report all that is wrong.",
    "infer": "Send a request to a running server, and print what comes back.",
    "health": "Show the state of every model instance, and the last minute's traffic.",
    "crashes": "List the crashes, or explain one.",
    "stack": "Show where each thread of a model's stubs is now.",
    "profile": "Show which of a model's lines take its time.",
    "tune": "Find the instances, threads and batch size that serve a model fastest.",
    "replay": "Run a crash's batch again, in this terminal.",
    "restart": "Replace a model's stubs, with no failed request.",
    "load": "Load a model into a running server, or load it again.",
    "unload": "Take a model out of a running server.",
    "shim": "Write models for Triton that forward to `stubd serve`.",
    "completion": "Print the script that completes stubd's commands and flags.",
}


def main() -> NoReturn:
    if sys.platform != "linux":
        sys.exit(
            "stubd runs only on Linux: it needs eventfd, memfd and pidfd. Use a container or VM."
        )

    from stubd.base.inherited import reset_for_command

    reset_for_command()
    # Imports make no garbage and requests make no cycles. Collecting rarely saves 50 ms of a start.
    gc.set_threshold(20_000, 20, 20)
    # NumPy would start a thread for each core, and each would spin for 0.1 s. Stubs get their
    # variables from `os.environ`, which this leaves alone.
    os.putenv("OPENBLAS_NUM_THREADS", "1")

    from stubd.base.errors import ServingError
    from stubd.cli.common import complain
    from stubd.cli.serve_flags import unknown_flag_message

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(
        prog="stubd",
        description="Serves the model.py files of Triton's Python backend.",
        epilog="`stubd COMMAND --help` has each command's flags, and an example.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"stubd {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    is_completing = "_ARGCOMPLETE" in os.environ
    words = os.environ.get("COMP_LINE", "").split() if is_completing else sys.argv
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        if name in words:
            module = importlib.import_module(f"stubd.cli.{name}")
            module.add_arguments(command)
            command.description = module.__doc__
            command.set_defaults(run=module.run)
    if is_completing:
        importlib.import_module("stubd.cli.completion").answer_shell(parser, commands.choices)

    arguments, unknown = parser.parse_known_args()
    if arguments.command is None:
        parser.print_help(sys.stderr)
        sys.exit(2)
    while arguments.command in ("infer", "tune") and unknown and not unknown[0].startswith("-"):
        arguments.inputs = [*arguments.inputs, unknown.pop(0)]  # those that follow a flag
    try:
        if unknown and (unknown[0].startswith("-") or arguments.command in ("serve", "check")):
            command = commands.choices[arguments.command]
            raise ServingError(unknown_flag_message(command, unknown[0]))
        if unknown:
            advice = f"See stubd {arguments.command} --help."
            raise ServingError(f"unexpected argument '{unknown[0]}'. {advice}")
        sys.exit(arguments.run(arguments))
    except ServingError as error:
        complain(arguments.command, error.message)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or the flush at exit fails too
        sys.exit(128 + signal.SIGPIPE)
