"""What nvidia-ml-py finds in libnvidia-ml.so.1. GPU 1 has no power sensor."""

import ctypes
import itertools
import os
from collections import Counter
from ctypes import POINTER, c_char_p, c_int, c_uint, c_uint64, c_void_p
from pathlib import Path
from types import SimpleNamespace

import pynvml

LIBRARY = SimpleNamespace()
_HANDLES = {b"0000:3B:00.0": 100, b"0000:3C:00.0": 101}
_millijoules = itertools.count(7_000_000, 500)


def exported(*argtypes):
    def export(function):
        call = ctypes.CFUNCTYPE(c_int, *argtypes)(lambda *given: function(*given) or 0)
        setattr(LIBRARY, function.__name__, call)

    return export


def _memory_by_pid(gpu):
    used = Counter()
    for path in Path(os.environ["TEST_SCRATCH"]).glob(f"cuda-memory-{gpu - 100}-*"):
        try:
            used[int(path.name.split("-")[3])] += path.stat().st_size
        except FileNotFoundError:
            pass
    return used


@exported(c_uint)
def nvmlInitWithFlags(flags):
    pass


@exported()
def nvmlShutdown():
    pass


@exported(c_char_p, c_void_p)
def nvmlDeviceGetHandleByPciBusId_v2(bus_id, gpu):
    c_void_p.from_address(gpu).value = _HANDLES.get(bus_id)
    return 0 if bus_id in _HANDLES else pynvml.NVML_ERROR_NOT_FOUND


@exported(c_void_p, c_void_p, c_uint)
def nvmlDeviceGetUUID(gpu, text, length):
    ctypes.memmove(text, b"GPU-%d\0" % gpu, 8)


@exported(c_void_p, POINTER(pynvml.c_nvmlUtilization_t))
def nvmlDeviceGetUtilizationRates(gpu, rates):
    rates[0].gpu, rates[0].memory = 25, 5


@exported(c_void_p, POINTER(pynvml.c_nvmlMemory_v2_t))
def nvmlDeviceGetMemoryInfo_v2(gpu, memory):
    memory[0].total, memory[0].used = 1 << 30, _memory_by_pid(gpu).total()


@exported(c_void_p, POINTER(c_uint))
def nvmlDeviceGetPowerUsage(gpu, milliwatts):
    milliwatts[0] = 71_500
    return 0 if gpu == 100 else pynvml.NVML_ERROR_NOT_SUPPORTED


@exported(c_void_p, POINTER(c_uint))
def nvmlDeviceGetPowerManagementLimit(gpu, milliwatts):
    milliwatts[0] = 700_000


@exported(c_void_p, POINTER(c_uint64))
def nvmlDeviceGetTotalEnergyConsumption(gpu, millijoules):
    millijoules[0] = next(_millijoules)


@exported(c_void_p, POINTER(c_uint), POINTER(pynvml.c_nvmlProcessInfo_v3_t))
def nvmlDeviceGetComputeRunningProcesses_v3(gpu, count, processes):
    used, room = _memory_by_pid(gpu), count[0]
    count[0] = len(used)
    if len(used) > room:
        return pynvml.NVML_ERROR_INSUFFICIENT_SIZE
    for index, (pid, size) in enumerate(used.items()):
        processes[index].pid, processes[index].usedGpuMemory = pid, size
    return 0
