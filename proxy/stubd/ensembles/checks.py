"""Whether an ensemble's steps fit the models that they name, and each other."""

from __future__ import annotations

from collections.abc import Mapping

from stubd.base.errors import FieldPath, ServingError
from stubd.ensembles.graph import Step
from stubd.inference.signature import Signature, TensorSpec, shape_text

# One end of a tensor: its description, its spec, whether it has a batch dimension, and its step.
_End = tuple[str, TensorSpec, bool, FieldPath]


def check_steps(ensemble: Signature, steps: Mapping[Step, Signature]) -> None:
    batched = ensemble.max_rows > 0
    writers: dict[str, _End] = {
        name: ("the ensemble's input", spec, batched, ()) for name, spec in ensemble.inputs.items()
    }
    readers: list[tuple[str, _End]] = [
        (name, ("the ensemble's output", spec, batched, ()))
        for name, spec in ensemble.outputs.items()
    ]
    for step, model in steps.items():
        if model.is_open:
            continue
        if 0 < model.max_rows < ensemble.max_rows:
            raise ServingError(
                f"it allows maximum batch size {ensemble.max_rows}, but {step} allows only "
                f"{model.max_rows}",
                field=step.field,
            )
        for name, tensor in step.inputs.items():
            readers.append((tensor, _end(step, "input", name, model.inputs, model)))
        for name, tensor in step.outputs.items():
            writers[tensor] = _end(step, "output", name, model.outputs, model)
        for name, spec in model.inputs.items():
            if not spec.optional and name not in step.inputs:
                raise ServingError(
                    f"the input_map of {step} lacks the model's input '{name}'", field=step.field
                )
    for tensor, reader in readers:
        if tensor in writers:
            _check_fit(tensor, writers[tensor], reader)


def _end(step: Step, role: str, name: str, specs: dict[str, TensorSpec], model: Signature) -> _End:
    if name not in specs:
        raise ServingError(
            f"the {role}_map of {step} names '{name}', but the model's {role}s are {list(specs)}",
            field=step.field,
        )
    return f"{role} '{name}' of {step}", specs[name], model.max_rows > 0, step.field


def _check_fit(tensor: str, writer: _End, reader: _End) -> None:
    source, made, made_batched, writing_step = writer
    target, wanted, wanted_batched, reading_step = reader
    if made.datatype != wanted.datatype:
        raise ServingError(
            f"tensor '{tensor}' has inconsistent data type: {made.datatype} as {source}, but "
            f"{wanted.datatype} as {target}",
            field=reading_step or writing_step,
        )
    pairs = (made.shape, wanted.shape), (made.shape[made_batched:], wanted.shape[wanted_batched:])
    if not any(_compatible(*pair) for pair in pairs):
        raise ServingError(
            f"tensor '{tensor}' has inconsistent shape: {shape_text(made.shape)} as {source}, but "
            f"{shape_text(wanted.shape)} as {target}",
            field=reading_step or writing_step,
        )


def _compatible(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    return len(one) == len(other) and all(
        -1 in sizes or sizes[0] == sizes[1] for sizes in zip(one, other, strict=True)
    )
