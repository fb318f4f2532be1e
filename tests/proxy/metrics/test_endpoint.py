import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import psutil
import pytest
import requests
from tritonclient.utils import InferenceServerException

from tests.support.models import model, signature
from tests.support.scraping import page, samples, value
from tests.support.waiting import wait_until

ONE = np.float32([1])
FIRST_RESPONSE = "nv_inference_first_response_histogram_ms"
ODD_TEXT = 'a"} 1\nforged{x="\\n é'

MOODY = """
class TritonPythonModel:
    def execute(self, requests):
        return [self.respond(given(request)) for request in requests]

    def respond(self, values):
        mark("pid", os.getpid())
        if values.flat[0] < 0:
            return pb_utils.InferenceResponse(error=pb_utils.TritonError("negative"))
        if values.flat[0] == 2:
            hold("busy")
        if values.flat[0] == 3:
            os._exit(1)
        if values.flat[0] == 4:
            self.ballast = b"x" * (100 << 20)
        if values.flat[0] == 5:
            self.kept = values
        return answer(OUT=values)
"""
STREAM = """
class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            pb_utils.stream(request, [{"OUT": given(request)}] * 3)
"""
DECOUPLED = signature() + "model_transaction_policy { decoupled: true }\n"
CACHED = signature() + "response_cache { enable: true }"


def buckets(bounds, family=FIRST_RESPONSE):
    return f"""model_metrics {{ metric_control {{
        metric_identifier {{ family: "{family}" }} histogram_options {{ buckets: {bounds} }}
    }} }}"""


@pytest.fixture(scope="module")
def server(serve_for_module):
    """Each test has a model to itself."""
    tags = r"""
        metric_tags { key: "team" value: "a\"} 1\nforged{x=\"\\n é" }
        metric_tags { key: "cost-centre" value: "7" }
    """
    return serve_for_module(
        {
            "idle": model(config=signature()),
            "rows": model(config=signature() + "max_batch_size: 8"),
            "tagged": model(config=signature() + tags),
            "cached": model(config=CACHED),
            **{name: model(MOODY, signature()) for name in ("moody", "dying", "growing")},
        },
        "--cache-config=local,size=100000",
    )


def test_a_model_has_its_metrics_from_the_load_on_spelt_as_triton_does(server):
    lines = page(server).split("\n")
    assert "# TYPE nv_inference_request_success counter" in lines
    assert 'nv_inference_request_success{model="idle",version="1"} 0' in lines
    assert 'nv_inference_request_failure{model="idle",reason="BACKEND",version="1"} 0' in lines
    assert 'nv_inference_queue_duration_us{model="idle",version="1"} 0' in lines
    assert value(server, "nv_model_load_duration_secs", model="idle") > 0


def test_the_latency_histogram_is_the_only_distribution_that_is_on_by_default(server):
    assert re.findall(r"# TYPE (\w+) (?:summary|histogram)", page(server)) == [
        "stubd_request_duration_seconds"
    ]


def test_requests_rows_and_times_agree_with_the_statistics(server):
    for protocol in "http", "grpc":
        server.infer("rows", protocol, IN=np.ones((3, 1), np.float32))
    assert value(server, "nv_inference_request_success", model="rows") == 2
    assert value(server, "nv_inference_count", model="rows") == 6
    assert value(server, "nv_inference_exec_count", model="rows") == 2
    durations = server.statistics("rows")["inference_stats"]
    for metric, phase in ("request", "success"), ("queue", "queue"), ("compute_infer",) * 2:
        scraped = value(server, f"nv_inference_{metric}_duration_us", model="rows")
        assert scraped == durations[phase]["ns"] // 1000 > 0


def test_a_response_with_an_error_counts_as_a_failure(server):
    for number in -1, 1, -1:
        with suppress(InferenceServerException):
            server.infer("moody", IN=ONE * number)
    assert value(server, "nv_inference_request_success", model="moody") == 1
    assert value(server, "nv_inference_request_failure", model="moody", reason="BACKEND") == 2
    assert value(server, "nv_inference_count", model="moody") == 1


def test_tags_become_labels_and_their_text_stays_text(server):
    (sample,) = samples(server, "nv_inference_count", model="tagged")
    assert sample.labels == {
        "_team": ODD_TEXT,
        "_cost_centre": "7",
        "model": "tagged",
        "version": "1",
    }
    assert not samples(server, "forged")


def test_a_cache_hit_is_a_success_but_no_inference(server):
    for _ in range(3):
        server.infer("cached", IN=ONE)
    expected = {
        "nv_inference_request_success": 3,
        "nv_inference_count": 1,
        "nv_inference_exec_count": 1,
        "nv_cache_num_hits_per_model": 2,
        "nv_cache_num_misses_per_model": 1,
    }
    assert {name: value(server, name, model="cached") for name in expected} == expected
    assert value(server, "nv_cache_num_lookups") == 3
    assert value(server, "nv_cache_num_entries") == 1
    assert not samples(server, "nv_cache_num_hits_per_model", model="idle")


def test_restarts_are_counted_by_cause(server):
    def restarts():
        found = samples(server, "stubd_stub_restarts_total", model="dying")
        return {each.labels["cause"]: each.value for each in found if each.value}

    with pytest.raises(InferenceServerException):
        server.infer("dying", IN=ONE * 3)
    assert restarts() == {"exit": 1}
    server.infer("dying", IN=ONE)
    assert value(server, "stubd_stub_up", model="dying") == 1
    os.kill(int(server.marks("pid")[-1]), signal.SIGSEGV)
    wait_until(lambda: restarts() == {"exit": 1, "signal": 1}, "the second restart")


