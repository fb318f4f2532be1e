"""What all the parts of one server share."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from stubd.base.kernel import require_kernel_support
from stubd.base.settings import Settings
from stubd.base.spinning import Polling
from stubd.config.placement import count_gpus
from stubd.environments.choice import Environments
from stubd.inference.budget import Budget
from stubd.inference.cache import ResponseCache
from stubd.memory.segments import Segments
from stubd.memory.tensor_memory import TensorMemory
from stubd.metrics.collector import Collector
from stubd.metrics.custom import CustomMetrics
from stubd.repository.cloud.mirrors import Mirrors
from stubd.scheduling.limiter import RateLimiter
from stubd.stubs.crashes import Crashes, log_crash
from stubd.stubs.deadlocks import Deadlocks
from stubd.stubs.forker import Forkers
from stubd.stubs.memory_guard import MemoryGuard
from stubd.tracing.tracer import Tracer

if TYPE_CHECKING:
    from stubd.inference.model import Model
    from stubd.repository.repository import Repository


class Services:
    repository: Repository

    def __init__(self, settings: Settings) -> None:
        require_kernel_support()
        self.settings = settings
        self.budget = Budget(settings.max_bytes_in_flight)
        self.metrics = Collector(self)
        self.tracer = Tracer(settings.trace_config)
        self.mirrors = Mirrors(settings)
        self.loop = asyncio.get_running_loop()
        self.polling = Polling(self.loop)
        self.memory = TensorMemory(self.loop, settings.cuda_memory_pool_byte_size)
        self.memory_guard = MemoryGuard(self.loop)
        self.segments = Segments()
        self.environments = Environments(settings)
        self.forkers = Forkers()
        self.deadlocks = Deadlocks(self.loop)
        self.crashes = Crashes()
        self.crashes.listeners.append(log_crash)
        self.limiter = RateLimiter(settings.rate_limit_resource)
        self.custom_metrics = CustomMetrics()
        self.cache = ResponseCache.configured_by(settings)
        self.gpu_count = count_gpus()

    def equip(self, model: Model) -> None:
        """Adds what is optional to a model that has just loaded."""
        cache = self.cache.layer_for(model) if self.cache and self.caches(model) else None
        self.metrics.equip(model, cache)
        self.tracer.equip(model)

    def caches(self, model: Model) -> bool:
        return self.cache is not None and model.config.response_cache.enable and not model.decoupled

    def close(self) -> None:
        self.tracer.close()
        self.forkers.close()
        self.memory_guard.close()
        self.memory.close()
        self.environments.close()
        self.mirrors.close()
