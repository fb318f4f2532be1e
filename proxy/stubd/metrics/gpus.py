"""Samples the GPUs with NVIDIA's management library, NVML, which makes no CUDA context."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from stubd.base.log import log
from stubd.metrics.exposition import Page

_LEAST_INTERVAL_SECONDS = 0.1
_ENERGY = "nv_energy_consumption"


class GpuSampler:
    """A thread takes the samples, since one call of NVML may block for a tenth of a second."""

    def __init__(self, bus_ids: Sequence[str], interval_seconds: float) -> None:
        """NVML ignores CUDA_VISIBLE_DEVICES and orders GPUs its own way, so they go by PCI bus."""
        self._metrics: dict[str, dict[str, float]] = {}  # by a GPU's UUID, and then by name
        self._memory: dict[int, int] = {}  # by pid
        self._first_joules: dict[str, float] = {}  # by UUID
        self._closed = threading.Event()
        if bus_ids:
            arguments = bus_ids, max(interval_seconds, _LEAST_INTERVAL_SECONDS)
            threading.Thread(target=self._run, args=arguments, name="nvml", daemon=True).start()

    def add_to(self, page: Page) -> None:
        for uuid, metrics in self._metrics.items():
            for name, value in metrics.items():
                page.value(name, {"gpu_uuid": uuid}, value)

    def memory_of(self, pid: int) -> int | None:
        """The bytes that a process has on all GPUs, or None if NVML does not list it."""
        return self._memory.get(pid)

    def close(self) -> None:
        self._closed.set()

    def _run(self, bus_ids: Sequence[str], interval_seconds: float) -> None:
        import pynvml as nvml  # 30 ms that a server with no GPU is spared

        try:
            nvml.nvmlInit()
            handles = [nvml.nvmlDeviceGetHandleByPciBusId(each) for each in bus_ids]
            gpus = {nvml.nvmlDeviceGetUUID(handle): handle for handle in handles}
        except nvml.NVMLError as error:
            return log.warning(f"there are no nv_gpu_ metrics, since NVML failed: {error}")
        while not self._closed.is_set():
            # Each is replaced whole, so that the event loop needs no lock to read it.
            self._memory = _memory_by_pid(nvml, list(gpus.values()))
            self._metrics = {uuid: self._sample(nvml, uuid, gpu) for uuid, gpu in gpus.items()}
            self._closed.wait(interval_seconds)
        nvml.nvmlShutdown()
        return None

    def _sample(self, nvml: Any, uuid: str, gpu: Any) -> dict[str, float]:
        def memory() -> Any:
            return nvml.nvmlDeviceGetMemoryInfo(gpu, nvml.nvmlMemory_v2)  # as nvidia-smi counts

        readers: dict[str, Callable[[], float]] = {
            "nv_gpu_utilization": lambda: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100,
            "nv_gpu_memory_total_bytes": lambda: memory().total,
            "nv_gpu_memory_used_bytes": lambda: memory().used,
            "nv_gpu_power_usage": lambda: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
            "nv_gpu_power_limit": lambda: nvml.nvmlDeviceGetPowerManagementLimit(gpu) / 1000,
            _ENERGY: lambda: nvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000,
        }
        metrics = {}
        for name, read in readers.items():
            with suppress(nvml.NVMLError):  # many GPUs lack a sensor, and a lost one has none
                metrics[name] = read()
        if _ENERGY in metrics:  # NVML counts from when the driver was loaded
            metrics[_ENERGY] -= self._first_joules.setdefault(uuid, metrics[_ENERGY])
        return metrics


def _memory_by_pid(nvml: Any, gpus: Sequence[Any]) -> dict[int, int]:
    used: Counter[int] = Counter()
    for gpu in gpus:
        with suppress(nvml.NVMLError):
            for process in nvml.nvmlDeviceGetComputeRunningProcesses(gpu):
                if process.usedGpuMemory is not None:  # WSL2 does not tell
                    used[process.pid] += process.usedGpuMemory
    return used
