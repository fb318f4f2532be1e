import pytest

from stubd.base.errors import ServingError
from stubd.config.reading import read_config, read_labels

CLEAN = """max_batch_size: 8
parameters {
  key: "greeting"
  value { string_value: "grüß 你好 # no comment" }
}
"""


def test_a_model_without_a_config_has_none(folder):
    assert read_config(folder) is None


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        ("# comment\n" + CLEAN).replace("\n", "\r"),
        CLEAN.replace("  ", "\t"),
        "# it's naïve: ${unused} {\n" + CLEAN + "# no newline",
    ],
)
def test_a_config_reads_the_same_however_it_was_saved(load, saved):
    config = load(saved)
    assert config.max_batch_size == 8
    assert config.parameters["greeting"].string_value == "grüß 你好 # no comment"


@pytest.mark.parametrize(
    "text",
    [
        'input [{ name: "x", data_type: TYPE_FP32, dims: [-1, 16] }],',
        'input: { name: "x"; data_type: 11; dims: -1 dims: 0x10, }',
        "input < name: '' 'x' data_type: TYPE_FP32 dims: [- 1, 020] >",
    ],
)
def test_each_spelling_that_triton_takes_is_read(load, text):
    (tensor,) = load(text).input
    assert (tensor.name, tensor.data_type, tensor.dims) == ("x", 11, [-1, 16])


def test_strings_are_unescaped_as_in_triton(load):
    config = load(r'parameters: {key: "k" value: {string_value: "\? \\? - 1 \x41 ${kept}"}}')
    assert config.parameters["k"].string_value == r"? \? - 1 A ${kept}"


@pytest.mark.parametrize(("name", "size"), [("big", 64), ("absent", 1), ("", 1)])
def test_a_named_config_is_preferred_where_it_exists(folder, name, size):
    (folder / "configs").mkdir()
    (folder / "configs/big.pbtxt").write_text("max_batch_size: 64")
    (folder / "config.pbtxt").write_text("max_batch_size: 1")
    assert read_config(folder, name).max_batch_size == size


@pytest.mark.parametrize(
    ("encoding", "line"), [("utf-16", 1), ("latin-1", 2)], ids=["utf-16", "latin-1"]
)
def test_another_encoding_is_refused_with_its_line(refusal, encoding, line):
    message = refusal("max_batch_size: 1\n# café".encode(encoding))
    assert message == f"config.pbtxt:{line}: this is not UTF-8. Save the file as UTF-8."


def test_utf16_without_a_byte_order_mark_is_refused(refusal):
    assert "not UTF-8" in refusal("max_batch_size: 1".encode("utf-16-le"))


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("max_batchsize: 8", "Did you mean 'max_batch_size'?"),
        ("input { datatype: TYPE_FP32 }", "Did you mean 'data_type'?"),
        ("input { data_type: TYPE_FLOAT32 }", "Did you mean 'TYPE_FP32'?"),
        ("input { data_type: BYTES }", "Did you mean 'TYPE_STRING'?"),
        ('input { data_type: "TYPE_FP32" }', "Write it as TYPE_FP32, without quotes."),
        ("instance_group { kind: KIND_GUP }", "Did you mean 'KIND_GPU'?"),
        ("response_cache { xyz: true }", "Valid here: enable."),
        ("dynamic_batching { instance_group {}", "is a closing brace missing above?"),
        ("max_batch_size: ${batch}", "the template ${batch} was never filled in"),
        ("input { data_type: ${type} }", "the template ${type} was never filled in"),
        ("input { dims: [1, 2,] }", "Does this list end with a comma?"),
        ("input [ {}, ]", "Does this list end with a comma?"),
        ("max_batch_size: 1 max_batch_size: 2", 'multiple "max_batch_size" fields'),
        ("max_batch_size: 99999999999", "out of range"),
        ('backend: "python', "missing ending quote"),
    ],
)
def test_text_that_does_not_parse_is_reported_with_line_and_advice(refusal, line, advice):
    message = refusal(f'# first\r\nname: "m"\r\n{line}')
    assert message.startswith("config.pbtxt:3: ")
    assert advice in message


def test_a_config_that_is_a_broken_link_is_an_error_and_not_absent(folder):
    (folder / "config.pbtxt").symlink_to("gone")
    with pytest.raises(ServingError, match=r"cannot read .*config\.pbtxt: No such file"):
        read_config(folder)


@pytest.mark.parametrize(
    ("saved", "labels"),
    [
        ("cat\ndog\n", ["cat", "dog"]),
        ("\ufeffcat\r\ndog", ["cat", "dog"]),
        ("cat\n\n# 犬\u2028\tdog\n", ["cat", "", "# 犬\u2028\tdog"]),
        ("cat \ndog\t\n  \n\n", ["cat", "dog"]),
        ("", []),
    ],
)
def test_each_line_of_a_label_file_is_one_label(folder, saved, labels):
    (folder / "labels.txt").write_bytes(saved.encode())
    assert read_labels(folder / "labels.txt") == labels
