"""An ensemble as a model: it runs its steps as requests to other models."""

from __future__ import annotations

import asyncio
import dataclasses
from functools import lru_cache, partial
from pathlib import Path
from typing import Protocol

from stubd.base.errors import ServingError
from stubd.base.schemas import ModelConfig
from stubd.ensembles.checks import fit_faults
from stubd.ensembles.gate import Gate
from stubd.ensembles.graph import Graph, Plan, Step, written_steps
from stubd.ensembles.run import Run
from stubd.inference.gateway import Gateway, ModelInfo
from stubd.inference.model import Model
from stubd.inference.request import Request
from stubd.inference.signature import TensorSpec
from stubd.memory.tensor_memory import TensorMemory
from stubd_shm.codes import Code


class Copy(Protocol):
    """A front end's copy of an ensemble, which has requests of its own."""

    async def drain(self, seconds: float) -> None: ...

    def abort(self, error: ServingError) -> None: ...


class Ensemble(Model):
    takes_device_inputs = True
    uses_devices = False  # a tensor may stay on a GPU between two steps

    def __init__(
        self,
        name: str,
        version: int,
        folder: Path,
        namespace: str,
        config: ModelConfig,
        gateway: Gateway,
        memory: TensorMemory,
        stream_buffer_bytes: int,
    ) -> None:
        super().__init__(name, version, folder, namespace)
        self.gateway = gateway
        self.memory = memory
        self.most_buffered = min(stream_buffer_bytes, gateway.budget.limit // 4)  # of one stream
        self.configure(config)
        self.steps = written_steps(config)
        self.runs: set[Run] = set()
        self.copies: dict[int, Copy] = {}  # by front end
        limit = getattr(config.ensemble_scheduling, "max_inflight_requests", 0)  # a newer field
        self.gates = [Gate(limit) for _ in self.steps] if limit else None  # by step
        self._own_labels = self.labels
        self._revisions: list[int] = []  # of its steps' models
        self.step_inputs: list[dict[str, TensorSpec]] = []  # of those models, by step
        self._mismatch: str | None = None

    def link(self) -> None:
        """Checks the steps against the models that are loaded now. Raises if they do not fit."""
        try:
            self.steps = list(map(self._with_version, written_steps(self.config)))
            models = {step: self._describe(step) for step in self.steps}
            streaming = {step.index for step, model in models.items() if model.decoupled}
            graph = Graph(self.steps, self.signature.inputs, streaming)
            signatures = {step: model.signature for step, model in models.items()}
            for fault in fit_faults(self.signature, signatures):
                raise ServingError(fault.message, field=fault.where)
            on_devices = (step for step, model in models.items() if model.takes_device_inputs)
            for_devices = {tensor for step in on_devices for tensor in step.inputs.values()}

            @lru_cache(256)
            def plan(*outputs: str) -> Plan:
                wanted = [name for name in self.signature.outputs if name in outputs or not outputs]
                everything = len(wanted) == len(self.signature.outputs)
                return graph.plan(wanted, everything=everything, for_devices=for_devices)

            plan()
        except ServingError as error:
            self._mismatch = f"in ensemble '{self.name}', {error.message}"
            self._note_revisions([])  # or the cache would go on answering
            raise ServingError(self._mismatch, field=error.field) from None
        self._plan, self._mismatch, self.uses_devices = plan, None, bool(for_devices)
        self.labels = {
            tensor: model.labels[name]
            for step, model in models.items()
            for name, tensor in step.outputs.items()
            if name in model.labels and tensor in self.signature.outputs
        } | self._own_labels
        self.decoupled = self.config.model_transaction_policy.decoupled = bool(streaming)
        self.step_inputs = [model.signature.inputs for model in models.values()]
        self.may_be_cached = all(model.may_be_cached for model in models.values())
        self._note_revisions([model.revision for model in models.values()])

    def _note_revisions(self, revisions: list[int]) -> None:
        if revisions != self._revisions:  # the model of some step, however deep, was replaced
            self._revisions = revisions
            self.revise()

    def _describe(self, step: Step) -> ModelInfo:
        if (model := self.gateway.describe(step.model, step.version, self.namespace)) is None:
            raise ServingError(f"model '{step.model}' is still loading", Code.UNAVAILABLE)
        return model

    def _with_version(self, step: Step) -> Step:
        """Version 0 is also what a step says by saying nothing: the latest, unless there is a 0."""
        try:
            self._describe(step)
        except ServingError:
            return dataclasses.replace(step, version="") if step.version == "0" else step
        return step

    def _run(self, request: Request) -> None:
        if self._mismatch is not None:
            raise ServingError(self._mismatch, Code.UNAVAILABLE)
        Run(self, request, self._plan(*request.envelope.outputs or ()))

    def problem(self) -> str | None:
        if self._mismatch is not None:
            return self._mismatch
        for step in self.steps:
            if problem := self.gateway.problem(step.model, step.version, self.namespace):
                return f"{step}: {problem}"
        return None

    async def is_ready(self) -> bool:
        if self._mismatch is not None:
            return False
        ask = partial(self.gateway.control, "is_model_ready")
        answers = (ask(step.model, step.version, self.namespace) for step in self.steps)
        return all(await asyncio.gather(*answers))

    async def drain(self, seconds: float) -> None:
        copies = (copy.drain(seconds) for copy in self.copies.values())
        await asyncio.gather(super().drain(seconds), *copies)

    def abort(self, error: ServingError) -> None:
        for copy in self.copies.values():
            copy.abort(error)
        for run in list(self.runs):
            run.request.cancel(error)
