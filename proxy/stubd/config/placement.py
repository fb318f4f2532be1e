"""Which instances a config asks for, and on which devices."""

import ctypes
import subprocess
import sys
from dataclasses import dataclass

from stubd.base.errors import ServingError
from stubd.base.log import log
from stubd.base.schemas import Message, ModelConfig, config_pb

_Group = config_pb.ModelInstanceGroup
_DRIVER = "libcuda.so.1"
_SECONDS_TO_ANSWER = 60
_NO_DEVICE, _STUB_LIBRARY = 100, 34  # CUresults that only mean that there is no GPU
_PROGRAM = f"""
import ctypes
driver, count = ctypes.CDLL("{_DRIVER}"), ctypes.c_int()
status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
device, text, bus_ids = ctypes.c_int(), ctypes.create_string_buffer(32), []
for number in range(0 if status else count.value):
    driver.cuDeviceGet(ctypes.byref(device), number)
    bus_ids.append("?" if driver.cuDeviceGetPCIBusId(text, 32, device) else text.value.decode())
print()
print(status, *bus_ids)
"""


@dataclass(frozen=True)
class Placement:
    name: str  # as in Triton, instances of one group on different GPUs share theirs
    kind: str  # "CPU", "GPU" or "MODEL"
    device_id: int
    group: Message


def place_instances(config: ModelConfig, gpu_count: int, cpu_fallback: bool) -> list[Placement]:
    """Return the instances of a completed config, passive ones included."""
    return [
        Placement(f"{group.name}_{index}", kind, device_id, group)
        for group in config.instance_group
        for index in range(group.count)
        for kind, device_id in _devices(config.name, group, gpu_count, cpu_fallback)
    ]


def find_gpus() -> list[str]:
    """Returns the PCI address of each GPU that a stub will see, under CUDA_VISIBLE_DEVICES.

    Only the driver knows: WSL2, for one, has no /dev/nvidia0. Another process asks it, because the
    children that a process forks after `cuInit` cannot use CUDA.
    """
    try:
        ctypes.CDLL(_DRIVER)  # loading it starts nothing
    except OSError:
        return []
    try:
        answer = subprocess.run(
            [sys.executable, "-I", "-S", "-c", _PROGRAM],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS_TO_ANSWER,
        )
        first, *bus_ids = answer.stdout.splitlines()[-1].decode().split()
        status = int(first)
    except (OSError, IndexError, ValueError, subprocess.TimeoutExpired):
        log.warning("no GPU is used, since the CUDA driver did not answer. Try nvidia-smi.")
        return []
    if status not in (0, _NO_DEVICE, _STUB_LIBRARY):
        log.warning(f"no GPU is used, since the CUDA driver gave error {status}. Try nvidia-smi.")
    return bus_ids


def _devices(
    model: str, group: Message, gpu_count: int, cpu_fallback: bool
) -> list[tuple[str, int]]:
    if group.kind != _Group.KIND_GPU:
        return [("MODEL" if group.kind == _Group.KIND_MODEL else "CPU", 0)]
    subject = f"instance group {group.name} of model {model}"
    if not gpu_count:
        if cpu_fallback:
            return [("CPU", 0)]
        raise ServingError(
            f"{subject} has kind KIND_GPU but no GPUs are available. "
            "To run it on the CPU, start the server with --cpu-fallback or write KIND_CPU."
        )
    for gpu in group.gpus:
        if not 0 <= gpu < gpu_count:
            raise ServingError(
                f"{subject} specifies invalid or unsupported gpu id {gpu}. "
                f"The ids here are {list(range(gpu_count))}."
            )
    return [("GPU", gpu) for gpu in group.gpus or range(gpu_count)]
