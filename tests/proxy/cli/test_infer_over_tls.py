import pytest
import trustme

from tests.support.commands import run_stubd
from tests.support.models import model

ANSWER = "OUT INT64 [2] [1, 2]\n"


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("pems"), trustme.CA()
    client = authority.issue_cert("client")
    for name, blob in {
        "root": authority.cert_pem,
        "other_root": trustme.CA().cert_pem,
        "server": authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem,
        "cert": client.cert_chain_pems[0],
        "key": client.private_key_pem,
        "both": client.private_key_and_cert_chain_pem,
    }.items():
        blob.write_to_path(folder / name)
    return folder


@pytest.fixture(scope="module")
def servers(serve_for_module, pems):
    files = {"server-cert": "server", "server-key": "server", "root-cert": "root"}
    flags = [f"--grpc-{flag}={pems / name}" for flag, name in files.items()]
    return {
        "tls": serve_for_module({"m": model()}, "--grpc-use-ssl", *flags),
        "mutual": serve_for_module({"m": model()}, "--grpc-use-ssl-mutual", *flags),
    }


@pytest.fixture
def infer(servers, pems, monkeypatch):
    def infer(kind, flags, **variables):
        server = servers[kind]
        words = flags.replace("ADDRESS", server.address("grpc")).split()
        words += [] if "--url" in flags else ["--pid", server.pid]
        return run_stubd("infer", "m", "IN=1,2", *words, env=server.env | variables)

    monkeypatch.chdir(pems)
    return infer


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("tls", "--root-cert=root"),
        ("tls", "--root-cert=root --url=ADDRESS"),
        ("mutual", "--root-cert=root --client-cert=cert --client-key=key"),
        ("mutual", "--root-cert=root --client-cert=both"),
    ],
)
def test_it_is_answered(infer, kind, flags):
    result = infer(kind, flags)
    assert (result.stdout, result.stderr) == (ANSWER, "")


def test_grpcs_alone_trusts_the_default_authorities(infer):
    result = infer("tls", "--url=grpcs://ADDRESS", GRPC_DEFAULT_SSL_ROOTS_FILE_PATH="root")
    assert (result.stdout, result.stderr) == (ANSWER, "")


@pytest.mark.parametrize(
    ("kind", "flags", "words"),
    [
        ("tls", "", "does it need TLS"),
        ("tls", "--url=grpcs://ADDRESS", "CERTIFICATE_VERIFY_FAILED"),
        ("tls", "--root-cert=other_root", "CERTIFICATE_VERIFY_FAILED"),
        ("tls", "--root-cert=absent", "cannot read --root-cert absent: No such file"),
        ("tls", "--root-cert=key", "--root-cert key is not a PEM certificate"),
        ("mutual", "--root-cert=root", "--client-cert"),
        ("mutual", "--client-cert=cert", "its unencrypted key"),
        ("mutual", "--client-cert=cert --client-key=server", "its unencrypted key"),
        ("mutual", "--client-key=key", "needs --client-cert"),
    ],
)
def test_a_refusal_is_one_line_with_its_cause(infer, kind, flags, words):
    result = infer(kind, flags)
    [line] = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (2, "") and words in line
