"""Runs a fatal batch again, in a private server that has no sockets and one stub.

Everything but the stub's terminal is what a real server runs, so the model finds its own Python,
its warm-up, its time limits and its metrics. A model that it calls (BLS) is loaded here too, at the
first call: a replay never touches a server that is in use.
"""

from __future__ import annotations

import asyncio
import dataclasses
import json
import os
import signal
import socket
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from stubd.base.errors import ServingError
from stubd.base.packages import package_folder
from stubd.base.schemas import ModelConfig
from stubd.base.settings import Settings
from stubd.base.tasks import spawn
from stubd.cli.on_demand import OnDemandRepository
from stubd.config.as_json import config_from_json
from stubd.config.backends import effective_config, find_code, read_effective_config
from stubd.config.limits import Limits
from stubd.crashes.describing import record_of
from stubd.crashes.records import Record
from stubd.crashes.saved_batches import PATH_SETTINGS, PLAIN_SETTINGS, Batch
from stubd.crashes.stacks import add_source_lines
from stubd.environments.choice import Environment, Environments
from stubd.inference.envelope import Envelope
from stubd.inference.request import Request, Response, Tensor
from stubd.instances.stub_model import StubModel
from stubd.server.core import Core
from stubd.stubs.crashes import Cause, Crash
from stubd.stubs.supervisor import Supervisor

_BACKEND = package_folder("stubd_stub") / "replay.py"
_UNWANTED_PARAMETERS = (
    *("SPARE_INSTANCES", "MAX_REQUESTS", "MAX_MEMORY_MB", "ISOLATE_ERRORS"),
    *("SHARE_WEIGHTS", "MIN_INSTANCES", "MAX_INSTANCES"),
)
_TIME_LIMITS = "EXECUTE_TIMEOUT_SECONDS", "INITIALIZE_TIMEOUT_SECONDS"


class ReplayedRequest(Request):
    __slots__ = ("errors", "last_outputs", "responses")

    def __init__(self, saved: dict[str, Any], inputs: list[Tensor]) -> None:
        super().__init__()
        self.id, self.inputs = saved["id"], inputs
        self.envelope = Envelope(**{key: saved[key] for key in Envelope._fields if key in saved})
        self.responses = 0
        self.errors: list[str] = []
        self.last_outputs: list[dict[str, Any]] = []

    def deliver(self, response: Response) -> None:
        if response.error is not None:
            self.errors.append(response.error.message)
        elif response.outputs is not None:
            self.responses += 1
            keys = "name", "datatype", "shape"
            self.last_outputs = [dict(zip(keys, each, strict=False)) for each in response.outputs]


@dataclasses.dataclass
class Outcome:
    requests: list[ReplayedRequest]
    crash: Record | None = None
    interrupted: bool = False  # by Ctrl-C, or by leaving the debugger


class _ReplayEnvironments(Environments):
    """Gives the replay's backend the environment of the code that it stands in for."""

    def __init__(self, settings: Settings, real_code: Path, address: str) -> None:
        super().__init__(settings)
        self._real_code, self._address = real_code, address

    async def prepare(
        self, config: ModelConfig, model_folder: Path, version_folder: Path, code: Path
    ) -> Environment:
        if code != _BACKEND:
            return await super().prepare(config, model_folder, version_folder, code)
        environment = await super().prepare(config, model_folder, version_folder, self._real_code)
        environment.variables["STUBD_REPLAY_SOCKET"] = self._address
        return environment


def use_repository(batch: Batch, repository: Path) -> None:
    """Points a batch at another copy of its model."""
    crash, setup = batch.crash, batch.setup
    old, new = Path(crash["folder"]), repository.absolute() / crash["model"]
    crash["folder"] = str(new)
    setup["version_folder"] = str(new / Path(setup["version_folder"]).relative_to(old))
    setup["repositories"], setup["directory"] = [str(new.parent)], os.getcwd()
    if setup["args"]:
        setup["args"]["model_repository"] = str(new)


def settings_for(batch: Batch, *, debug: bool) -> Settings:
    saved = batch.setup["settings"]
    values = {name: saved[name] for name in PLAIN_SETTINGS if name in saved}
    values |= {name: Path(saved[name]) for name in PATH_SETTINGS if saved.get(name)}
    if debug:
        values |= {"execute_timeout_seconds": 0, "initialize_timeout_seconds": 0}
    repositories = [Path(each) for each in batch.setup["repositories"]]
    return Settings(model_repository=repositories, model_control_mode="explicit", **values)


def requests_of(batch: Batch) -> list[ReplayedRequest]:
    data = iter(batch.data)
    return [
        ReplayedRequest(
            saved,
            [
                (each["name"], each["datatype"], tuple(each["shape"]), next(data))
                for each in saved["inputs"]
            ],
        )
        for saved in batch.requests
    ]


