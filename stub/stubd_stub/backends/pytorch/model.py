"""Runs model.pt, model.pt2 or the torch.nn.Module in model.py."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from stubd_stub.api.errors import TritonModelException
from stubd_stub.api.graphs import cuda_graphs
from stubd_stub.api.logger import Logger
from stubd_stub.api.model_config import ModelConfig
from stubd_stub.api.tensor import Array, DeviceTensor, Tensor
from stubd_stub.backends.base import BFLOAT16, Arrays, FrameworkModel, decoded
from stubd_stub.backends.options import BackendOptions, Config
from stubd_stub.backends.pytorch.naming import arguments_by_input, is_text, results_by_output
from stubd_stub.backends.pytorch.programs import Program, find_program, load_program
from stubd_stub.backends.signature import Port, Ports, complete, state_outputs, supplied_by_server
from stubd_stub.threads import thread_budget


class TritonPythonModel(FrameworkModel):
    @staticmethod
    def auto_complete_config(config: ModelConfig) -> ModelConfig:
        draft = config.as_dict()
        if find_program(draft).suffix == ".pt2":
            complete(draft, _ports(load_program(BackendOptions(draft), None), draft))
        return config

    def load(self, options: BackendOptions, kind: str, device_id: int) -> Ports | None:
        config = options.config
        if threads := options.thread_count("INTRA_OP_THREAD_COUNT", "NUM_THREADS"):
            torch.set_num_threads(threads)
        torch.set_num_interop_threads(
            options.thread_count("INTER_OP_THREAD_COUNT", "NUM_INTEROP_THREADS")
            or thread_budget.count
        )
        torch.backends.cudnn.enabled = not options.switch("DISABLE_CUDNN", False)
        self._is_optimized = not options.switch("DISABLE_OPTIMIZED_EXECUTION", False)
        is_inference = options.switch("INFERENCE_MODE", True)
        self._mode = torch.inference_mode if is_inference else torch.no_grad
        if kind == "GPU" and not torch.cuda.is_available():
            Logger.log_warn("running on the CPU, since this PyTorch cannot use CUDA")
            kind = "CPU"
        device = {"CPU": "cpu", "GPU": f"cuda:{device_id}", "MODEL": None}[kind]
        self._program = program = load_program(options, device)
        self._call = program.call
        if kind == "GPU":
            self.gpu = device_id
            if _suits_graphs(config) and (sizes := options.graph_batch_sizes()) is not None:
                self._call = cuda_graphs(program.call, config["max_batch_size"], batch_sizes=sizes)
        self._outputs = _output_names(config)
        self._arguments = _arguments(program, config) if config["input"] else None
        return None if program.inputs is None else _ports(program, config)

    def run(self, inputs: Arrays, outputs: list[str]) -> Arrays:
        arguments = self._arguments
        if arguments is None:
            known = self._program.arguments or list(inputs)
            arguments = arguments_by_input(list(inputs), known, is_ordered=False)
        given = {
            arguments[name]: _argument(name, array, self._program.device_of(arguments[name]))
            for name, array in sorted(inputs.items())  # one order, and so one CUDA graph
        }
        with self._mode(), torch.jit.optimized_execution(self._is_optimized):
            results = results_by_output(self._call(given), self._outputs)
        convert = _array if self.gpu is None else _where_it_is
        return {
            each: convert(each, results[each]) for each in outputs or results if each in results
        }

    def explain(self, error: Exception) -> str:
        """Keeps the last line, since TorchScript puts a traceback before the cause."""
        return str(error).strip().rpartition("\n")[2] or type(error).__name__


def _suits_graphs(config: Config) -> bool:
    """A capture runs the model several times, and padding needs one first axis for all inputs."""
    is_ragged = config["batch_input"] or any(each["allow_ragged_batch"] for each in config["input"])
    return "sequence_batching" not in config and not is_ragged


def _argument(name: str, array: Array | DeviceTensor, device: Any) -> Any:
    if isinstance(array, DeviceTensor):
        return torch.from_dlpack(array.to_dlpack())
    if array.dtype.hasobject:
        return decoded(name, array)
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


def _where_it_is(name: str, value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.is_cuda:
        return Tensor.from_dlpack(name, value.detach().contiguous())
    return _array(name, value)


def _array(name: str, value: Any) -> Any:
    if is_text(value):
        return np.array(value, object)
    if not isinstance(value, torch.Tensor):
        raise TritonModelException(
            f"output '{name}' must be a tensor or a list of strings, not {type(value).__name__}"
        )
    if value.dtype == torch.bfloat16:
        return value.view(torch.int16).numpy(force=True).view(BFLOAT16)
    return value.numpy(force=True)


def _output_names(config: Config) -> list[str]:
    names = [each["name"] for each in config["output"]]
    return list(dict.fromkeys(names + state_outputs(config))) if names else []


def _arguments(program: Program, config: Config) -> dict[str, str]:
    """The argument that each input of the config becomes."""
    extra = sorted(supplied_by_server(config))
    names = [each["name"] for each in config["input"]] + extra
    return arguments_by_input(names, program.arguments or names, is_ordered=not extra)


def _ports(program: Program, config: Config) -> Ports:
    """Returns an exported program's inputs and outputs, under the config's names."""
    assert program.inputs is not None
    arguments = _arguments(program, config) if config["input"] else {}
    names = {argument: name for name, argument in arguments.items()}
    results = results_by_output(program.result, _output_names(config))
    nested = Port("nested structure", None)
    return Ports(
        {names.get(argument, argument): port for argument, port in program.inputs.items()},
        {name: each if isinstance(each, Port) else nested for name, each in results.items()},
    )
