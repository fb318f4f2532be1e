"""Load every model with no port open, and report all that is wrong.

The command takes the flags of `stubd serve`, runs each
model's `initialize`, and exits 1 if it finds an error.

example:
  stubd check models
  stubd check models --strict --install-requirements
"""

from __future__ import annotations

import argparse
import os
from dataclasses import asdict

from stubd.base.log import configure_log
from stubd.cli.common import add_json, print_json
from stubd.cli.screen import Screen, counted, text
from stubd.cli.serve_flags import add_serve_flags, settings_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # Tab offers the flags of `stubd serve`, but --help leaves them out.
    add_serve_flags(parser, listed="_ARGCOMPLETE" in os.environ)
    parser.add_argument("--strict", action="store_true", help="exit 1 for a warning too")
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    import uvloop

    from stubd.checking.examination import examine

    settings, notes = settings_from(arguments)
    if not settings.log_verbose:  # the report says it all again
        settings.log_info = settings.log_warning = settings.log_error = False
    settings.log_file = None
    configure_log(settings)
    models, findings = uvloop.run(examine(settings))
    errors = sum(finding.severity == "error" for finding in findings)
    if arguments.json:
        print_json({"models": models, "findings": list(map(asdict, findings)), "notes": notes})
    else:
        screen = Screen()
        for note in notes:
            screen.line(f"note: {note}")
        for finding in findings:
            line = f":{finding.line}" if finding.line else ""
            first, *rest = finding.message.split("\n")
            severity = text(finding.severity, "red" if finding.severity == "error" else "yellow")
            screen.line(text(f"{finding.file}{line}: ", "bold"), severity, f": {first}")
            for further in rest:
                screen.line(further, indent=2)
        if screen.lines:
            screen.line()
        screen.line(
            f"Checked {counted(len(models), 'model')}: {counted(errors, 'error')}, "
            f"{counted(len(findings) - errors, 'warning')}."
        )
        screen.show()
    return int(bool(findings if arguments.strict else errors))
