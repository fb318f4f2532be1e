"""Checks whether a model config can be served.

Each group of checks is a generator of faults. The first fault is raised, and carries the others.
A check may assume that the schema's check has passed, but no other.
"""

from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from stubd.base.errors import FieldPath, FileError, ServingError
from stubd.base.log import log
from stubd.base.schemas import Message, ModelConfig
from stubd.config.backends import effective_config
from stubd.config.defaults import PLATFORMS
from stubd.config.faults import Fault, Faults, line_of
from stubd.config.known_fields import KNOWN_FIELDS
from stubd.config.layout import version_folders
from stubd.config.parameters import misspelt_parameters
from stubd.config.reading import TEMPLATE, config_path, read_config, read_text
from stubd.config.scheduler_checks import scheduler_faults
from stubd.config.tensor_checks import leaves_folder, tensor_faults
from stubd_shm.codes import Code

_MOST_FAULTS = 50  # finding each one's line reads the file again
_MOST_FILES_READ = 200
_PYTHON_RUNTIMES = ("", "libtriton_python.so")
# Triton's Python backend never reads these, but its other backends act on them.
_FIELDS_OF_NATIVE_BACKENDS = ("batch_output", "cc_model_filenames", "model_operations")


def check_name(config: ModelConfig, folder: Path, config_name: str = "") -> None:
    """Make the checks that must pass before any of the model's code is run."""
    _raise_all(_identity_faults(config, folder), config, folder, config_name)


def check_config(config: ModelConfig, folder: Path, config_name: str = "") -> None:
    """Check a completed config."""
    _raise_all(config_faults(config, folder), config, folder, config_name)
    # Not the whole tree, which may hold a data set or an environment.
    code = chain.from_iterable(map(folder.glob, ["*.py", "*/*.py", "*/*/*.py"]))
    for warning in misspelt_parameters(config, islice(code, _MOST_FILES_READ)):
        log.warning(warning.message)


def config_faults(config: ModelConfig, folder: Path) -> Faults:
    schema_faults = list(_schema_faults(config, (), config.name))
    meaning_faults = chain(
        _model_faults(config),
        tensor_faults(config, folder),
        scheduler_faults(config, folder),
        _instance_faults(config),
        _unimplemented_faults(config),
    )
    faults = chain(_identity_faults(config, folder), schema_faults or meaning_faults)
    return islice(faults, _MOST_FAULTS)


def _raise_all(faults: Faults, config: ModelConfig, folder: Path, config_name: str) -> None:
    if errors := [_as_error(fault, config, folder, config_name) for fault in faults]:
        errors[0].others = errors[1:]
        raise errors[0]


def _as_error(fault: Fault, config: ModelConfig, folder: Path, config_name: str) -> ServingError:
    """Gives a fault its file and line, unless it came from an override or auto-completion."""
    path, where = config_path(folder, config_name), fault.where
    with suppress(ServingError, IndexError):
        if (written := read_config(folder, config_name)) is not None:
            forms = written, effective_config(written, folder)
            if _value_at(config, where) in (_value_at(form, where) for form in forms):
                return FileError(fault.message, fault.code, path, line_of(read_text(path), where))
    return ServingError(f"the config of model '{folder.name}': {fault.message}", fault.code)


def _value_at(config: ModelConfig, where: FieldPath) -> Any:
    value = config
    for step in where:
        value = value[step] if isinstance(step, int) else getattr(value, step)
    return value


