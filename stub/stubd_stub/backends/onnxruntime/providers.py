"""ONNX Runtime's execution providers, from the accelerators in a config.

A load request can bring a config. So only the options listed here are passed on, and none of them
names a path or an address, such as `trt_engine_cache_path` or `user_compute_stream`.
"""

from __future__ import annotations

import onnxruntime

from stubd_stub.api.errors import TritonModelException
from stubd_stub.api.logger import Logger
from stubd_stub.backends.options import BackendOptions, as_switch

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
_OPENVINO = "OpenVINOExecutionProvider"
_TENSORRT = "TensorrtExecutionProvider"

_TENSORRT_SWITCHES = [
    "trt_build_heuristics_enable",
    "trt_context_memory_sharing_enable",
    "trt_cuda_graph_enable",
    "trt_detailed_build_log",
    "trt_dla_enable",
    "trt_force_sequential_engine_build",
    "trt_layer_norm_fp32_fallback",
    "trt_sparsity_enable",
]
_TENSORRT_VALUES = [
    "trt_auxiliary_streams",
    "trt_builder_optimization_level",
    "trt_dla_core",
    "trt_max_partition_iterations",
    "trt_min_subgraph_size",
    "trt_profile_max_shapes",
    "trt_profile_min_shapes",
    "trt_profile_opt_shapes",
    "trt_tactic_sources",
]
_CUDA_VALUES = [
    "arena_extend_strategy",
    "cudnn_conv1d_pad_to_nc1d",
    "cudnn_conv_algo_search",
    "cudnn_conv_use_max_workspace",
    "do_copy_in_default_stream",
    "enable_skip_layer_norm_strict_mode",
    "gpu_mem_limit",
    "prefer_nhwc",
    "use_ep_level_unified_stream",
    "use_tf32",
]
# Model parameters that are CUDA's options too, with the words for those that are given as numbers.
_CUDA_PARAMETERS: dict[str, dict[str, str]] = {
    "arena_extend_strategy": {"0": "kNextPowerOfTwo", "1": "kSameAsRequested"},
    "cudnn_conv_algo_search": {"0": "EXHAUSTIVE", "1": "HEURISTIC", "2": "DEFAULT"},
    "do_copy_in_default_stream": {},
    "gpu_mem_limit": {},
}

Settings = dict[str, object]


def providers(options: BackendOptions, gpu: int | None) -> dict[str, Settings]:
    """Lists providers, best first. The options of a provider that is missing are left unread."""
    installed = onnxruntime.get_available_providers()
    chosen: dict[str, Settings] = {}
    if gpu is not None:
        if _TENSORRT in installed and (tensorrt := _tensorrt(options)):
            chosen[_TENSORRT] = tensorrt | {"device_id": gpu}
        if CUDA in installed:
            chosen[CUDA] = _cuda(options) | {"device_id": gpu}
        else:
            Logger.log_warn(f"running without {CUDA}, which needs the package onnxruntime-gpu")
    if _OPENVINO in installed and options.accelerator("cpu", "openvino", []) is not None:
        chosen[_OPENVINO] = {"device_type": "CPU"}
    return chosen | {CPU: {}}


def _tensorrt(options: BackendOptions) -> Settings | None:
    keys = ["precision_mode", "max_workspace_size_bytes", *_TENSORRT_SWITCHES, *_TENSORRT_VALUES]
    given = options.accelerator("gpu", "tensorrt", keys)
    if given is None:
        return None
    settings: Settings = {"trt_max_workspace_size": given.pop("max_workspace_size_bytes", 1 << 30)}
    precision = given.pop("precision_mode", "FP32").upper()
    if precision not in ("FP32", "FP16", "BF16", "INT8"):
        raise TritonModelException(
            f"precision_mode must be FP32, FP16, BF16 or INT8, not '{precision}'"
        )
    if precision != "FP32":
        settings[f"trt_{precision.lower()}_enable"] = True
    for key, value in given.items():
        settings[key] = as_switch(key, value) if key in _TENSORRT_SWITCHES else value
    return settings


def _cuda(options: BackendOptions) -> Settings:
    settings: Settings = {**(options.accelerator("gpu", "cuda", _CUDA_VALUES) or {})}
    for name, words in _CUDA_PARAMETERS.items():
        if value := options.text(name):
            settings[name] = words.get(value, value)
    return settings
