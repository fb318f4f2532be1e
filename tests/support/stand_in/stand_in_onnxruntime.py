"""Gives an ONNX Runtime that was built for the CPU a CUDA provider, on the stand-in's memory."""

from types import SimpleNamespace

import numpy as np
import onnxruntime
import stand_in_device as device

_CUDA, _CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


class Binding:
    """The real IOBinding, over the host's view of the device's memory."""

    def __init__(self, real):
        self.real = real

    def bind_input(self, name, device_type, device_id, element_type, shape, buffer_ptr):
        assert (device_type, device_id) == ("cuda", device.allocation_at(buffer_ptr)[1].device)
        size = int(np.prod(shape)) * np.dtype(element_type).itemsize
        pointer = device.memory_at(buffer_ptr, size or 1).ctypes.data
        self.real.bind_input(name, "cpu", 0, element_type, shape, pointer)

    def bind_output(self, name, device_type, device_id):
        assert device_type == "cuda"
        self.real.bind_output(name)

    def get_outputs(self):
        return [_on_device(value) for value in self.real.get_outputs()]


def _on_device(value):
    pointer = device.pointer_over(np.array(value.numpy()).reshape(-1).view(np.uint8))
    return SimpleNamespace(shape=value.shape, data_type=value.data_type, data_ptr=lambda: pointer)


class Session(onnxruntime.InferenceSession):
    def __init__(self, path, options, providers):
        self.has_gpu = _CUDA in str(providers)
        super().__init__(path, options, [_CPU])

    def get_providers(self):
        return [_CUDA, _CPU] if self.has_gpu else [_CPU]

    def io_binding(self):
        return Binding(super().io_binding())

    def run_with_iobinding(self, binding, run_options=None):
        super().run_with_iobinding(binding.real, run_options)


onnxruntime.InferenceSession = Session
onnxruntime.get_available_providers = lambda: [_CUDA, _CPU]
