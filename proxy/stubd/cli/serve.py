"""Serve a model repository over HTTP and gRPC.

Each flag is also an environment variable, such as
STUBD_HTTP_PORT for --http-port. The flag wins.

example:
  stubd serve models --watch
  STUBD_HTTP_PORT=9000 stubd serve models --host=0.0.0.0
"""

from __future__ import annotations

import argparse
import asyncio
import os
import signal

from stubd.base.collector import collect_rarely
from stubd.base.errors import ServingError, trying_to
from stubd.base.log import configure_log, log
from stubd.base.settings import Settings
from stubd.base.settings_checks import unguarded_apis
from stubd.base.tasks import unless
from stubd.cli.serve_flags import add_serve_flags, settings_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_serve_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    import uvloop

    settings, ignored = settings_from(arguments)
    if settings.debug and not os.isatty(0):
        raise ServingError(
            "--debug (STUBD_DEBUG) needs a terminal on stdin. In a container: docker run -it"
        )
    with trying_to(f"open --log-file {settings.log_file}"):
        configure_log(settings)
    for line in ignored:
        log.info(line)
    for line in unguarded_apis(settings):
        log.warning(line)
    return uvloop.run(_serve(settings))


async def _serve(settings: Settings) -> int:
    from stubd.cli.banner import print_banner
    from stubd.server.runtime import Runtime

    loop, told_to_stop = asyncio.get_running_loop(), asyncio.Event()

    def on_signal(number: signal.Signals) -> None:
        if told_to_stop.is_set() and number == signal.SIGINT:
            log.warning("stopping at once")
            runtime.kill()
        elif not told_to_stop.is_set():
            log.info(f"{number.name}: finishing the requests under way; Ctrl-C to stop at once")
            told_to_stop.set()

    runtime = Runtime(settings)
    for number in signal.SIGTERM, signal.SIGINT:
        loop.add_signal_handler(number, on_signal, number)
    try:
        if (all_loaded := await unless(told_to_stop, runtime.start())) is None:
            return 0
        failed = not all_loaded and settings.exit_on_error
        print_banner(runtime, settings, serving=not failed)
        if failed:
            log.error("failed to load all models; --exit-on-error=false would serve the others")
            return 1
        for name in sorted({*settings.debug} - {each.name for each in runtime.repository.entries}):
            log.warning(f"--debug names '{name}', but there is no such model yet")
        await unless(told_to_stop, collect_rarely(lambda: runtime.supervisor.dead_stubs))
        return 0
    finally:
        await runtime.stop()
