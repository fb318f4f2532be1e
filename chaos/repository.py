"""The models under test."""

from pathlib import Path

MODEL_SOURCE = Path(__file__).with_name("model.py")
MOST_BATCHED = 4

_TENSORS = """
input { name: "IN" data_type: TYPE_UINT32 dims: [-1] }
output { name: "OUT" data_type: TYPE_UINT32 dims: [-1] }
"""
_STEP = """
  step {{
    model_name: "{}" model_version: -1
    input_map {{ key: "IN" value: "{}" }} output_map {{ key: "OUT" value: "{}" }}
  }}"""
_STEPS = _STEP.format("plain", "IN", "middle") + _STEP.format("spared", "middle", "OUT")
_PARAMETER = 'parameters {{ key: "{}" value {{ string_value: "{}" }} }}\n'
_SCALING = {"MIN_INSTANCES": 0, "MAX_INSTANCES": 3, "SCALE_DOWN_SECONDS": 0.2}
_CONFIGS = {
    "plain": "instance_group { count: 2 kind: KIND_CPU }",
    "spared": _PARAMETER.format("SPARE_INSTANCES", 1),
    "shared": _PARAMETER.format("SHARE_WEIGHTS", "true") + "instance_group { count: 2 }",
    "scaled": "".join(_PARAMETER.format(*each) for each in _SCALING.items()),
    "batched": "dynamic_batching { max_queue_delay_microseconds: 500 }",
    "caller": "",
    "loud": "",
    "stream": "model_transaction_policy { decoupled: true }",
    "sequence": """sequence_batching {
      max_sequence_idle_microseconds: 600000000 oldest { max_candidate_sequences: 8 }
    }""",
    "ensemble": f'platform: "ensemble"\nensemble_scheduling {{{_STEPS}\n}}',
}
MODELS = list(_CONFIGS)


def largest_batch(model: str) -> int:
    return MOST_BATCHED if model in ("batched", "sequence") else 1


def stages_of(model: str) -> list[str]:
    """The models that run a request to this one."""
    return {"caller": ["caller", "plain"], "ensemble": ["plain", "spared"]}.get(model, [model])


def write_repository(folder: Path, source: str) -> None:
    for name, config in _CONFIGS.items():
        (folder / name / "1").mkdir(parents=True)
        (folder / name / "config.pbtxt").write_text(
            f"max_batch_size: {MOST_BATCHED}{_TENSORS}{config}\n"
        )
        if name != "ensemble":
            (folder / name / "1" / "model.py").write_text(source)
            for sibling in "1/imported_early.py", "imported_late.py":
                (folder / name / sibling).write_text("UNIT = 1\n")
