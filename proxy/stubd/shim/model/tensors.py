"""Converts Triton's tensors to the protocol's bytes, and back."""

from __future__ import annotations

import ctypes
import struct
from typing import Any

import numpy as np

LENGTH = struct.Struct("<I")
NUMPY_TYPES = {
    "BOOL": "bool",
    **{f"{sign}INT{n}": f"{sign.lower()}int{n}" for sign in ("", "U") for n in (8, 16, 32, 64)},
    **{f"FP{n}": f"float{n}" for n in (16, 32, 64)},
}
DATATYPES = {np.dtype(kind): name for name, kind in NUMPY_TYPES.items()}

# Triton adds its classes to this module only after the import, so they are looked up late.
pb_utils: Any = __import__("triton_python_backend_utils")

# NumPy has no BF16, so Triton gives and takes it only by DLPack. A capsule's DLTensor is relabelled
# on the way, between BF16 and the UINT16 that has the same bits.
#
#     0        8           16          20
#     | data   | device    | ndim: i32 | type code: u8 | bits: u8 | ...
TYPE_CODE_OFFSET, DLPACK_UINT, DLPACK_BFLOAT = 20, 1, 4
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
set_capsule_destructor = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_SetDestructor", ctypes.pythonapi)
)


class AsUint16:
    """Presents a BF16 tensor as UINT16, which `np.from_dlpack` accepts."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack__(self, **_: object) -> Any:
        return relabelled(self._tensor.to_dlpack(), DLPACK_UINT)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0  # the host


def relabelled(capsule: Any, code: int) -> Any:
    address = capsule_pointer(capsule, b"dltensor") + TYPE_CODE_OFFSET
    ctypes.c_uint8.from_address(address).value = code
    return capsule


def encode(tensor: Any, *, is_bf16: bool) -> tuple[str, tuple[int, ...], Any]:
    """Returns the datatype, shape and bytes. `triton_dtype()` raises for BF16, hence `is_bf16`."""
    array: Any
    if is_bf16:
        datatype, array = "BF16", np.from_dlpack(AsUint16(tensor))
    else:
        array = tensor.as_numpy()
        datatype = DATATYPES.get(array.dtype, "BYTES")
    if datatype == "BYTES":
        return datatype, array.shape, b"".join(LENGTH.pack(len(each)) + each for each in array.flat)
    return datatype, array.shape, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def decode(name: str, datatype: str, shape: list[int], data: memoryview) -> Any:
    if datatype == "BF16":
        capsule = np.frombuffer(data, np.uint16).reshape(shape).__dlpack__()
        # Triton takes the array over, but marks the capsule in a way that NumPy's destructor does
        # not know, and the stub then hangs.
        set_capsule_destructor(capsule, None)
        return pb_utils.Tensor.from_dlpack(name, relabelled(capsule, DLPACK_BFLOAT))
    if datatype != "BYTES":
        return pb_utils.Tensor(name, np.frombuffer(data, NUMPY_TYPES[datatype]).reshape(shape))
    strings, position = [], 0
    while position < len(data):
        start = position + LENGTH.size
        position = start + LENGTH.unpack_from(data, position)[0]
        strings.append(bytes(data[start:position]))
    return pb_utils.Tensor(name, np.array(strings, object).reshape(shape))
