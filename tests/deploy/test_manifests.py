"""The manifests against Kubernetes' schemas, and what they say of stubd against a real one."""

import argparse
import ast
import json
import re
import subprocess
import sys

import numpy as np
import pytest
import yaml

from stubd.cli.serve_flags import add_serve_flags, settings_from
from tests.support.installs import ROOT
from tests.support.models import model, signature
from tests.support.prometheus import prometheus
from tests.support.pythons import make_venv, uv
from tests.support.waiting import wait_until

FOLDER = ROOT / "deploy" / "kubernetes"
KUBERNETES_VERSIONS = ["1.29", "1.37"]  # the first with sidecar containers on, and the newest
DEFAULT_GRACE_SECONDS = 30
# Its command passes over a kind that it has no schema for; its function raises.
VALIDATE = """
import json, sys, kubernetes_validate
for version in sys.argv[2:]:
    for resource in json.loads(sys.argv[1]):
        kubernetes_validate.validate(resource, version, strict=True)
"""


def resources(name):
    return list(yaml.safe_load_all((FOLDER / name).read_text()))


def pod_of(name):
    spec = resources(name)[0]["spec"]
    return spec["template"]["spec"] if "template" in spec else spec


def settings_of(container):
    parser = argparse.ArgumentParser()
    add_serve_flags(parser)
    assert container["args"][0] == "serve"
    settings, ignored = settings_from(parser.parse_args(container["args"][1:]))
    assert not ignored
    return settings


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    venv = make_venv(tmp_path_factory.mktemp("k8s"), sys.executable, "kubernetes-validate>=1.37")
    uv("pip", "install", "--no-deps", "--target", venv / "sdk", "kserve")
    return venv


def complaints(tools, documents):
    command = [tools / "bin" / "python", "-c", VALIDATE, json.dumps(documents)]
    done = subprocess.run([*command, *KUBERNETES_VERSIONS], capture_output=True, text=True)
    return done.stderr if done.returncode else ""


def kserve_types(tools):
    """By class of KServe's SDK, which is generated from its API: the type of each field."""
    types = {}
    for file in (tools / "sdk" / "kserve" / "models").glob("v1alpha1_*.py"):
        for kind in ast.parse(file.read_text()).body:
            if isinstance(kind, ast.ClassDef):
                assignments = [each for each in kind.body if isinstance(each, ast.Assign)]
                tables = {each.targets[0].id: ast.literal_eval(each.value) for each in assignments}
                fields = tables["attribute_map"].items()
                types[kind.name] = {key: tables["openapi_types"][name] for name, key in fields}
    return types


def check_against(types, kind, value):
    if kind in types:
        for key, each in value.items():
            check_against(types, types[kind][key], each)
    elif inner := re.fullmatch(r"(list)\[(\w+)\]|dict\(str, (\w+)\)", kind):
        assert isinstance(value, list if inner[1] else dict)
        for each in value if inner[1] else value.values():
            check_against(types, inner[2] or inner[3], each)
    else:  # Kubernetes' own types are checked as a pod
        assert type(value).__name__ == ("dict" if kind.startswith("V1") else kind)


def test_every_manifest_fits_the_schemas_of_kubernetes(tools):
    files = [each.name for each in FOLDER.iterdir() if each.name != "kserve.yaml"]
    documents = [each for name in files for each in resources(name)]
    assert len(documents) >= 5
    assert complaints(tools, documents) == ""


def test_the_schemas_catch_a_misspelt_field(tools):
    [deployment] = resources("stubd.yaml")
    deployment["spec"]["template"]["spec"]["containers"][0]["redinessProbe"] = {}
    assert "redinessProbe" in complaints(tools, [deployment])


