"""DLPack, both ways and without a copy.

NumPy's C code makes and consumes every capsule, because a deleter may run on any thread, with an
exception in flight or during interpreter exit, and a ctypes callback survives none of those. What
NumPy lacks (BF16, BOOL before 1.25, writable imports) is added around it: it only ever sees
unsigned integers of the right width, and the type code is patched in the capsule. So is the device:
NumPy never reads an array that it only exports or imports, so one may lie over a GPU's memory.
"""

from __future__ import annotations

import ctypes
import sys
from contextlib import nullcontext
from typing import Any

import numpy as np

from stubd_shm import cuda
from stubd_shm.datatypes import BF16, BY_NAME, Datatype

# DLDeviceType
_CPU, CUDA = 1, 2
_HOST_DEVICES = (_CPU, 3, 11)  # with the pinned host memory of CUDA and of ROCm

# DLDataTypeCode, by NumPy's kind.
_CODES = {"i": 0, "u": 1, "f": 2, "b": 6}
_BFLOAT_CODE = 4
_CODE_OF = {
    datatype.name: _BFLOAT_CODE if datatype is BF16 else _CODES[datatype.storage.kind]
    for datatype in BY_NAME.values()
    if datatype.size
}
_DATATYPE_OF = {(code, 8 * BY_NAME[name].size): BY_NAME[name] for name, code in _CODE_OF.items()}

_READ_ONLY_FLAG = 1
_NUMPY_READS_VERSIONED = np.lib.NumpyVersion(np.__version__) >= "2.1.0"


class _Tensor(ctypes.Structure):
    """DLTensor, which is also how a legacy DLManagedTensor begins."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),  # in elements; NULL means row-major
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    """DLManagedTensorVersioned. Another major version may lay out all after `flags` anew."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own: the attributes of ctypes.pythonapi are shared with the model's libraries.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_CapsuleType = type(np.empty(0).__dlpack__())


class _Memory:
    """Shows NumPy some memory under a type and write flag, and keeps its owner alive."""

    __slots__ = ("__array_interface__", "_kept")

    def __init__(
        self, pointer: int, shape: tuple[int, ...], typestr: str, read_only: bool, owner: object
    ) -> None:
        self._kept = owner
        self.__array_interface__ = {
            "version": 3,
            "shape": shape,
            "typestr": typestr,
            "data": (pointer, read_only),
        }


class _Producer:
    """Hands a capsule to np.from_dlpack, which takes only objects."""

    __slots__ = ("_capsule",)

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, /, **_: object) -> Any:
        return self._capsule


def export_capsule(array: np.ndarray[Any, Any], datatype: Datatype, owner: object) -> Any:
    """Return a "dltensor" capsule over a C-contiguous array.

    It holds one reference to `owner` until its consumer lets go, or until it dies unconsumed.
    """
    if datatype.name not in _CODE_OF:
        raise ValueError("DLPack does not have support for string tensors.")
    return _export(array.ctypes.data, array.shape, datatype, (array, owner))[0]


def export_from_device(
    pointer: int, device: int, shape: tuple[int, ...], datatype: Datatype, owner: object
) -> Any:
    capsule, tensor = _export(pointer, shape, datatype, owner)
    tensor.device_type, tensor.device_id = CUDA, device
    return capsule


def _export(
    pointer: int, shape: tuple[int, ...], datatype: Datatype, owner: object
) -> tuple[Any, _Tensor]:
    # A legacy capsule cannot say "read-only", so NumPy would refuse to export such an array.
    capsule = np.asarray(_Memory(pointer, shape, f"=u{datatype.size}", False, owner)).__dlpack__()
    tensor = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    tensor.code = _CODE_OF[datatype.name]
    return capsule, tensor


