"""What a case sends to a model, and what must come back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.errors import CaseFailed

Tensors = dict[str, NDArray[Any]]


def echo(inputs: Tensors) -> list[Tensors]:
    return [{"OUTPUT": inputs["INPUT"]}]


@dataclass(frozen=True)
class Workload:
    model: str
    shape: tuple[int, ...] = (16,)
    # Every response, in order, to one request or to one sequence of equal requests.
    expect: Callable[[Tensors], list[Tensors]] = echo
    input_names: tuple[str, ...] = ("INPUT",)
    output_name: str = "OUTPUT"
    strings: bool = False
    sequence_length: int = 0
    calls: tuple[str, ...] = ()  # the other models that must be loaded
    extra_config: str = ""  # for the model itself
    callees_config: str = ""  # for each of those others
    given: Tensors | None = None  # in place of random inputs

    def inputs(self) -> Tensors:
        if self.given:
            return self.given
        random = np.random.default_rng(0)
        return {name: self._values(random) for name in self.input_names}

    def _values(self, random: np.random.Generator) -> NDArray[Any]:
        if self.strings:
            return random.integers(10**8, size=self.shape).astype("S").astype(object)
        return random.random(self.shape, dtype=np.float32)

    def parameters(self) -> list[dict[str, Any]]:
        """The parameters of each request that `expect` describes."""
        last = self.sequence_length - 1
        return [
            {"sequence_id": 2**40, "sequence_start": i == 0, "sequence_end": i == last}
            for i in range(self.sequence_length)
        ] or [{}]


def compare(responses: list[Tensors], expected: list[Tensors], tolerance: float = 0) -> None:
    if len(responses) != len(expected):
        raise CaseFailed(f"expected {len(expected)} responses, got {len(responses)}")
    for index, (response, wanted) in enumerate(zip(responses, expected, strict=True)):
        if response.keys() != wanted.keys() or not all(
            _same(response[name], wanted[name], tolerance) for name in wanted
        ):
            raise CaseFailed(f"response {index} is wrong: expected {wanted}, got {response}")


def _same(got: NDArray[Any], wanted: NDArray[Any], tolerance: float) -> bool:
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return False
    if wanted.dtype.kind == "f":  # a sum's last bits depend on the order of its terms
        return bool(np.allclose(got, wanted, rtol=1e-5, atol=tolerance))
    return bool(np.array_equal(got, wanted))
