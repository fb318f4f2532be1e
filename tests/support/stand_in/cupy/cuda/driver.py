"""What ctypes finds in libcuda.so.1, once the stand-in has been imported."""

import ctypes

from cupy.cuda import runtime


class Driver:
    def cuMemGetAddressRange_v2(self, base, size, pointer):
        base[0], allocation = runtime.allocation_at(pointer.value)
        size[0] = len(allocation.memory)
        return 0

    def cuDeviceGetCount(self, count):
        count[0] = runtime.DEVICES
        return 0

    def cuDeviceGet(self, device, number):
        device[0] = number
        return 0

    def cuDevicePrimaryCtxGetState(self, device, flags, active):
        active[0] = device.value in runtime.contexts
        return 0

    def cuDevicePrimaryCtxRetain(self, context, device):
        assert device.value in runtime.contexts, "this would make a context"
        context[0] = device.value + 1
        return 0

    def cuDevicePrimaryCtxRelease_v2(self, device):
        return 0

    def cuCtxPushCurrent_v2(self, context):
        self.device = context.value - 1
        return 0

    def cuCtxPopCurrent_v2(self, context):
        del self.device
        return 0

    def cuStreamQuery(self, stream):
        return runtime.sticky.get(self.device, 0)


def install():
    load = ctypes.CDLL

    class Library(load):
        def __new__(cls, name, *arguments, **keywords):
            return Driver() if name == "libcuda.so.1" else super().__new__(cls)

    ctypes.CDLL = Library
