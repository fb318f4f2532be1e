"""Where a caller would like the outputs of a call to be."""

import enum

from stubd_shm.messages import HOST
from stubd_stub.api.errors import integer_argument


class MemoryType(enum.IntEnum):
    TRITONSERVER_MEMORY_GPU = 0
    TRITONSERVER_MEMORY_CPU = 1


class PreferredMemory:
    """Where a call's outputs should lie. It is only a wish: ask each tensor `is_cpu()`."""

    def __init__(self, preferred_memory_type: MemoryType, preferred_device_id: int = 0) -> None:
        if not isinstance(preferred_memory_type, MemoryType):
            raise TypeError(
                "preferred_memory_type must be TRITONSERVER_MEMORY_CPU or TRITONSERVER_MEMORY_GPU"
            )
        device = integer_argument("preferred_device_id", preferred_device_id)
        on_gpu = preferred_memory_type is MemoryType.TRITONSERVER_MEMORY_GPU
        self._device = device if on_gpu else HOST
