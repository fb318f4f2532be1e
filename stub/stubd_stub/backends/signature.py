"""Completing a config from the inputs and outputs that a model's file declares, and checking it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from stubd_stub.api.errors import TritonModelException
from stubd_stub.api.logger import Logger
from stubd_stub.backends.options import Config, backend_config

_TRITONS_DEFAULT_BATCH = 4
_BY_NUMPY_NAME = {
    "float16": "FP16",
    "float32": "FP32",
    "float64": "FP64",
    "bfloat16": "BF16",
    **{name: name.upper() for name in ("bool", "string")},
    **{f"{u}int{bits}": f"{u}int{bits}".upper() for u in ("", "u") for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True)
class Port:
    """An input or output, as the file has it."""

    element: str  # as NumPy calls it, such as "float32"; "string" for BYTES
    shape: list[int] | None  # -1 for any size; None for any rank

    @property
    def data_type(self) -> str | None:
        name = _BY_NUMPY_NAME.get(self.element)
        return name and f"TYPE_{name}"


class Ports(NamedTuple):
    input: dict[str, Port]
    output: dict[str, Port]


def supplied_by_server(config: Config) -> set[str]:
    """The inputs that no client sends."""
    sequences = config.get("sequence_batching", {})
    return {
        *(name for each in config["batch_input"] for name in each["target_name"]),
        *(each["name"] for each in sequences.get("control_input", [])),
        *(each["input_name"] for each in sequences.get("state", [])),
    }


def state_outputs(config: Config) -> list[str]:
    return [each["output_name"] for each in config.get("sequence_batching", {}).get("state", [])]


def complete(config: Config, ports: Ports) -> None:
    """Fills in, in place, all that the config leaves out."""
    if not config["max_batch_size"]:
        config["max_batch_size"] = _default_batch(config, ports)
    if config["max_batch_size"] > 1 and "sequence_batching" not in config:
        config.setdefault("dynamic_batching", {})
    hidden = {"input": supplied_by_server(config), "output": set(state_outputs(config))}
    for side, found in ports._asdict().items():
        if not config[side]:
            for name, port in found.items():
                if side == "output" and port.data_type is None:
                    Logger.log_warn(f"output '{name}' is left out: it is a {port.element}")
                elif name not in hidden[side]:
                    config[side].append({"name": name, "data_type": "TYPE_INVALID", "dims": []})
    for side, tensor, port in _declared(config, ports):
        if tensor["data_type"] == "TYPE_INVALID":
            tensor["data_type"] = port.data_type
        if not tensor["dims"]:
            if port.shape is None:
                raise TritonModelException(
                    f"the model's file does not give the rank of {side} '{tensor['name']}'. "
                    "Write its dims in the config."
                )
            dims = port.shape[1:] if config["max_batch_size"] else port.shape
            tensor["dims"] = dims or [1]
            if not dims and config["max_batch_size"]:
                tensor["reshape"] = {"shape": []}


def check(config: Config, ports: Ports) -> None:
    """Refuses at load a config under which requests could only fail, or would be misread."""
    for side, tensor, port in _declared(config, ports):
        if tensor["data_type"] != port.data_type:
            raise TritonModelException(
                f"unable to load model '{config['name']}', configuration expects datatype "
                f"{tensor['data_type']} for {side} '{tensor['name']}', model provides "
                f"{port.data_type}"
            )
        if port.shape and not tensor.get("allow_ragged_batch"):
            _check_shape(config, tensor, port.shape)
    given = supplied_by_server(config).union(tensor["name"] for tensor in config["input"])
    if config["input"] and (missing := [name for name in ports.input if name not in given]):
        raise TritonModelException(
            f"unable to load model '{config['name']}', its file has the inputs {missing}, which "
            "the configuration lacks"
        )


def _declared(config: Config, ports: Ports) -> Iterator[tuple[str, dict[str, Any], Port]]:
    for side, found in ports._asdict().items():
        for tensor in config[side]:
            name = tensor["name"]
            if name not in found:
                raise TritonModelException(
                    f"unexpected inference {side} '{name}', allowed {side}s are: {', '.join(found)}"
                )
            if found[name].data_type is None:
                raise TritonModelException(
                    f"{side} '{name}' is a {found[name].element}, which no datatype can carry"
                )
            yield side, tensor, found[name]


def _shape_at_model(tensor: dict[str, Any]) -> list[int]:
    return list(tensor["reshape"]["shape"] if "reshape" in tensor else tensor["dims"])


def _check_shape(config: Config, tensor: dict[str, Any], shape: list[int]) -> None:
    subject = f"model '{config['name']}', tensor '{tensor['name']}': the model expects {shape}"
    stated = _shape_at_model(tensor)
    if config["max_batch_size"]:
        if shape[0] != -1 and not shape[0] == config["max_batch_size"] == 1:
            raise TritonModelException(
                f"{subject}, whose first dimension is fixed, so it cannot be batched. "
                "Set max_batch_size to 0."
            )
        stated.insert(0, -1)
    if len(stated) != len(shape) or any(
        -1 not in sizes and sizes[0] != sizes[1] for sizes in zip(stated, shape, strict=True)
    ):
        note = " with the batch dimension" if config["max_batch_size"] else ""
        raise TritonModelException(f"{subject} but the configuration specifies {stated}{note}")


def _default_batch(config: Config, ports: Ports) -> int:
    """Picks a max_batch_size. A free first axis need not be a batch, and joining may mix data.

    So batching needs a sign from the user: the server's setting, or dims that leave that axis out.
    """
    shapes = [port.shape for side in ports for port in side.values() if port.data_type]
    if not all(shape and shape[0] == -1 for shape in shapes):
        return 0
    setting = backend_config().get("default-max-batch-size")
    axis_is_left_out = [
        len(_shape_at_model(tensor)) == len(port.shape or ()) - 1
        for _, tensor, port in _declared(config, ports)
        if tensor["dims"]
    ]
    if not all(axis_is_left_out):
        return 0
    if setting is not None:
        return int(setting)
    return _TRITONS_DEFAULT_BATCH if axis_is_left_out else 0
