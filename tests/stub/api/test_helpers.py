import numpy as np
import pytest

from stubd_stub.api import helpers

TYPES = {
    "TYPE_BOOL": np.bool_,
    "TYPE_UINT8": np.uint8,
    "TYPE_UINT16": np.uint16,
    "TYPE_UINT32": np.uint32,
    "TYPE_UINT64": np.uint64,
    "TYPE_INT8": np.int8,
    "TYPE_INT16": np.int16,
    "TYPE_INT32": np.int32,
    "TYPE_INT64": np.int64,
    "TYPE_FP16": np.float16,
    "TYPE_FP32": np.float32,
    "TYPE_FP64": np.float64,
    "TYPE_STRING": np.object_,
}
every_type = pytest.mark.parametrize(("number", "numpy_type"), list(enumerate(TYPES.values(), 1)))


def test_config_names_map_to_numpy_types_and_to_pythons_bool():
    found = {name: helpers.triton_string_to_numpy(name) for name in helpers.TRITON_STRING_TO_NUMPY}
    assert found == TYPES | {"TYPE_BOOL": bool}


def test_a_config_name_that_numpy_lacks_is_a_key_error():
    with pytest.raises(KeyError, match="TYPE_BF16"):
        helpers.triton_string_to_numpy("TYPE_BF16")


@every_type
def test_a_type_number_gives_its_numpy_type(number, numpy_type):
    assert helpers.triton_to_numpy_type(number) is numpy_type


@pytest.mark.parametrize("number", [0, 14, 99])
def test_a_type_number_that_numpy_lacks_gives_none(number):
    assert helpers.triton_to_numpy_type(number) is None


@every_type
def test_a_numpy_type_and_its_dtype_give_the_same_number(number, numpy_type):
    assert helpers.numpy_to_triton_type(numpy_type) == number
    assert helpers.numpy_to_triton_type(np.dtype(numpy_type)) == number


def test_numpys_bytes_type_is_bytes():
    assert helpers.numpy_to_triton_type(np.bytes_) == 13


@pytest.mark.parametrize("data_type", [np.complex64, np.dtype("U3"), np.dtype(">f4"), None])
def test_a_type_that_triton_lacks_gives_none(data_type):
    assert helpers.numpy_to_triton_type(data_type) is None


def test_strings_are_serialised_in_row_major_order():
    array = np.array([[b"a", "é"], [1, b""]], object).T
    assert helpers.serialize_byte_tensor(array) == b"\1\0\0\0a\1\0\0\x001\2\0\0\0\xc3\xa9\0\0\0\0"


def test_fixed_width_strings_lose_their_padding():
    assert helpers.serialize_byte_tensor(np.array([b"a", b"bc"])) == b"\1\0\0\0a\2\0\0\0bc"


@pytest.mark.parametrize("shape", [(), (500,)])
def test_the_serialised_form_is_bytes_at_any_size(shape):
    assert type(helpers.serialize_byte_tensor(np.full(shape, b"a", object))) is bytes


def test_an_empty_array_is_serialised_as_an_empty_tuple():
    assert helpers.serialize_byte_tensor(np.empty((2, 0), object)) == ()


@pytest.mark.parametrize("array", [np.ones(2), np.array(["text"])])
def test_an_array_of_another_dtype_is_serialised_as_none(array):
    assert helpers.serialize_byte_tensor(array) is None


@pytest.mark.parametrize("holder", [bytes, lambda data: np.frombuffer(data, np.uint8)])
def test_deserialising_gives_a_flat_object_array_with_trailing_zeros_kept(holder):
    array = helpers.deserialize_bytes_tensor(holder(b"\2\0\0\0a\0\2\0\0\0bc"))
    assert (array.dtype, array.tolist()) == (object, [b"a\0", b"bc"])


@pytest.mark.parametrize("encoded", [b"", ()])
def test_deserialising_nothing_gives_an_empty_array(encoded):
    array = helpers.deserialize_bytes_tensor(encoded)
    assert (array.dtype, array.shape) == (object, (0,))


def test_deserialising_truncated_data_names_the_element():
    with pytest.raises(ValueError, match="element 0 states a length of 2 bytes"):
        helpers.deserialize_bytes_tensor(b"\2\0\0\0a")


def test_a_tensor_is_looked_up_on_its_own_side_of_the_config():
    config = {"input": [{"name": "A"}, {"name": "X"}], "output": [{"name": "X"}]}
    assert helpers.get_input_config_by_name(config, "X") is config["input"][1]
    assert helpers.get_output_config_by_name(config, "X") is config["output"][0]


@pytest.mark.parametrize("config", [{}, {"input": [{"name": "A"}], "output": [{"name": "A"}]}])
def test_a_tensor_that_is_not_in_the_config_gives_none(config):
    assert helpers.get_input_config_by_name(config, "X") is None
    assert helpers.get_output_config_by_name(config, "X") is None


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, False),
        ({"model_transaction_policy": {}}, False),
        ({"model_transaction_policy": {"decoupled": False}}, False),
        ({"model_transaction_policy": {"decoupled": True}}, True),
    ],
)
def test_a_model_is_decoupled_only_if_its_config_says_so(config, expected):
    assert helpers.using_decoupled_model_transaction_policy(config) is expected
