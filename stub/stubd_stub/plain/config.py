"""Completes a plain model's config from its hints. What config.pbtxt says stays as it is."""

from __future__ import annotations

from typing import Any

from stubd_shm.plain import INTERFACE_PARAMETER
from stubd_stub.api.errors import TritonModelException
from stubd_stub.api.model_config import ModelConfig
from stubd_stub.plain.layout import Layout
from stubd_stub.plain.method import Method
from stubd_stub.plain.values import json_of

_DEFAULT_BATCH_SIZE = 32
_OVERLAPPING_CALLS = 256
_OVERLAPPING_BATCHES = 4  # with many more, no request would wait for long enough to be batched


def setting(owner: object, name: str, default: int) -> int:
    """An attribute of `class Model`, or a variable of the module."""
    value = getattr(owner, name, default)
    if type(value) is not int or value < 1:
        raise TritonModelException(f"{name} must be a whole number above 0, not {value!r}")
    return value


def complete(owner: object, methods: list[Method], model_config: ModelConfig) -> ModelConfig:
    config = model_config.as_dict()
    if is_batched := any(method.is_batched for method in methods):
        if not config.get("max_batch_size"):
            config["max_batch_size"] = setting(owner, "max_batch_size", _DEFAULT_BATCH_SIZE)
        if "sequence_batching" not in config:
            model_config.set_dynamic_batching()
    if any(method.streams for method in methods):
        model_config.set_model_transaction_policy({"decoupled": True})
    parameters = config.setdefault("parameters", {})
    if any(method.is_async for method in methods):
        count = _OVERLAPPING_BATCHES if is_batched else _OVERLAPPING_CALLS
        parameters.setdefault("MAX_CONCURRENT_EXECUTES", {"string_value": str(count)})

    inputs: dict[str, Layout] = {}
    outputs: dict[str, Layout] = {}
    for method in methods:
        for name, layout in method.inputs.items():
            is_row = method.name == "embed" and name in method.listed
            inputs.setdefault(name, layout._replace(dims=()) if is_row else layout)
        for name, layout in method.outputs.items():
            if outputs.setdefault(name, layout) != layout:
                raise TritonModelException(
                    f"{method.attribute}() gives the output '{name}', and so does another function "
                    "with another type. Rename that field."
                )
    required = set.intersection(*(method.required for method in methods))
    loose_inputs = _declare(config, "input", inputs)
    for tensor in config["input"]:
        if tensor["name"] in loose_inputs:
            tensor["optional"] = tensor["name"] not in required
    interface = {
        "methods": {method.name: method.describe() for method in methods},
        "loose_inputs": loose_inputs,
        "loose_outputs": [
            name
            for name in _declare(config, "output", outputs)
            if outputs[name].datatype is None or outputs[name].dims is None
        ],
    }
    parameters[INTERFACE_PARAMETER] = {"string_value": json_of(interface).decode()}
    return model_config


def _declare(config: dict[str, Any], side: str, layouts: dict[str, Layout]) -> list[str]:
    """Adds the tensors that the config lacks, and returns their names."""
    tensors = config.setdefault(side, [])
    declared = [tensor["name"] for tensor in tensors]
    for name in declared:
        if name not in layouts:
            raise TritonModelException(
                f"the config declares the {side} '{name}', but the model's hints give the "
                f"{side}s {list(layouts)}"
            )
    added = [name for name in layouts if name not in declared]
    for name in added:
        _, datatype, dims = layouts[name]
        data_type = "TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype or 'FP64'}"
        sizes = [-1] if dims is None else list(dims) or [1]
        tensors.append({"name": name, "data_type": data_type, "dims": sizes})
    return added
