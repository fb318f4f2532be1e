"""URLs and credentials are only read here. No store is contacted."""

import json
import os

import pytest

from stubd.base.errors import ServingError
from stubd.base.settings import Settings
from stubd.repository.cloud.mirrors import Mirrors
from stubd.repository.cloud.urls import CREDENTIALS_VARIABLE, locate
from tests.support.manual import runs

AZURE = {"account_name": "me", "anon": True}


@pytest.fixture(autouse=True)
def no_credentials(monkeypatch):
    for name in CREDENTIALS_VARIABLE, *(name for name in os.environ if "AZURE_" in name):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def credentials(tmp_path, monkeypatch):
    monkeypatch.setenv(CREDENTIALS_VARIABLE, str(tmp_path / "credentials.json"))
    return tmp_path / "credentials.json"


@pytest.mark.parametrize(
    ("url", "protocol", "path", "options"),
    [
        ("s3://bucket", "s3", "bucket", {}),
        ("s3://my.bucket//a/b/", "s3", "my.bucket/a/b", {}),
        ("s3://bucket/at/12:30/x", "s3", "bucket/at/12:30/x", {}),
        ("s3://host:9000/bucket/a", "s3", "bucket/a", {"endpoint_url": "http://host:9000"}),
        ("s3://https://host:443/bucket", "s3", "bucket", {"endpoint_url": "https://host:443"}),
        ("s3://[::1]:9000/bucket", "s3", "bucket", {"endpoint_url": "http://[::1]:9000"}),
        ("gs://bucket/a", "gcs", "bucket/a", {}),
        ("as://me/container/a", "abfs", "container/a", AZURE),
        ("as://me.blob.core.windows.net/container", "abfs", "container", AZURE),
    ],
)
def test_each_of_tritons_forms_is_understood(url, protocol, path, options):
    location = locate(url)
    assert (location.protocol, location.path, location.options) == (protocol, path, options)


@pytest.mark.parametrize(
    "url", ["s3://", "s3://host:9000", "as://me", "s3://id:secret@bucket/a", "ftp://me:secret@host"]
)
def test_any_other_is_refused_without_being_repeated(url):
    with pytest.raises(ServingError, match="a model repository") as caught:
        locate(url)
    assert "secret" not in caught.value.message


def test_the_credentials_with_the_longest_prefix_are_used(credentials):
    credentials.write_text(
        json.dumps(
            {
                "s3": {
                    "s3://b": {"key_id": "i", "secret_key": "s", "region": "r"},
                    "": {"profile": "p"},
                },
                "gs": {"": "/key.json"},
                "as": {"": {"account_str": "me", "account_key": "k"}},
            }
        )
    )
    assert locate("s3://a").options == {"profile": "p"}
    assert locate("s3://b/x").options == {
        "key": "i",
        "secret": "s",
        "client_kwargs": {"region_name": "r"},
    }
    assert locate("gs://a").options == {"token": "/key.json"}
    assert locate("as://me/a").options["account_key"] == "k"


@pytest.mark.parametrize("text", [None, "{", "[]", '{"s3": []}', '{"s3": {"": "text"}}'])
def test_a_faulty_credential_file_is_named(credentials, text):
    if text:
        credentials.write_text(text)
    with pytest.raises(ServingError, match=CREDENTIALS_VARIABLE):
        locate("s3://a")


@runs("docs/repository.md", text="secret_key")
def test_the_credential_file_of_the_manual_is_understood(credentials, text):
    credentials.write_text(text)
    assert locate("s3://bucket").options == {"profile": "default"}
    assert locate("s3://other/models").options["client_kwargs"] == {"region_name": "eu-west-1"}
    assert locate("gs://bucket").options == {"token": "/secrets/service-account.json"}
    assert locate("as://me/a").options["account_key"] == "..."


def test_the_account_that_is_set_replaces_that_of_the_url(monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", "other")
    assert locate("as://me/a").options["account_name"] == "other"


def test_a_misspelt_way_to_sign_in_is_refused(monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_AUTH_TYPE", "managed")
    with pytest.raises(ServingError, match="managed_identity"):
        locate("as://me/a")


@pytest.mark.parametrize(
    ("url", "store"), [("s3://a", "AWS"), ("gs://a", "GCS"), ("as://me/a", "AZURE")]
)
def test_each_store_s_mount_directory_must_exist(monkeypatch, tmp_path, url, store):
    monkeypatch.setenv(f"TRITON_{store}_MOUNT_DIRECTORY", str(tmp_path / "absent"))
    with pytest.raises(ServingError, match=f"TRITON_{store}_MOUNT_DIRECTORY"):
        Mirrors(Settings(cloud_repository=[url])).close()