class Replay:
    """One run of a saved batch. Create it inside a running event loop."""

    def __init__(self, batch: Batch, settings: Settings, *, debug: bool) -> None:
        crash, setup = batch.crash, batch.setup
        folder, version_folder = Path(crash["folder"]), Path(setup["version_folder"])
        if not version_folder.is_dir():
            raise ServingError(
                f"the model's folder {version_folder} does not exist. Name the repository that "
                f"has '{crash['model']}' with --model-repository."
            )
        with suppress(OSError):
            os.chdir(setup["directory"])  # the model may open files by relative paths
        self._outcome = Outcome(requests_of(batch))
        self._core = Core(settings, OnDemandRepository)
        supervisor = self._core.supervisor
        config = _saved_config(batch, settings)
        shares_weights = Limits.of(config, settings).shares_weights
        self._config = _for_replay(config, folder, supervisor, debug=debug)
        self._code = find_code(self._config, version_folder, settings)
        self._orders = {
            "code": str(self._code),
            "version_folder": str(version_folder),
            "folder": str(folder),
            "args": setup["args"],
            "shares_weights": shares_weights,
            "stop_in": debug and ("execute" if batch.requests else "initialize"),
        }
        name, version = crash["model"], int(crash["version"])
        self._model = StubModel(name, version, folder, "", version_folder, _BACKEND, supervisor)
        self._usual_listeners = supervisor.crashes.listeners
        supervisor.crashes.listeners = [self._on_crash]

    async def run(self, announce: Callable[[int], object]) -> Outcome:
        """`announce` gets the stub's pid before any of the model's code runs."""
        supervisor, loop = self._core.supervisor, asyncio.get_running_loop()
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address := os.path.join(folder, "replay"))
            listener.listen()
            listener.setblocking(False)
            supervisor.environments = _ReplayEnvironments(supervisor.settings, self._code, address)
            lending = spawn(self._lend_terminal(listener, announce))
            work = loop.create_task(self._execute())
            loop.add_signal_handler(signal.SIGINT, self._interrupt, work)
            try:
                with suppress(asyncio.CancelledError):
                    await work
            except ServingError as error:
                if not (self._outcome.crash or self._outcome.interrupted):
                    raise ServingError(f"the model does not start: {error.message}") from None
            finally:
                lending.cancel()
                await self._core.repository.stop()
                self._core.close()
        return self._outcome

    async def _execute(self) -> None:
        await self._model.load(self._config)
        try:
            stub = self._model.instances[0].stub
            if stub is not None and self._outcome.requests:
                stub.start(self._outcome.requests)
                stub.flush()
                await self._model.progress.until(lambda: not stub.is_busy)
        finally:
            await self._model.stop()

    async def _lend_terminal(
        self, listener: socket.socket, announce: Callable[[int], object]
    ) -> None:
        """Passes this terminal and the replay's orders to the stub, in stubd_stub/replay.py."""
        loop = asyncio.get_running_loop()
        is_announced = False
        while True:  # a model that prepares the process for NumPy is imported by a second stub
            with (await loop.sock_accept(listener))[0] as connection:
                for stub in () if is_announced else self._model.stubs:
                    announce(stub.process.pid)
                is_announced = True
                socket.send_fds(connection, [b"!"], [0, 1, 2])
                await loop.sock_sendall(connection, json.dumps(self._orders).encode() + b"\n")
                with suppress(ConnectionError):
                    if await loop.sock_recv(connection, 1):  # the user has left the debugger
                        self._outcome.interrupted = True
                        self._stop_restarting()
                        for stub in self._model.stubs:
                            stub.discard()

    def _interrupt(self, work: asyncio.Task[None]) -> None:
        self._outcome.interrupted = True
        if not self._model.stubs:
            work.cancel()  # its environment is still being built
        for stub in self._model.stubs:
            stub.kill(Cause("time_limit", "was interrupted"))  # which says where it was

    def _stop_restarting(self) -> None:
        if self._model.instances:
            self._model.pool.close()

    def _on_crash(self, crash: Crash) -> None:
        if crash.model is self._model:
            self._stop_restarting()
            self._outcome.crash = record = record_of(crash)
            add_source_lines(record["threads"])
        else:
            for listener in self._usual_listeners:
                listener(crash)


def _saved_config(batch: Batch, settings: Settings) -> ModelConfig:
    if args := batch.setup["args"]:
        return config_from_json(args["model_config"])
    # It died before its config was complete.
    return read_effective_config(Path(batch.crash["folder"]), settings.model_config_name)


def _for_replay(
    config: ModelConfig, folder: Path, supervisor: Supervisor, *, debug: bool
) -> ModelConfig:
    # No scheduler feeds a passive instance. `initialize` is still told the device that it had.
    del config.instance_group[:]
    config.instance_group.add(count=1, kind="KIND_CPU", passive=True)
    for key in _UNWANTED_PARAMETERS + (_TIME_LIMITS if debug else ()):
        config.parameters.pop(key, None)
    if debug:
        config.ClearField("model_warmup")  # the debugger is to stop at the fatal batch
    return effective_config(config, folder, supervisor.gpu_count)
