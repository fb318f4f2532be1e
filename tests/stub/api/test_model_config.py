import json

import numpy as np
import pytest

from stubd_stub.api.model_config import ModelConfig

HOOK = "auto-complete-config function for model 'm'"
TENSOR = {"name": "X", "data_type": "TYPE_FP32", "dims": [4]}
both_sides = pytest.mark.parametrize("side", ["input", "output"])


def make_config(**fields):
    defaults = {"name": "m", "max_batch_size": 0, "input": [], "output": []}
    return ModelConfig(json.dumps(defaults | fields))


def add(config, side, tensor):
    getattr(config, f"add_{side}")(tensor)


def refusal(method, *args):
    with pytest.raises(ValueError) as caught:
        method(*args)
    return str(caught.value)


def test_changes_to_the_dict_show_in_the_json():
    config = ModelConfig('{"name": "m"}')
    config.as_dict()["backend"] = "python"
    assert json.loads(str(config)) == {"name": "m", "backend": "python"}


def test_numpy_numbers_become_json_numbers():
    config = make_config()
    config.set_max_batch_size(np.int64(8))
    config.add_input(TENSOR | {"dims": np.array([4])})
    assert str(config) == str(make_config(max_batch_size=8, input=[TENSOR]))


def test_a_value_without_a_json_form_is_named():
    config = make_config()
    config.add_input(TENSOR | {"data_type": np.float32})
    with pytest.raises(TypeError, match=r"cannot hold <class 'numpy\.float32'>"):
        str(config)


@pytest.mark.parametrize("size", [6, 7])
def test_the_batch_size_may_stay_or_grow(size):
    config = make_config(max_batch_size=6)
    config.set_max_batch_size(size)
    assert config.as_dict()["max_batch_size"] == size


def test_the_batch_size_may_not_shrink():
    assert refusal(make_config(max_batch_size=6).set_max_batch_size, 4) == (
        f"configuration specified max_batch_size 6, but in {HOOK} specified max_batch_size 4"
    )


def test_dynamic_batching_is_turned_on():
    config = make_config()
    config.set_dynamic_batching()
    assert config.as_dict()["dynamic_batching"] == {}


def test_a_configured_dynamic_batcher_keeps_its_settings():
    config = make_config(dynamic_batching={"preferred_batch_size": [2]})
    config.set_dynamic_batching()
    assert config.as_dict()["dynamic_batching"] == {"preferred_batch_size": [2]}


@pytest.mark.parametrize("scheduler", ["sequence_batching", "ensemble_scheduling"])
def test_dynamic_batching_is_refused_beside_another_scheduler(scheduler):
    assert refusal(make_config(**{scheduler: {}}).set_dynamic_batching) == (
        f"Configuration specified scheduling_choice as '{scheduler}', but {HOOK} tries to set "
        f"scheduling_choice as 'dynamic_batching'"
    )


@both_sides
def test_one_dict_may_be_reused_to_add_several_tensors(side):
    config, tensor = make_config(), dict(TENSOR)
    for name in "AB":
        tensor["name"] = name
        add(config, side, tensor)
    assert config.as_dict()[side] == [TENSOR | {"name": "A"}, TENSOR | {"name": "B"}]


@both_sides
def test_a_partly_configured_tensor_is_completed(side):
    partial = {"name": "X", "data_type": "TYPE_INVALID", "dims": [], "is_shape_tensor": True}
    config = make_config(**{side: [partial]})
    add(config, side, TENSOR)
    assert config.as_dict()[side] == [TENSOR | {"is_shape_tensor": True}]


@both_sides
@pytest.mark.parametrize("dims", [[4], (4,)])
def test_a_tensor_that_agrees_is_not_added_twice(side, dims):
    config = make_config(**{side: [TENSOR]})
    add(config, side, TENSOR | {"dims": dims})
    assert config.as_dict()[side] == [TENSOR]


@both_sides
@pytest.mark.parametrize("key", TENSOR)
def test_a_tensor_that_lacks_a_property_is_refused(side, key):
    tensor = {name: value for name, value in TENSOR.items() if name != key}
    subject = side if key == "name" else f"{side} 'X'"
    assert refusal(add, make_config(), side, tensor) == (
        f"{subject} in {HOOK} is missing '{key}' property."
    )


@both_sides
@pytest.mark.parametrize("dims", [4, "4", None])
def test_dims_that_are_no_list_are_refused(side, dims):
    assert refusal(add, make_config(), side, TENSOR | {"dims": dims}) == (
        f"{side} 'X' in {HOOK} must have a list as its 'dims', but has {dims!r}."
    )


def test_an_input_with_another_property_is_refused():
    assert refusal(make_config().add_input, TENSOR | {"label_filename": "x"}).startswith(
        f"input 'X' in {HOOK} contains property other than 'name', 'data_type', 'dims' and "
        f"'optional'."
    )


def test_an_input_may_be_optional():
    config = make_config()
    config.add_input(TENSOR | {"optional": True})
    assert config.as_dict()["input"] == [TENSOR | {"optional": True}]


def test_an_output_may_not_be_optional():
    assert refusal(make_config().add_output, TENSOR | {"optional": True}).startswith(
        f"output 'X' in {HOOK} contains property other than 'name', 'data_type' and 'dims'."
    )


@both_sides
def test_another_datatype_than_the_configured_one_is_refused(side):
    config = make_config(**{side: [TENSOR]})
    assert refusal(add, config, side, TENSOR | {"data_type": "TYPE_INT8"}) == (
        f"unable to load model 'm', configuration expects datatype TYPE_FP32 for {side} 'X', "
        f"model provides TYPE_INT8"
    )


@both_sides
def test_other_dims_than_the_configured_ones_are_refused(side):
    config = make_config(**{side: [TENSOR]})
    assert refusal(add, config, side, TENSOR | {"dims": np.array([2, 2])}) == (
        "model 'm', tensor 'X': the model expects dims [2, 2] but the model configuration "
        "specifies dims [4]"
    )


def test_a_required_input_cannot_be_made_optional():
    config = make_config(input=[TENSOR | {"optional": False}])
    assert refusal(config.add_input, TENSOR | {"optional": True}) == (
        "model 'm', tensor 'X': the model expects optional True but the model configuration "
        "specifies optional False"
    )


@pytest.mark.parametrize("fields", [{}, {"model_transaction_policy": {"decoupled": True}}])
def test_a_model_may_declare_itself_decoupled(fields):
    config = make_config(**fields)
    config.set_model_transaction_policy({"decoupled": True})
    assert config.as_dict()["model_transaction_policy"] == {"decoupled": True}


def test_a_configured_transaction_policy_cannot_be_changed():
    config = make_config(model_transaction_policy={"decoupled": False})
    assert refusal(config.set_model_transaction_policy, {"decoupled": True}) == (
        "trying to change decoupled property in auto-complete-config for model 'm', which is "
        "already set to 'False'."
    )


def test_a_transaction_policy_with_another_property_is_refused():
    assert refusal(make_config().set_model_transaction_policy, {"streaming": True}) == (
        f"model transaction property in {HOOK} contains property other than 'decoupled'."
    )
