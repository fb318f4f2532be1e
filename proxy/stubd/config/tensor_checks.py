"""Checks of the tensors that a config declares, and of the files that go with them."""

import math
import os
from collections.abc import Iterable
from pathlib import Path

from stubd.base.errors import FieldPath
from stubd.base.schemas import Message, ModelConfig, config_pb
from stubd.config.faults import Fault, Faults
from stubd.config.reading import suggestion
from stubd_shm import datatypes

_DIMENSION_RULE = "must be integer >= 1, or -1 to indicate a variable-size dimension"
_TENSORRT_ONLY = {
    "is_shape_tensor": "shape tensors are",
    "is_non_linear_format_io": "Non-linear IO format is",
}


def tensor_faults(config: ModelConfig, folder: Path) -> Faults:
    for role in ("input", "output"):
        for index, tensor in enumerate(getattr(config, role)):
            subject = f"model {role} '{tensor.name}'" if tensor.name else f"model {role}"
            for field, complaint in _complaints(tensor, config):
                yield Fault((role, index, field), f"{subject} {complaint} for {config.name}")
            for field, feature in _TENSORRT_ONLY.items():
                if getattr(tensor, field) and config.platform != "tensorrt_plan":
                    yield Fault(
                        (role, index, field),
                        f"{feature} only supported for TensorRT platform. "
                        f"Remove '{field}' from {subject}.",
                    )
    for index, tensor in enumerate(config.input):
        if tensor.format != tensor.FORMAT_NONE and len(tensor.dims) != 3:
            yield Fault(
                ("input", index, "format"),
                f"model input NHWC/NCHW require 3 dims, but '{tensor.name}' has {len(tensor.dims)}",
            )
    for index, tensor in enumerate(config.output):
        if tensor.label_filename:
            yield from file_faults(
                ("output", index, "label_filename"), folder, "", tensor.label_filename
            )
    yield from _batch_input_faults(config)
    yield from _warmup_faults(config, folder)


def leaves_folder(subfolder: str, filename: str) -> bool:
    """Whether a file, named from a subfolder of a model's folder, lies outside the latter.

    Links are not followed: ConfigMap volumes and model caches are made of them.
    """
    path = os.path.normpath(os.path.join(subfolder, filename))
    return os.path.isabs(path) or path.split(os.sep)[0] == os.pardir


def file_faults(
    where: FieldPath, folder: Path, subfolder: str, filename: str, least_size: int = 0
) -> Faults:
    path = folder / subfolder / filename
    if leaves_folder(subfolder, filename):
        yield Fault(where, f"the file '{filename}' must be inside the model's folder")
    elif not os.path.isfile(path):
        yield Fault(where, f"the file '{filename}' does not exist. Create {path}.")
    elif (size := path.stat().st_size) < least_size:
        yield Fault(
            where,
            f"{where[0]} expects {least_size} bytes, but the data provided from {filename} "
            f"only has {size} bytes",
        )


def byte_size(tensor: Message) -> int:
    """Return the size of a tensor of fixed shape, or 0 if its elements have no known size."""
    datatype = datatypes.BY_NUMBER.get(tensor.data_type)
    return datatype.size * int(math.prod(tensor.dims)) if datatype else 0


def _complaints(tensor: Message, config: ModelConfig) -> Iterable[tuple[str, str]]:
    if not tensor.name:
        yield "name", "must specify 'name'"
    if tensor.data_type not in datatypes.BY_NUMBER:
        yield "data_type", "must specify 'data_type'"
    if not tensor.dims:
        yield "dims", "must specify 'dims'"
    if not _are_dimensions(tensor.dims):
        yield "dims", f"dimension {_DIMENSION_RULE}"
    if tensor.HasField("reshape"):
        shape = tensor.reshape.shape
        if not shape and config.max_batch_size == 0:
            yield (
                "reshape",
                "cannot have empty reshape for non-batching model as scalar tensors are not "
                "supported",
            )
        if not _are_dimensions(shape):
            yield "reshape", f"reshape dimensions {_DIMENSION_RULE}"
        before, after = _fixed_runs(tensor.dims), _fixed_runs(shape)
        if len(before) != len(after) and -1 in tensor.dims and -1 in shape:
            yield "reshape", "has different number of variable-size dimensions for dims and reshape"
        if before != after:
            yield "reshape", "has different size for dims and reshape"


def _are_dimensions(dims: Iterable[int]) -> bool:
    return all(dim >= 1 or dim == -1 for dim in dims)


def _fixed_runs(dims: Iterable[int]) -> list[int]:
    """Return the element counts between variable dimensions: [2, 3, -1, 4] gives [6, 4]."""
    runs = [1]
    for dim in dims:
        if dim == -1:
            runs.append(1)
        else:
            runs[-1] *= dim
    return runs


def _batch_input_faults(config: ModelConfig) -> Faults:
    inputs = [tensor.name for tensor in config.input]
    for index, batch_input in enumerate(config.batch_input):
        where, sources = ("batch_input", index), batch_input.source_input
        if len(sources) != 1:
            kind = batch_input.Kind.Name(batch_input.kind)
            yield Fault(
                (*where, "source_input"),
                f"batch input kind '{kind}' expects 1 source input, got {len(sources)}",
            )
        if batch_input.data_type not in (config_pb.TYPE_INT32, config_pb.TYPE_FP32):
            yield Fault(
                (*where, "data_type"), "batch input data type must be TYPE_INT32 or TYPE_FP32"
            )
        for name in set(batch_input.target_name).intersection(inputs):
            yield Fault(
                (*where, "target_name"), f"batch input '{name}' has the name of a model input"
            )
        if sources and sources[0] not in inputs:
            yield Fault(
                (*where, "source_input"),
                f"unknown source input name '{sources[0]}'. {suggestion(sources[0], inputs)}",
            )


def _warmup_faults(config: ModelConfig, folder: Path) -> Faults:
    for index, sample in enumerate(config.model_warmup):
        where = ("model_warmup", index)
        if sample.batch_size == 0:  # Triton skips these unread
            continue
        if sample.batch_size > max(config.max_batch_size, 1):
            yield Fault(
                (*where, "batch_size"),
                f"warmup sample '{sample.name}' has batch_size {sample.batch_size}, but "
                f"max_batch_size is {config.max_batch_size}",
            )
        for name, tensor in sorted(sample.inputs.items()):
            if tensor.data_type not in datatypes.BY_NUMBER:
                yield Fault(where, f"warmup input '{name}' must specify 'data_type'")
            if any(dim < 0 for dim in tensor.dims):
                yield Fault(
                    where,
                    "warmup setting expects all variable-size dimensions are specified for "
                    f"input '{name}'",
                )
            if tensor.WhichOneof("input_data_type") is None:
                yield Fault(
                    where,
                    f"warmup setting expects input '{name}' to have input_data_type set: "
                    "zero_data, random_data or input_data_file",
                )
            if tensor.HasField("input_data_file"):
                yield from file_faults(
                    where, folder, "warmup", tensor.input_data_file, byte_size(tensor)
                )
