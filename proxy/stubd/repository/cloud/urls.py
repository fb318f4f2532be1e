"""Triton's cloud URLs and credential file, as arguments for fsspec."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from stubd.base.errors import ServingError
from stubd.base.log import log

CREDENTIALS_VARIABLE = "TRITON_CLOUD_CREDENTIAL_PATH"
MANAGED_IDENTITY = "managed_identity"  # an option that is not fsspec's: a client id, or None

_HOST = r"[\w.-]+|\[[0-9a-fA-F:]+\]"
_PATH = r"(?P<path>[\w.-]+(?:/.*)?)"
_FORMS = {
    "s3": (
        rf"(?:(?P<transport>https?://)?(?P<endpoint>(?:{_HOST}):\d+)/)?{_PATH}",
        "s3://BUCKET/PATH or s3://[https://]HOST:PORT/BUCKET/PATH",
    ),
    "gs": (_PATH, "gs://BUCKET/PATH"),
    "as": (
        rf"(?P<account>\w+)(?:\.blob\.core\.windows\.net)?/{_PATH}",
        "as://ACCOUNT/CONTAINER/PATH",
    ),
}
_S3_OPTIONS = {
    "key_id": "key",
    "secret_key": "secret",
    "session_token": "token",
    "profile": "profile",
}
_AZURE_VARIABLES = {
    "account_str": "AZURE_STORAGE_ACCOUNT",
    "account_key": "AZURE_STORAGE_KEY",
    "auth_type": "AZURE_STORAGE_AUTH_TYPE",
    "client_id": "AZURE_STORAGE_CLIENT_ID",
}


class Location(NamedTuple):
    protocol: str  # fsspec's
    extra: str  # stubd's extra that installs the protocol
    path: str  # starts with the bucket
    options: dict[str, Any]
    fallback: dict[str, Any] | None = None  # tried if `options` list nothing


def is_url(repository: object) -> bool:
    return isinstance(repository, str) and re.match(r"\w+://", repository) is not None


def locate(url: str) -> Location:
    scheme, _, rest = url.partition("://")
    # Errors do not quote the URL, because a malformed one may hold a password.
    if scheme not in _FORMS:
        raise ServingError(
            f"a model repository cannot be at {scheme}://. Use a folder, s3://, gs:// or as://."
        )
    pattern, form = _FORMS[scheme]
    found = re.fullmatch(pattern, rest)
    if found is None:
        raise ServingError(
            f"a model repository at {scheme}:// must have the form {form}. Credentials go in the "
            "environment."
        )
    path = re.sub("/+", "/", found["path"]).rstrip("/")
    credentials = _credentials(scheme, url)
    if scheme == "gs":
        return Location("gcs", "gcs", path, {"token": credentials} if credentials else {})
    if scheme == "as":
        return Location("abfs", "azure", path, *_azure_options(found["account"], credentials))
    options = {ours: credentials[key] for key, ours in _S3_OPTIONS.items() if credentials.get(key)}
    is_signed = bool(options)
    if credentials.get("region"):
        options["client_kwargs"] = {"region_name": credentials["region"]}
    if found["endpoint"]:
        options["endpoint_url"] = (found["transport"] or "http://") + found["endpoint"]
    return Location("s3", "s3", path, options, None if is_signed else options | {"anon": True})


def _azure_options(
    in_url: str, entry: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """`entry` is from the credential file, and takes the place of the variables."""
    given = entry or {key: os.environ.get(name) for key, name in _AZURE_VARIABLES.items()}
    account = {"account_name": given.get("account_str") or in_url}
    if account["account_name"] != in_url:
        log.warning(f"using the Azure account '{account['account_name']}' for as://{in_url}")
    signed = account | {"anon": False}
    match given.get("auth_type") or "key":
        case "managed_identity":
            return signed | {MANAGED_IDENTITY: given.get("client_id") or None}, None
        case "default":
            return signed, None
        case "key":
            if key := given.get("account_key") or os.environ.get("AZURE_STORAGE_KEY"):
                return signed | {"account_key": key}, None
            return account | {"anon": True}, signed
    raise ServingError(
        f"AZURE_STORAGE_AUTH_TYPE, or auth_type in {CREDENTIALS_VARIABLE}, must be key, "
        f"managed_identity or default, not '{given['auth_type']}'"
    )


def _credentials(scheme: str, url: str) -> Any:
    """The entry with the longest prefix of the URL: for gs:// a file's path, else a dict."""
    kind = str if scheme == "gs" else dict
    if not (file := os.environ.get(CREDENTIALS_VARIABLE)):
        return kind()
    subject = f"{CREDENTIALS_VARIABLE} ({file})"
    try:
        entries = json.loads(Path(file).read_bytes()).get(scheme, {})
        prefixes = [prefix for prefix, _ in entries.items() if url.startswith(prefix)]
    except OSError as error:
        raise ServingError(f"cannot read {subject}: {error.strerror}") from None
    except (ValueError, AttributeError):
        raise ServingError(f"{subject} must be JSON, by scheme and then by URL prefix") from None
    entry = entries[max(prefixes, key=len)] if prefixes else kind()
    if not isinstance(entry, kind):
        raise ServingError(f"each '{scheme}' entry of {subject} must be a {kind.__name__}")
    return entry
