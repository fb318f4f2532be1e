"""The link between the core and a front end, on which either may call the other's methods."""

from __future__ import annotations

import asyncio
import inspect
import itertools
import pickle
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from stubd.base.errors import ServingError
from stubd.base.faults import as_serving_error
from stubd.base.tasks import spawn
from stubd.front_ends import messages
from stubd.memory.link import BaseLink, Message
from stubd.memory.tensor_memory import TensorMemory
from stubd_shm.channel import Channel
from stubd_shm.messages import RELEASE

Outcome = tuple[Any, ServingError | None]


class Peer(BaseLink):
    # A message that was half handled would leave requests without an ending. Losing the front end
    # at least ends them.
    _own_troubles = ()

    def __init__(
        self,
        memory: TensorMemory,
        channel: Channel,
        on_garbage: Callable[[], None],
        map_block: Callable[[int, int], memoryview],
    ) -> None:
        """`map_block` maps a lent place, and sees to it that `release` follows its last use."""
        super().__init__(memory, channel, on_garbage)
        self.methods: dict[str, Callable[..., Any]] = {}  # that the other process may call
        self._map_block = map_block
        self._numbers = itertools.count()
        self._asked: dict[int, asyncio.Future[Outcome]] = {}
        self.handlers |= {messages.ASK: self._on_ask, messages.ANSWER: self._on_answer}

    # Data.

    def release(self, address: int) -> None:
        self.send_later((RELEASE, address))

    def borrow_all(self, places: Sequence[Any]) -> list[Any]:
        """The reverse of `lend_data`. If a block cannot be mapped, all are given back."""
        blocks, fault = [], None
        for place in places:
            try:
                is_lent = type(place) is tuple and len(place) == 2
                blocks.append(self._map_block(*place) if is_lent else place)
            except (MemoryError, OSError) as error:
                self.release(place[0])
                fault = as_serving_error(error)
        if fault is not None:
            blocks.clear()  # the traceback would keep them
            raise fault
        return blocks

    def borrow(self, records: Sequence[Any]) -> Sequence[Any]:
        """The reverse of `lend`."""
        for record in records:
            if type(record[3]) is tuple:
                blocks = self.borrow_all([each[3] for each in records])
                return [(*each[:3], data) for each, data in zip(records, blocks, strict=True)]
        return records

    def pickled(self, value: object) -> object:
        try:
            return self.lend_data(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
        except RecursionError:
            raise ServingError("the request's JSON is nested too deeply") from None

    def unpickled(self, data: object) -> Any:
        return pickle.loads(*self.borrow_all([data]))

    # Calls.

    def tell(self, method: str, *arguments: object) -> None:
        if not self.closed:
            self.send((messages.ASK, None, self.pickled((method, arguments))))

    async def ask(self, method: str, *arguments: object) -> Any:
        """Calls a method of the other process. The result is None if that dies first."""
        if self.closed:
            return None
        number = next(self._numbers)
        self.send((messages.ASK, number, self.pickled((method, arguments))))
        self._asked[number] = answered = self._loop.create_future()
        value, error = await answered
        if error is not None:
            raise error
        return value

    def outcome_of(self, question: object) -> Outcome:
        """Calls the method that a pickled question names."""
        try:
            method, arguments = self.unpickled(question)
            return self.methods[method](*arguments), None
        except Exception as error:
            return None, as_serving_error(error).with_traceback(None)

    def pickled_outcome(self, value: object, error: ServingError | None) -> object:
        try:
            return self.pickled((value, error))
        except Exception as fault:  # the other process is waiting, and must hear something
            return self.pickled((None, as_serving_error(fault)))

    def close(self) -> None:
        super().close()
        self.methods = {}
        for answered in self._asked.values():
            if not answered.done():
                answered.set_result((None, None))

    def _on_ask(self, message: Message) -> None:
        _, number, question = message
        value, error = self.outcome_of(question)
        if inspect.isawaitable(value):
            spawn(self._answer_when_done(number, value))
        else:
            self._answer(number, value, error)

    async def _answer_when_done(self, number: int | None, work: Awaitable[Any]) -> None:
        try:
            value = await work
        except Exception as error:
            self._answer(number, None, as_serving_error(error))
        else:
            self._answer(number, value, None)

    def _answer(self, number: int | None, value: object, error: ServingError | None) -> None:
        if number is not None and not self.closed:
            self.send((messages.ANSWER, number, self.pickled_outcome(value, error)))

    def _on_answer(self, message: Message) -> None:
        try:
            outcome = self.unpickled(message[2])
        except (ServingError, MemoryError) as fault:
            outcome = None, as_serving_error(fault)
        if not (answered := self._asked.pop(message[1])).done():
            answered.set_result(outcome)
