"""Finds settings that cannot work or cannot go together, whether given as flags or keywords."""

import os
import re
from collections.abc import Iterator

from stubd.base.api_keys import read_keys
from stubd.base.origins import normal_origin
from stubd.base.settings import Settings

# Other limits take 0 for "off". These would refuse everything.
_NEVER_ZERO = (
    "http_max_input_size",
    "max_bytes_in_flight",
    "max_connections",
    "max_queued_requests",
)


def flag_for(name: str) -> str:
    return "--" + name.replace("_", "-")


def conflicts(settings: Settings) -> Iterator[str]:
    if not settings.model_repository and not settings.cloud_repository:
        yield "no model repository was given. Name its folder: stubd serve DIR"
    mode = settings.model_control_mode
    if settings.load_model and mode not in ("explicit", "on-demand"):
        yield "Use of '--load-model' requires setting '--model-control-mode=explicit' as well."
    if settings.watch and mode in ("explicit", "on-demand"):
        yield f"--watch loads every model, so it cannot go with --model-control-mode={mode}"
    for name in "idle_unload_seconds", "memory_budget_mb":
        if getattr(settings, name) and mode != "on-demand":
            yield f"{flag_for(name)} needs --model-control-mode=on-demand"
    for name in settings.preload:
        if not all(part.isidentifier() for part in name.split(".")):
            yield f"--preload takes the names of modules, as `import` does, and not {name!r}"
    if settings.watch and settings.cloud_repository:
        yield "--watch is for local folders. For a URL, use --model-control-mode=poll."
    if "*" in settings.load_model and len(settings.load_model) > 1:
        yield "Wildcard model name '*' must be the ONLY startup model if specified at all."
    if re.search(r"[\s/]", settings.model_config_name):
        yield "--model-config-name is the NAME in configs/NAME.pbtxt, with no space or slash"
    for name in _NEVER_ZERO:
        if not getattr(settings, name):
            yield f"{flag_for(name)} must be above 0"
    timeout = settings.backend_config.get("python", {}).get("stub-timeout-seconds", "1")
    if not timeout.isdecimal() or not int(timeout):
        yield f"stub-timeout-seconds must be a whole number above 0, not '{timeout}'"
    for keys in settings.backend_config.values():
        if not (size := keys.get("default-max-batch-size", "0")).isdecimal():
            yield f"default-max-batch-size must be a whole number, not '{size}'"
    for name, cache in settings.cache_config.items():
        if name != "local" or not cache.get("size", "").isdecimal():
            yield "stubd has one response cache, set with --cache-config=local,size=BYTES"
    for origin in settings.cors_origin:
        if origin != "*" and normal_origin(origin) is None:
            yield f"--cors-origin takes * or one site, such as https://example.com, not '{origin}'"
    if settings.api_keys_file:
        yield from read_keys(settings.api_keys_file)[1]
    yield from _port_conflicts(settings)
    for protocol in ("http", "grpc"):
        yield from _missing_tls_files(settings, protocol)


def unguarded_apis(settings: Settings) -> Iterator[str]:
    """Yields a warning for each protocol that leaves open an API that the other restricts."""
    if not (settings.allow_http and settings.allow_grpc):
        return
    http = "HTTP", "http_restricted_api", "allow_http"
    grpc = "gRPC", "grpc_restricted_protocol", "allow_grpc"
    for (guarded, keys, _), (name, own_keys, switch) in (http, grpc), (grpc, http):
        if apis := ",".join(sorted(getattr(settings, keys).keys() - getattr(settings, own_keys))):
            yield (
                f"{name} is open to every client for what {guarded} restricts: {apis}. Close it "
                f"with {flag_for(own_keys)}={apis}:HEADER=VALUE or {flag_for(switch)}=false."
            )


def _port_conflicts(settings: Settings) -> Iterator[str]:
    taken: dict[tuple[str, int], str] = {}
    for service in ("http", "grpc", "metrics"):
        address = getattr(settings, f"{service}_address")
        port = getattr(settings, f"{service}_port")
        if port and getattr(settings, f"allow_{service}"):
            other = taken.setdefault((address, port), service)
            if other != service:
                yield f"--{other}-port and --{service}-port are both {port}. Change one of them."


def _missing_tls_files(settings: Settings, protocol: str) -> Iterator[str]:
    needs = {"server_cert": "use_ssl", "server_key": "use_ssl", "root_cert": "use_ssl_mutual"}
    for file, switch in needs.items():
        if getattr(settings, f"{protocol}_{switch}"):
            path, flag = getattr(settings, f"{protocol}_{file}"), flag_for(f"{protocol}_{file}")
            if path is None:
                yield f"{flag_for(f'{protocol}_{switch}')} needs {flag}"
            elif not os.path.exists(path):
                yield f"{flag} names {path}, which does not exist"
