import json
import os
from textwrap import indent

import requests

from tests.support.commands import crash
from tests.support.manual import runs
from tests.support.models import ECHO, model, write_models
from tests.support.otlp import Receiver
from tests.support.prometheus import prometheus
from tests.support.tools import tool
from tests.support.waiting import wait_until

PAGE = "docs/observability.md"
ADD = "stubd infer add_sub INPUT0=1,2,3,4 INPUT1=1,1,1,1"


def metrics(server):
    return requests.get(server.url("/metrics", "metrics"), timeout=60).text


@runs(PAGE, scrape="/metrics", logging="/v2/logging")
def test_curl_reads_a_metric_and_changes_the_log(shell, scrape, logging):
    shell.run(f"stubd serve models\n{ADD}")
    assert '{model="add_sub",version="1"} 1\n' in shell.run(scrape)
    assert json.loads(shell.run(logging))["log_verbose_level"] == 1
    crash(shell.server)
    shell.server.wait_for_log('{"time":')


@runs(PAGE, text="increase(")
def test_the_query_shows_a_models_first_crash(shell, text):
    shell.run("stubd serve models")
    with prometheus(shell.server, shell.folder) as query:
        wait_until(lambda: query("stubd_stub_up"), "the first scrape")
        assert query(text) == []
        crash(shell.server)
        [(labels, _)] = wait_until(lambda: query(text), "the crash to show")
    assert labels == {"model": "crash", "cause": "signal"}


@runs("docs/metrics.md", buckets="model_metrics")
@runs(PAGE, own="MetricFamily")
def test_a_model_sets_its_buckets_and_has_a_metric_of_its_own(shell, buckets, own):
    with (shell.folder / "models/countdown/config.pbtxt").open("a") as config:
        config.write(buckets)
    code = ECHO + indent(own + "    self.tokens.increment(3)", " " * 4)
    write_models(shell.folder / "models", {"m": model(code)})
    shell.run("stubd serve models --metrics-config histogram_latencies=true")
    shell.run("stubd infer countdown START=1")
    page = metrics(shell.server)
    assert 'le="250"' in page and 'le="500"' not in page
    assert 'tokens{model="m"} 3' in page


@runs(PAGE, start="--trace-config", change="trace/setting")
def test_a_model_whose_rate_is_1_has_its_first_request_traced(shell, start, change):
    shell.env["OTEL_BSP_SCHEDULE_DELAY"] = "10"
    with Receiver() as collector, shell:
        shell.run(start, {"127.0.0.1:4318/v1/traces": collector.url})
        shell.run(change + ADD)
        wait_until(lambda: "add_sub" in [each.name for each in collector.spans], "its span")


@runs(PAGE, entry='"fields"')
def test_a_printed_object_is_logged_as_shown(shell, entry):
    shown = json.loads(entry)
    write_models(shell.folder / "one", {"m": model(f"print({shown['message']!r})" + ECHO)})
    shell.run("stubd serve one --log-format=json")
    shell.server.wait_for_log('"fields"')
    [line] = [each for each in shell.server.log.splitlines() if '"fields"' in each]
    assert json.loads(line) | {"time": shown["time"]} == shown


@runs("docs/protocols.md", text="grpcurl")
def test_grpcurl_needs_no_proto_files(shell, text):
    shell.env["PATH"] += f"{os.pathsep}{tool('grpcurl').parent}"
    shell.run("stubd serve models")
    printed = shell.run(text)
    assert '"SERVING"' in printed and '"INPUT0"' in printed
