"""Fills in the defaults of a model config, as Triton does."""

from stubd.base.schemas import Message, ModelConfig, config_pb

_Group = config_pb.ModelInstanceGroup
_SEQUENCE_IDLE_US = 1_000_000

# Backend, platform and file name: any one implies the others. The first row that fits decides.
_FORMATS = (
    ("python", "", "model.py"),
    ("tensorrt", "tensorrt_plan", "model.plan"),
    ("tensorflow", "tensorflow_savedmodel", "model.savedmodel"),
    ("tensorflow", "tensorflow_graphdef", "model.graphdef"),
    ("onnxruntime", "onnxruntime_onnx", "model.onnx"),
    ("openvino", "", "model.xml"),
    ("pytorch", "pytorch_libtorch", "model.pt"),
    ("pytorch", "pytorch_libtorch", "model.pt2"),
)
BACKEND_BY_FILE = {filename: backend for backend, _, filename in _FORMATS}
PLATFORMS = {"ensemble", *(platform for _, platform, _ in _FORMATS if platform)}


def is_ensemble(config: ModelConfig) -> bool:
    return bool(config.HasField("ensemble_scheduling") or config.platform == "ensemble")


def fill_defaults(config: ModelConfig, name: str, gpu_count: int = 0) -> None:
    """Complete `config` in place. Doing so again changes nothing."""
    config.name = config.name or name
    if not config.HasField("version_policy"):
        config.version_policy.latest.num_versions = 1

    if is_ensemble(config):
        config.platform = config.platform or "ensemble"
        return

    _fill_backend(config)
    _fill_batching(config)
    for buffer in ("input_pinned_memory", "output_pinned_memory"):
        if not config.optimization.HasField(buffer):
            getattr(config.optimization, buffer).enable = True
    if not config.instance_group:
        config.instance_group.add(name=config.name)
    for index, group in enumerate(config.instance_group):
        group.name = group.name or f"{config.name}_{index}"
        _fill_group(group, gpu_count)


def _fill_backend(config: ModelConfig) -> None:
    candidates = [
        (backend, platform, filename)
        for backend, platform, filename in _FORMATS
        if config.backend in ("", backend)
        and (config.platform in ("", platform) or config.backend == backend == "python")
    ]
    if candidates:
        named = [row for row in candidates if row[2] == config.default_model_filename]
        config.backend, platform, filename = (named or candidates)[0]
        config.platform = config.platform or platform
        config.default_model_filename = config.default_model_filename or filename


def _fill_batching(config: ModelConfig) -> None:
    sequences = config.sequence_batching
    if config.HasField("sequence_batching") and not sequences.max_sequence_idle_microseconds:
        sequences.max_sequence_idle_microseconds = _SEQUENCE_IDLE_US
    for owner, field in ((config, "dynamic_batching"), (sequences, "oldest")):
        sizes = getattr(owner, field).preferred_batch_size
        if owner.HasField(field) and not sizes and config.max_batch_size > 0:
            sizes.append(config.max_batch_size)


def _fill_group(group: Message, gpu_count: int) -> None:
    group.count = max(group.count, 1)
    if group.kind == _Group.KIND_AUTO:
        group.kind = _Group.KIND_GPU if gpu_count or group.gpus else _Group.KIND_CPU
    if group.kind == _Group.KIND_GPU and not group.gpus:
        group.gpus.extend(range(gpu_count))