def import_tensor(source: object) -> tuple[np.ndarray[Any, Any], Datatype, int | None]:
    """Return an array over the memory of a capsule, or of an object that has `__dlpack__`.

    The array keeps that memory alive, and so does its `base`. A capsule that is refused stays
    unconsumed. The last value is the GPU, if it is on one: reading the array is then a segfault.
    """
    capsule = source if isinstance(source, _CapsuleType) else _request_capsule(source)
    tensor, read_only = _open_capsule(capsule)
    device = _gpu_of(tensor.device_type, tensor.device_id)
    code, device_type = tensor.code, tensor.device_type
    datatype = _DATATYPE_OF.get((code, tensor.bits))
    if datatype is None or tensor.lanes != 1:
        raise ValueError(
            f"DLPack tensor has an unsupported data type (type code {code}, {tensor.bits} bits, "
            f"{tensor.lanes} lanes). Cast it to one of {', '.join(_CODE_OF)}."
        )
    if not _is_contiguous(tensor):
        raise ValueError(
            "DLPack tensor is not contiguous. Only contiguous DLPack tensors that are stored in "
            "C-Order are supported."
        )
    tensor.code, tensor.device_type = _CODES["u"], _CPU
    try:
        consumed = np.from_dlpack(_Producer(capsule))
    except (BufferError, RuntimeError) as error:
        raise ValueError(f"DLPack tensor cannot be held in a NumPy array: {error}") from error
    finally:
        # The struct is the producer's, and its deleter may read it.
        tensor.code, tensor.device_type = code, device_type
    place = consumed.ctypes.data, consumed.shape
    return np.asarray(_Memory(*place, datatype.storage.str, read_only, consumed)), datatype, device


def _request_capsule(source: Any) -> object:
    kind = type(source).__name__
    if not hasattr(source, "__dlpack__"):
        raise ValueError(
            f"Provided object is not supported. It must be a DLPack capsule or have a __dlpack__ "
            f"method, but is of type '{kind}'."
        )
    # Asked first, because exporting a device's tensor may wait for the device.
    device = _gpu_of(*source.__dlpack_device__()) if hasattr(source, "__dlpack_device__") else None
    try:
        with nullcontext() if device is None else _made_current(device, source):
            capsule = _call_dlpack(source)
    except (BufferError, RuntimeError, TypeError) as error:
        raise ValueError(f"'{kind}' object cannot be exported through DLPack: {error}") from error
    if not isinstance(capsule, _CapsuleType):
        raise ValueError(
            f"{kind}.__dlpack__() must return a capsule, but returned '{type(capsule).__name__}'."
        )
    return capsule


def _made_current(device: int, source: object) -> Any:
    """A library may export only from its current device.

    PyTorch's is not always the driver's: after work on GPU 1 alone, it goes on saying 0.
    """
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(source, torch.Tensor):
        return torch.cuda.device(device)
    return cuda.OnDevice(device)


def _call_dlpack(source: Any) -> object:
    if _NUMPY_READS_VERSIONED:
        try:
            return source.__dlpack__(max_version=(1, 0))
        except TypeError:
            pass  # a producer from before DLPack 1.0
    return source.__dlpack__()


def _open_capsule(capsule: object) -> tuple[_Tensor, bool]:
    """Return the capsule's tensor, and whether it is read-only."""
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_capsule_pointer(capsule, name)), False
    if name in (b"used_dltensor", b"used_dltensor_versioned"):
        raise ValueError(
            "DLPack capsule has already been consumed. Each can be used once: export a new one."
        )
    if name != b"dltensor_versioned":
        raise ValueError(f"Expected a DLPack capsule, named 'dltensor', but its name is {name!r}.")
    managed = _VersionedTensor.from_address(_capsule_pointer(capsule, name))
    if managed.major != 1 or not _NUMPY_READS_VERSIONED:
        raise ValueError(
            f"A capsule of DLPack {managed.major}.{managed.minor} cannot be read with NumPy "
            f"{np.__version__}. Pass the tensor itself in place of its capsule."
        )
    return managed.tensor, bool(managed.flags & _READ_ONLY_FLAG)


def _gpu_of(device_type: int, device_id: int) -> int | None:
    if device_type == CUDA:
        return device_id
    if device_type not in _HOST_DEVICES:
        raise ValueError(
            f"DLPack tensor is neither in host memory nor on a CUDA device (its device type is "
            f"{int(device_type)}). Move it to the host first, with .cpu() in PyTorch."
        )
    return None


def _is_contiguous(tensor: _Tensor) -> bool:
    shape = tensor.shape[: tensor.ndim]
    if not tensor.strides or 0 in shape:
        return True
    expected = 1
    for axis in reversed(range(tensor.ndim)):
        # The stride of an axis of one element means nothing, and producers fill it in freely.
        if shape[axis] != 1 and tensor.strides[axis] != expected:
            return False
        expected *= shape[axis]
    return True
