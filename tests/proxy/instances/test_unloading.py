"""An unloaded model leaves nothing behind, whatever befalls its stubs on the way."""

import os
import signal
from contextlib import suppress
from pathlib import Path

from tests.support.models import ECHO, model, parameter
from tests.support.waiting import wait_until

SLOW_TO_END = f"""{ECHO}
    def initialize(self, args):
        mark("pids", f"{{args['model_instance_name']}} {{os.getpid()}}")

    def finalize(self):
        hold("end")
"""


def timers(server):
    count = 0
    for path in Path(f"/proc/{server.process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            count += "timerfd" in os.readlink(path)
    return count


def test_a_spare_that_steps_in_during_an_unload_leaves_no_timer_of_its_own(serve):
    flags = "--model-control-mode=explicit", "--load-model=*"
    server = serve({"slow": model(SLOW_TO_END, parameter("SPARE_INSTANCES", 1))}, *flags)
    assert timers(server) == 1  # the server's
    server.post("/v2/repository/models/slow/unload")
    wait_until(lambda: len(server.marks("at-end")) == 2, "both stubs to be in finalize")
    os.kill(int(min(server.marks("pids")).split()[1]), signal.SIGKILL)
    wait_until(lambda: "SIGKILL" in server.log, "the crash to be noticed")
    server.open_gate("end")
    wait_until(lambda: "stopped 'slow'" in server.log, "the unload to end")
    assert timers(server) == 1
