"""Checks of a config's scheduler: the dynamic batcher, the sequence batcher or an ensemble."""

from collections.abc import Iterator
from pathlib import Path

from stubd.base.errors import FieldPath
from stubd.base.schemas import Message, ModelConfig, config_pb
from stubd.config.defaults import is_ensemble
from stubd.config.faults import Fault, Faults
from stubd.config.tensor_checks import byte_size, file_faults
from stubd_shm import datatypes

_FALSE_TRUE_FIELDS = ("int32_false_true", "fp32_false_true", "bool_false_true")
_FALSE_TRUE = "'int32_false_true', 'fp32_false_true' or 'bool_false_true'"
_CORRID_TYPES = ("TYPE_UINT64", "TYPE_INT64", "TYPE_UINT32", "TYPE_INT32", "TYPE_STRING")


def scheduler_faults(config: ModelConfig, folder: Path) -> Faults:
    if config.HasField("dynamic_batching"):
        yield from _dynamic_faults(config)
    if config.HasField("sequence_batching"):
        yield from _sequence_faults(config, folder)
    if is_ensemble(config):
        yield from _ensemble_faults(config)


def _preferred_size_faults(
    config: ModelConfig, batcher: Message, where: FieldPath, subject: str
) -> Faults:
    where = (*where, "preferred_batch_size")
    for size in batcher.preferred_batch_size:
        if size <= 0:
            yield Fault(where, f"{subject} must be positive for {config.name}")
        if size > config.max_batch_size:
            yield Fault(
                where,
                f"{subject} must be <= max batch size for {config.name}: "
                f"it is {size}, and max_batch_size is {config.max_batch_size}",
            )


def _dynamic_faults(config: ModelConfig) -> Faults:
    batcher, where = config.dynamic_batching, ("dynamic_batching",)
    yield from _preferred_size_faults(config, batcher, where, "dynamic batching preferred size")

    levels = batcher.priority_levels
    in_range = f"in range [1, {levels}] for {config.name}"
    if levels and not 1 <= batcher.default_priority_level <= levels:
        yield Fault(
            (*where, "default_priority_level"), f"default priority level must be {in_range}"
        )
    if levels and not all(1 <= level <= levels for level in batcher.priority_queue_policy):
        yield Fault(
            (*where, "priority_queue_policy"),
            f"priority queue policy must have priority level {in_range}",
        )

    if batcher.preserve_ordering:
        when = f"when 'preserve_ordering' is true for {config.name}"
        if levels > 1:
            yield Fault((*where, "priority_levels"), f"Only one priority level is allowed {when}")
        for policy in (batcher.default_queue_policy, *batcher.priority_queue_policy.values()):
            if policy.default_timeout_microseconds and policy.timeout_action == policy.DELAY:
                yield Fault(
                    (*where, "preserve_ordering"),
                    f"Queue policy can not have DELAY as timeout action {when}",
                )


def _sequence_faults(config: ModelConfig, folder: Path) -> Faults:
    batcher, where = config.sequence_batching, ("sequence_batching",)
    yield from _preferred_size_faults(
        config, batcher.oldest, (*where, "oldest"), "sequence batching preferred batch size"
    )
    if batcher.oldest.max_candidate_sequences < 0:
        yield Fault(
            (*where, "oldest", "max_candidate_sequences"),
            f"max_candidate_sequences cannot be negative for {config.name}",
        )
    if not 0 <= batcher.direct.minimum_slot_utilization <= 1:
        yield Fault(
            (*where, "direct", "minimum_slot_utilization"),
            "sequence batching minimum slot utilization must be in range (0.0, 1.0] "
            f"for {config.name}",
        )

    names, kinds = set(), set()
    for index, tensor in enumerate(batcher.control_input):
        complaints = []
        if not tensor.name:
            complaints.append("control tensor must have a name")
        if tensor.name in names:
            complaints.append(
                f"control tensor '{tensor.name}' is specified for multiple control kinds"
            )
        names.add(tensor.name)
        for control in tensor.control:
            if control.kind in kinds:
                complaints.append(f"specifies multiple {control.Kind.Name(control.kind)} tensors")
            kinds.add(control.kind)
            complaints.extend(_control_complaints(control))
        for complaint in complaints:
            yield Fault(
                (*where, "control_input", index), f"sequence batching {complaint} for {config.name}"
            )

    state_names, output_names = set(), set()
    for index, state in enumerate(batcher.state):
        at = (*where, "state", index)
        if state.input_name in state_names:
            yield Fault(at, f"State input name '{state.input_name}' specified more than once.")
        if state.output_name in output_names:
            yield Fault(
                at, f"each state needs an output_name of its own, not '{state.output_name}'"
            )
        state_names.add(state.input_name)
        output_names.add(state.output_name)
        yield from _state_faults(state, at, folder)


