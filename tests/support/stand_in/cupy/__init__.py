"""Stands in for CuPy where there is no GPU: as much of it as stubd and these tests' models use."""

import ctypes
from types import SimpleNamespace

import numpy as np
import stand_in_device as runtime

from cupy import cuda

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _device_of(capsule):
    """DLTensor's device: its type and its number."""
    return (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + 8)


class ndarray:
    """Contiguous. As on a GPU, work that is still to be done does not keep an array alive."""

    def __init__(self, shadow, device):
        self._shadow = shadow  # a NumPy array at the device's pointer, which must not be read
        self.shape, self.dtype = shadow.shape, shadow.dtype
        self.data = SimpleNamespace(ptr=shadow.ctypes.data)
        self.device = cuda.Device(device)

    def _memory(self):
        memory = runtime.memory_at(self.data.ptr, self._shadow.nbytes)
        return memory.view(self.dtype).reshape(self.shape)

    def __getitem__(self, span):
        assert isinstance(span, slice) and span.step is None
        return ndarray(self._shadow[span], self.device.id)

    def __iadd__(self, number):
        memory = self._memory()
        runtime.launch(lambda: np.add(memory, number, out=memory), cuda.current_stream())
        return self

    def fill(self, number):
        memory = self._memory()
        runtime.launch(lambda: memory.fill(number), cuda.current_stream())

    def get(self):
        runtime.streamSynchronize(cuda.current_stream())
        return np.array(self._memory())

    def __dlpack_device__(self):
        return 2, self.device.id

    def __dlpack__(self, *, stream=None, max_version=None):
        if runtime.getDevice() != self.device.id:
            raise BufferError("PyTorch exports only from the current device")
        capsule = self._shadow.__dlpack__()
        _device_of(capsule)[:] = self.__dlpack_device__()
        return capsule


def asarray(values):
    values = np.array(values)
    place = runtime.private_memory(values.nbytes), False
    interface = {"version": 3, "shape": values.shape, "typestr": values.dtype.str, "data": place}
    array = ndarray(np.asarray(SimpleNamespace(__array_interface__=interface)), runtime.getDevice())
    memory = array._memory()
    runtime.launch(lambda: np.copyto(memory, values), cuda.current_stream())
    return array


def from_dlpack(source):
    is_capsule = not hasattr(source, "__dlpack__")
    capsule = source if is_capsule else source.__dlpack__(stream=cuda.current_stream() or 1)
    kind, number = device = _device_of(capsule)
    assert kind == 2, "not on a CUDA device"
    device[0] = 1
    consumed = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))
    interface = consumed.__array_interface__ | {"data": (consumed.ctypes.data, False)}
    return ndarray(np.asarray(SimpleNamespace(__array_interface__=interface, of=consumed)), number)


def RawKernel(source, name):
    """The one kernel that the tests compile writes through a null pointer."""
    assert name == "fault"

    def launch(grid, block, arguments):
        device = runtime.getDevice()
        runtime.launch(lambda: runtime.sticky.update({device: 700}), cuda.current_stream())

    return launch
