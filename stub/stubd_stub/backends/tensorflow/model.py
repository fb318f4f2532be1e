"""Runs one signature of a SavedModel."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from stubd_stub.api.errors import TritonModelException
from stubd_stub.api.logger import Logger
from stubd_stub.api.model_config import ModelConfig
from stubd_stub.backends.base import BFLOAT16, Arrays, FrameworkModel
from stubd_stub.backends.options import BackendOptions, model_file
from stubd_stub.backends.signature import Port, Ports, complete


class TritonPythonModel(FrameworkModel):
    @staticmethod
    def auto_complete_config(config: ModelConfig) -> ModelConfig:
        complete(config.as_dict(), _ports(BackendOptions(config.as_dict())))
        return config

    def load(self, options: BackendOptions, kind: str, device_id: int) -> Ports:
        ports = _ports(options)
        threading = tf.config.threading
        threading.set_intra_op_parallelism_threads(options.thread_count("TF_NUM_INTRA_THREADS"))
        threading.set_inter_op_parallelism_threads(options.thread_count("TF_NUM_INTER_THREADS"))
        devices = [] if kind == "CPU" else tf.config.list_physical_devices("GPU")
        if kind == "GPU" and not (devices := devices[device_id : device_id + 1]):
            Logger.log_warn(f"running on the CPU, since TensorFlow does not see GPU {device_id}")
        tf.config.set_visible_devices(devices, "GPU")
        for device in devices:  # or the first instance would take all of its memory
            tf.config.experimental.set_memory_growth(device, True)
        # It owns the variables, which a signature refers to only weakly.
        self._model = tf.saved_model.load(str(model_file(options.config)), _tags(options))
        self._function = self._model.signatures[_signature_name(options)]
        return ports

    def run(self, inputs: Arrays, outputs: list[str]) -> Arrays:
        bfloat16 = tf.bfloat16.as_numpy_dtype
        arguments = {
            name: tf.convert_to_tensor(
                array.view(bfloat16) if array.dtype == BFLOAT16 else array,
                tf.string if array.dtype.hasobject else None,
            )
            for name, array in inputs.items()
        }
        results = self._function(**arguments)
        return {name: _array(results[name]) for name in outputs or results}

    def explain(self, error: Exception) -> str:
        """Leaves out the stack at which the graph was defined."""
        lines = (line.strip() for line in str(error).splitlines())
        return " ".join(line for line in lines if line and not line.startswith('File "'))


def _array(tensor: Any) -> Any:
    return np.asarray(tensor.numpy(), object if tensor.dtype == tf.string else None)


def _tags(options: BackendOptions) -> list[str]:
    return options.text("TF_GRAPH_TAG", "serve").split(",")


def _signature_name(options: BackendOptions) -> str:
    return options.text("TF_SIGNATURE_DEF", "serving_default")


def _ports(options: BackendOptions) -> Ports:
    """Reads the signature from the file, as loading would fix TensorFlow's threads and devices."""
    description = model_file(options.config) / "saved_model.pb"
    if not description.is_file():
        raise TritonModelException(
            f"{description.parent} is not a SavedModel, which is a folder with a saved_model.pb. "
            "Write one with tf.saved_model.save() or Keras's model.export()."
        )
    graphs = {
        ",".join(sorted(graph.meta_info_def.tags)): graph
        for graph in SavedModel.FromString(description.read_bytes()).meta_graphs
    }
    graph = _choose(graphs, ",".join(sorted(_tags(options))), "TF_GRAPH_TAG")
    signatures = {name: each for name, each in graph.signature_def.items() if name[:2] != "__"}
    signature = _choose(signatures, _signature_name(options), "TF_SIGNATURE_DEF")
    return Ports(
        {name: _port(signature.inputs[name]) for name in sorted(signature.inputs)},
        {name: _port(signature.outputs[name]) for name in sorted(signature.outputs)},
    )


def _choose(choices: dict[str, Any], name: str, parameter: str) -> Any:
    if name not in choices:
        raise TritonModelException(
            f"the SavedModel has no '{name}'. Set the parameter {parameter} to one of "
            f"{sorted(choices)}."
        )
    return choices[name]


def _port(tensor: Any) -> Port:
    if not tensor.name:
        return Port("sparse or ragged tensor", None)
    shape = tensor.tensor_shape
    sizes = None if shape.unknown_rank else [each.size for each in shape.dim]
    return Port(tf.as_dtype(tensor.dtype).base_dtype.name, sizes)