def _control_complaints(control: Message) -> Iterator[str]:
    kind = control.Kind.Name(control.kind)
    given = [field for field in _FALSE_TRUE_FIELDS if getattr(control, field)]
    if control.kind == control.CONTROL_SEQUENCE_CORRID:
        if given:
            yield f"must not specify either {_FALSE_TRUE} for {kind}"
        if config_pb.DataType.Name(control.data_type) not in _CORRID_TYPES:
            yield (
                f"has an unexpected data type for control {kind}, "
                f"which takes {', '.join(_CORRID_TYPES)},"
            )
    elif not given:
        yield f"must specify either {_FALSE_TRUE} for {kind}"
    elif len(given) > 1:
        yield f"specifies more than one from {_FALSE_TRUE} for {kind}"
    elif len(getattr(control, given[0])) != 2:
        yield f"control '{given[0]}' must have exactly 2 entries for {kind}"


def _state_faults(state: Message, where: FieldPath, folder: Path) -> Faults:
    for field in ("input_name", "data_type"):
        if not getattr(state, field):
            yield Fault(where, f"a sequence's state must specify '{field}'")
    if not state.initial_state:
        return

    initial, where = state.initial_state[0], (*where, "initial_state", 0)
    subject = f"'initial_state' of state input '{state.input_name}'"
    if len(state.initial_state) > 1:
        yield Fault(where, f"{subject} must contain exactly one or zero element")
    if state.data_type and initial.data_type != state.data_type:
        expected = datatypes.BY_NUMBER[state.data_type].name
        yield Fault(where, f"{subject} does not match the state data type, {expected}")
    if not initial.name:
        yield Fault(where, f"{subject} must specify 'name'")
    if any(dim < 0 for dim in initial.dims):
        yield Fault((*where, "dims"), f"{subject} contains variable dimensions")
    if len(initial.dims) != len(state.dims) or any(
        declared not in (-1, dim) for declared, dim in zip(state.dims, initial.dims, strict=True)
    ):
        yield Fault(
            (*where, "dims"),
            f"{subject} has dims {list(initial.dims)}, but the state has {list(state.dims)}",
        )
    if initial.WhichOneof("state_data") is None:
        yield Fault(where, f"{subject} must specify 'zero_data' or 'data_file'")
    if initial.HasField("data_file"):
        yield from file_faults(
            (*where, "data_file"), folder, "initial_state", initial.data_file, byte_size(initial)
        )


def _ensemble_faults(config: ModelConfig) -> Faults:
    """Check each step by itself. How the steps fit together is for the ensemble's graph to say."""
    name, where = config.name, ("ensemble_scheduling",)
    if config.platform != "ensemble":
        yield Fault(
            ("platform",),
            f"ensemble scheduling cannot be set for model '{name}' whose platform is not ensemble",
        )
    if config.backend:
        yield Fault(
            ("backend",),
            f"Ensemble model '{name}' must have platform type 'ensemble' and empty backend type",
        )
    if not config.HasField("ensemble_scheduling"):
        yield Fault(
            ("platform",),
            f"ensemble scheduling must be set for ensemble {name} whose platform is ensemble",
        )
    for field, _ in config.ListFields():
        if field.name in ("instance_group", "optimization", "model_warmup"):
            yield Fault(
                (field.name,),
                f"{field.name} should not be specified for ensemble '{name}'. "
                "Set it in the models of its steps.",
            )
    if not config.ensemble_scheduling.step:
        yield Fault(where, f"must specify 'step' for ensemble '{name}'")

    written = set()
    for index, step in enumerate(config.ensemble_scheduling.step):
        at = (*where, "step", index)
        for field in ("model_name", "input_map", "output_map"):
            if not getattr(step, field):
                yield Fault(at, f"must specify '{field}' in step {index} of ensemble '{name}'")
        for tensor in step.output_map.values():
            if tensor in written:
                yield Fault(
                    (*at, "output_map"),
                    f"ensemble tensor '{tensor}' can appear in an output map only once for "
                    f"ensemble '{name}' step {index}",
                )
            written.add(tensor)