def _identity_faults(config: ModelConfig, folder: Path) -> Faults:
    # Not in `parameters`, whose models often look for an unfilled template themselves.
    for field in ("name", "platform", "backend", "runtime", "default_model_filename"):
        if template := TEMPLATE.search(getattr(config, field)):
            yield Fault((field,), f"the template {template[0]} in '{field}' was never filled in")
    if config.name and config.name != folder.name:
        yield Fault(
            ("name",),
            f"unexpected directory name '{folder.name}' for model '{config.name}', directory name "
            "must equal model name. Rename one of them, or leave 'name' out.",
        )
    if config.platform and not config.backend and config.platform not in PLATFORMS:
        yield Fault(
            ("platform",),
            f"unexpected platform type '{config.platform}' for {folder.name}. "
            'For a model.py, write backend: "python" instead.',
        )
    for field in ("backend", "runtime"):
        name = getattr(config, field)
        if "/" in name or name == "..":
            yield Fault((field,), f"'{field}' must be a name, not the path '{name}'")
    filename = config.default_model_filename
    # One level up from a version folder is still the model's own.
    if leaves_folder("1", filename) or (
        leaves_folder("", filename) and not version_folders(folder)
    ):
        yield Fault(
            ("default_model_filename",),
            f"default_model_filename '{filename}' must be inside the model's folder",
        )


def _schema_faults(message: Message, where: FieldPath, model: str) -> Faults:
    """Find what protobuf lets through: fields newer than stubd, and enums that have no name."""
    for field, value in message.ListFields():
        at = (*where, field.name)
        if field.name not in KNOWN_FIELDS:
            yield _unimplemented(at, model)
        elif field.enum_type and value not in field.enum_type.values_by_number:
            names = ", ".join(field.enum_type.values_by_name)
            yield Fault(at, f"'{field.name}' cannot be {value}. It is one of {names}.")
        elif field.message_type and field.has_presence:
            yield from _schema_faults(value, at, model)
        elif field.message_type and not field.message_type.GetOptions().map_entry:
            for index, element in enumerate(value):
                yield from _schema_faults(element, (*at, index), model)
        elif field.message_type and field.message_type.fields_by_name["value"].message_type:
            for element in value.values():  # a path cannot lead into a map
                for fault in _schema_faults(element, at, model):
                    yield fault._replace(where=at)


def _model_faults(config: ModelConfig) -> Faults:
    if config.max_batch_size < 0:
        yield Fault(
            ("max_batch_size",), f"'max_batch_size' must be non-negative value for {config.name}"
        )
    uncacheable = {
        "'decoupled' transaction policy": config.model_transaction_policy.decoupled,
        "sequence batching scheduler": config.HasField("sequence_batching"),
    }
    for feature, is_used in uncacheable.items():
        if is_used and config.response_cache.enable:
            yield Fault(
                ("response_cache",),
                f"Response Cache does not currently support model {config.name} with {feature}. "
                "Please disable the response cache.",
            )


def _instance_faults(config: ModelConfig) -> Faults:
    for index, group in enumerate(config.instance_group):
        where = ("instance_group", index)
        subject = f"instance group {group.name} of model {config.name}"
        if group.gpus and group.kind != group.KIND_GPU:
            kind = group.Kind.Name(group.kind)
            yield Fault(
                (*where, "gpus"), f"{subject} has kind {kind} but specifies one or more GPUs"
            )
        if group.profile and config.platform != "tensorrt_plan":
            yield Fault(
                (*where, "profile"),
                f"{subject} specifies profile field which is only supported for TensorRT models",
            )


def _unimplemented_faults(config: ModelConfig) -> Faults:
    fields = []
    if config.model_repository_agents.agents:
        fields.append("model_repository_agents")
    if config.backend != "python":
        written = {field.name for field, _ in config.ListFields()}
        fields.extend(name for name in _FIELDS_OF_NATIVE_BACKENDS if name in written)
    elif config.runtime not in _PYTHON_RUNTIMES:
        fields.append("runtime")
    for field in fields:
        yield _unimplemented((field,), config.name)


def _unimplemented(where: FieldPath, model: str) -> Fault:
    return Fault(
        where,
        f"stubd does not implement '{where[-1]}', and ignoring it could change the results of "
        f"{model}. Remove it, or serve the model with Triton.",
        Code.UNSUPPORTED,
    )
