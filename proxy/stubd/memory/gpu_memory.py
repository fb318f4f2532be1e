"""A server's GPU memory, and the moves of tensors between it and the host."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from stubd.base.errors import ServingError
from stubd.base.packages import package_folder
from stubd.base.schemas import ModelConfig
from stubd.inference.request import Request, Tensor
from stubd.memory import gpu_allocation
from stubd.memory.device_data import DeviceData, copy_to_host, cuda_errors
from stubd.memory.gpu_pool import Arena, Pool
from stubd_shm import cuda
from stubd_shm.allocator import Allocator
from stubd_shm.messages import INLINE_BYTES, DeviceOutputs

_DEFAULT_LIMIT_BYTES = 4 << 30
_BACKENDS_FOR_DEVICE_TENSORS = ("onnxruntime", "pytorch")
_FORCE_CPU = "FORCE_CPU_ONLY_INPUT_TENSORS"


class GpuMemory:
    def __init__(
        self, loop: asyncio.AbstractEventLoop, host: Allocator, limits: dict[int, int]
    ) -> None:
        # By device. While there is none, the proxy has no CUDA context and no tensor is on a GPU.
        self.pools: dict[int, Pool] = {}
        self._loop = loop
        self._host = host
        self._limits = limits
        self._arena_numbers: set[int] = set()

    async def start(self, device: int) -> Pool:
        """Returns a GPU's pool. The first call starts CUDA in a thread, as that takes seconds."""
        if device not in self.pools:
            with cuda_errors():
                await asyncio.to_thread(gpu_allocation.start, device)
        if device not in self.pools:
            limit = self._limits.get(device, _DEFAULT_LIMIT_BYTES)
            self.pools[device] = Pool(device, limit, self._arena_numbers, self._loop)
        return self.pools[device]

    def copy(self, data: Any, device: int) -> Any:
        """Copies a tensor's data into a new block of a GPU's pool. The pool must be started."""
        block = self.pools[device].allocate(len(data))
        block.fill_from(data)
        return block

    def host_copy(self, data: memoryview | DeviceData) -> bytes | memoryview:
        """Copies data to the host, in a form that a stub can be given without another copy."""
        if len(data) <= INLINE_BYTES:
            return bytes(data)
        block = self._host.allocate(len(data)).data
        copy_to_host(block, data)
        return block

    def on_host(self, tensor: Tensor) -> Tensor:
        data: object = tensor[3]
        return (*tensor[:3], self.host_copy(data)) if isinstance(data, DeviceData) else tensor

    def admit(self, request: Request, *, takes_device: bool) -> None:
        """Moves a request's inputs to memory that its model can use and no client can change."""
        request.inputs = [self._admitted(tensor, takes_device) for tensor in request.inputs]
        request.may_be_on_device = takes_device

    def for_sink(self, outputs: Sequence[Tensor], taken: DeviceOutputs) -> Sequence[Tensor]:
        return [
            tensor if taken is True or tensor[0] in taken else self.on_host(tensor)
            for tensor in outputs
        ]

    def preferably_on(self, device: int, tensor: Tensor) -> Tensor:
        """Returns the tensor on that GPU, or unchanged if it cannot be moved there."""
        data: object = tensor[3]
        is_there = isinstance(data, DeviceData) and data.device == device
        if is_there or tensor[1] == "BYTES" or device not in self.pools:
            return tensor
        try:
            return *tensor[:3], self.copy(data, device)
        except ServingError:
            return tensor

    def usage(self) -> list[dict[str, int | None]]:
        return [_usage(self.pools[device]) for device in sorted(self.pools)]

    def close(self) -> None:
        for pool in self.pools.values():
            pool.close()

    def _admitted(self, tensor: Tensor, takes_device: bool) -> Tensor:
        data: object = tensor[3]
        if not takes_device or tensor[1] == "BYTES":
            return self.on_host(tensor)
        if isinstance(data, DeviceData) and not isinstance(data.allocation, Arena):
            return *tensor[:3], self.copy(data, data.device)  # out of a client's region
        return tensor


def asks_for_device_inputs(config: ModelConfig, code: Path) -> bool:
    """`code` is the file that defines the model's TritonPythonModel."""
    if _FORCE_CPU not in config.parameters:
        is_on_gpu = all(group.kind == group.KIND_GPU for group in config.instance_group)
        is_built_in = code.is_relative_to(package_folder("stubd_stub"))
        return is_on_gpu and is_built_in and code.parent.name in _BACKENDS_FOR_DEVICE_TENSORS
    value = config.parameters[_FORCE_CPU].string_value
    if value not in ("yes", "no"):
        raise ServingError(f"Incorrect value for {_FORCE_CPU}: {value!r}. It is 'yes' or 'no'.")
    return bool(value == "no")


def _usage(pool: Pool) -> dict[str, int | None]:
    used = total = None
    with suppress(cuda.CudaError):  # a failing GPU must not break `stubd health` and the metrics
        used, total = gpu_allocation.memory_in_use(pool.device)
    return {
        "gpu": pool.device,
        "pool_bytes": pool.size,
        "pool_used_bytes": pool.used,
        "pool_limit_bytes": pool.limit,
        "pool_overflow_bytes": pool.overflow,
        "memory_used_bytes": used,
        "memory_total_bytes": total,
    }
