"""Additions to Triton's API for arrays: allocating an output, and joining and splitting a batch."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, overload

import numpy as np
from numpy.typing import DTypeLike

from stubd_shm.cuda import CudaError
from stubd_shm.datatypes import BY_NUMPY, BYTES
from stubd_shm.messages import INLINE_BYTES
from stubd_stub.api.errors import TritonModelException, integer_argument
from stubd_stub.api.request import InferenceRequest, get_input_tensor_by_name
from stubd_stub.api.response import InferenceResponse
from stubd_stub.api.tensor import Array, DeviceTensor, Tensor, tensor_over
from stubd_stub.context import context
from stubd_stub.device_batches import cut_rows, join_on, on_host
from stubd_stub.dlpack import CUDA


@overload
def empty(shape: int | Sequence[int], dtype: DTypeLike = ..., device: None = None) -> Array: ...
@overload
def empty(shape: int | Sequence[int], dtype: DTypeLike = ..., *, device: int) -> Tensor: ...
def empty(
    shape: int | Sequence[int], dtype: DTypeLike = np.float64, device: int | None = None
) -> Array | Tensor:
    """An array in shared memory. Returned from `execute` and not kept, it is sent with no copy.

    It starts as zeros, so that a part left unwritten can never show another request's data.
    With a GPU's number as `device` it is a Tensor in that GPU's pool, to be filled through DLPack.
    """
    dimensions = np.broadcast_shapes(shape)
    element = np.dtype(dtype)
    size = math.prod(dimensions) * element.itemsize
    if device is not None:
        return _empty_on_device(dimensions, element, size, integer_argument("device", device))
    if context.connect is None or size <= INLINE_BYTES or element.hasobject:
        return np.zeros(dimensions, element)
    block = context.connect().transfer.allocate(size)
    block.fill(0)
    return np.ndarray(dimensions, element, block)


def _empty_on_device(
    shape: tuple[int, ...], element: np.dtype[np.generic], size: int, device: int
) -> Tensor:
    datatype = BY_NUMPY.get(element, BYTES)
    if datatype is BYTES:
        raise TritonModelException(f"a tensor on a GPU cannot have the dtype {element}")
    try:
        memory = context.connection("Allocating on a GPU").transfer.device.zeros(device, size)
    except CudaError as error:
        raise TritonModelException(str(error)) from None
    return DeviceTensor("empty", datatype, shape, memory)


@overload
def stack(
    requests: Sequence[InferenceRequest], name: str, pad: object = ..., device: None = None
) -> Array: ...
@overload
def stack(
    requests: Sequence[InferenceRequest], name: str, pad: object = ..., *, device: int
) -> Tensor: ...
def stack(
    requests: Sequence[InferenceRequest], name: str, pad: object = None, device: int | None = None
) -> Array | Tensor:
    """One input of all the requests, joined along the first axis.

    The other axes are padded at their end to the longest, with `pad`: 0, or b"" for BYTES.
    With a GPU's number as `device` it is a Tensor on that GPU, and is not joined on the host.
    """
    tensors = [_input(request, name) for request in requests]
    kinds = {(len(each._shape), each._datatype.name) for each in tensors}
    if len(kinds) != 1 or not tensors[0]._shape:
        found = ", ".join(f"{each._datatype.name}{each.shape()}" for each in tensors)
        raise TritonModelException(f"cannot stack input '{name}' along a first axis: got {found}")
    rows = {each._shape[1:] for each in tensors}
    shape = sum(each._shape[0] for each in tensors), *map(max, zip(*rows, strict=True))
    if device is not None:
        tensors = [_padded(each, shape[1:], pad) for each in tensors]
        return join_on(integer_argument("device", device), tensors, shape)
    arrays = [on_host(each).as_numpy() for each in tensors]
    return np.concatenate(arrays) if len(rows) == 1 else _join_padded(arrays, shape, pad)


def _padded(tensor: Tensor, row: tuple[int, ...], pad: object) -> Tensor:
    if tensor._shape[1:] == row:
        return tensor
    shape = tensor._shape[0], *row
    return Tensor(tensor._name, _join_padded([on_host(tensor).as_numpy()], shape, pad))


def _join_padded(arrays: list[Array], shape: tuple[int, ...], pad: object) -> Array:
    if pad is None:
        pad = b"" if arrays[0].dtype.hasobject else 0
    stacked = np.full(shape, pad, arrays[0].dtype)
    for array, start in zip(arrays, accumulate(map(len, arrays), initial=0), strict=False):
        stacked[start:][tuple(map(slice, array.shape))] = array
    return stacked


def split(
    requests: Sequence[InferenceRequest],
    outputs: Mapping[str, Any],
    unpad: Mapping[str, str] | None = None,
) -> list[InferenceResponse]:
    """The reverse of `stack`: one response for each request, with its rows of every output.

    An output is an array, or a contiguous tensor on a GPU from any library that has DLPack.
    `unpad={"OUT": "IN"}` also cuts OUT back, on each axis where `stack` had to pad IN.
    """
    bounds = list(accumulate(map(_rows, requests), initial=0))
    parts: list[list[Tensor]] = [[] for _ in requests]
    for name, output in outputs.items():
        whole = Tensor.from_dlpack(name, output) if _is_tensor(output) else np.asarray(output)
        shape = whole.shape() if isinstance(whole, Tensor) else list(whole.shape)
        if shape[:1] != [bounds[-1]]:
            raise TritonModelException(
                f"cannot split output '{name}' of shape {shape}: "
                f"the requests have {bounds[-1]} rows"
            )
        originals = [_input(each, unpad[name]) for each in requests if unpad and name in unpad]
        if isinstance(whole, DeviceTensor) and not originals:
            tensors = cut_rows(whole, requests, bounds)
        elif isinstance(whole, Tensor):
            pieces = map(np.ascontiguousarray, _pieces(on_host(whole)._memory, bounds, originals))
            tensors = [tensor_over(name, whole._datatype, each.shape, each) for each in pieces]
        else:
            tensors = [Tensor(name, each) for each in _pieces(whole, bounds, originals)]
        for part, tensor in zip(parts, tensors, strict=True):
            part.append(tensor)
    return [InferenceResponse(part) for part in parts]


def _is_tensor(output: Any) -> bool:
    """Whether it is one of ours, or another library's on a GPU."""
    if isinstance(output, Tensor):
        return True
    return hasattr(output, "__dlpack_device__") and output.__dlpack_device__()[0] == CUDA


