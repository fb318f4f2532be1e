"""How much room a model's outputs will need.

A request must name an output's region before anybody knows the output's size, and Triton finds it
too small only after the model has run. Running it again would apply the request twice to whatever
state the model has. So a guess is good enough only for a model that cannot have any.
"""

from __future__ import annotations

import math

from stubd.base.schemas import ModelConfig, config_pb
from stubd.upstream.sharing.host import REGION_BYTES
from stubd_shm.datatypes import BY_NUMBER

LARGE_BYTES = 128 << 10
_HEADROOM = 2  # a guess is this many times the last size
# Their files describe pure functions. Any other model may count, cache or write somewhere.
_STATELESS_BACKENDS = "onnxruntime", "openvino", "tensorrt"


class Forecast:
    def __init__(self, config: ModelConfig) -> None:
        self.may_run_twice = config.backend in _STATELESS_BACKENDS and not config.HasField(
            "sequence_batching"
        )
        self.last_sizes: dict[str, int] = {}  # of the outputs that were large the last time
        self._seen: set[str] = set()
        # A region's output has the size that its shape says, and Triton never checks a reshape.
        shareable = [
            each
            for each in config.output
            if each.data_type != config_pb.TYPE_STRING and not each.HasField("reshape")
        ]
        self._shareable = {each.name for each in shareable}
        self._row_sizes = {  # of those that have always kept to the fixed dims of their config
            each.name: math.prod(each.dims) * BY_NUMBER[each.data_type].size
            for each in shareable
            if -1 not in each.dims and each.data_type in BY_NUMBER
        }

    def room(self, name: str, input_size: int, rows: int) -> tuple[int, int] | None:
        """An output's likely size, and the least that it may be offered. None: use the wire."""
        if name in self._row_sizes:
            expected = least = self._row_sizes[name] * rows if name in self._seen else 0
        else:
            expected = self.last_sizes.get(name, 0 if self._seen else input_size)
            least = expected * _HEADROOM if self.may_run_twice else REGION_BYTES
        return (expected, least) if expected >= LARGE_BYTES and name in self._shareable else None

    def note(self, name: str, size: int, rows: int) -> None:
        self._seen.add(name)
        if name in self._row_sizes and size > self._row_sizes[name] * rows:
            del self._row_sizes[name]  # Triton's Python backend lets a model exceed its dims
        if size >= LARGE_BYTES:
            self.last_sizes[name] = size
        elif self.last_sizes:
            self.last_sizes.pop(name, None)

    def distrust(self) -> None:
        """An output has not fitted."""
        self._row_sizes.clear()
