"""The manifests on a real Kubernetes API server, which has no nodes and so runs no pod."""

import json
import os
import secrets
import subprocess

import pytest
import trustme
import yaml

from bench.servers import free_ports
from tests.support.manual import ROOT, runs
from tests.support.shell import Shell
from tests.support.tools import running, tool

pytestmark = pytest.mark.timeout(300)

FOLDER = ROOT / "deploy" / "kubernetes"
CRD_VARIABLE = "STUBD_TEST_KSERVE_CRD"


@pytest.fixture(scope="module")
def kubeconfig(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("kubernetes"), trustme.CA()
    clients, peers, port = free_ports(3)
    etcd, url, token = (
        f"http://127.0.0.1:{clients}",
        f"https://127.0.0.1:{port}",
        secrets.token_hex(),
    )
    identity = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    identity.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    identity.private_key_pem.write_to_path(folder / "key.pem")
    (folder / "tokens.csv").write_text(f"{token},tester,1,system:masters\n")
    config = {
        "clusters": [{"name": "c", "cluster": {"server": url, "certificate-authority": "ca.pem"}}],
        "users": [{"name": "u", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    with (
        running(
            "etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls=http://127.0.0.1:{peers}",
            folder=folder,
            ready_url=f"{etcd}/health",
        ),
        running(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",  # the others refuse loopback
            f"--secure-port={port}",
            "--tls-cert-file=cert.pem",
            "--tls-private-key-file=key.pem",
            "--token-auth-file=tokens.csv",
            "--service-account-issuer=test",
            "--service-account-key-file=key.pem",
            "--service-account-signing-key-file=key.pem",
            "--disable-admission-plugins=ServiceAccount",  # no controller makes the default one
            folder=folder,
            ready_url=f"{url}/readyz",
            verify=folder / "ca.pem",
            headers={"Authorization": f"Bearer {token}"},
        ),
    ):
        yield folder / "kubeconfig"


@pytest.fixture(scope="module")
def kubectl(kubeconfig):
    def kubectl(*words, document=None):
        """What it refuses or warns of."""
        command = [tool("kubectl"), f"--kubeconfig={kubeconfig}", *words]
        env = {"HOME": str(kubeconfig.parent)}
        typed = json.dumps(document)
        done = subprocess.run(command, input=typed, env=env, capture_output=True, text=True)
        assert done.stderr or not done.returncode
        return done.stderr

    return kubectl


def refusal(kubectl, document):
    return kubectl("apply", "--validate=strict", "--dry-run=server", "-f-", document=document)


def first_resource(name):
    return next(yaml.safe_load_all((FOLDER / name).read_text()))


@runs("docs/deployment.md", text="kubectl apply")
def test_the_manuals_command_creates_the_deployment_and_its_service(kubeconfig, tmp_path, text):
    (tmp_path / "deploy").symlink_to(FOLDER.parent)
    shell = Shell(tmp_path)
    shell.env |= {"KUBECONFIG": str(kubeconfig), "HOME": str(tmp_path)}
    shell.env["PATH"] = f"{tool('kubectl').parent}{os.pathsep}{os.defpath}"
    assert shell.run(text).count("/stubd created") == 3


@pytest.mark.parametrize("name", sorted({*os.listdir(FOLDER)} - {"kserve.yaml"}))
def test_each_manifest_is_taken_without_a_warning(kubectl, name):
    assert kubectl("create", "namespace", namespace := name.removesuffix(".yaml")) == ""
    assert kubectl("apply", "--validate=strict", "-n", namespace, "-f", FOLDER / name) == ""


def test_what_no_schema_shows_would_be_refused(kubectl):
    deployment = first_resource("sidecar.yaml")
    deployment["metadata"]["name"] = "faulty"
    deployment["spec"]["template"]["spec"]["volumes"].pop()
    assert "Not found" in refusal(kubectl, deployment)


def test_the_serving_runtimes_container_makes_a_valid_pod(kubectl):
    runtime = first_resource("kserve.yaml")
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": runtime["metadata"]}
    assert refusal(kubectl, pod | {"spec": {"containers": runtime["spec"]["containers"]}}) == ""


@pytest.mark.skipif(
    CRD_VARIABLE not in os.environ,
    reason=f"{CRD_VARIABLE} does not name KServe's serving.kserve.io_servingruntimes.yaml",
)
def test_the_serving_runtime_fits_kserves_own_definition(kubectl):
    definition = ["-f", os.environ[CRD_VARIABLE]]
    kubectl("create", *definition)  # which may warn of the definition itself
    assert kubectl("wait", "--for=condition=Established", *definition) == ""
    runtime = first_resource("kserve.yaml")
    assert refusal(kubectl, runtime) == ""
    runtime["spec"]["supportedModelFormats"][0]["autoselect"] = True
    assert "autoselect" in refusal(kubectl, runtime)
