"""`model_warmup`: requests that each new stub runs before it is given real ones."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from stubd.base.errors import ServingError
from stubd.base.schemas import Message
from stubd.inference.request import Request, Response, Tensor
from stubd.inference.tensors import from_file, from_values, zeros
from stubd_shm.datatypes import BY_NUMBER

if TYPE_CHECKING:
    from stubd.stubs.stub import Stub

_RANDOM_INTEGERS = 128  # which every integer type can hold


class _WarmupRequest(Request):
    __slots__ = ("error",)

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.inputs = inputs
        self.error: ServingError | None = None

    def deliver(self, response: Response) -> None:
        self.error = self.error or response.error


async def warm_up(stub: Stub) -> None:
    model = stub.model
    batch = (1,) if model.config.max_batch_size else ()
    for sample in model.config.model_warmup:
        if not sample.batch_size:
            continue  # as Triton does; the config's checks have passed it over too
        try:
            inputs = [
                _make(name, spec, batch, model.folder) for name, spec in sample.inputs.items()
            ]
            # Controls and states are given like inputs, but the signature does not know them.
            declared = model.signature.inputs
            controls = [each for each in inputs if declared and each[0] not in declared]
            for _ in range(max(sample.count, 1)):
                requests = [
                    _WarmupRequest([each for each in inputs if each not in controls])
                    for _ in range(sample.batch_size)
                ]
                for request in requests:
                    model.signature.check(request)
                    request.extra_inputs = controls
                await _run(stub, requests)
        except ServingError as error:
            raise type(error)(f"warm-up sample '{sample.name}' failed: {error.message}") from None


async def _run(stub: Stub, requests: list[_WarmupRequest]) -> None:
    stub.require_alive()
    stub.start(requests)
    stub.flush()
    # Not by their endings: a sender may answer before `execute` returns, and a request that the
    # model reschedules has none.
    await stub.model.progress.until(
        lambda: not stub.is_busy or any(request.error for request in requests)
    )
    if error := next((request.error for request in requests if request.error), None):
        raise error
    stub.requests_taken, stub.has_worked = 0, False


def _make(name: str, spec: Message, batch: tuple[int, ...], folder: Path) -> Tensor:
    datatype, shape = BY_NUMBER[spec.data_type].name, (*batch, *spec.dims)
    if spec.input_data_file:
        return from_file(name, datatype, shape, folder / "warmup" / spec.input_data_file)
    if not spec.random_data or datatype == "BYTES":
        return zeros(name, datatype, shape)
    # Small numbers rather than random bits, which would be NaNs and wild indexes.
    values = np.random.default_rng().random(math.prod(shape), np.float32)
    if datatype == "BF16":
        return name, datatype, shape, (values.view(np.uint32) >> 16).astype(np.uint16).tobytes()
    scale = 1 if datatype.startswith("FP") else 2 if datatype == "BOOL" else _RANDOM_INTEGERS
    return from_values(
        name, datatype, shape, (values if scale == 1 else values * scale // 1).tolist()
    )
