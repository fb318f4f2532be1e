"""Finds every step of an ensemble that does not load or does not fit.

A `Graph` stops at its first fault, so one is made here for each part of the ensemble in turn.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from stubd.base.errors import ServingError
from stubd.base.schemas import ModelConfig
from stubd.checking.findings import ConfigFile, Finding
from stubd.ensembles.checks import fit_faults
from stubd.ensembles.graph import Graph, Step, written_steps
from stubd.inference.signature import Signature
from stubd.repository.entry import Entry
from stubd.repository.repository import Repository

_Checks = Iterator[Callable[[], object]]


def step_findings(file: ConfigFile, entry: Entry, repository: Repository) -> Iterator[Finding]:
    """The faults of an ensemble whose own config passed, but whose steps failed its load."""
    assert file.config is not None
    steps = written_steps(file.config)
    broken = {each.name for each in repository.entries if each.error}
    loaded = {}
    for step in steps:
        try:
            loaded[step] = _signature_of(step, entry.namespace, repository)
        except ServingError as error:
            if step.model in broken:
                message = f"step {step.index} needs '{step.model}', which does not load"
                yield file.at(step.field, message)
            else:
                yield file.at(step.field, f"in ensemble '{entry.name}', {step}: {error.message}")
    for fault in fit_faults(Signature(file.config), loaded):
        yield file.at(fault.where, f"in ensemble '{entry.name}', {fault.message}")
    for check in _graph_checks(file.config, steps):
        try:
            check()
        except ServingError as error:
            yield file.at(error.field, f"in ensemble '{entry.name}', {error.message}")


def _signature_of(step: Step, namespace: str, repository: Repository) -> Signature:
    try:
        return repository.find(step.model, step.version, namespace).signature
    except ServingError:
        if step.version != "0":
            raise
    return repository.find(step.model, "", namespace).signature  # 0 is also "the latest"


def _graph_checks(config: ModelConfig, steps: list[Step]) -> _Checks:
    given = {each.name for each in config.input}
    written = {tensor for step in steps for tensor in step.outputs.values()}
    read = {tensor for step in steps for tensor in step.inputs.values()}
    for step in steps:
        yield partial(Graph, [replace(step, inputs={})], given)
        for name, tensor in step.inputs.items():
            yield partial(
                Graph, [replace(step, inputs={name: tensor}, outputs={})], given | written
            )
    yield partial(Graph, steps, given | (read - written))  # for a cycle
    for output in config.output:
        yield partial(Graph([], given | written).plan, [output.name], everything=False)
