"""The flags of `stubd serve`: one for each field of `Settings`, and the rest of tritonserver's."""

import argparse
import difflib
import inspect
import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, get_args, get_origin

from stubd.base.errors import ServingError
from stubd.base.settings import BOOLEANS, Settings
from stubd.base.settings_checks import conflicts, flag_for
from stubd.cli.flag_values import syntax_of
from stubd.cli.variables import misspelt_variables, values_of, variable_for
from stubd.repository.cloud.urls import is_url

# Triton's other names for a setting: the setting, and how the value is written there.
_ALIASES = {
    "model_store": ("model_repository", "{}"),
    "strict_model_config": ("disable_auto_complete_config", "{}"),
    "response_cache_byte_size": ("cache_config", "local,size={}"),
    "trace_file": ("trace_config", "triton,file={}"),
    "trace_level": ("trace_config", "level={}"),
    "trace_rate": ("trace_config", "rate={}"),
    "trace_count": ("trace_config", "count={}"),
    "trace_log_frequency": ("trace_config", "triton,log-frequency={}"),
}

_IGNORED_BY_REASON = {
    "stubd sizes its memory on demand": """
        pinned_memory_pool_byte_size cuda_virtual_address_size
        grpc_infer_allocation_pool_size grpc_max_response_pool_size""",
    "stubd has no such pool of threads": """
        http_thread_count grpc_infer_thread_count grpc_infer_cq_count
        buffer_manager_thread_count""",
    "stubd leaves the use of devices to each model": """
        min_supported_compute_capability enable_peer_access model_load_gpu_limit host_policy""",
    "stubd uses TCP keep-alive, and accepts any number of pings": """
        grpc_keepalive_time grpc_keepalive_timeout grpc_keepalive_permit_without_calls
        grpc_http2_max_pings_without_data grpc_http2_min_recv_ping_interval_without_data
        grpc_http2_max_ping_strikes""",
    "stubd loads no shared libraries": "cache_directory repoagent_directory",
    "stubd has no SageMaker or Vertex AI front end": """
        allow_sagemaker sagemaker_port sagemaker_safe_port_range sagemaker_thread_count
        allow_vertex_ai vertex_ai_port vertex_ai_thread_count vertex_ai_default_model""",
}
_IGNORED = {name: why for why, names in _IGNORED_BY_REASON.items() for name in names.split()}
_IGNORED_BOOLEANS = {
    "enable_peer_access",
    "grpc_keepalive_permit_without_calls",
    "allow_sagemaker",
    "allow_vertex_ai",
}
# What is set for any other backend is that backend's own business.
_USED_BACKEND_SETTINGS = {
    "": ["default-max-batch-size"],
    "onnxruntime": ["default-max-batch-size"],
    "python": ["stub-timeout-seconds"],
    "pytorch": ["default-max-batch-size"],
    "tensorflow": ["default-max-batch-size"],
}


@dataclass(frozen=True)
class _Flag:
    name: str
    type: Any
    help: str
    section: type

    @property
    def repeats(self) -> bool:
        return get_origin(self.type) in (list, dict)

    def full_help(self) -> str:
        if self.repeats:
            return f"{self.help} (may be repeated)"
        default = getattr(self.section, self.name)
        if default in ("", None):
            return self.help
        shown = f"{default:g}" if self.type is float else str(default).lower()
        return f"{self.help} (default: {shown})"

    def take(self, text: str, values: dict[str, Any]) -> None:
        _, parse = syntax_of(self.name, self.type)
        if get_origin(self.type) is list:
            values.setdefault(self.name, []).append(parse(text))
        elif get_origin(self.type) is dict:
            parse(values.setdefault(self.name, {}), text)
        else:
            values[self.name] = parse(text)


_FLAGS = {
    name: _Flag(name, get_args(annotation)[0], get_args(annotation)[1], section)
    for section in Settings.__bases__
    for name, annotation in inspect.get_annotations(section).items()
}


