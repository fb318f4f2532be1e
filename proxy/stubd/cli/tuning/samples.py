"""Reads the requests that `stubd tune` sends."""

from __future__ import annotations

import json
from pathlib import Path

from stubd.base.errors import ServingError
from stubd.cli.client.values import Tell, pairs, tensors_for
from stubd.config.reading import read_text
from stubd.inference.request import Tensor
from stubd.inference.signature import TensorSpec

Written = dict[str, dict[str, str]]  # each sample's NAME=VALUE pairs, by its place for messages


def read_samples(words: list[str], path: Path | None) -> Written:
    """Inputs that are given as words go into every sample of the file that lacks them."""
    common = pairs(words, "an input")
    if path is None:
        return {"": common}
    samples = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            members = json.loads(line).items()
        except (ValueError, AttributeError, RecursionError):
            raise ServingError(
                f'{path}:{number}: each line must be a JSON object, such as {{"INPUT": [1, 2]}}'
            ) from None
        texts = {key: each if isinstance(each, str) else json.dumps(each) for key, each in members}
        samples[f"{path}:{number}: "] = common | texts
    if not samples:
        raise ServingError(f"{path} has no samples")
    return samples


def as_tensors(samples: Written, specs: dict[str, TensorSpec], tell: Tell) -> list[list[Tensor]]:
    requests: list[list[Tensor]] = []
    for place, given in samples.items():
        try:
            requests.append(tensors_for(given, specs, tell if not requests else lambda _: None))
        except ServingError as error:
            raise ServingError(place + error.message) from None
    return requests
