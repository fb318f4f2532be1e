"""Joining a batch's tensors on a GPU, and cutting one that lies there into rows."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise
from typing import Any

import numpy as np

from stubd_shm import cuda
from stubd_shm.datatypes import BYTES
from stubd_shm.messages import INLINE_BYTES
from stubd_stub.api.errors import TritonModelException
from stubd_stub.api.request import InferenceRequest
from stubd_stub.api.tensor import Array, DeviceTensor, Tensor, tensor_over
from stubd_stub.context import context
from stubd_stub.device_buffers import take_buffer
from stubd_stub.device_memory import DeviceMemory


def join_on(device: int, tensors: Sequence[Tensor], shape: tuple[int, ...]) -> DeviceTensor:
    """Copies tensors of one datatype end to end onto a GPU, from the host or from any GPU."""
    first = tensors[0]
    if first._datatype is BYTES:
        raise TritonModelException(f"input '{first._name}' is BYTES, which cannot be on a GPU")
    memories: list[Any] = [each._memory for each in tensors]
    try:
        joined = take_buffer(device, sum(each.nbytes for each in memories))
        target = joined.pointer
        for source, run in groupby(memories, _gpu_of):
            parts = list(run)
            *starts, end = accumulate((each.nbytes for each in parts), initial=target)
            if source is None:
                cuda.upload(device, target, *map(_bytes_of, parts))
            else:
                if source != device:
                    cuda.synchronize(source)
                moves = zip(starts, parts, strict=True)
                cuda.copy(device, *[(start, each.pointer, each.nbytes) for start, each in moves])
            target = end
    except cuda.CudaError as error:
        raise TritonModelException(str(error)) from None
    joined.is_quiet = True
    return DeviceTensor(first._name, first._datatype, shape, joined)


def on_host(tensor: Tensor) -> Tensor:
    """Returns the tensor itself, or a copy if it is on a GPU."""
    if not isinstance(tensor, DeviceTensor):
        return tensor
    memory = tensor._memory
    if context.connect is None or memory.nbytes <= INLINE_BYTES:
        block: Any = np.empty(memory.nbytes, np.uint8)
    else:  # in the heap, from where its rows are sent with no further copy
        block = context.connect().transfer.allocate(memory.nbytes)
    array = np.ndarray(tensor._shape, tensor._datatype.storage, block)
    try:
        cuda.synchronize(memory.device)
        cuda.download(memory.device, _bytes_of(array), memory.pointer)
    except cuda.CudaError as error:
        raise TritonModelException(str(error)) from None
    return tensor_over(tensor._name, tensor._datatype, tensor._shape, array)


def cut_rows(
    tensor: DeviceTensor, requests: Sequence[InferenceRequest], bounds: Sequence[int]
) -> list[Tensor]:
    """Cuts an output between `bounds`. If no request takes it on a GPU, it is downloaded whole."""
    name, datatype, row = tensor._name, tensor._datatype, tensor._shape[1:]
    if not any(each._to_device is True or name in each._to_device for each in requests):
        array = on_host(tensor)._memory
        return [
            tensor_over(name, datatype, (end - start, *row), array[start:end])
            for start, end in pairwise(bounds)
        ]
    if len(requests) == 1:
        return [tensor]
    whole = tensor._memory
    row_bytes = whole.nbytes // max(bounds[-1], 1)
    spans = list(pairwise(bounds))
    try:
        pieces = [whole.part(start * row_bytes, (end - start) * row_bytes) for start, end in spans]
        pieces = context.connection("Splitting on a GPU").transfer.device.into_pool(pieces)
    except cuda.CudaError as error:
        raise TritonModelException(str(error)) from None
    return [
        DeviceTensor(name, datatype, (end - start, *row), piece)
        for (start, end), piece in zip(spans, pieces, strict=True)
    ]


def _gpu_of(memory: Array | DeviceMemory) -> int | None:
    return memory.device if isinstance(memory, DeviceMemory) else None


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
