"""Runs model.onnx with ONNX Runtime."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnxruntime

from stubd_shm.datatypes import BY_NUMPY
from stubd_stub.api.logger import Logger
from stubd_stub.api.model_config import ModelConfig
from stubd_stub.api.tensor import DeviceTensor
from stubd_stub.backends.base import Arrays, FrameworkModel, decoded
from stubd_stub.backends.onnxruntime.providers import CPU, CUDA, providers
from stubd_stub.backends.options import BackendOptions, Config, model_file
from stubd_stub.backends.signature import Port, Ports, complete
from stubd_stub.device_memory import DeviceMemory

_Level = onnxruntime.GraphOptimizationLevel
_LEVELS = {-1: _Level.ORT_ENABLE_BASIC, 1: _Level.ORT_ENABLE_EXTENDED, 2: _Level.ORT_DISABLE_ALL}
_ELEMENTS = {"float": "float32", "double": "float64", "bfloat16": "tensor(bfloat16)"}
_SHRINKAGE = "memory.enable_memory_arena_shrinkage"
# A load request can bring a config, so no option that names a path is passed on.
_SESSION_ENTRIES = (
    "session.intra_op.allow_spinning",
    "session.inter_op.allow_spinning",
    "session.use_device_allocator_for_initializers",
)


class TritonPythonModel(FrameworkModel):
    @staticmethod
    def auto_complete_config(config: ModelConfig) -> ModelConfig:
        options = onnxruntime.SessionOptions()  # only to read the signature
        options.graph_optimization_level = _Level.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(_path(config.as_dict()), options, [CPU])
        complete(config.as_dict(), _ports(session, config.as_dict()))
        return config

    def load(self, options: BackendOptions, kind: str, device_id: int) -> Ports:
        config, wanted = options.config, providers(options, device_id if kind == "GPU" else None)
        self._session = onnxruntime.InferenceSession(
            _path(config), _session_options(options), list(wanted.items())
        )
        for name in wanted.keys() - self._session.get_providers():
            Logger.log_warn(f"running without {name} and its options: it failed to start")
        self._run_options = None
        if arenas := options.text(_SHRINKAGE):
            self._run_options = onnxruntime.RunOptions()
            self._run_options.add_run_config_entry(_SHRINKAGE, arenas)
        ports = _ports(self._session, config)
        self._outputs = [name for name, port in ports.output.items() if port.data_type]
        nodes = *self._session.get_inputs(), *self._session.get_outputs()
        # ONNX Runtime binds only tensors of numbers to a device's memory.
        if CUDA in self._session.get_providers() and all(map(_holds_numbers, nodes)):
            self.gpu = device_id
        return ports

    def run(self, inputs: Arrays, outputs: list[str]) -> Arrays:
        outputs = outputs or self._outputs
        if self.gpu is not None:
            return self._run_on(self.gpu, inputs, outputs)
        for name, array in inputs.items():
            if array.dtype.hasobject:  # it would take str() of bytes, quotes and all
                inputs[name] = np.array(decoded(name, array), object).reshape(array.shape)
        results = self._session.run(outputs, inputs, self._run_options)
        return dict(zip(outputs, results, strict=True))

    def _run_on(self, gpu: int, inputs: dict[str, DeviceTensor], outputs: list[str]) -> Arrays:
        binding = self._session.io_binding()
        for name, tensor in inputs.items():
            element, pointer = tensor._datatype.storage.type, tensor.ready_pointer()
            binding.bind_input(name, "cuda", gpu, element, tensor.shape(), pointer)
        for name in outputs:
            binding.bind_output(name, "cuda", gpu)
        self._session.run_with_iobinding(binding, self._run_options)
        results = {}
        for name, value in zip(outputs, binding.get_outputs(), strict=True):
            datatype, shape = BY_NUMPY[np.dtype(_element(value.data_type()))], tuple(value.shape())
            size = math.prod(shape) * datatype.size
            # A value is a reference into its binding, and may be one of the inputs.
            memory = DeviceMemory(gpu, size, (value, binding, inputs), size and value.data_ptr())
            results[name] = DeviceTensor(name, datatype, shape, memory)
        return results


def _element(onnx_type: str) -> str:
    """NumPy's name for the elements of a type such as "tensor(float)", if it has one."""
    element = onnx_type[7:-1] if onnx_type.startswith("tensor(") else onnx_type
    return _ELEMENTS.get(element, element)


def _holds_numbers(node: Any) -> bool:
    return _element(node.type) in {dtype.name for dtype in BY_NUMPY if not dtype.hasobject}


def _path(config: Config) -> str:
    path = model_file(config)
    return str(path / "model.onnx" if path.is_dir() else path)  # a folder, with external weights


def _ports(session: Any, config: Config) -> Ports:
    def port(node: Any) -> Port:
        shape = [size if isinstance(size, int) else -1 for size in node.shape]
        return Port(_element(node.type), shape)

    declared = {tensor["name"] for tensor in config["input"]}
    replaced = [each for each in session.get_overridable_initializers() if each.name in declared]
    return Ports(
        {node.name: port(node) for node in [*session.get_inputs(), *replaced]},
        {node.name: port(node) for node in session.get_outputs()},
    )


def _session_options(options: BackendOptions) -> Any:
    session = onnxruntime.SessionOptions()
    session.intra_op_num_threads = options.thread_count("intra_op_thread_count")
    session.inter_op_num_threads = options.thread_count("inter_op_thread_count")
    if options.switch("execution_mode", False):
        session.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
    session.enable_cpu_mem_arena = options.switch("enable_mem_arena", True)
    session.enable_mem_pattern = options.switch("enable_mem_pattern", True)
    session.graph_optimization_level = _LEVELS.get(options.graph_level(), _Level.ORT_ENABLE_ALL)
    for name in _SESSION_ENTRIES:
        if options.text(name):
            session.add_session_config_entry(name, str(int(options.switch(name, False))))
    return session
