import pytest

from stubd.base.errors import ServingError
from stubd.config.checks import check_config, check_name
from stubd.config.reading import read_config


def tensor(rest, role="input"):
    return f'{role} {{ name: "x" data_type: TYPE_FP32 {rest} }}'


def controls(*bodies):
    inputs = (f'control_input {{name: "c{i}" control {{{body}}}}}' for i, body in enumerate(bodies))
    return f"sequence_batching {{ {' '.join(inputs)} }}"


def state(initial):
    return (
        'sequence_batching { state { input_name: "a" output_name: "b" data_type: TYPE_INT32 '
        f'dims: [-1, 2] initial_state {{ name: "i" data_type: TYPE_INT32 {initial} }} }} }}'
    )


def warmup(rest, batch_size=1):
    value = f"value {{ data_type: TYPE_FP32 {rest} }}"
    return f'model_warmup {{ batch_size: {batch_size} inputs {{ key: "x" {value} }} }}'


def ensemble(*steps):
    return "ensemble_scheduling { " + " ".join(f"step {{ {step} }}" for step in steps) + " }"


STEP = 'model_name: "s" input_map {key: "a" value: "a"} output_map {key: "b" value: "b"}'
PRIORITIES = "priority_levels: 2 default_priority_level: 1"
DELAY = "default_queue_policy { timeout_action: DELAY default_timeout_microseconds: 1 }"
BATCH_OUTPUT = 'batch_output { target_name: "y" source_input: "x" }'

LOADS = [
    "dynamic_batching {}",
    tensor("dims: 1") + tensor("dims: 1"),
    tensor("dims: 1 reshape {}") + "max_batch_size: 2",
    tensor("dims: [2, 3, -1] reshape { shape: [6, -1, 1] }"),
    tensor("dims: -1 optional: true allow_ragged_batch: true"),
    controls("fp32_false_true: [0, 1]", "kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_STRING"),
    state("dims: [5, 2] zero_data: true"),
    'sequence_batching { state { input_name: "a" data_type: TYPE_INT32 dims: 1 } }',
    warmup("dims: -1", batch_size=0),
    ensemble(STEP),
    BATCH_OUTPUT,
    'cc_model_filenames { key: "7.5" value: "other.py" }',
    "optimization { cuda { graphs: true } }",
    'model_operations { op_library_filename: "ops.so" }',
]

REFUSED = [
    ('name: "other"', "directory name must equal model name"),
    ('platform: "python"', 'write backend: "python" instead'),
    ('backend: "../other"', "'backend' must be a name"),
    ("max_batch_size: -1", "must be non-negative"),
    ("input { data_type: TYPE_FP32 dims: 1 }", "model input must specify 'name'"),
    ('output { name: "y" dims: 1 }', "model output 'y' must specify 'data_type'"),
    ('input { name: "x" data_type: 99 dims: 1 }', "'data_type' cannot be 99"),
    (tensor(""), "model input 'x' must specify 'dims'"),
    (tensor("dims: [2, 0]"), "dimension must be integer >= 1"),
    (tensor("dims: -2"), "dimension must be integer >= 1"),
    (tensor("dims: 1 reshape {}"), "cannot have empty reshape"),
    (tensor("dims: 4 reshape { shape: 5 }"), "different size for dims and reshape"),
    (tensor("dims: [2, -1] reshape { shape: [-1, 2] }"), "different size for dims and reshape"),
    (tensor("dims: -1 reshape { shape: [-1, -1] }"), "different number of variable-size"),
    (tensor("dims: 4 format: FORMAT_NCHW"), "require 3 dims"),
    (tensor("dims: 4 is_shape_tensor: true"), "Remove 'is_shape_tensor' from model input 'x'"),
    (tensor('dims: 1 label_filename: "l.txt"', "output"), "'l.txt' does not exist"),
    ("batch_input { data_type: TYPE_FP32 }", "expects 1 source input, got 0"),
    ('batch_input { source_input: "x" }', "must be TYPE_INT32 or TYPE_FP32"),
    (
        tensor("dims: 1") + 'batch_input { data_type: TYPE_FP32 source_input: "X" }',
        "unknown source input name 'X'. Did you mean 'x'?",
    ),
    ("max_batch_size: 4 dynamic_batching { preferred_batch_size: 8 }", "<= max batch size"),
    ("dynamic_batching { preferred_batch_size: 0 }", "must be positive"),
    ("dynamic_batching { priority_levels: 2 }", "default priority level must be in range [1, 2]"),
    (
        f"dynamic_batching {{ {PRIORITIES} priority_queue_policy {{ key: 3 }} }}",
        "must have priority level in range [1, 2]",
    ),
    (f"dynamic_batching {{ {PRIORITIES} preserve_ordering: true }}", "Only one priority level"),
    (f"dynamic_batching {{ {DELAY} preserve_ordering: true }}", "can not have DELAY"),
    ("sequence_batching { oldest { preferred_batch_size: 2 } }", "<= max batch size"),
    ("sequence_batching { direct { minimum_slot_utilization: 2 } }", "slot utilization"),
    (controls(""), "must specify either"),
    (controls("int32_false_true: 1"), "exactly 2 entries"),
    (controls("int32_false_true: [0, 1] fp32_false_true: [0, 1]"), "more than one"),
    (controls(*["int32_false_true: [0, 1]"] * 2), "multiple CONTROL_SEQUENCE_START"),
    (controls("kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_FP32"), "unexpected data type"),
    (state("dims: [-1, 2] zero_data: true"), "contains variable dimensions"),
    (state("dims: [1, 3] zero_data: true"), "has dims [1, 3], but the state has [-1, 2]"),
    (state("dims: [1, 2]"), "must specify 'zero_data' or 'data_file'"),
    (warmup("dims: -1 zero_data: true"), "variable-size dimensions are specified"),
    (warmup("dims: 1"), "to have input_data_type set"),
    (warmup("dims: 1 zero_data: true", batch_size=2), "max_batch_size is 0"),
    ("response_cache {enable: true} model_transaction_policy {decoupled: true}", "'decoupled'"),
    ("response_cache {enable: true} sequence_batching {}", "sequence batching scheduler"),
    ("instance_group { kind: KIND_CPU gpus: 0 }", "KIND_CPU but specifies one or more GPUs"),
    ('platform: "ensemble"', "ensemble scheduling must be set"),
    (ensemble(), "must specify 'step'"),
    (ensemble(STEP, 'model_name: "t"'), "must specify 'input_map' in step 1"),
    (ensemble(STEP, STEP), "'b' can appear in an output map only once"),
    (ensemble(STEP) + "instance_group {}", "instance_group should not be specified"),
    (ensemble(STEP) + 'backend: "python"', "empty backend type"),
    ('model_repository_agents { agents { name: "a" } }', "implement 'model_repository_agents'"),
    ('backend: "onnxruntime"' + BATCH_OUTPUT, "implement 'batch_output'"),
]


