"""What the connections of all protocols share: the server behind them, and its limits."""

from __future__ import annotations

import asyncio
import hmac
import math
import re
import sys
from collections.abc import Iterable, Mapping
from email.utils import formatdate

from stubd.base.api_keys import ApiKeys
from stubd.base.errors import ServingError, shutting_down
from stubd.base.settings import ApiKey, Settings
from stubd.base.tasks import Progress
from stubd.inference.envelope import Parameters
from stubd.inference.gateway import Gateway, ModelInfo
from stubd.memory.tensor_memory import TensorMemory
from stubd.protocols.access_log import AccessLog
from stubd.protocols.admission import Admission
from stubd.protocols.compression import Declared, inflate
from stubd.protocols.converter import Converter
from stubd.protocols.decode_cache import DecodeCache
from stubd.protocols.regions.registry import Regions
from stubd.protocols.slicing import Slicer, Steps, awaited
from stubd_shm.codes import Code

STALLED_REQUEST_SECONDS = 60
TENSOR_ALIGNMENT = 64


class Frontend:
    """Each process that serves clients has one of these."""

    def __init__(
        self,
        settings: Settings,
        gateway: Gateway,
        memory: TensorMemory,
        regions: Regions,
        admission: Admission | None = None,
    ) -> None:
        self.settings = settings
        self.gateway = gateway
        self.memory = memory
        self.loop = asyncio.get_running_loop()
        self.regions = regions
        self.http_decoded, self.grpc_decoded = DecodeCache(), DecodeCache()
        self.converter = Converter(lambda size: self.body_buffer(size, 0))
        self.admission = admission or Admission(settings)
        self.keys = ApiKeys(settings.api_keys_file) if settings.api_keys_file else None
        self.slicer = Slicer()
        self.access_log = AccessLog(settings, self.loop) if settings.access_log else None
        self.date_field = _date_field()
        self.is_closed = False  # the time for its clients to finish is over
        self.patience: float | None = None  # once it is stopping: see `ClientConnection.wind_down`
        self.budget = gateway.budget
        self.departures = Progress(self.loop)  # notified when a connection is lost
        self._inflating = asyncio.Semaphore(2)
        # Every read is copied out or parsed before the next, so one buffer serves all sockets.
        self.read_buffer = memoryview(bytearray(256 << 10))

    def tick(self) -> None:
        """Renews the date, and drops stalled and surplus connections. Call it once a second."""
        self.date_field = _date_field()
        if connections := self.admission.everyone():
            self.slicer.for_each(connections, lambda each: each.check_stalled())
            self.admission.count_descriptors()  # models may have taken the spare ones
            self.admission.make_room()

    def begin_drain(self, patience: float) -> None:
        self.patience = patience
        self.slicer.for_each(self.admission.admitted, lambda each: each.wind_down(patience))

    def check_open(self) -> None:
        """Raises if the server takes no request now: it has closed, or has no room."""
        if self.is_closed:
            raise shutting_down()
        # Small requests and answers are counted unchecked. This is where they meet the limit.
        if self.budget.total > self.budget.limit:
            self.budget.check_room(0)

    def model_to_run(self, name: str, version: str) -> ModelInfo | None:
        """Describes the model of a client's request, or raises why the request cannot run.

        None means that the model is still loading. The gateway holds a request until it has.
        """
        self.check_open()
        return self.gateway.describe(name, version)

    def loaded_model(self, name: str, version: str) -> Steps[ModelInfo]:
        """As `model_to_run`, for a request that cannot be read without the model's signature."""
        if model := self.model_to_run(name, version):
            return model
        return (yield from awaited(self.gateway.control("wait_for_model", name, version)))  # type: ignore[no-any-return]

    async def inflate(
        self, body: bytes | memoryview, encoding: bytes, limit: int, declared: Declared
    ) -> bytearray:
        """Decompresses in a thread. Few run at once, since a result counts only when whole."""
        async with self._inflating:
            return await asyncio.to_thread(
                inflate, body, encoding, limit, declared, self.budget.check_room
            )

    def most_elements(self, model_name: str, version: str) -> int:
        """The most elements that the model accepts, and so that a compressed body may declare."""
        try:
            model = self.gateway.describe(model_name, version)
        except ServingError:
            return 0
        if model is None:
            return sys.maxsize
        signature = model.signature
        total = sys.maxsize if signature.is_open else 0
        for spec in signature.inputs.values():
            shape = (signature.max_rows, *spec.shape[1:]) if signature.max_rows else spec.shape
            total += sys.maxsize if -1 in shape or spec.datatype == "BYTES" else math.prod(shape)
        return total

    def body_buffer(self, size: int, first_tensor: int) -> memoryview:
        """Heap memory for a body, placed so that the tensor at that offset is aligned.

        Pages are committed only as they are written, so a size that is a lie costs nothing.
        """
        padding = -first_tensor % TENSOR_ALIGNMENT
        try:
            return self.memory.allocator.allocate(padding + size).data[padding:]
        except MemoryError as error:
            raise ServingError(str(error), Code.OVERLOADED) from None


def _date_field() -> bytes:
    return f"Date: {formatdate(usegmt=True)}\r\n".encode()


def check_key(key: ApiKey | None, headers: Mapping[bytes, bytes], prefix: str = "") -> None:
    """Raises unless the headers, named in lower case, hold the key of a restricted API."""
    if key is not None:
        name = prefix + key.header
        if not hmac.compare_digest(headers.get(name.lower().encode(), b""), key.value.encode()):
            subject = "protocol" if prefix else "API"
            raise ServingError(
                f"This {subject} is restricted, expecting header '{name}'", Code.FORBIDDEN
            )


def forwarded(headers: Iterable[tuple[bytes, bytes]], pattern: str) -> Parameters | None:
    """The headers that join a request's parameters."""
    if not pattern:
        return None
    texts = ((name.decode("latin-1"), value.decode(errors="replace")) for name, value in headers)
    return {
        name: value
        for name, value in texts
        if not name.startswith(":") and re.search(pattern, name, re.IGNORECASE)
    }
