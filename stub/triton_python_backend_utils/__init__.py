"""The API that a model.py sees, usually imported as `pb_utils`.

It is Triton's, plus `empty`, `stack`, `split`, `stream` and `cuda_graphs`. It imports anywhere, so
a model's `execute` can be unit-tested with no server.
"""

import json
import struct
import sys

import numpy as np

from stubd_stub.api.batching import empty, split, stack
from stubd_stub.api.control import get_model_dir, is_model_ready, load_model, unload_model
from stubd_stub.api.errors import TritonError, TritonModelException
from stubd_stub.api.graphs import cuda_graphs
from stubd_stub.api.helpers import (
    TRITON_STRING_TO_NUMPY,
    deserialize_bytes_tensor,
    get_input_config_by_name,
    get_output_config_by_name,
    numpy_to_triton_type,
    serialize_byte_tensor,
    triton_string_to_numpy,
    triton_to_numpy_type,
    using_decoupled_model_transaction_policy,
)
from stubd_stub.api.iterator import ResponseIterator
from stubd_stub.api.logger import Logger
from stubd_stub.api.metrics import Metric, MetricFamily, MetricKind
from stubd_stub.api.model_config import ModelConfig
from stubd_stub.api.placement import MemoryType, PreferredMemory
from stubd_stub.api.request import (
    TRITONSERVER_REQUEST_FLAG_SEQUENCE_END,
    TRITONSERVER_REQUEST_FLAG_SEQUENCE_START,
    TRITONSERVER_REQUEST_RELEASE_ALL,
    TRITONSERVER_REQUEST_RELEASE_RESCHEDULE,
    InferenceRequest,
    InferenceTrace,
    get_input_tensor_by_name,
)
from stubd_stub.api.response import InferenceResponse, get_output_tensor_by_name
from stubd_stub.api.sender import TRITONSERVER_RESPONSE_COMPLETE_FINAL, InferenceResponseSender
from stubd_stub.api.streaming import stream
from stubd_stub.api.tensor import Tensor

TRITONSERVER_MEMORY_CPU = MemoryType.TRITONSERVER_MEMORY_CPU
TRITONSERVER_MEMORY_GPU = MemoryType.TRITONSERVER_MEMORY_GPU

__all__ = [
    "TRITONSERVER_MEMORY_CPU",
    "TRITONSERVER_MEMORY_GPU",
    "TRITONSERVER_REQUEST_FLAG_SEQUENCE_END",
    "TRITONSERVER_REQUEST_FLAG_SEQUENCE_START",
    "TRITONSERVER_REQUEST_RELEASE_ALL",
    "TRITONSERVER_REQUEST_RELEASE_RESCHEDULE",
    "TRITONSERVER_RESPONSE_COMPLETE_FINAL",
    "TRITON_STRING_TO_NUMPY",
    "InferenceRequest",
    "InferenceResponse",
    "InferenceResponseSender",
    "InferenceTrace",
    "Logger",
    "MemoryType",
    "Metric",
    "MetricFamily",
    "MetricKind",
    "ModelConfig",
    "PreferredMemory",
    "ResponseIterator",
    "Tensor",
    "TritonError",
    "TritonModelException",
    "cuda_graphs",
    "deserialize_bytes_tensor",
    "empty",
    "get_input_config_by_name",
    "get_input_tensor_by_name",
    "get_model_dir",
    "get_output_config_by_name",
    "get_output_tensor_by_name",
    "is_model_ready",
    "json",
    "load_model",
    "np",
    "numpy_to_triton_type",
    "serialize_byte_tensor",
    "split",
    "stack",
    "stream",
    "struct",
    "triton_string_to_numpy",
    "triton_to_numpy_type",
    "unload_model",
    "using_decoupled_model_transaction_policy",
]

if "c_python_backend_utils" in sys.builtin_module_names:  # only Triton's own stub has it built in
    from triton_python_backend_utils._handover import hand_over_to_triton

    hand_over_to_triton()