def _pieces(array: Array, bounds: list[int], originals: list[Tensor]) -> list[Array]:
    pieces = [array[start:end] for start, end in pairwise(bounds)]
    return _unpadded(pieces, originals) if originals else pieces


def _unpadded(pieces: list[Array], originals: list[Tensor]) -> list[Array]:
    shapes = [original.shape() for original in originals]
    padded = [len(set(sizes)) > 1 for sizes in zip(*shapes, strict=True)]
    return [
        piece[tuple(slice(size if cut else None) for size, cut in cuts)]
        for piece, shape in zip(pieces, shapes, strict=True)
        for cuts in [list(zip(shape, padded, strict=True))[: piece.ndim]]
    ]


def _input(request: InferenceRequest, name: str) -> Tensor:
    tensor = get_input_tensor_by_name(request, name)
    if tensor is None:
        names = [other.name() for other in request.inputs()]
        raise TritonModelException(f"a request has no input '{name}'; it has {names}")
    return tensor


def _rows(request: InferenceRequest) -> int:
    firsts = {tuple(tensor.shape()[:1]) for tensor in request.inputs()}
    if len(firsts) != 1 or () in firsts:
        raise TritonModelException(
            f"cannot tell a request's rows: its inputs {request.inputs()} share no first axis"
        )
    return firsts.pop()[0]
