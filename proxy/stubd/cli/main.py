"""The `stubd` command: finds the subcommand, and imports nothing heavy before it is needed."""

from __future__ import annotations

import argparse
import io
import os
import signal
import sys
from typing import NoReturn

from stubd.base.version import __version__


def main() -> NoReturn:
    if sys.platform != "linux":
        sys.exit(
            "stubd runs only on Linux: it needs eventfd, memfd and pidfd. Use a container or VM."
        )

    from stubd.base.inherited import reset_for_command

    reset_for_command()

    from stubd.base.errors import ServingError
    from stubd.cli import (
        check,
        completion,
        crashes,
        health,
        infer,
        new,
        replay,
        restart,
        serve,
        shim,
        stack,
    )
    from stubd.cli.common import complain, silence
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
    modules = serve, new, check, infer, health, crashes, stack, replay, restart, shim, completion
    for module in modules:
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(
            module.__name__.rpartition(".")[2],
            help=summary,
            description=module.__doc__,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)

    if "_ARGCOMPLETE" in os.environ:
        completion.answer_shell(parser, commands.choices)
    arguments, strangers = parser.parse_known_args()
    if arguments.command is None:
        parser.print_help(sys.stderr)
        sys.exit(2)
    while arguments.command == "infer" and strangers and not strangers[0].startswith("-"):
        arguments.inputs = [*arguments.inputs, strangers.pop(0)]  # those that follow a flag
    try:
        if strangers and (strangers[0].startswith("-") or arguments.command in ("serve", "check")):
            command = commands.choices[arguments.command]
            raise ServingError(unknown_flag_message(command, strangers[0]))
        if strangers:
            advice = f"See stubd {arguments.command} --help."
            raise ServingError(f"unexpected argument '{strangers[0]}'. {advice}")
        sys.exit(arguments.run(arguments))
    except ServingError as error:
        complain(arguments.command, error.message)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:  # as after `| head`
        silence(1)
        sys.exit(128 + signal.SIGPIPE)
