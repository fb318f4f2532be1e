"""Which of a model's outputs have a size that is known before the model runs.

Only those can come through a region. A request names an output's region in advance, and Triton
finds a region too small only after the model has run.
"""

from __future__ import annotations

import math

from stubd.base.schemas import ModelConfig, config_pb
from stubd_shm.datatypes import BY_NUMBER

LARGE_BYTES = 128 << 10  # a smaller tensor is quicker over the wire


class FixedOutputs:
    """Triton's Python backend lets a model exceed its dims, so an answer must confirm them."""

    def __init__(self, config: ModelConfig) -> None:
        self.row_bytes: dict[str, int] = {}  # of the outputs that have kept to their dims, by name
        self._declared = {
            each.name: math.prod(each.dims) * BY_NUMBER[each.data_type].size
            for each in config.output
            if -1 not in each.dims
            and each.data_type in BY_NUMBER
            and each.data_type != config_pb.TYPE_STRING
            and not each.HasField("reshape")  # Triton never checks an output against its reshape
        }

    def observe(self, name: str, size: int, rows: int) -> None:
        if name not in self._declared:
            return
        if size > self._declared[name] * rows:
            del self._declared[name]
            self.row_bytes.pop(name, None)
        elif size >= LARGE_BYTES:
            self.row_bytes[name] = self._declared[name]

    def distrust(self) -> None:
        """Sends all later outputs over the wire."""
        self._declared.clear()
        self.row_bytes.clear()