@pytest.mark.parametrize("text", LOADS)
def test_what_triton_loads_is_accepted(load, text):
    assert load(text).name == "m"


@pytest.mark.parametrize(("text", "cause"), REFUSED)
def test_a_faulty_config_is_refused_with_its_line_and_cause(refusal, text, cause):
    message = refusal(f"# first\n{text}\n")
    assert message.startswith("config.pbtxt:2: ")
    assert cause in message


@pytest.mark.parametrize(
    "template",
    [
        'default_model_filename: "FILE"',
        tensor('dims: 1 label_filename: "FILE"', "output"),
        warmup('dims: 1 input_data_file: "FILE"'),
        state('dims: [1, 2] data_file: "FILE"'),
    ],
)
@pytest.mark.parametrize("path", ["../../outside", "a/../../../outside", "{parent}/outside"])
def test_a_file_outside_the_models_folder_is_refused(refusal, folder, template, path):
    (folder.parent / "outside").write_bytes(bytes(8))
    text = template.replace("FILE", path.format(parent=folder.parent))
    assert "must be inside the model's folder" in refusal(text)


def test_a_version_may_use_code_in_the_models_folder(load, folder):
    (folder / "1").mkdir()
    assert load('default_model_filename: "../a.py"').default_model_filename == "../a.py"


def test_one_level_up_is_outside_for_a_model_without_versions(refusal):
    assert "must be inside" in refusal('default_model_filename: "../a.py"')


def test_a_label_file_may_be_a_link(load, folder):
    (folder.parent / "blob").write_text("cat")
    (folder / "l.txt").symlink_to("../blob")
    assert load(tensor('dims: 1 label_filename: "l.txt"', "output")).name == "m"


def test_a_warmup_file_must_fill_its_tensor(refusal, folder):
    (folder / "warmup").mkdir()
    (folder / "warmup/x").write_bytes(bytes(7))
    message = refusal(warmup('dims: 2 input_data_file: "x"'))
    assert "expects 8 bytes, but the data provided from x only has 7" in message


SPREAD_OUT = """input [ # { a brace in a comment
  { name: "a { }" data_type: TYPE_FP32 dims: 1 },
  { name: "b" data_type: TYPE_FP32 dims: 1 }
]
output { name: "y" data_type: TYPE_FP32 dims: 1 }
input {
  name: "c"
  data_type: TYPE_FP32
  DIMS
}
"""


def test_the_line_is_that_of_the_faulty_field(refusal):
    assert refusal(SPREAD_OUT.replace("DIMS", "dims: 0")).startswith("config.pbtxt:9: ")


def test_the_line_of_a_missing_field_is_that_of_its_block(refusal):
    assert refusal(SPREAD_OUT.replace("DIMS", "")).startswith("config.pbtxt:6: ")


@pytest.mark.parametrize("text", ["", tensor("dims: 1")])
def test_a_fault_that_is_not_in_the_file_is_not_blamed_on_it(load, folder, text):
    config = load(text)
    del config.input[:]
    config.input.add(name="x", data_type="TYPE_FP32", dims=[0])
    with pytest.raises(ServingError, match=r"^the config of model 'm': model input 'x'"):
        check_config(config, folder)


def test_a_fault_in_a_named_config_names_that_file(folder):
    (folder / "configs").mkdir()
    (folder / "configs/big.pbtxt").write_text('\nname: "other"')
    with pytest.raises(ServingError, match=r"configs/big\.pbtxt:2: unexpected directory name"):
        check_name(read_config(folder, "big"), folder, "big")
