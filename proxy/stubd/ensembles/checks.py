"""Whether an ensemble's steps fit the models that they name, and each other.

The checks yield every fault. A load raises the first, and `stubd check` reports them all.
"""

from __future__ import annotations

from collections.abc import Mapping

from stubd.base.errors import FieldPath
from stubd.config.faults import Fault, Faults
from stubd.ensembles.graph import Step
from stubd.inference.signature import Signature, TensorSpec, shape_text

# One end of a tensor: its description, its spec, whether it has a batch dimension, and its step.
_End = tuple[str, TensorSpec, bool, FieldPath]


def fit_faults(ensemble: Signature, steps: Mapping[Step, Signature]) -> Faults:
    batched = ensemble.max_rows > 0
    writers: list[tuple[str, _End]] = [
        (name, ("the ensemble's input", spec, batched, ()))
        for name, spec in ensemble.inputs.items()
    ]
    readers: list[tuple[str, _End]] = [
        (name, ("the ensemble's output", spec, batched, ()))
        for name, spec in ensemble.outputs.items()
    ]
    for step, model in steps.items():
        if model.is_open:
            continue
        if 0 < model.max_rows < ensemble.max_rows and not model.interface:  # that splits rows
            yield Fault(
                step.field,
                f"it allows maximum batch size {ensemble.max_rows}, but {step} allows only "
                f"{model.max_rows}",
            )
        for role, tensors, specs, ends in (
            ("input", step.inputs, model.inputs, readers),
            ("output", step.outputs, model.outputs, writers),
        ):
            for name, tensor in tensors.items():
                if name in specs:
                    end = f"{role} '{name}' of {step}", specs[name], model.max_rows > 0, step.field
                    ends.append((tensor, end))
                else:
                    known = f"the model's {role}s are {list(specs)}"
                    yield Fault(step.field, f"the {role}_map of {step} names '{name}', but {known}")
        is_misnamed = step.inputs.keys() - model.inputs.keys()  # which is one fault, not two
        for name, spec in model.inputs.items():
            if not spec.optional and name not in step.inputs and not is_misnamed:
                yield Fault(step.field, f"the input_map of {step} lacks the model's input '{name}'")
    writer_of = dict(writers)
    for tensor, reader in readers:
        if tensor in writer_of:
            yield from _misfits(tensor, writer_of[tensor], reader)


def _misfits(tensor: str, writer: _End, reader: _End) -> Faults:
    source, made, made_batched, writing_step = writer
    target, wanted, wanted_batched, reading_step = reader
    pairs = (made.shape, wanted.shape), (made.shape[made_batched:], wanted.shape[wanted_batched:])
    if made.is_loose or wanted.is_loose:
        return
    if made.datatype != wanted.datatype:
        yield Fault(
            reading_step or writing_step,
            f"tensor '{tensor}' has inconsistent data type: {made.datatype} as {source}, but "
            f"{wanted.datatype} as {target}",
        )
    elif not any(_compatible(*pair) for pair in pairs):
        yield Fault(
            reading_step or writing_step,
            f"tensor '{tensor}' has inconsistent shape: {shape_text(made.shape)} as {source}, but "
            f"{shape_text(wanted.shape)} as {target}",
        )


def _compatible(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    return len(one) == len(other) and all(
        -1 in sizes or sizes[0] == sizes[1] for sizes in zip(one, other, strict=True)
    )
