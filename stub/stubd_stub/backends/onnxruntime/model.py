"""Runs model.onnx with ONNX Runtime."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnxruntime

from stubd_stub.api.logger import Logger
from stubd_stub.api.model_config import ModelConfig
from stubd_stub.backends.base import Arrays, FrameworkModel, decoded
from stubd_stub.backends.onnxruntime.providers import CPU, providers
from stubd_stub.backends.options import BackendOptions, Config, model_file
from stubd_stub.backends.signature import Port, Ports, complete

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
        return ports

    def run(self, inputs: Arrays, outputs: list[str]) -> Arrays:
        for name, array in inputs.items():
            if array.dtype.hasobject:  # it would take str() of bytes, quotes and all
                inputs[name] = np.array(decoded(name, array), object).reshape(array.shape)
        outputs = outputs or self._outputs
        results = self._session.run(outputs, inputs, self._run_options)
        return dict(zip(outputs, results, strict=True))


def _path(config: Config) -> str:
    path = model_file(config)
    return str(path / "model.onnx" if path.is_dir() else path)  # a folder, with external weights


def _ports(session: Any, config: Config) -> Ports:
    def port(node: Any) -> Port:
        element = node.type[7:-1] if node.type.startswith("tensor(") else node.type
        shape = [size if isinstance(size, int) else -1 for size in node.shape]
        return Port(_ELEMENTS.get(element, element), shape)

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