def test_the_serving_runtime_fits_the_types_of_kserve(tools):
    [runtime], types = resources("kserve.yaml"), kserve_types(tools)
    check_against(types, "V1alpha1ServingRuntime", runtime)
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": runtime["metadata"]}
    assert complaints(tools, [pod | {"spec": {"containers": runtime["spec"]["containers"]}}]) == ""
    runtime["spec"]["supportedModelFormats"][0]["autoselect"] = True
    with pytest.raises(KeyError, match="autoselect"):
        check_against(types, "V1alpha1ServingRuntime", runtime)


@pytest.mark.parametrize("protocol", [None, "v2", "grpc-v2"])
def test_kserve_picks_the_runtime_whether_or_not_a_service_names_its_protocol(protocol):
    """The rule of KServe's GetSupportingRuntimes, for which a service's default is v1."""
    listed = resources("kserve.yaml")[0]["spec"].get("protocolVersions")
    assert not listed or (protocol or "v1") in listed


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module({"echo": model()})


@pytest.mark.parametrize("name", ["stubd.yaml", "sidecar.yaml", "kserve.yaml"])
def test_each_probe_asks_a_path_that_answers_on_the_port_that_stubd_opens(server, name):
    [container] = pod_of(name)["containers"]
    settings = settings_of(container)
    ports = {each["name"]: each["containerPort"] for each in container.get("ports", [])}
    assert ports.items() <= {
        (each, getattr(settings, f"{each}_port")) for each in ("http", "grpc", "metrics")
    }
    assert settings.http_address == "0.0.0.0" and "readinessProbe" in container
    for probe in [value["httpGet"] for key, value in container.items() if key.endswith("Probe")]:
        assert ports.get(probe["port"], probe["port"]) == settings.http_port
        assert server.get(probe["path"]).status_code == 200


@pytest.mark.parametrize("name", ["stubd.yaml", "sidecar.yaml", "kserve.yaml"])
def test_the_grace_period_covers_the_sleep_the_drain_and_finalize(name):
    pod = pod_of(name)
    [container] = pod["containers"]
    program, seconds = container["lifecycle"]["preStop"]["exec"]["command"]
    needed = int(seconds) + 2 * settings_of(container).exit_timeout_secs
    assert program == "sleep"
    assert needed < pod.get("terminationGracePeriodSeconds", DEFAULT_GRACE_SECONDS)


def test_the_sidecar_and_triton_share_an_address_and_shared_memory():
    pod = pod_of("sidecar.yaml")
    [triton], [stubd] = pod["initContainers"], pod["containers"]
    flags = dict(each.split("=") for each in triton["args"])
    assert settings_of(stubd).upstream == f"{flags['--grpc-address']}:{flags['--grpc-port']}"
    for container in triton, stubd:
        assert {"name": "shm", "mountPath": "/dev/shm"} in container["volumeMounts"]


def test_the_adapters_query_gives_the_autoscaler_the_mean_queue_time(serve, tmp_path):
    values = yaml.safe_load((FOLDER.parent / "prometheus-adapter.yaml").read_text())
    [rule], [metric] = values["rules"]["custom"], resources("autoscaler.yaml")[0]["spec"]["metrics"]
    assert metric["pods"]["metric"]["name"] == rule["name"]["as"]
    mean = rule["metricsQuery"].replace("<<.LabelMatchers>>", 'namespace="n",pod=~"p|q"')
    mean = mean.replace("<<.GroupBy>>", "pod")

    delayed = "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 100000 }"
    server = serve({"m": model(config=delayed + signature())})
    with prometheus(server, tmp_path, namespace="n", pod="p") as query:
        assert wait_until(lambda: query(mean), "two scrapes") == [({"pod": "p"}, 0)]
        assert query(rule["seriesQuery"])
        server.infer("m", IN=np.float32([[1]]))
        waited = int(server.statistics("m")["inference_stats"]["queue"]["ns"]) / 1e9
        wait_until(lambda: query(mean)[0][1], "the request to be scraped")
        assert query(mean)[0][1] == pytest.approx(waited, rel=0.01)
