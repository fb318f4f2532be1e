"""Every built-in metric. Dashboards know the `nv_` ones from Triton, so their names are fixed."""

from stubd.inference.statistics import COMPUTE_PHASES

FIRST_RESPONSE = "nv_inference_first_response_histogram_ms"
REQUEST_DURATION = "stubd_request_duration_seconds"

_PHASES = {
    "request": "from the arrival of a successful request to its last response",
    "queue": "that requests waited for an instance",
    "compute_input": "that stubs took to unpack inputs",
    "compute_infer": "in execute",
    "compute_output": "that stubs took to pack outputs",
}
_COUNTERS = {
    "nv_inference_request_success": "Requests that succeeded",
    "nv_inference_request_failure": "Requests that failed, by reason",
    "nv_inference_count": "Rows inferred successfully, without cache hits",
    "nv_inference_exec_count": "Calls of execute",
    **{f"nv_inference_{key}_duration_us": f"Microseconds {text}" for key, text in _PHASES.items()},
    "nv_cache_num_hits_per_model": "Requests answered from the cache",
    "nv_cache_hit_duration_per_model": "Microseconds of lookups that hit",
    "nv_cache_num_misses_per_model": "Requests not found in the cache",
    "nv_cache_miss_duration_per_model": "Microseconds of lookups that missed, and of insertions",
    "nv_energy_consumption": "Joules that a GPU has used since the server started",
    "stubd_stub_restarts_total": "Times that an instance's stub was replaced, by cause",
}
_GAUGES = {
    "nv_inference_pending_request_count": "Requests that have not started to execute",
    "nv_model_load_duration_secs": "Seconds that the last load took",
    "nv_pinned_memory_pool_total_bytes": "Always 0, since there is no pool of pinned memory",
    "nv_pinned_memory_pool_used_bytes": "Always 0, since there is no pool of pinned memory",
    "nv_cpu_utilization": "The machine's CPU use, from 0 to 1",
    "nv_cpu_memory_total_bytes": "The machine's memory",
    "nv_cpu_memory_used_bytes": "The machine's memory that is not available",
    "nv_gpu_utilization": "The share of time in which a GPU ran kernels, from 0 to 1",
    "nv_gpu_memory_total_bytes": "A GPU's memory",
    "nv_gpu_memory_used_bytes": "What all processes use of a GPU's memory",
    "nv_gpu_power_usage": "Watts that a GPU draws",
    "nv_gpu_power_limit": "Watts that a GPU may draw",
    "nv_cache_util": "How full the response cache is, from 0 to 1",
    "nv_cache_num_entries": "Responses in the cache",
    "nv_cache_num_hits": "Cache lookups that hit",
    "nv_cache_num_misses": "Cache lookups that missed",
    "nv_cache_num_lookups": "Cache lookups",
    "nv_cache_num_evictions": "Responses dropped from the cache to make room",
    "nv_cache_lookup_duration": "Microseconds of all cache lookups",
    "nv_cache_insertion_duration": "Microseconds of all cache insertions",
    "stubd_queue_depth": "Requests in the model's scheduler",
    "stubd_requests_in_flight": "Requests accepted and not yet ended",
    "stubd_gpu_pool_bytes": "What a GPU's pool of tensors has taken of its memory",
    "stubd_gpu_pool_used_bytes": "What tensors use of the pool",
    "stubd_gpu_pool_limit_bytes": "How far the pool may grow",
    "stubd_gpu_pool_overflow_bytes": "What was allocated for tensors that did not fit the pool",
    "stubd_gpu_memory_used_bytes": "What all processes use of a GPU that has a pool",
    "stubd_gpu_memory_total_bytes": "The memory of a GPU that has a pool",
    "stubd_stub_gpu_pool_bytes": "The tensors in GPU pools that the stub holds",
    "stubd_stub_gpu_memory_bytes": "The stub's own memory on all GPUs",
    "stubd_stub_up": "1 while the instance has a stub that responds",
    "stubd_stub_stalled": "1 while one execute has run far too long, and requests wait for it",
    "stubd_stub_memory_bytes": "The stub's private memory, and the input tensors that it holds",
    "stubd_heap_resident_bytes": "Shared memory that the tensor heap occupies",
}
_SUMMARIES = {
    **{f"nv_inference_{key}_summary_us": f"Microseconds {text}" for key, text in _PHASES.items()},
    "nv_cache_hit_summary_per_model": "Microseconds of lookups that hit",
    "nv_cache_miss_summary_per_model": "Microseconds of lookups that missed",
}

PHASES = ("request", "queue", *COMPUTE_PHASES)
# By name: the type, and the help.
BUILT_IN = {
    **{name: ("counter", text) for name, text in _COUNTERS.items()},
    **{name: ("gauge", text) for name, text in _GAUGES.items()},
    **{name: ("summary", text) for name, text in _SUMMARIES.items()},
    FIRST_RESPONSE: ("histogram", "Milliseconds from a request's arrival to its first response"),
    REQUEST_DURATION: ("histogram", "Seconds from the arrival of a successful request to its end"),
}
