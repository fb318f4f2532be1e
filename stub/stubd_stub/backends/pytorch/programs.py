"""The three forms of a PyTorch model, each made into a function of named arguments."""

from __future__ import annotations

import inspect
import json
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.export.passes import move_to_device_pass
from torch.utils._pytree import tree_unflatten

from stubd_stub.api.control import get_model_dir
from stubd_stub.api.errors import TritonModelException
from stubd_stub.backends.options import BackendOptions, Config, model_file
from stubd_stub.backends.signature import Port

# Not `options`, which can name paths to write to: a load request can bring a config.
_COMPILE_OPTIONS = ("backend", "disable", "dynamic", "fullgraph", "mode")
_MOST_VARIADIC_ARGUMENTS = 64


class Program(NamedTuple):
    call: Callable[[dict[str, Any]], Any]
    arguments: list[str] | None  # None: it takes one dict, with any keys
    device_of: Callable[[str], Any]  # where an argument must be
    inputs: dict[str, Port] | None = None  # only an exported program knows these,
    result: Any = None  # and what it returns, as Ports


def find_program(config: Config) -> Path:
    """Finds the model's file. Under the default name, model.pt may be only weights, or missing."""
    folder = Path(get_model_dir())
    if config["default_model_filename"] == "model.pt" and not _is_script(folder / "model.pt"):
        for name in "model.py", "model.pt2":
            if (folder / name).is_file():
                return folder / name
    return model_file(config)


def load_program(options: BackendOptions, device: str | None) -> Program:
    """Loads the model. With no `device`, each part stays on the device that the model names."""
    path = find_program(options.config)
    if path.suffix == ".py":
        return _from_class(path, options, device)
    if path.suffix == ".pt2":
        return _from_export(path, device)
    if not _is_script(path):
        raise TritonModelException(
            f"{path} is not TorchScript. Save the model with torch.jit.save() or, as model.pt2, "
            "torch.export.save(); or put its class in a model.py beside these weights."
        )
    module = torch.jit.load(path, map_location=device).eval()
    arguments = module.forward.schema.arguments[1:]
    if [each.type.kind() for each in arguments] == ["DictType"]:
        return Program(module, None, lambda _: device or "cpu")
    names = [each.name for each in arguments]
    return Program(lambda given: module(**given), names, lambda _: device or "cpu")


def _is_script(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def _from_export(path: Path, device: str | None) -> Program:
    exported = torch.export.load(path)
    if device:
        exported = move_to_device_pass(exported, device)
    examples = {node.name: node.meta.get("val") for node in exported.graph.nodes}

    def leaves(specs: list[Any], kind: str) -> list[Any]:
        return [spec.arg for spec in specs if spec.kind.name == kind]

    def port(example: Any) -> Port:
        if not isinstance(example, torch.Tensor):
            return Port(type(example).__name__, None)
        shape = [size if isinstance(size, int) else -1 for size in example.shape]
        return Port(str(example.dtype).removeprefix("torch."), shape)

    def call(given: dict[str, Any]) -> Any:
        # Export has fixed the value of each argument that is not a tensor.
        flat = [given[each.name] if each.name in inputs else each.value for each in arguments]
        positional, keywords = tree_unflatten(flat, exported.call_spec.in_spec)
        return module(*positional, **keywords)

    module = exported.module()
    arguments = leaves(exported.graph_signature.input_specs, "USER_INPUT")
    inputs = {
        each.name: port(examples[each.name]) for each in arguments if not hasattr(each, "value")
    }
    results = leaves(exported.graph_signature.output_specs, "USER_OUTPUT")
    ports = [port(examples.get(each.name)) for each in results]
    result = tree_unflatten(ports, exported.call_spec.out_spec)
    devices = {name: device or getattr(examples[name], "device", "cpu") for name in inputs}
    return Program(call, list(inputs), devices.get, inputs, result)


def _from_class(path: Path, options: BackendOptions, device: str | None) -> Program:
    module = _module_class(path, options.text("MODEL_CLASS"))()
    weights = path.with_name("model.pt")
    if weights.exists():
        # This copies each weight to wherever the module has put it.
        module.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))
    module = (module.to(device) if device else module).eval()
    first = device or next((each.device for each in module.parameters()), "cpu")
    parameters = inspect.signature(module.forward).parameters.values()
    if written := options.text("TORCH_COMPILE_OPTIONAL_PARAMETERS"):
        module = torch.compile(module, **_compile_options(written))
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        names = [f"argument {index}" for index in range(_MOST_VARIADIC_ARGUMENTS)]
        return Program(
            lambda given: module(*(given[name] for name in names[: len(given)])),
            names,
            lambda _: first,
        )
    names = [each.name for each in parameters if each.kind is not each.VAR_KEYWORD]
    return Program(lambda given: module(**given), names, lambda _: first)


def _module_class(path: Path, chosen: str) -> Any:
    code = sys.modules["torch_model"] = ModuleType("torch_model")
    code.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(code))
    classes = {
        name: value
        for name, value in vars(code).items()
        if isinstance(value, type) and issubclass(value, torch.nn.Module)
        if (name == chosen if chosen else value.__module__ == code.__name__)
    }
    if len(classes) != 1:
        raise TritonModelException(
            f"{path.name} must define one subclass of torch.nn.Module"
            + (f" named {chosen}" if chosen else f", but has {list(classes)}")
            + ". The parameter MODEL_CLASS says which to serve."
        )
    return next(iter(classes.values()))


def _compile_options(written: str) -> dict[str, Any]:
    try:
        options = json.loads(written)
    except ValueError:
        options = None
    if not isinstance(options, dict) or options.keys() - _COMPILE_OPTIONS:
        raise TritonModelException(
            "TORCH_COMPILE_OPTIONAL_PARAMETERS must be a JSON object with any of the keys "
            f"{', '.join(_COMPILE_OPTIONS)}, not {written}"
        )
    return options
