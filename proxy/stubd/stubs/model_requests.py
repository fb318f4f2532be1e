"""Everything that a model's process may ask of the server: its stub, or a worker forked from it."""

from __future__ import annotations

import inspect
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from stubd.base.errors import ServingError
from stubd.base.log import about, log
from stubd.base.tasks import spawn
from stubd.config.overrides import Override
from stubd.stubs.calls import Calls
from stubd.stubs.crashes import Cause
from stubd.stubs.link import Link, Message, anonymous_segment
from stubd_shm import messages
from stubd_shm.codes import Code

if TYPE_CHECKING:
    from stubd.stubs.stub import Stub


class Guest:
    def __init__(self, stub: Stub, link: Link) -> None:
        self._stub = stub
        self._link = link
        self._repository = repository = stub.model.services.repository
        self.calls = Calls(stub, link)
        self._methods: dict[str, Callable[..., Any]] = {
            "execute_is_async": stub.allow_overlap,
            "pin_module": stub.files.pin,
            "load_model": self._load_model,
            "unload_model": repository.unload,
            "is_model_ready": repository.is_model_ready,
            "open_metric_family": stub.metrics.open_family,
            "open_metric": stub.metrics.open,
            "update_metric": stub.metrics.update,
            "metric_value": stub.metrics.value,
            "close_metric": stub.metrics.close,
            "start_gpu": link.borrower.start,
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
        await self._repository.load(name, Override(config, files))


class Workers:
    """Gives each forked worker of a stub a channel of its own, when it asks for one."""

    def __init__(self, stub: Stub) -> None:
        self._stub = stub
        self._services = stub.model.services
        self._side_socket = stub.process.side_socket
        self.guests: list[Guest] = []
        self._services.loop.add_reader(self._side_socket.fileno(), self._admit)

    def close(self) -> None:
        """Each worker is then being killed, and is seen off when its socket closes."""
        self._services.loop.remove_reader(self._side_socket.fileno())

    def _admit(self) -> None:
        try:
            word, descriptors, _, _ = socket.recv_fds(self._side_socket, 32, 1)
        except (BlockingIOError, ConnectionError):
            return
        if not word:
            self.close()
        for descriptor in descriptors:
            presence = socket.socket(fileno=descriptor)
            presence.set_inheritable(False)
            try:
                link = Link(self._services, anonymous_segment(), self._stub.kill_for_garbage)
            except OSError as error:
                log.error(f"no channel for a worker: {error}", extra=about(self._stub.name))
                presence.close()
                return
            guest = Guest(self._stub, link)
            self.guests.append(guest)
            self._services.loop.add_reader(descriptor, self._see_off, presence, link, guest)
            try:
                socket.send_fds(presence, [b"%d" % link.zone.number], link.channel.descriptors)
            except OSError:
                pass  # it has died since it asked

    def _see_off(self, presence: socket.socket, link: Link, guest: Guest) -> None:
        self._services.loop.remove_reader(presence.fileno())
        presence.close()
        link.receive()  # its last metric updates
        guest.calls.close()
        link.close()
        self.guests.remove(guest)
