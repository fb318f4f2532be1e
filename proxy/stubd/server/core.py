"""The models' side of a server: everything behind the gateway, put together."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from stubd.base.kernel import require_kernel_support
from stubd.base.settings import Settings
from stubd.inference.budget import Budget
from stubd.inference.cache import ResponseCache
from stubd.inference.model import Model
from stubd.memory.tensor_memory import TensorMemory
from stubd.metrics.collector import Collector
from stubd.protocols.regions.registry import Regions
from stubd.repository.on_demand import OnDemandRepository
from stubd.repository.repository import Repository
from stubd.server.controls import Controls
from stubd.server.gateway import LocalGateway
from stubd.stubs.supervisor import Supervisor
from stubd.tracing.tracer import Tracer

MakeRepository = Callable[[Supervisor, Callable[[Model], None]], Repository]


class Core:
    """The models and their gateway. Make it inside a running event loop, and always `close` it."""

    def __init__(
        self,
        settings: Settings,
        make_repository: MakeRepository | None = None,
        budget: Budget | None = None,
    ) -> None:
        require_kernel_support()
        self._tracer = Tracer(settings.trace_config)
        self._cache = ResponseCache.configured_by(settings)
        self.memory = TensorMemory(asyncio.get_running_loop(), settings.cuda_memory_pool_byte_size)
        self.regions = Regions(settings, self.memory)
        budget = budget or Budget(settings.max_bytes_in_flight)
        self.gateway = gateway = LocalGateway(settings, budget, self.memory.gpu, self._tracer)
        self.supervisor = supervisor = Supervisor(settings, self.memory, gateway)
        self._metrics = Collector(
            settings, self.memory, self._cache, supervisor.custom_metrics, supervisor.gpu_sampler
        )
        make_repository = make_repository or _usual_repository
        # Models call each other through the gateway, so it is made first and connected last.
        self.repository = gateway.repository = make_repository(supervisor, self._add_layers)
        gateway.controls = Controls(
            self.repository, supervisor, self._metrics, self._tracer, self.regions
        )

    def close(self) -> None:
        self._tracer.close()
        self.supervisor.close()
        self.memory.close()
        self.repository.close()

    def _add_layers(self, model: Model) -> None:
        """Puts the cache, metrics and tracing around a model that has just loaded."""
        wants_cache = model.config.response_cache.enable and model.may_be_cached
        cache = self._cache if wants_cache and not model.decoupled else None
        model.is_cached = cache is not None
        self._metrics.add_layers(model, cache.layer_for(model) if cache else None)
        self._tracer.add_layer(model)


def _usual_repository(supervisor: Supervisor, add_layers: Callable[[Model], None]) -> Repository:
    is_on_demand = supervisor.settings.model_control_mode == "on-demand"
    if not supervisor.settings.upstream:
        return (OnDemandRepository if is_on_demand else Repository)(supervisor, add_layers)
    from stubd.upstream.repository import JoinedRepository  # its HTTP/2 client is slow to import

    class JoinedOnDemand(JoinedRepository, OnDemandRepository):
        """Only the local models load on demand."""

    return (JoinedOnDemand if is_on_demand else JoinedRepository)(supervisor, add_layers)
