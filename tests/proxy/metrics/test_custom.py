import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException

from stubd.base.errors import ServingError
from stubd.metrics.custom import CustomMetrics
from stubd.metrics.exposition import Page
from tests.support.models import model
from tests.support.scraping import page, samples, value
from tests.support.waiting import wait_until

COUNTING = """
class TritonPythonModel:
    def initialize(self, args):
        self.family = pb_utils.MetricFamily("seen", "Requests", pb_utils.MetricFamily.COUNTER)
        self.seen = self.family.Metric({"by": args["model_name"]})

    def execute(self, requests):
        if given(requests[0]) < 0:
            os._exit(1)
        self.seen.increment(1)
        return [answer(OUT=[self.seen.value()])]
"""
ONE = np.float32([1])


@pytest.fixture(scope="module")
def server(serve_for_module):
    """Each test has a model to itself."""
    models = {name: model(COUNTING) for name in ("reloaded", "unloaded", "single")}
    models["pair"] = model(COUNTING, "instance_group { count: 2 kind: KIND_CPU }")
    return serve_for_module(models, "--model-control-mode=explicit", "--load-model=*")


def test_a_models_metric_survives_a_reload(server):
    server.infer("reloaded", IN=ONE)
    server.client("grpc").load_model("reloaded")
    server.wait_for_log("stopped 'reloaded'")
    server.infer("reloaded", IN=ONE)
    assert 'seen{by="reloaded"} 2\n' in page(server)


@pytest.mark.parametrize("name", ["single", "pair"])
def test_a_models_metric_survives_the_restart_of_an_instance(server, name):
    def all_are_up():
        return all(each.value for each in samples(server, "stubd_stub_up", model=name))

    for _ in range(2):
        server.infer(name, IN=ONE)
    with pytest.raises(InferenceServerException):
        server.infer(name, IN=-ONE)
    wait_until(all_are_up, "the restart")
    for _ in range(2):
        server.infer(name, IN=ONE)
    assert value(server, "seen", by=name) == 4


def test_a_models_metrics_go_when_it_is_unloaded(server):
    assert value(server, "seen", by="unloaded") == 0
    server.client("grpc").unload_model("unloaded")
    wait_until(lambda: "unloaded" not in page(server), "its metrics to go")
    assert samples(server, "seen", by="pair")


def test_a_model_that_takes_a_built_in_name_fails_to_load(serve):
    server = serve({"m": model(COUNTING.replace('"seen"', '"nv_inference_count"'))}, wait=False)
    assert server.process.wait(60) == 1
    assert "clashes with the server's counter 'nv_inference_count'" in server.log


@pytest.fixture
def metrics():
    return CustomMetrics()


def text_of(metrics):
    written = Page()
    metrics.add_to(written)
    return written.as_bytes().decode()


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("stubd_queue_depth", "gauge"),
        ("nv_inference_queue_summary_us_sum", "counter"),
        ("nv_inference", "histogram"),  # its samples would include nv_inference_count
        ("sizes_bucket", "gauge"),
    ],
)
def test_no_sample_can_share_its_name_with_another_familys(metrics, name, kind):
    metrics.account_for("one").open_family("sizes", "", "histogram")
    with pytest.raises(ServingError, match="clashes"):
        metrics.account_for("other").open_family(name, "", kind)


def test_help_and_labels_stay_text(metrics):
    text = 'a"} 1\nforged{x="\\n é\\'
    account = metrics.account_for("m")
    account.open_family("nv_of_its_own", text, "gauge")
    account.update(account.open("nv_of_its_own", {"user": text}, ()), "set", 0.5)
    (family,) = text_string_to_metric_families(text_of(metrics))
    assert family.documentation == text
    assert [(each.labels, each.value) for each in family.samples] == [({"user": text}, 0.5)]


@pytest.mark.parametrize("bounds", [(0.1, 1.0), (0.1, 1.0, float("inf"))])
def test_a_histogram_is_spelt_as_triton_spells_it(metrics, bounds):
    account = metrics.account_for("m")
    account.open_family("sizes", "Sizes", "histogram")
    key = account.open("sizes", {"z": "1", "a": "2"}, bounds)
    for size in 0.0, 1.0, 5.0:
        account.update(key, "observe", size)
    assert text_of(metrics).splitlines() == [
        "# HELP sizes Sizes",
        "# TYPE sizes histogram",
        'sizes_count{a="2",z="1"} 3',
        'sizes_sum{a="2",z="1"} 6',
        'sizes_bucket{a="2",z="1",le="0.1"} 1',
        'sizes_bucket{a="2",z="1",le="1"} 2',
        'sizes_bucket{a="2",z="1",le="+Inf"} 3',
    ]


@pytest.mark.parametrize("written", ["NaN", "+Inf", "-Inf", "1e+300", "-3"])
def test_every_float_can_be_scraped(metrics, written):
    account = metrics.account_for("m")
    account.open_family("level", "", "gauge")
    account.update(account.open("level", {}, ()), "set", float(written))
    assert text_of(metrics).endswith(f"\nlevel {written}\n")
