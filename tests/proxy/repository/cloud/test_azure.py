"""Signing in to Azure, with the real libraries. One server on loopback plays store and identity."""

import json
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.support.installs import Fence, install_stubd
from tests.support.sidecar import write_certificates

pytestmark = pytest.mark.timeout(300)

CONTENT = b"weights"
DATE = "Mon, 01 Jan 2024 00:00:00 GMT"
LISTING = f"""<EnumerationResults ContainerName="%s"><Blobs><Blob><Name>models/m/file</Name>
<Properties><Last-Modified>{DATE}</Last-Modified><Etag>1</Etag><BlobType>BlockBlob</BlobType>
<Content-Length>{len(CONTENT)}</Content-Length></Properties><Metadata/></Blob></Blobs><NextMarker/>
</EnumerationResults>"""
COPY = """
import sys, adlfs
from pathlib import Path
from stubd.repository.cloud.bucket import Bucket

adlfs.AzureBlobFileSystem.account_host = sys.argv[1]  # in place of ACCOUNT.blob.core.windows.net
bucket = Bucket(sys.argv[2])
for _ in range(2):
    bucket.download("m/file", bucket.objects()["m/file"].size, Path("copy"))
"""


class Azure(BaseHTTPRequestHandler):
    """The container `public` lets in those who show no token. Any other takes its name as one."""

    def do_GET(self):
        url = urlsplit(self.path)
        if url.path == "/identity":
            (token,) = parse_qs(url.query).get("client_id", ["system"])
            granted = {"access_token": token, "expires_on": 1 << 32, "resource": "storage"}
            return self.reply(200, json.dumps(granted))
        container = url.path.split("/")[2]
        expected = None if container == "public" else f"Bearer {container}"
        if self.headers["Authorization"] != expected:
            return self.reply(403 if self.headers["Authorization"] else 404, "")
        if "comp=list" in url.query:
            return self.reply(200, LISTING % container, {"Content-Type": "application/xml"})
        if not url.path.endswith("/m/file"):
            return self.reply(404, "")
        about = {"Last-Modified": DATE, "ETag": '"1"', "x-ms-blob-type": "BlockBlob"}
        about["Content-Range"] = f"bytes 0-{len(CONTENT) - 1}/{len(CONTENT)}"
        return self.reply(200 if self.command == "HEAD" else 206, CONTENT.decode(), about)

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, text, headers=None):
        self.send_response(status)
        usual = {"Content-Length": len(text), "Content-Type": "application/json"}
        for name, value in (usual | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode() * (self.command == "GET"))


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return install_stubd(tmp_path_factory.mktemp("azure"), extra="azure")


@pytest.fixture
def copy(python, tmp_path):
    pem, fence = write_certificates(tmp_path), Fence(tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem["cert"], pem["key"])

    def copy(container, **variables):
        address = f"127.0.0.1:{azure.server_port}"
        variables |= {"IDENTITY_ENDPOINT": f"https://{address}/identity", "IDENTITY_HEADER": "x"}
        variables |= dict.fromkeys(["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"], str(pem["ca"]))
        command = [python, "-c", COPY, f"{address}/me", f"as://me/{container}/models"]
        subprocess.run(command, cwd=tmp_path, env=fence.env | variables, check=True)
        return (tmp_path / "copy").read_bytes()

    with ThreadingHTTPServer(("127.0.0.1", 0), Azure) as azure:
        azure.socket = tls.wrap_socket(azure.socket, server_side=True)
        threading.Thread(target=azure.serve_forever, args=[0.05]).start()
        yield copy
        azure.shutdown()
    fence.check()


def test_a_public_container_needs_no_credentials(copy):
    assert copy("public") == CONTENT


def test_a_private_container_is_read_with_azure_s_default_credentials(copy):
    assert copy("system") == CONTENT


def test_a_managed_identity_is_chosen_by_its_client_id(copy):
    variables = {"AZURE_STORAGE_AUTH_TYPE": "managed_identity", "AZURE_STORAGE_CLIENT_ID": "mine"}
    assert copy("mine", **variables) == CONTENT


def test_the_credential_file_can_ask_for_a_managed_identity_over_a_key(copy, tmp_path):
    file = tmp_path / "credentials.json"
    file.write_text(json.dumps({"as": {"": {"auth_type": "managed_identity", "client_id": ""}}}))
    variables = {"TRITON_CLOUD_CREDENTIAL_PATH": str(file), "AZURE_STORAGE_KEY": "a2V5"}
    assert copy("system", **variables) == CONTENT
