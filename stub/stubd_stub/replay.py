"""The backend that `stubd replay` loads in place of a model.

It takes over the command's terminal, imports the real model, and offers that model's class with
the arguments that it had in the server. The other end is stubd/cli/replaying.py.
"""

from __future__ import annotations

import inspect
import json
import os
import pdb
import socket
import sys
import threading
from types import FrameType
from typing import Any

from stubd_stub.loading import import_model_class


class _Debugger(pdb.Pdb):
    def set_quit(self) -> None:
        """Has the command end this process: BdbQuit would pass for the model's own failure."""
        _command.send(b"q")
        threading.Event().wait()


def _take_orders(command: socket.socket) -> dict[str, Any]:
    command.connect(os.environ["STUBD_REPLAY_SOCKET"])
    for number, descriptor in enumerate(socket.recv_fds(command, 1, 3)[1]):
        os.dup2(descriptor, number)
        os.close(descriptor)
    # The old stream takes itself for /dev/null, which can seek.
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    with command.makefile("rb") as stream:
        orders: dict[str, Any] = json.loads(stream.readline())
    return orders


def _stop_at_start_of(hook: Any) -> None:
    """Stops in a hook by tracing, as an `async def execute` starts later on another thread."""
    code = getattr(inspect.unwrap(hook), "__code__", None)

    def on_call(frame: FrameType, event: str, argument: object) -> Any:
        if frame.f_code is not code:
            return None
        debugger = _Debugger(skip=["stubd_stub.*", "stubd_shm.*"], nosigint=True)
        debugger.reset()
        sys.settrace(debugger.trace_dispatch)
        return debugger.trace_dispatch(frame, event, argument)

    sys.settrace(on_call)
    threading.settrace(on_call)


def _model_class(orders: dict[str, Any]) -> type:
    # Leave no trace that could shadow one of the model's own modules.
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    del sys.modules[__name__]
    real = import_model_class(orders["code"], orders["version_folder"], orders["folder"])
    own_hooks = getattr(real, "plain_hooks", {})  # what a plain model has in place of each

    def initialize(self: Any, args: dict[str, str]) -> None:
        if hasattr(real, "initialize"):
            if orders["stop_in"] == "initialize":
                _stop_at_start_of(own_hooks.get("initialize", real.initialize))
            real.initialize(self, orders["args"] or args)
        if orders["shares_weights"] and hasattr(real, "after_fork"):  # though a replay never forks
            real.after_fork(self, orders["args"] or args)
        if orders["stop_in"] == "execute":
            _stop_at_start_of(own_hooks.get("execute") or self.execute)

    members: dict[str, object] = {"initialize": initialize, "__module__": real.__module__}
    if orders["args"]:  # the config is complete already
        members["auto_complete_config"] = staticmethod(lambda config: config)
    return type(real.__name__, (real,), members)


_command = socket.socket(socket.AF_UNIX)
TritonPythonModel = _model_class(_take_orders(_command))
