"""Reads the server's state when it is scraped. Serving a request updates no metric."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from functools import partial
from time import monotonic_ns
from weakref import WeakKeyDictionary

import psutil

from stubd.base.settings import Settings
from stubd.inference.cache import ResponseCache
from stubd.inference.model import Model
from stubd.inference.request import Request
from stubd.inference.statistics import FAILURE_REASONS, Times
from stubd.inference.status import InstanceStatus
from stubd.inference.traffic import HISTOGRAM_SECONDS
from stubd.memory.tensor_memory import TensorMemory
from stubd.metrics.custom import CustomMetrics
from stubd.metrics.distributions import Histogram
from stubd.metrics.exposition import Labels, Page
from stubd.metrics.families import FIRST_RESPONSE, PHASES, REQUEST_DURATION
from stubd.metrics.gpus import GpuSampler
from stubd.metrics.latencies import Summaries, first_response_bounds, time_first_response
from stubd.metrics.options import MetricsOptions
from stubd.metrics.request_times import RequestTimes


class Collector:
    def __init__(
        self,
        settings: Settings,
        memory: TensorMemory,
        cache: ResponseCache | None,
        custom: CustomMetrics,
        gpus: GpuSampler,
    ) -> None:
        self._settings = settings
        self._memory = memory
        self._cache = cache
        self._custom = custom
        self._gpus = gpus
        self._options = MetricsOptions.parse(settings.metrics_config)
        self._summaries: WeakKeyDictionary[Model, Summaries] = WeakKeyDictionary()
        self._first_responses: WeakKeyDictionary[Model, Histogram] = WeakKeyDictionary()
        self._request_times = RequestTimes()
        self._cpu_percent = psutil.cpu_percent()  # each call measures since the one before
        self._next_sample_ns = 0

    def add_layers(self, model: Model, cache: Callable[[Request], None] | None) -> None:
        """Adds a model's metrics layers and its cache layer, timed if summaries are on."""
        bounds = first_response_bounds(model.config)
        if self._settings.access_log:
            model.layers.append(self._request_times.watch)
            model.statistics.watchers.add(self._request_times.on_executed)
        if self._options.histogram_latencies and model.decoupled:
            histogram = self._first_responses[model] = Histogram(bounds)
            model.layers.append(partial(time_first_response, histogram))
        if self._options.summary_latencies:
            summaries = self._summaries[model] = Summaries()
            model.layers.append(summaries.watch)
            model.statistics.watchers.add(self._on_executed)
            cache = cache and partial(summaries.look_up, cache)
        if cache is not None:
            model.layers.append(cache)

    def scrape(self, models: Iterable[Model]) -> bytes:
        page = Page()
        for model in models:
            labels = _labels_of(model)
            self._add_requests(page, model, labels)
            self._add_latencies(page, model, labels)
        self._add_cache(page)
        self._add_machine(page)
        self._add_gpus(page)
        page.value("stubd_heap_resident_bytes", {}, self._memory.heap.resident_bytes)
        self._custom.add_to(page)
        return page.as_bytes()

    def _on_executed(self, request: Request, times: Times) -> None:
        """Finds the summaries by request, since two loads of a model share their statistics."""
        if request.served_by is not None:
            self._summaries[request.served_by].on_executed(request, times)

    def _add_requests(self, page: Page, model: Model, labels: Labels) -> None:
        statistics = model.statistics
        page.value("nv_inference_request_success", labels, statistics.successes)
        for reason in FAILURE_REASONS:
            failures = statistics.failures[reason]
            page.value("nv_inference_request_failure", {**labels, "reason": reason}, failures)
        page.value("nv_inference_count", labels, statistics.rows)
        page.value("nv_inference_exec_count", labels, statistics.executions)
        page.value("nv_model_load_duration_secs", labels, model.load_seconds)
        # During a reload, the old code is still working off what it had.
        loads = [each.status() for each in (model, *model.predecessors)]
        queued, staged = sum(each.queue_depth for each in loads), sum(each.staged for each in loads)
        page.value("nv_inference_pending_request_count", labels, queued + staged)
        page.value("stubd_queue_depth", labels, queued)
        page.value("stubd_requests_in_flight", labels, sum(each.in_flight for each in loads))
        for instance in loads[0].instances:
            if instance.is_instance:
                self._add_instance(page, instance, labels)

    def _add_instance(self, page: Page, instance: InstanceStatus, model_labels: Labels) -> None:
        # Not "instance": Prometheus gives that label to the server's address.
        labels = {**model_labels, "model_instance": instance.name}
        if gpu := (instance.device or "").partition(":")[2]:
            labels["gpu"] = gpu  # a group's instances on several GPUs share a name
        page.value("stubd_stub_up", labels, int(instance.is_up))
        page.value("stubd_stub_stalled", labels, int(instance.stall is not None))
        page.value("stubd_stub_memory_bytes", labels, instance.memory_bytes)
        if self._memory.gpu.pools and self._settings.allow_gpu_metrics:
            page.value("stubd_stub_gpu_pool_bytes", labels, instance.gpu_pool_bytes)
        if instance.gpu_memory_bytes is not None:
            page.value("stubd_stub_gpu_memory_bytes", labels, instance.gpu_memory_bytes)
        for cause, count in instance.restarts.items():
            page.value("stubd_stub_restarts_total", {**labels, "cause": cause}, count)

    def _add_latencies(self, page: Page, model: Model, labels: Labels) -> None:
        durations = model.statistics.durations()
        durations["request"] = durations["success"]
        histogram = Histogram(HISTOGRAM_SECONDS)
        histogram.counts = model.statistics.latencies.histogram()
        histogram.total = durations["success"][1] / 1e9
        page.histogram(REQUEST_DURATION, labels, histogram)
        if self._options.counter_latencies:
            for phase in PHASES:
                page.value(f"nv_inference_{phase}_duration_us", labels, durations[phase][1] // 1000)
            for one, many in [("hit", "hits"), ("miss", "misses")] if model.is_cached else ():
                count, total_ns = durations[f"cache_{one}"]
                page.value(f"nv_cache_num_{many}_per_model", labels, count)
                page.value(f"nv_cache_{one}_duration_per_model", labels, total_ns // 1000)
        if summaries := self._summaries.get(model):
            names = {phase: f"nv_inference_{phase}_summary_us" for phase in PHASES}
            if model.is_cached:
                names |= {key: f"nv_{key}_summary_per_model" for key in ("cache_hit", "cache_miss")}
            for phase, name in names.items():
                page.summary(
                    name, labels, summaries.by_phase[phase], self._options.summary_quantiles
                )
        if first := self._first_responses.get(model):
            page.histogram(FIRST_RESPONSE, labels, first)

    def _add_cache(self, page: Page) -> None:
        if (cache := self._cache) is None:
            return
        page.value("nv_cache_util", {}, cache.size / max(cache.capacity, 1))
        page.value("nv_cache_num_entries", {}, len(cache.entries))
        page.value("nv_cache_num_hits", {}, cache.hits)
        page.value("nv_cache_num_misses", {}, cache.misses)
        page.value("nv_cache_num_lookups", {}, cache.hits + cache.misses)
        page.value("nv_cache_num_evictions", {}, cache.evictions)
        page.value("nv_cache_lookup_duration", {}, cache.lookup_ns // 1000)
        page.value("nv_cache_insertion_duration", {}, cache.insertion_ns // 1000)

    def _add_gpus(self, page: Page) -> None:
        self._gpus.add_to(page)
        for usage in self._memory.gpu.usage() if self._settings.allow_gpu_metrics else ():
            labels = {"gpu": str(usage.pop("gpu"))}
            for name, value in usage.items():
                if value is not None:
                    page.value(f"stubd_gpu_{name}", labels, value)

    def _add_machine(self, page: Page) -> None:
        settings = self._settings
        page.value("nv_pinned_memory_pool_total_bytes", {}, 0)
        page.value("nv_pinned_memory_pool_used_bytes", {}, 0)
        if not settings.allow_cpu_metrics:
            return
        if monotonic_ns() >= self._next_sample_ns:
            self._next_sample_ns = monotonic_ns() + int(settings.metrics_interval_ms * 1e6)
            self._cpu_percent = psutil.cpu_percent()
        memory = psutil.virtual_memory()
        page.value("nv_cpu_utilization", {}, round(self._cpu_percent / 100, 3))
        page.value("nv_cpu_memory_total_bytes", {}, memory.total)
        page.value("nv_cpu_memory_used_bytes", {}, memory.total - memory.available)


def _labels_of(model: Model) -> Labels:
    tags = sorted(model.config.metric_tags.items())
    # Prometheus keeps names that start with two underscores for itself.
    labels = {"_" + re.sub(r"[^a-zA-Z0-9_]", "_", key).lstrip("_"): text for key, text in tags}
    if model.namespace:
        labels["namespace"] = model.namespace
    return labels | {"model": model.name, "version": model.version_text}
