"""Everything about a server that can be set.

Each field is also the flag of `stubd serve` with the same name. Its type says how the flag is
parsed, its annotation is the flag's help, and its class is the heading in `--help`.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from stubd.base.cgroups import usable_cores

MIB = 1 << 20
GIB = 1 << 30

BOOLEANS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


class ApiKey(NamedTuple):
    """The header that a request to a restricted API must carry."""

    header: str
    value: str


class ResourceLimit(NamedTuple):
    """How much of one resource the rate limiter may hand out."""

    name: str
    amount: int
    device: int | None = None  # None: on every device


@dataclass(kw_only=True)
class _Models:
    """models"""

    model_repository: Annotated[list[Path], "a folder of models"] = field(default_factory=list)
    cloud_repository: Annotated[
        list[str], "models at an s3://, gs:// or as:// URL; any DIR may be such a URL too"
    ] = field(default_factory=list)
    model_control_mode: Annotated[
        Literal["none", "poll", "explicit", "on-demand"],
        "load models at start, as files change, by the load API, or at their first request",
    ] = "none"
    load_model: Annotated[
        list[str], "a model to load at start, in explicit or on-demand mode; * for all"
    ] = field(default_factory=list)
    idle_unload_seconds: Annotated[float, "on demand, unload a model idle this long; 0 is off"] = (
        0.0
    )
    memory_budget_mb: Annotated[
        int, "on demand, unload the least recently used models above this; 0 is off"
    ] = 0
    preload: Annotated[list[str], "modules that all stubs share, such as torch,transformers"] = (
        field(default_factory=list)
    )
    repository_poll_secs: Annotated[float, "how often poll mode looks for changes"] = 15.0
    exit_on_error: Annotated[bool, "exit if a model fails to load at start"] = True
    strict_readiness: Annotated[bool, "be ready only while every model is"] = True
    disable_auto_complete_config: Annotated[bool, "never call auto_complete_config"] = False
    model_config_name: Annotated[str, "prefer configs/TEXT.pbtxt to config.pbtxt"] = ""
    model_load_thread_count: Annotated[int, "loads at once; 0 is twice the cores, at least 4"] = 0
    model_load_retry_count: Annotated[int, "further tries after a failed load"] = 0
    model_namespacing: Annotated[bool, "let repositories have models of the same name"] = False
    allow_model_upload: Annotated[bool, "let the load API bring files, and so run code"] = False
    cpu_fallback: Annotated[bool, "run KIND_GPU instances on the CPU if there is no GPU"] = False
    install_requirements: Annotated[bool, "build the environments that models declare"] = False
    environment_cache: Annotated[
        Path | None, "where environments are kept, if not ~/.cache/stubd/environments"
    ] = None
    backend_directory: Annotated[Path | None, "a folder of backends, each NAME/model.py"] = None
    backend_config: Annotated[
        dict[str, dict[str, str]], "a backend's setting, such as python,stub-timeout-seconds=30"
    ] = field(default_factory=dict)


@dataclass(kw_only=True)
class _Editing:
    """the edit loop"""

    watch: Annotated[bool, "load models as soon as their files change"] = False
    debug: Annotated[list[str], "a model whose breakpoint() prompts in this terminal"] = field(
        default_factory=list
    )


@dataclass(kw_only=True)
class _Server:
    """server"""

    host: Annotated[str, "the address for HTTP, gRPC and metrics alike"] = "127.0.0.1"
    id: Annotated[str, "the name in the server's metadata"] = "stubd"
    front_ends: Annotated[
        int | None, "processes that serve clients' connections; the default follows the cores"
    ] = None
    exit_timeout_secs: Annotated[float, "how long requests may take to drain at exit"] = 30.0
    api_keys_file: Annotated[Path | None, "keys, one a line, of which a client must send one"] = (
        None
    )
    allow_client_shm: Annotated[bool, "let clients register shared memory"] = False
    cache_config: Annotated[
        dict[str, dict[str, str]], "turn on the response cache with local,size=BYTES"
    ] = field(default_factory=dict)
    rate_limit: Annotated[
        Literal["off", "execution_count"], "whether instances wait for their resources"
    ] = "off"
    rate_limit_resource: Annotated[list[ResourceLimit], "how much of a resource there is"] = field(
        default_factory=list
    )


@dataclass(kw_only=True)
class _Limits:
    """limits"""

    execute_timeout_seconds: Annotated[float, "replace a stub stuck this long; 0 is off"] = 0.0
    initialize_timeout_seconds: Annotated[float, "fail a load that takes longer; 0 is off"] = 0.0
    max_memory_mb: Annotated[int, "replace a stub that grows beyond this; 0 is off"] = 0
    max_requests: Annotated[int, "replace a stub after this many requests; 0 is off"] = 0
    max_connections: Annotated[int, "open client connections"] = 10_000
    max_bytes_in_flight: Annotated[int, "bytes of all requests under way"] = 8 * GIB
    max_queued_requests: Annotated[int, "requests waiting for one model"] = 100_000
    cuda_memory_pool_byte_size: Annotated[
        dict[int, int], "how far a GPU's pool of tensors may grow, if not to 4 GiB"
    ] = field(default_factory=dict)
    stream_buffer_bytes: Annotated[int, "unread bytes at which a stream's sender waits"] = 16 * MIB
    stream_stall_seconds: Annotated[float, "cancel a stream that is unread for this long"] = 30.0


@dataclass(kw_only=True)
class _Http:
    """HTTP"""

    allow_http: Annotated[bool, "serve HTTP"] = True
    http_address: Annotated[str, "the address to listen on, if not that of --host"] = ""
    http_port: Annotated[int, "the port; 0 is any free one"] = 8000
    http_unix_socket: Annotated[Path | None, "a Unix socket to listen on as well"] = None
    reuse_http_port: Annotated[bool, "share the port with other servers"] = False
    http_max_input_size: Annotated[int, "the largest request body, in bytes"] = 2 * GIB
    http_header_forward_pattern: Annotated[str, "headers that match become parameters"] = ""
    http_restricted_api: Annotated[dict[str, ApiKey], "APIs that need a header"] = field(
        default_factory=dict
    )
    cors_origin: Annotated[list[str], "a site whose pages may call the server; * for all"] = field(
        default_factory=list
    )
    http_use_ssl: Annotated[bool, "use TLS"] = False
    http_use_ssl_mutual: Annotated[bool, "use TLS, and ask clients for a certificate"] = False
    http_server_cert: Annotated[Path | None, "the server's certificate, as PEM"] = None
    http_server_key: Annotated[Path | None, "the server's private key, as PEM"] = None
    http_root_cert: Annotated[Path | None, "the authority that signs clients' certificates"] = None


@dataclass(kw_only=True)
class _Grpc:
    """gRPC"""

    allow_grpc: Annotated[bool, "serve gRPC"] = True
    grpc_address: Annotated[str, "the address to listen on, if not that of --host"] = ""
    grpc_port: Annotated[int, "the port; 0 is any free one"] = 8001
    reuse_grpc_port: Annotated[bool, "share the port with other servers"] = False
    grpc_max_connection_age: Annotated[
        int, "milliseconds after which a client is asked to connect anew; 0 is off"
    ] = 0
    grpc_max_connection_age_grace: Annotated[
        int, "milliseconds that its open calls may then take; 0 is no limit"
    ] = 0
    grpc_header_forward_pattern: Annotated[str, "headers that match become parameters"] = ""
    grpc_restricted_protocol: Annotated[
        dict[str, ApiKey], "APIs that need the header triton-grpc-protocol-HEADER"
    ] = field(default_factory=dict)
    grpc_infer_response_compression_level: Annotated[
        Literal["none", "low", "medium", "high"], "how hard to compress responses"
    ] = "none"
    grpc_use_ssl: Annotated[bool, "use TLS"] = False
    grpc_use_ssl_mutual: Annotated[bool, "use TLS, and ask clients for a certificate"] = False
    grpc_server_cert: Annotated[Path | None, "the server's certificate, as PEM"] = None
    grpc_server_key: Annotated[Path | None, "the server's private key, as PEM"] = None
    grpc_root_cert: Annotated[Path | None, "the authority that signs clients' certificates"] = None


@dataclass(kw_only=True)
class _Upstream:
    """a Triton behind this server"""

    upstream: Annotated[str, "its gRPC address, as HOST:PORT"] = ""
    local_backend: Annotated[list[str], "a native backend to run here, such as onnxruntime"] = (
        field(default_factory=list)
    )
    upstream_shm: Annotated[bool, "send it large tensors through shared memory"] = False
    upstream_header: Annotated[dict[str, str], "a header for every call to it"] = field(
        default_factory=dict
    )
    upstream_use_ssl: Annotated[bool, "use TLS"] = False
    upstream_root_cert: Annotated[Path | None, "the authority that signed its certificate"] = None
    upstream_client_cert: Annotated[Path | None, "a certificate to show it, as PEM"] = None
    upstream_client_key: Annotated[Path | None, "that certificate's private key, as PEM"] = None


@dataclass(kw_only=True)
class _Metrics:
    """metrics"""

    allow_metrics: Annotated[bool, "serve Prometheus metrics"] = True
    metrics_address: Annotated[str, "the address to listen on, if not that of HTTP"] = ""
    metrics_port: Annotated[int, "the port; 0 is any free one"] = 8002
    metrics_interval_ms: Annotated[float, "the least time between samples of the machine"] = 2000.0
    metrics_config: Annotated[dict[str, str], "a setting, such as summary_latencies=true"] = field(
        default_factory=dict
    )
    allow_cpu_metrics: Annotated[bool, "report CPU and memory use"] = True
    allow_gpu_metrics: Annotated[bool, "report GPU use"] = True


@dataclass(kw_only=True)
class _Logs:
    """logs and traces"""

    log_verbose: Annotated[int, "the level of detail; 0 is off"] = 0
    log_info: Annotated[bool, "log information"] = True
    log_warning: Annotated[bool, "log warnings"] = True
    log_error: Annotated[bool, "log errors"] = True
    log_format: Annotated[Literal["default", "ISO8601", "json"], "how lines look"] = "default"
    log_file: Annotated[Path | None, "a file to log to instead of the terminal"] = None
    access_log: Annotated[bool, "log a line for each inference request"] = False
    access_log_file: Annotated[Path | None, "write those lines to this file instead"] = None
    trace_config: Annotated[list[str], "a setting, as [MODE,]KEY=VALUE"] = field(
        default_factory=list
    )


@dataclass(kw_only=True)
class Settings(_Models, _Editing, _Server, _Limits, _Http, _Grpc, _Upstream, _Metrics, _Logs):
    """The settings of one server. Defaults that depend on something else are resolved here."""

    def __post_init__(self) -> None:
        self.http_address = self.http_address or self.host
        self.grpc_address = self.grpc_address or self.host
        self.metrics_address = self.metrics_address or self.http_address
        self.exit_on_error &= not self.watch  # the next edit may mend the model
        self.access_log |= self.access_log_file is not None
        names = (name.strip() for names in self.preload for name in names.split(","))
        self.preload = list(filter(None, names))
        self.http_use_ssl |= self.http_use_ssl_mutual
        self.grpc_use_ssl |= self.grpc_use_ssl_mutual
        if not self.model_load_thread_count:
            self.model_load_thread_count = max(4, 2 * usable_cores())