def test_a_stubs_memory_follows_what_its_model_holds(server):
    def megabytes():
        return value(server, "stubd_stub_memory_bytes", model="growing") / 2**20

    assert wait_until(megabytes, "a first sample") < 100
    server.infer("growing", IN=ONE * 4)
    wait_until(lambda: megabytes() > 100, "the ballast to show")


def test_a_tensor_that_a_model_keeps_shows_in_the_heap(server):
    assert value(server, "stubd_heap_resident_bytes") < 16 << 20
    server.infer("growing", "http", IN=np.full(4 << 20, 5, np.float32))
    assert value(server, "stubd_heap_resident_bytes") >= 16 << 20


def test_the_machines_cpu_and_memory_are_reported(server):
    total = value(server, "nv_cpu_memory_total_bytes")
    assert total == psutil.virtual_memory().total
    assert 0 < value(server, "nv_cpu_memory_used_bytes") < total
    assert 0 <= value(server, "nv_cpu_utilization") <= 1


def test_the_metrics_port_serves_nothing_else(server):
    assert requests.get(server.url("/v2/health/live", "metrics")).status_code == 404
    assert requests.post(server.url("/metrics", "metrics")).status_code == 405
    assert server.get("/metrics").status_code == 404


def test_waiting_and_rejected_requests_show_while_a_model_is_busy(serve):
    server = serve({"m": model(MOODY, signature())}, "--max-queued-requests=2")
    with ThreadPoolExecutor() as threads:
        calls = [threads.submit(server.infer, "m", IN=ONE * 2)]
        server.wait_at_gate("busy")
        calls += [threads.submit(server.infer, "m", IN=ONE) for _ in range(2)]
        try:
            wait_until(lambda: value(server, "stubd_queue_depth") == 2, "two requests to wait")
            assert value(server, "nv_inference_pending_request_count") == 2
            assert value(server, "stubd_requests_in_flight") == 3
            with pytest.raises(InferenceServerException):
                server.infer("m", IN=ONE)
        finally:
            server.open_gate("busy")
    assert all(call.result() for call in calls)
    assert value(server, "nv_inference_pending_request_count") == 0
    assert value(server, "nv_inference_request_failure", reason="REJECTED") == 1


@pytest.fixture(scope="module")
def configured(serve_for_module):
    settings = [
        "counter_latencies=false",
        "summary_latencies=true",
        "summary_quantiles=0.1:0.01,1:0",
        "histogram_latencies=true",
    ]
    return serve_for_module(
        {
            "m": model(config=CACHED),
            "reloaded": model(config=signature()),
            "stream": model(STREAM, DECOUPLED + buckets([0, 1e6])),
            "usual_stream": model(STREAM, DECOUPLED),
        },
        *(f"--metrics-config={each}" for each in settings),
        "--cache-config=local,size=100000",
        "--allow-cpu-metrics=false",
        "--model-namespacing=true",
        "--model-control-mode=explicit",
        "--load-model=*",
    )


def test_what_is_turned_off_is_left_out(configured):
    assert "_duration_us" not in page(configured)
    assert "nv_cpu_" not in page(configured)


def test_a_namespace_is_a_label(configured):
    (sample,) = samples(configured, "nv_inference_count", model="m")
    assert sample.labels["namespace"] == str(configured.repository)


def test_summaries_have_the_quantiles_that_were_asked_for(configured):
    for _ in range(3):
        configured.infer("m", IN=ONE)
    found = samples(configured, "nv_inference_request_summary_us", model="m")
    assert [each.labels["quantile"] for each in found] == ["0.1", "1"]
    total = value(configured, "nv_inference_request_summary_us_sum", model="m")
    assert 0 < found[0].value <= found[1].value < total
    counts = {
        "nv_inference_request_summary_us_count": 3,
        "nv_inference_compute_infer_summary_us_count": 1,
        "nv_cache_hit_summary_per_model_count": 2,
        "nv_cache_miss_summary_per_model_count": 1,
    }
    assert {name: value(configured, name, model="m") for name in counts} == counts


def test_counters_go_on_and_summaries_work_after_a_reload(configured):
    configured.infer("reloaded", IN=ONE)
    configured.client("grpc").load_model("reloaded")
    configured.infer("reloaded", IN=ONE)
    assert value(configured, "nv_inference_request_success", model="reloaded") == 2
    assert value(configured, "nv_inference_queue_summary_us_count", model="reloaded") == 1


def test_only_a_streams_first_response_goes_into_the_histogram(configured):
    def counts(name):
        found = samples(configured, f"{FIRST_RESPONSE}_bucket", model=name)
        return {each.labels["le"]: each.value for each in found}

    events = configured.post("/v2/models/stream/generate_stream", {"IN": 1}).text
    assert events.count("data:") == 3
    assert counts("stream") == {"0": 0, "1000000": 1, "+Inf": 1}
    assert counts("usual_stream") == {"100": 0, "500": 0, "2000": 0, "5000": 0, "+Inf": 0}
    assert counts("m") == {}


@pytest.mark.parametrize(
    ("config", "cause"),
    [(buckets([2, 1]), "must increase"), (buckets([1], "nv_other"), "names 'nv_other'")],
)
def test_model_metrics_that_cannot_be_honoured_fail_the_load(serve, config, cause):
    server = serve({"m": model(STREAM, DECOUPLED + config)}, wait=False)
    assert server.process.wait(60) == 1
    assert cause in server.log
