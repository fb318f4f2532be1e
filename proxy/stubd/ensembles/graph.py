"""An ensemble's steps as a graph, and the part of it that a request needs.

A *scope* names the decoupled steps upstream of a tensor, outermost first. A step runs once for each
response of the last step in its scope: once in all, if the scope is empty.
"""

from __future__ import annotations

import graphlib
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from stubd.base.errors import FieldPath, ServingError
from stubd.base.schemas import ModelConfig
from stubd.inference.envelope import PLAIN, Envelope

Scope = tuple[int, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Step:
    index: int
    model: str
    version: str  # empty for the latest
    inputs: dict[str, str]  # the model's input -> the ensemble's tensor
    outputs: dict[str, str]
    scope: Scope = ()
    streams: bool = False
    envelope: Envelope = PLAIN  # in a plan, it asks for the outputs
    device_outputs: tuple[str, ...] = ()  # in a plan, those that a later step takes on a GPU

    @property
    def field(self) -> FieldPath:
        return "ensemble_scheduling", "step", self.index

    def __str__(self) -> str:
        return f"step {self.index} (model '{self.model}')"


@dataclass(frozen=True, slots=True)
class Plan:
    steps: dict[Scope, list[Step]]  # each lists only the outputs that are needed
    outputs: dict[Scope, list[str]]  # what a response holds, for each scope that gives responses
    readers: dict[str, int]  # of each tensor; -1 if they run more often than it is made


def written_steps(config: ModelConfig) -> list[Step]:
    return [
        Step(
            index,
            step.model_name,
            "" if step.model_version < 0 else str(step.model_version),
            dict(sorted(step.input_map.items())),
            dict(sorted(step.output_map.items())),
        )
        for index, step in enumerate(config.ensemble_scheduling.step)
    ]


class Graph:
    def __init__(
        self, steps: Sequence[Step], inputs: Iterable[str], streaming: Collection[int] = ()
    ) -> None:
        """`streaming` has the indexes of the steps whose models are decoupled."""
        self._scopes: dict[str, Scope] = dict.fromkeys(inputs, ())
        self.steps: list[Step] = []  # each after all that it reads from
        for step in _in_order(steps, self._scopes):
            scopes = [self._scopes[tensor] for tensor in step.inputs.values()]
            scope = max(scopes, key=len, default=())
            if not all(_encloses(other, scope) for other in scopes):
                raise ServingError(
                    f"{step} receives inputs originated from different decoupled models",
                    field=step.field,
                )
            streams = step.index in streaming
            made_in = (*scope, step.index) if streams else scope
            self._scopes.update(dict.fromkeys(step.outputs.values(), made_in))
            fields = step.index, step.model, step.version, step.inputs, step.outputs
            self.steps.append(Step(*fields, scope, streams))

    def plan(
        self, outputs: Sequence[str], *, everything: bool, for_devices: Collection[str] = ()
    ) -> Plan:
        """Steps that the outputs do not depend on are left out, unless `everything` is wanted.

        `for_devices` has the tensors that some step takes on a GPU.
        """
        for name in outputs:
            if name not in self._scopes:
                raise ServingError(
                    f"ensemble output '{name}' is not written by any step", field=("output", name)
                )
        needed, steps = set(outputs), list[Step]()
        for step in reversed(self.steps):
            used = {name: tensor for name, tensor in step.outputs.items() if tensor in needed}
            if used or everything:
                needed.update(step.inputs.values())
                fields = step.index, step.model, step.version, step.inputs, used or step.outputs
                envelope = Envelope((*fields[-1],))
                staying = tuple(name for name, tensor in used.items() if tensor in for_devices)
                steps.insert(0, Step(*fields, step.scope, step.streams, envelope, staying))
        scopes = {self._scopes[name] for name in outputs} or {()}
        responses = {
            scope: [name for name in outputs if _encloses(self._scopes[name], scope)]
            for scope in scopes
            if not any(other != scope and _encloses(scope, other) for other in scopes)
        }
        reads = [(tensor, step.scope) for step in steps for tensor in step.inputs.values()]
        reads += [(name, scope) for scope, names in responses.items() for name in names]
        readers = dict(Counter(tensor for tensor, _ in reads))
        readers.update((tensor, -1) for tensor, scope in reads if scope != self._scopes[tensor])
        by_scope: dict[Scope, list[Step]] = {}
        for step in steps:
            by_scope.setdefault(step.scope, []).append(step)
        return Plan(by_scope, responses, readers)


def _encloses(outer: Scope, inner: Scope) -> bool:
    return inner[: len(outer)] == outer


def _in_order(steps: Sequence[Step], inputs: Collection[str]) -> list[Step]:
    writers: dict[str, Step] = {}
    for step in steps:
        for tensor in step.outputs.values():
            if tensor in writers or tensor in inputs:
                other = writers.get(tensor, "the ensemble's input of that name")
                raise ServingError(
                    f"{step} writes tensor '{tensor}', and so does {other}", field=step.field
                )
            writers[tensor] = step
    for step in steps:
        for tensor in step.inputs.values():
            if tensor not in writers and tensor not in inputs:
                raise ServingError(
                    f"{step} reads tensor '{tensor}', which is neither an input of the ensemble "
                    "nor the output of a step",
                    field=step.field,
                )
    sources = {
        step: [writers[name] for name in step.inputs.values() if name in writers] for step in steps
    }
    try:
        return list(graphlib.TopologicalSorter(sources).static_order())
    except graphlib.CycleError as error:
        cycle = error.args[1]
        message = f"the steps form a cycle: {' -> '.join(map(str, cycle))}"
        raise ServingError(message, field=cycle[-1].field) from None
