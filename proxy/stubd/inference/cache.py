"""The response cache: equal requests to one load of a model get the first one's answer."""

from __future__ import annotations

import hashlib
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from time import monotonic_ns

from stubd.base.settings import Settings
from stubd.inference.model import Model
from stubd.inference.request import Request, Response
from stubd.inference.tensors import detached

_TENSOR_OVERHEAD_BYTES = 256  # the objects around a tensor, so that tiny entries count too


class ResponseCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = self.hits = self.misses = self.evictions = 0
        self.lookup_ns = self.insertion_ns = 0
        self.entries: OrderedDict[bytes, Response] = OrderedDict()  # least recently used first

    @classmethod
    def configured_by(cls, settings: Settings) -> ResponseCache | None:
        return cls(int(settings.cache_config["local"]["size"])) if settings.cache_config else None

    def layer_for(self, model: Model) -> Callable[[Request], None]:
        return partial(self._look_up, model)

    def _look_up(self, model: Model, request: Request) -> None:
        if request.envelope.correlation_id or request.envelope.flags:
            return  # its answer depends on the requests before it
        if model.decoupled or not model.may_be_cached:
            return  # an ensemble learns these anew whenever its steps are linked
        key = _key(b"%d" % model.info.revision, request)
        found = self.entries.get(key)
        took_ns = monotonic_ns() - request.received_ns
        self.lookup_ns += took_ns
        if found is None:
            self.misses += 1
            model.statistics.cache_misses += 1
            model.statistics.cache_miss_ns += took_ns
            request.device_outputs = ()  # as on a hit
            request.sink = partial(self._keep, model, key, request.sink)
        else:
            self.hits += 1
            model.statistics.cache_hits += 1
            model.statistics.cache_hit_ns += took_ns
            self.entries.move_to_end(key)
            request.respond(Response(found.outputs, None, found.parameters))

    def _keep(
        self,
        model: Model,
        key: bytes,
        onward: Callable[[Request, Response], None],
        request: Request,
        response: Response,
    ) -> None:
        started_ns, size = monotonic_ns(), _size(response)
        if response.outputs is not None and size <= self.capacity and key not in self.entries:
            outputs = [detached(tensor) for tensor in response.outputs]
            self.entries[key] = Response(outputs, None, response.parameters)
            self.size += size
            while self.size > self.capacity:
                self.size -= _size(self.entries.popitem(last=False)[1])
                self.evictions += 1
            took_ns = monotonic_ns() - started_ns
            self.insertion_ns += took_ns
            model.statistics.cache_miss_ns += took_ns
        onward(request, response)


def _size(response: Response) -> int:
    overhead = _TENSOR_OVERHEAD_BYTES * len(response.outputs or ())
    return response.size + overhead + len(str(response.parameters or ""))


def _key(revision: bytes, request: Request) -> bytes:
    tensors = sorted(request.inputs, key=lambda tensor: tensor[0])
    layout = [(*tensor[:3], len(tensor[3])) for tensor in tensors]
    parameters = sorted((request.envelope.parameters or {}).items())
    digest = hashlib.sha256(
        revision + ascii((layout, parameters, sorted(request.envelope.outputs or ()))).encode()
    )
    for tensor in tensors:
        digest.update(tensor[3])
    return digest.digest()
