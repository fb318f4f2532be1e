"""Everything that a model's process may ask of the server: its stub, or a worker forked from it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from stubd.base.errors import ServingError
from stubd.base.log import about, log
from stubd.base.tasks import spawn
from stubd.stubs.calls import Calls
from stubd.stubs.crashes import Cause
from stubd.stubs.link import Link, Message
from stubd_shm import messages
from stubd_shm.codes import Code

if TYPE_CHECKING:
    from stubd.stubs.stub import Stub


class ModelRequests:
    def __init__(self, stub: Stub, link: Link) -> None:
        self._stub = stub
        self._link = link
        self._control = control = stub.model.supervisor.gateway.control
        self.calls = Calls(stub, link)
        self._methods: dict[str, Callable[..., Any]] = {
            "execute_is_async": stub.allow_overlap,
            "pin_module": stub.code.pin,
            "files_read": stub.reads.add,
            "load_model": self._load_model,
            "unload_model": lambda name, dependents: control(
                "unload_model", name, {"unload_dependents": bool(dependents)}
            ),
            "is_model_ready": partial(control, "is_model_ready"),
            "open_metric_family": stub.metrics.open_family,
            "open_metric": stub.metrics.open,
            "update_metric": stub.metrics.update,
            "metric_value": stub.metrics.value,
            "close_metric": stub.metrics.close,
            "start_gpu": link.borrower.start,
            "cannot_use_pool": link.borrower.on_no_pool,
            "allocate_on_device": link.borrower.allocate,
            "opened_arena": link.borrower.on_opened,
            "closed_arena": link.borrower.on_closed,
            "cuda_is_poisoned": self._on_poisoned,
        }
        link.handlers |= {
            messages.LOGGED: lambda _: stub.process.output.read(),
            messages.TELL: self._on_tell,
            messages.ASK: lambda message: spawn(self._answer(message)),
        }

    def _on_tell(self, message: Message) -> None:
        _, name, arguments = message
        method = self._methods[name]
        try:
            method(*arguments)
        except Exception:
            log.exception(f"internal error in {name}", extra=about(self._stub.name))

    async def _answer(self, message: Message) -> None:
        _, key, method, arguments = message
        value = failure = None
        try:
            value = self._methods[method](*arguments)
            if inspect.isawaitable(value):
                value = await value
        except ServingError as error:
            value, failure = None, (error.message, int(error.code))
        except Exception:  # the model is waiting, and must hear something
            log.exception(f"internal error in {method}", extra=about(self._stub.name))
            value, failure = None, (f"{method} failed; see the server's log", int(Code.INTERNAL))
        self._link.send((messages.ANSWER, key, value, failure))

    def _on_poisoned(self, error: str) -> None:
        self._stub.kill(Cause("cuda", f"met {error}, after which CUDA is of no use to a process"))

    async def _load_model(self, name: str, config: str, files: dict[str, bytes]) -> None:
        if self._stub.is_starting and name == self._stub.model.name:
            raise ServingError(f"model '{name}' cannot load itself while it is being loaded")
        await self._control("load_model", name, {**files, "config": config})
