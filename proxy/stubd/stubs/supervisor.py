"""What all the stubs of one server share, and what a stub needs of the model that owns it."""

from __future__ import annotations

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from stubd.base.cgroups import usable_cores
from stubd.base.settings import Settings
from stubd.base.spinning import Polling
from stubd.config.limits import Limits
from stubd.config.placement import find_gpus
from stubd.environments.choice import Environment, Environments
from stubd.inference.gateway import Gateway
from stubd.inference.model import Model
from stubd.memory.segments import Segments
from stubd.memory.tensor_memory import TensorMemory
from stubd.metrics.custom import CustomMetrics
from stubd.metrics.gpus import GpuSampler
from stubd.scheduling.alarm import Alarms
from stubd.scheduling.limiter import RateLimiter
from stubd.stubs.crashes import Crashes
from stubd.stubs.deadlocks import Deadlocks
from stubd.stubs.forker import Forkers
from stubd.stubs.memory_guard import MemoryGuard

if TYPE_CHECKING:
    from stubd.stubs.stub import Stub

_STARTS_A_CORE = 4


class Supervisor:
    def __init__(self, settings: Settings, memory: TensorMemory, gateway: Gateway) -> None:
        """The gateway serves the calls that stubs make of other models."""
        loop = asyncio.get_running_loop()
        self.settings = settings
        self.memory = memory
        self.gateway = gateway
        gpus = find_gpus()
        self.gpu_count = len(gpus)
        sampled = gpus if settings.allow_gpu_metrics else ()
        self.gpu_sampler = GpuSampler(sampled, settings.metrics_interval_ms / 1000)
        self.cores = usable_cores()
        self.physical_cores: int = psutil.cpu_count(logical=False) or self.cores
        self.stubs: set[Stub] = set()  # every live one
        self.dead_stubs = 0  # how many have exited
        self.environments = Environments(settings)
        self.forkers = Forkers(
            settings.preload, keeps_templates=settings.model_control_mode == "on-demand"
        )
        self.segments = Segments()
        self.polling = Polling(loop)
        self.alarms = Alarms(loop)
        self.limiter = RateLimiter(settings.rate_limit_resource)
        self.custom_metrics = CustomMetrics()
        self.deadlocks = Deadlocks(loop)
        self.memory_guard = MemoryGuard(loop)
        self.crashes = Crashes()

    def close(self) -> None:
        self.gpu_sampler.close()
        self.forkers.close()
        self.alarms.close()
        self.memory_guard.close()
        self.environments.close()


class StubOwner(Model):
    """A model whose code runs in stubs. instances/stub_model.py decides how many it has."""

    environment: Environment
    limits: Limits
    passes_inputs_on = True
    thread_count = 1  # for each instance; see `share_cores`

    def __init__(
        self,
        name: str,
        version: int,
        folder: Path,
        namespace: str,
        version_folder: Path,
        code: Path,
        supervisor: Supervisor,
    ) -> None:
        """`code` is the file that defines TritonPythonModel."""
        super().__init__(name, version, folder, namespace)
        self.version_folder = version_folder
        self.code = code
        self.supervisor = supervisor
        self.is_debugged = name in supervisor.settings.debug
        self.stubs: set[Stub] = set()  # every live process: starting and retiring ones too
        # Hundreds of stubs that import at once would keep the proxy from its probes.
        self.starting_places = asyncio.Semaphore(_STARTS_A_CORE * supervisor.cores)

    def share_cores(self, instances: int) -> None:
        """Divides the cores among this many instances, for the stubs that run and those to come."""
        # Two threads of a matrix product gain nothing from sharing one physical core.
        share = min(self.supervisor.cores // max(instances, 1), self.supervisor.physical_cores)
        self.thread_count = self.limits.threads or max(share, 1)
        for stub in self.stubs:
            stub.follow_thread_budget()
