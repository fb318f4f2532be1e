"""One request's way through an ensemble, with no I/O: results in, work and responses out."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from stubd.ensembles.graph import Plan, Scope, Step
from stubd.inference.request import Tensor
from stubd_shm.messages import RESPONSE_OVERHEAD_BYTES


class Frame:
    """The tensors of one scope: the request's own, or those that follow one streamed response."""

    __slots__ = ("children", "parent", "readers", "running", "scope", "size", "values", "waiting")

    def __init__(self, parent: Frame | None, scope: Scope, plan: Plan) -> None:
        self.parent = parent
        self.scope = scope
        self.values: dict[str, Tensor | None] = {}  # None: known to be absent, or handed on
        self.readers = plan.readers.copy()
        self.waiting = plan.steps.get(scope, [])
        self.running = 0
        self.children: dict[Frame, None] = {}
        self.size = 0

    def holder_of(self, tensor: str) -> Frame | None:
        frame: Frame | None = self
        while frame is not None and tensor not in frame.values:
            frame = frame.parent
        return frame


Work = tuple[Frame, Step, list[Tensor]]


class Flow:
    __slots__ = ("_copy", "_due", "_plan", "_root", "_running", "buffered")

    def __init__(self, plan: Plan, copy: Callable[[Any], Any]) -> None:
        """`copy` makes a private copy of a block for a reader that is not its last."""
        self._plan = plan
        self._copy = copy
        self._due: deque[Frame] = deque()  # that owe a response, in the order of their streams
        self._running = 0
        self.buffered: dict[int, int] = {}  # bytes in unfinished frames, by streaming step
        self._root = self._open(None, ())

    @property
    def is_over(self) -> bool:
        return not self._running

    def held_bytes(self) -> int:
        """The bytes of tensors that wait for a step, and of unfinished streamed responses."""
        waiting = sum(len(tensor[3]) for tensor in self._root.values.values() if tensor)
        return waiting + sum(self.buffered.values())

    def begin(self, inputs: Iterable[Tensor], declared: Iterable[str]) -> list[Work]:
        self._root.values = values = dict.fromkeys(declared)
        for tensor in inputs:
            values[tensor[0]] = tensor
        return self._advance(self._root)

    def receive(
        self, frame: Frame, step: Step, outputs: Sequence[Tensor] | None, final: bool
    ) -> list[Work]:
        """Takes one response of a step, and gives the steps that can now run."""
        target = frame
        if step.streams and outputs:
            target = self._open(frame, (*step.scope, step.index))
            target.size = RESPONSE_OVERHEAD_BYTES + sum(len(tensor[3]) for tensor in outputs)
            self.buffered[step.index] = self.buffered.get(step.index, 0) + target.size
        work = []
        if target is not frame or not step.streams:
            values, names = target.values, step.outputs
            for tensor in outputs or ():
                if tensor[0] in names:
                    values.setdefault(names[tensor[0]], tensor)
            for name in names.values():
                # A plain model's sender may send its final flag after its one response.
                values.setdefault(name)
            work = self._advance(target)
        if final:
            self._running -= 1
            frame.running -= 1
            if frame.parent is not None:
                self._close_if_done(frame)
        return work

    def take_responses(self) -> list[list[Tensor]]:
        """The responses that are complete and next in order. The request's own comes last."""
        responses = []
        while self._due:
            frame = self._due[0]
            names = self._plan.outputs[frame.scope]
            if self._running and (frame.parent is None or not all(map(frame.holder_of, names))):
                break
            self._due.popleft()
            is_news = frame.parent is None or any(frame.values.get(name) for name in names)
            tensors = self._read(frame, zip(names, names))  # noqa: B905
            if is_news:
                responses.append(tensors)
            frame.running -= 1
            self._close_if_done(frame)
        return responses

    def _open(self, parent: Frame | None, scope: Scope) -> Frame:
        frame = Frame(parent, scope, self._plan)
        if parent is not None:
            parent.children[frame] = None
        if scope in self._plan.outputs:
            self._due.append(frame)
            frame.running += 1  # its response counts as work
        return frame

    def _advance(self, frame: Frame) -> list[Work]:
        work: list[Work] = []
        waiting, values, parent = [], frame.values, frame.parent
        for step in frame.waiting:  # in the graph's order, so one pass sees what a skip resolves
            for tensor in step.inputs.values():
                if tensor not in values and not (parent and parent.holder_of(tensor)):
                    waiting.append(step)
                    break
            else:
                if parent is None or any(map(values.get, step.inputs.values())):
                    work.append((frame, step, self._read(frame, step.inputs.items())))
                elif not step.streams:  # this response of the stream had nothing for it
                    values.update(dict.fromkeys(step.outputs.values()))
        frame.waiting = waiting
        frame.running += len(work)
        self._running += len(work)
        for child in list(frame.children) if frame.children else ():
            work += self._advance(child)
        if parent is not None:
            self._close_if_done(frame)
        return work

    def _read(self, frame: Frame, names: Iterable[tuple[str, str]]) -> list[Tensor]:
        """Takes tensors for a reader. `names` pairs the reader's name with the ensemble's."""
        tensors = []
        for name, tensor in names:
            holder = frame if tensor in frame.values else frame.holder_of(tensor)
            if holder is None or (value := holder.values[tensor]) is None:
                continue
            _, datatype, shape, data = value
            holder.readers[tensor] = readers = holder.readers[tensor] - 1
            if not readers:
                holder.values[tensor] = None
            elif type(data) is not bytes:
                data = self._copy(data)
            tensors.append((name, datatype, shape, data))
        return tensors

    def _close_if_done(self, frame: Frame) -> None:
        parent = frame.parent
        if parent is None or frame not in parent.children:
            return
        if not (frame.running or frame.waiting or frame.children):
            del parent.children[frame]
            self.buffered[frame.scope[-1]] -= frame.size
            self._close_if_done(parent)
