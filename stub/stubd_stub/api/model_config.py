"""What `auto_complete_config` is given. Errors keep Triton's words, on which tests match."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

_REQUIRED = ("name", "data_type", "dims")
_IN_TRITON = {"input": (*_REQUIRED, "optional"), "output": _REQUIRED}
_OF_BOTH_SIDES = ("reshape", "is_shape_tensor", "is_non_linear_format_io")
_FURTHER = {
    "input": ("allow_ragged_batch", "format", *_OF_BOTH_SIDES),
    "output": ("label_filename", *_OF_BOTH_SIDES),
}
_UNSET: tuple[object, ...] = ("TYPE_INVALID", "FORMAT_NONE", [], "", False)


class ModelConfig:
    """A model's configuration, which can be completed but not contradicted."""

    def __init__(self, model_config: str) -> None:
        # Under Triton's name for it, because some models reach in.
        self._model_config: dict[str, Any] = json.loads(model_config)

    def __str__(self) -> str:
        return json.dumps(self._model_config, default=_to_plain)

    def as_dict(self) -> dict[str, Any]:
        """Return the configuration itself, not a copy."""
        return self._model_config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        """Set the largest batch; ValueError if that is below the configured one."""
        configured = self._model_config.get("max_batch_size", 0)
        if max_batch_size < configured:
            raise ValueError(
                f"configuration specified max_batch_size {configured}, but in {self._hook} "
                f"specified max_batch_size {max_batch_size}"
            )
        self._model_config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        """Turn the dynamic batcher on; ValueError if another scheduler is configured."""
        for scheduler in ("sequence_batching", "ensemble_scheduling"):
            if scheduler in self._model_config:
                raise ValueError(
                    f"Configuration specified scheduling_choice as '{scheduler}', but "
                    f"{self._hook} tries to set scheduling_choice as 'dynamic_batching'"
                )
        self._model_config.setdefault("dynamic_batching", {})

    def add_input(self, input: dict[str, Any]) -> None:
        """Add or complete an input, given `name`, `data_type`, `dims` and any other field."""
        self._add_tensor("input", input)

    def add_output(self, output: dict[str, Any]) -> None:
        """Add or complete an output, given `name`, `data_type`, `dims` and any other field."""
        self._add_tensor("output", output)

    def set_model_transaction_policy(self, transaction_policy_dict: dict[str, Any]) -> None:
        """Set `{"decoupled": ...}`; ValueError if the configuration says otherwise."""
        if transaction_policy_dict.keys() - {"decoupled"}:
            raise ValueError(
                f"model transaction property in {self._hook} contains property other than "
                f"'decoupled'."
            )
        policy = self._model_config.setdefault("model_transaction_policy", {})
        if _disagree(policy, transaction_policy_dict, "decoupled"):
            raise ValueError(
                f"trying to change decoupled property in auto-complete-config for {self._model}, "
                f"which is already set to '{policy['decoupled']}'."
            )
        policy.update(transaction_policy_dict)

    @property
    def _model(self) -> str:
        return f"model '{self._model_config.get('name', '')}'"

    @property
    def _hook(self) -> str:
        return f"auto-complete-config function for {self._model}"

    def _add_tensor(self, side: str, tensor: dict[str, Any]) -> None:
        self._check_properties(side, tensor)
        # A copy, since a model may fill in one dict again and again.
        tensor = {**tensor, "dims": np.asarray(tensor["dims"]).tolist()}
        if "reshape" in tensor:
            tensor["reshape"] = json.loads(json.dumps(tensor["reshape"], default=_to_plain))
        tensors = self._model_config.setdefault(side, [])
        for configured in tensors:
            if configured["name"] == tensor["name"]:
                self._check_agreement(side, tensor, configured)
                configured.update(tensor)
                return
        tensors.append(tensor)

    def _check_properties(self, side: str, tensor: dict[str, Any]) -> None:
        subject = f"{side} '{tensor['name']}'" if "name" in tensor else side
        if any(key not in _IN_TRITON[side] + _FURTHER[side] for key in tensor):
            *others, last = map(repr, _IN_TRITON[side])
            raise ValueError(
                f"{subject} in {self._hook} contains property other than "
                f"{', '.join(others)} and {last}. stubd also takes "
                f"{', '.join(map(repr, _FURTHER[side]))}."
            )
        for key in _REQUIRED:
            if key not in tensor:
                raise ValueError(f"{subject} in {self._hook} is missing '{key}' property.")
        if np.ndim(tensor["dims"]) != 1:
            raise ValueError(
                f"{subject} in {self._hook} must have a list as its 'dims', but has "
                f"{tensor['dims']!r}."
            )

    def _check_agreement(
        self, side: str, tensor: dict[str, Any], configured: dict[str, Any]
    ) -> None:
        # What config.pbtxt leaves out arrives as protobuf's default. As in Triton, an input that it
        # lists stays required.
        stated = {
            key: value
            for key, value in configured.items()
            if value not in _UNSET or key == "optional"
        }
        if _disagree(stated, tensor, "data_type"):
            raise ValueError(
                f"unable to load {self._model}, configuration expects datatype "
                f"{stated['data_type']} for {side} '{tensor['name']}', model provides "
                f"{tensor['data_type']}"
            )
        for key in ("dims", "optional", *_FURTHER[side]):
            if _disagree(stated, tensor, key):
                raise ValueError(
                    f"{self._model}, tensor '{tensor['name']}': the model expects {key} "
                    f"{tensor[key]} but the model configuration specifies {key} {stated[key]}"
                )


def _disagree(first: dict[str, Any], second: dict[str, Any], key: str) -> bool:
    return key in first and key in second and first[key] != second[key]


def _to_plain(value: Any) -> Any:
    """Let NumPy's numbers and arrays into JSON: dims and batch sizes are often computed."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"a model configuration cannot hold {value!r}, which has no JSON form")