class _RecordFlag(argparse.Action):
    """Keeps each flag's name and text in order, so that `settings_from` does all the judging."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        name = self.option_strings[0].removeprefix("--").replace("-", "_")
        given = [(name, values)]
        is_stray = self.nargs == "?" and values.lower() not in BOOLEANS
        if is_stray and (is_url(values) or os.path.isdir(values)):
            # In `--cpu-fallback models`, argparse takes the repository for the flag's value.
            given = [(name, self.const), ("model_repository", values)]
        namespace.flags = [*namespace.flags, *given]


def add_serve_flags(parser: argparse.ArgumentParser, *, listed: bool = True) -> None:
    parser.usage = "%(prog)s [DIR ...] [--flag=value ...]"
    parser.add_argument("repositories", nargs="*", metavar="DIR", help="a folder of models")
    parser.set_defaults(flags=[])
    groups = {section: parser.add_argument_group(section.__doc__) for section in Settings.__bases__}

    def add(group: Any, name: str, is_boolean: bool, text: str, metavar: str | None = None) -> None:
        bare: dict[str, Any] = {"nargs": "?", "const": "true"} if is_boolean else {}
        shown = text if listed else argparse.SUPPRESS
        (group if listed else parser).add_argument(
            flag_for(name), action=_RecordFlag, dest="flags", metavar=metavar, help=shown, **bare
        )

    for flag in _FLAGS.values():
        metavar, _ = syntax_of(flag.name, flag.type)
        add(groups[flag.section], flag.name, flag.type is bool, flag.full_help(), metavar)
    for alias, (name, _) in _ALIASES.items():
        add(parser, alias, _FLAGS[name].type is bool, argparse.SUPPRESS)
    for name in _IGNORED:
        add(parser, name, name in _IGNORED_BOOLEANS, argparse.SUPPRESS)


def settings_from(namespace: argparse.Namespace) -> tuple[Settings, list[str]]:
    """Return the settings, and a line for the log about each flag that has no meaning here."""
    given = [("model_repository", text) for text in namespace.repositories] + namespace.flags
    # Aliases go first, so that a setting's present name has the last word.
    given.sort(key=lambda pair: pair[0] not in _ALIASES)
    values: dict[str, Any] = {}
    notes = {}
    inherited = _from_variables({_ALIASES.get(name, (name,))[0] for name, _ in given})
    for name, text in inherited + given:
        if name in _IGNORED:
            notes[name] = f"{flag_for(name)} is ignored: {_IGNORED[name]}"
            continue
        setting, form = _ALIASES.get(name, (name, "{}"))
        if setting == "model_repository" and is_url(text):
            setting = "cloud_repository"
        try:
            _FLAGS[setting].take(form.format(text), values)
        except ValueError as error:
            # These flags' values hold a secret, and errors end up in logs.
            shown = "" if "restricted" in name or name == "upstream_header" else f" '{text}'"
            source = variable_for(name) if (name, text) in inherited else flag_for(name)
            raise ServingError(f"invalid value{shown} for {source}: {error}") from None
    settings = Settings(**values)
    for conflict in conflicts(settings):
        raise ServingError(conflict)
    misspelt = misspelt_variables(_FLAGS)
    return settings, [*notes.values(), *_unused_backend_settings(settings), *misspelt]


def parse_texts(given: dict[str, Any]) -> dict[str, Any]:
    """Reads each setting that is a str as its variable is read. Other values stay as they are."""
    values: dict[str, Any] = {}
    for name, value in given.items():
        if name not in _FLAGS or not isinstance(value, str):
            values[name] = value
            continue
        try:
            for text in shlex.split(value) if _FLAGS[name].repeats else [value]:
                _FLAGS[name].take(text, values)
        except ValueError as error:
            raise ValueError(f"invalid value for {name}: {error}") from None
    return values


def _from_variables(overridden: set[str]) -> list[tuple[str, str]]:
    """The settings in STUBD_* variables. A flag replaces its variable, even if it may repeat."""
    return [
        (name, text)
        for name, flag in _FLAGS.items()
        if name not in overridden
        for text in values_of(name, repeats=flag.repeats)
    ]


def _unused_backend_settings(settings: Settings) -> Iterator[str]:
    for backend, keys in settings.backend_config.items():
        for key in keys:
            if key not in _USED_BACKEND_SETTINGS.get(backend, keys):
                written = f"{backend},{key}" if backend else key
                yield f"--backend-config={written} is ignored: stubd has no such setting"


def unknown_flag_message(parser: argparse.ArgumentParser, word: str) -> str:
    """Say what is wrong with a word that `parser` did not recognise."""
    if not word.startswith("-"):
        return f"unexpected argument '{word}'. For a repository, write --model-repository={word}"
    flag = word.partition("=")[0]
    known = [option for option in parser._option_string_actions if option.startswith("--")]
    meant = flag_for(flag.lstrip("-").lower())
    # tritonserver takes abbreviations, so launch scripts have them.
    nearest = [option for option in known if option.startswith(meant)]
    nearest = nearest or difflib.get_close_matches(meant, known, n=1)
    advice = f"Did you mean {nearest[0]}?" if nearest else f"See {parser.prog} --help."
    return f"unrecognized option '{flag}'. {advice}"
