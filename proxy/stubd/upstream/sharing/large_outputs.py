"""Which of a model's outputs are worth a region, and which have a size that is known in advance.

A request names an output's region before the model runs, and Triton finds a region too small only
afterwards. No size is guessed: an output gets room for any size, or for what its dims say.
"""

from __future__ import annotations

import math

from stubd.base.schemas import ModelConfig, config_pb
from stubd_shm.datatypes import BY_NUMBER

LARGE_BYTES = 128 << 10  # a smaller tensor is quicker over the wire


class LargeOutputs:
    def __init__(self, config: ModelConfig) -> None:
        # The outputs that were large in their last answer: the bytes of a row, or 0 if those vary.
        self.row_bytes: dict[str, int] = {}
        self._declared = {
            each.name: 0
            if -1 in each.dims
            else math.prod(each.dims) * BY_NUMBER[each.data_type].size
            for each in config.output
            if each.data_type in BY_NUMBER
            and each.data_type != config_pb.TYPE_STRING
            and not each.HasField("reshape")  # Triton never checks an output against its reshape
        }

    def observe(self, name: str, size: int, rows: int) -> None:
        if name not in self._declared:
            return
        if size > self._declared[name] * rows:
            self._declared[name] = 0  # Triton's Python backend lets a model exceed its dims
        if size >= LARGE_BYTES:
            self.row_bytes[name] = self._declared[name]
        else:
            self.row_bytes.pop(name, None)

    def distrust(self) -> None:
        """Takes every output's size for unknown from now on."""
        self._declared = dict.fromkeys(self._declared, 0)
        self.row_bytes.clear()
