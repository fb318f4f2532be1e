"""A named array."""

from __future__ import annotations

from typing import Any

import numpy as np

from stubd_shm import cuda
from stubd_shm.datatypes import BF16, BY_NUMPY, BYTES, Datatype
from stubd_shm.strings import pack_strings, unpack_strings
from stubd_stub import dlpack
from stubd_stub.api.errors import TritonModelException, text_argument
from stubd_stub.device_memory import DeviceMemory

Array = np.ndarray[Any, Any]
_DLPACK_CPU = (1, 0)
_NO_SYNCHRONIZATION = -1  # as DLPack's `stream`


class Tensor:
    """A named array. It shares the memory of a contiguous array, and copies any other."""

    # `_memory` is what travels: the array itself, or for BYTES its packed elements as uint8.
    __slots__ = ("__weakref__", "_array", "_datatype", "_memory", "_name", "_shape")
    _array: Array | None
    _memory: Array
    _datatype: Datatype
    _name: str
    _shape: tuple[int, ...]
    _is_on_device = False

    def __init__(self, name: str, array: Array, /) -> None:
        if type(array) is not np.ndarray:
            if not isinstance(array, np.ndarray):
                raise TypeError(
                    f"a Tensor is made from a NumPy array, not {type(array).__name__}; use "
                    "np.array(), or Tensor.from_dlpack() for another library's tensor"
                )
            array = np.asarray(array)
        self._name = name if name and type(name) is str else _checked_name(name)
        self._datatype = datatype = BY_NUMPY.get(array.dtype) or _rare_datatype(self._name, array)
        self._shape = array.shape
        if datatype is BYTES:
            self._array = array
            self._memory = np.frombuffer(pack_strings(array.ravel()), np.uint8)
        else:
            self._array = self._memory = array if array.flags.c_contiguous else array.copy()

    @staticmethod
    def from_dlpack(name: str, source: object, /) -> Tensor:
        """Shares the memory of a DLPack capsule, or of anything that has `__dlpack__`."""
        name = _checked_name(name)
        if isinstance(source, DeviceTensor):
            return DeviceTensor(name, source._datatype, source._shape, source._memory)
        try:
            array, datatype, device = dlpack.import_tensor(source)
        except (ValueError, cuda.CudaError) as error:
            raise TritonModelException(str(error)) from None
        if device is None:
            return tensor_over(name, datatype, array.shape, array)
        memory = DeviceMemory(device, array.nbytes, array.base, array.ctypes.data)
        return DeviceTensor(name, datatype, array.shape, memory)

    def name(self) -> str:
        return self._name

    def shape(self) -> list[int]:
        return list(self._shape)

    def triton_dtype(self) -> int:
        return self._datatype.number

    def is_cpu(self) -> bool:
        return not self._is_on_device

    def as_numpy(self) -> Array:
        """Returns the same array on every call. BYTES give an object array of `bytes`."""
        if self._datatype is BF16:
            raise TritonModelException(
                "Tensor dtype is BF16 and cannot be converted to NumPy. "
                "Use to_dlpack() and from_dlpack() instead."
            )
        if self._array is None:
            elements = unpack_strings(self._memory.data)
            self._array = np.fromiter(elements, object, len(elements)).reshape(self._shape)
        return self._array

    def to_dlpack(self) -> Any:
        if self._datatype is BYTES:
            raise TritonModelException("DLPack does not have support for string tensors.")
        return dlpack.export_capsule(self._memory, self._datatype, self)

    def __dlpack__(self, stream: object = None) -> Any:
        return self.to_dlpack()

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

    def __repr__(self) -> str:
        return f"Tensor({self._name!r}, {self._datatype.name}{self.shape()})"


class DeviceTensor(Tensor):
    """A tensor on a GPU."""

    __slots__ = ()
    _memory: DeviceMemory  # type: ignore[assignment]  # all that they share is `nbytes`
    _is_on_device = True

    def __init__(
        self, name: str, datatype: Datatype, shape: tuple[int, ...], memory: DeviceMemory
    ) -> None:
        self._name, self._datatype, self._shape, self._memory = name, datatype, shape, memory

    def as_numpy(self) -> Array:
        raise TritonModelException(
            "Tensor is stored in GPU and cannot be converted to NumPy. Call "
            "torch.from_dlpack(tensor).cpu().numpy() or cupy.from_dlpack(tensor).get()."
        )

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def __dlpack__(self, stream: object = None) -> Any:
        pointer = self.ready_pointer(waits=stream != _NO_SYNCHRONIZATION)
        device = self._memory.device
        return dlpack.export_from_device(pointer, device, self._shape, self._datatype, self)

    def ready_pointer(self, *, waits: bool = True) -> int:
        """Waits until all work on the tensor is over, so that any stream may use its address."""
        memory = self._memory
        try:
            pointer = memory.pointer
            if waits and not memory.is_quiet:
                cuda.synchronize(memory.device)
        except cuda.CudaError as error:
            raise TritonModelException(str(error)) from None
        memory.is_quiet = False
        return pointer

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._memory.device

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, on GPU {self._memory.device})"


def tensor_over(name: str, datatype: Datatype, shape: tuple[int, ...], memory: Array) -> Tensor:
    """A tensor over memory that is already in the form in which it travels."""
    tensor = object.__new__(Tensor)
    tensor._name = name
    tensor._datatype = datatype
    tensor._shape = shape
    tensor._memory = memory
    tensor._array = None if datatype is BYTES else memory
    return tensor


def checked_tensors(argument: str, tensors: Any) -> list[Tensor]:
    """Checks that an argument holds only tensors, and returns them in a new list."""
    if type(tensors) is not list and (isinstance(tensors, str) or not hasattr(tensors, "__iter__")):
        raise TypeError(f"{argument} must be a list of Tensor, not {type(tensors).__name__}")
    checked: list[Tensor] = list(tensors)
    for tensor in checked:
        if not isinstance(tensor, Tensor):
            if tensor is None:
                raise TritonModelException(f"A tensor in {argument} should not be empty (None).")
            raise TypeError(f"{argument} must hold only Tensor, not {type(tensor).__name__}")
    return checked


def _checked_name(name: object) -> str:
    text = text_argument("a tensor's name", name)
    if not text:
        raise TritonModelException("Tensor name cannot be an empty string.")
    return text


def _rare_datatype(name: str, array: Array) -> Datatype:
    if array.dtype.kind == "S":
        return BYTES
    if array.dtype.name == "bfloat16":  # from ml_dtypes, which JAX and TensorFlow use
        return BF16
    advice = "use dtype=object for text" if array.dtype.kind == "U" else "convert it with astype()"
    raise TritonModelException(
        f"NumPy dtype is not supported: tensor '{name}' has {array.dtype.str}; {advice}."
    )
