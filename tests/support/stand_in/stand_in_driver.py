"""What ctypes finds in libcuda.so.1: C functions with the signatures that cuda.h declares.

So a pointer that is cut to 32 bits, or a handle that is not passed by value, fails here too.
"""

import ctypes
import os
import subprocess
import traceback
from ctypes import POINTER, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from types import SimpleNamespace

LIBRARY = SimpleNamespace()
_CONTEXT_BASE = 1 << 40
_names = {}
_is_initialized = False


class Handle(ctypes.Structure):
    _fields_ = (("reserved", c_ubyte * 64),)


def _device():
    import stand_in_device  # it imports NumPy, which counting the GPUs can do without

    return stand_in_device


def exported(*argtypes, in_context=True):
    def export(function):
        def call(*arguments):
            try:
                if in_context and not _device().has_current_context():
                    raise _device().violation(f"{function.__name__} had no context", 201)
                return function(*arguments) or 0
            except Exception as error:  # ctypes would print it, and return success
                if not hasattr(error, "status"):
                    error = _device().violation(repr(traceback.format_exc()))
                return error.status

        setattr(LIBRARY, function.__name__, ctypes.CFUNCTYPE(c_int, *argtypes)(call))

    return export


@exported(c_uint, in_context=False)
def cuInit(flags):
    global _is_initialized
    _is_initialized = True


@exported(c_int, POINTER(c_void_p), in_context=False)
def cuGetErrorName(status, text):
    name = _names.setdefault(status, ctypes.create_string_buffer(_device().NAMES[status].encode()))
    text[0] = ctypes.addressof(name)


@exported(POINTER(c_int), in_context=False)
def cuDeviceGetCount(count):
    if not (_is_initialized or _device().contexts):
        return 3
    count[0] = 2
    return 0


@exported(POINTER(c_int), c_int, in_context=False)
def cuDeviceGet(device, number):
    device[0] = number
    return 0 if number in (0, 1) else 101


@exported(c_void_p, c_int, c_int, in_context=False)
def cuDeviceGetPCIBusId(text, length, device):
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "1,0":
        device = 1 - device
    bus_id = f"0000:{0x3B + device:02X}:00.0\0".encode()
    ctypes.memmove(text, bus_id, min(len(bus_id), length))


@exported(c_int, POINTER(c_int), POINTER(c_int), in_context=False)
def cuDevicePrimaryCtxGetState(device, flags, active):
    active[0] = device in _device().contexts


@exported(POINTER(c_void_p), c_int, in_context=False)
def cuDevicePrimaryCtxRetain(context, device):
    _device().make_context(device)
    context[0] = _CONTEXT_BASE + device


@exported(c_int, in_context=False)
def cuDevicePrimaryCtxRelease_v2(device):
    pass


@exported(POINTER(c_void_p), in_context=False)
def cuCtxGetCurrent(context):
    stack = _device().context_stack()
    context[0] = _CONTEXT_BASE + stack[-1] if stack else None


@exported(c_void_p, in_context=False)
def cuCtxPushCurrent_v2(context):
    assert context - _CONTEXT_BASE in _device().contexts
    _device().context_stack().append(context - _CONTEXT_BASE)


@exported(POINTER(c_void_p))
def cuCtxPopCurrent_v2(context):
    context[0] = _CONTEXT_BASE + _device().context_stack().pop()


@exported()
def cuCtxSynchronize():
    _device().deviceSynchronize()


@exported(c_void_p)
def cuStreamQuery(stream):
    return _device().sticky.get(_device().getDevice())


@exported(POINTER(c_uint64), c_size_t)
def cuMemAlloc_v2(pointer, size):
    assert size
    pointer[0] = _device().malloc(size)


@exported(c_uint64)
def cuMemFree_v2(pointer):
    _device().free(pointer)


@exported(POINTER(c_uint64), POINTER(c_size_t), c_uint64)
def cuMemGetAddressRange_v2(base, size, pointer):
    base[0], allocation = _device().allocation_at(pointer)
    size[0] = len(allocation.memory)


@exported(POINTER(c_uint64), Handle, c_uint)
def cuIpcOpenMemHandle_v2(pointer, handle, flags):
    assert flags == 1
    pointer[0] = _device().ipcOpenMemHandle(bytes(handle))


@exported(c_uint64)
def cuIpcCloseMemHandle(pointer):
    _device().ipcCloseMemHandle(pointer)


@exported(POINTER(c_void_p), c_size_t, c_uint)
def cuMemHostAlloc(pointer, size, flags):
    pointer[0] = _device().hostAlloc(size)


@exported(c_uint64, c_ubyte, c_size_t)
def cuMemsetD8_v2(pointer, value, size):
    _device().memset(pointer, value, size)


@exported(c_uint64, c_uint64, c_size_t)
def cuMemcpy(target, source, size):
    _device().copy(target, source, size)


@exported(c_void_p, c_uint64, c_size_t)
def cuMemcpyDtoH_v2(target, source, size):
    _device().download(target, source, size)


@exported(c_uint64, c_void_p, c_size_t, c_void_p)
def cuMemcpyHtoDAsync_v2(target, source, size, stream):
    _device().upload(target, source, size, stream or 0)


def _run(command, *arguments, run=subprocess.run, **keywords):
    """The server counts the GPUs in an isolated Python, which would not see the stand-in."""
    if isinstance(command, list) and "libcuda.so.1" in str(command[-1]):
        command = [each for each in command if each not in ("-I", "-S")]
    return run(command, *arguments, **keywords)


subprocess.run = _run
