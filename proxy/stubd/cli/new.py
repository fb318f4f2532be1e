"""Write a working model, to edit into your own.

example:
  stubd new area --form=predict
  stubd new doubler
  stubd new talker --streaming --into my-models
"""

from __future__ import annotations

import argparse
import os
import re
import shlex
import tempfile
from pathlib import Path

from stubd.base.errors import ServingError, trying_to
from stubd.cli.plain_forms import FORMS

_NAME = re.compile(r"[^\W_][\w.-]*")

_CONFIG = """\
# Up to 8 rows run at once, so each tensor has a batch dimension before its dims.
max_batch_size: 8
dynamic_batching {}

# -1 is any size.
input { name: "INPUT" data_type: TYPE_FP32 dims: [-1] }
output { name: "OUTPUT" data_type: TYPE_FP32 dims: [-1] }

instance_group { count: 1 kind: KIND_CPU }
"""
_CODE = '''\
"""Doubles its input."""

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        """Runs once in each instance. Load weights here."""
        self.factor = 2

    def execute(self, requests):
        """Returns one response for each request, in the same order."""
        responses = []
        for request in requests:
            numbers = pb_utils.get_input_tensor_by_name(request, "INPUT").as_numpy()
            output = pb_utils.Tensor("OUTPUT", numbers * self.factor)
            responses.append(pb_utils.InferenceResponse([output]))
        return responses
'''
_STREAMING_CONFIG = """\
# A request may have any number of responses.
model_transaction_policy { decoupled: true }

input { name: "TEXT" data_type: TYPE_STRING dims: [1] }
output { name: "WORD" data_type: TYPE_STRING dims: [1] }

instance_group { count: 1 kind: KIND_CPU }
"""
_STREAMING_CODE = '''\
"""Streams the words of a text, one response each."""

import numpy as np

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            text = pb_utils.get_input_tensor_by_name(request, "TEXT").as_numpy().item()
            sender = request.get_response_sender()
            for word in text.split():
                output = pb_utils.Tensor("WORD", np.array([word], object))
                sender.send(pb_utils.InferenceResponse([output]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
'''


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", metavar="NAME", help="the model's name, and its folder's")
    add("--into", default="models", metavar="DIR", help="the repository (default: %(default)s)")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--form", choices=FORMS, help="a plain function, instead of a TritonPythonModel")
    add("--streaming", action="store_true", help="a decoupled model, with many responses")


def run(arguments: argparse.Namespace) -> int:
    name, repository = arguments.name, Path(os.path.expanduser(arguments.into))
    if not _NAME.fullmatch(name):
        raise ServingError(
            f"'{name}' cannot name a model: use letters and digits, with _ . or - between. "
            "To choose the repository, use --into DIR."
        )
    folder = repository / name
    if os.path.lexists(folder):
        raise ServingError(f"{folder} exists already. Pick another name.")
    if arguments.form:
        code, request = FORMS[arguments.form]
        files, command = {"model.py": code}, f"curl localhost:8000{request.replace('NAME', name)}"
    elif arguments.streaming:
        files = {"config.pbtxt": _STREAMING_CONFIG, "1/model.py": _STREAMING_CODE}
        command = f"stubd infer {name} TEXT='hello there'"
    else:
        files = {"config.pbtxt": _CONFIG, "1/model.py": _CODE}
        command = f"stubd infer {name} INPUT=1,2,3"
    with trying_to(f"write {folder}"):
        _write(folder, files)
    print(
        f"Wrote {' and '.join(str(folder / path) for path in files)}. Serve it:\n\n"
        f"  stubd serve {shlex.quote(str(repository))} --watch\n\n"
        f"and ask it, in another terminal:\n\n  {command}"
    )
    return 0


def _write(folder: Path, files: dict[str, str]) -> None:
    """Writes the model in a hidden folder and renames it, so --watch never sees half of it."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".new-", dir=folder.parent) as scratch:
        draft = Path(scratch, folder.name)
        for path, text in files.items():
            (draft / path).parent.mkdir(parents=True, exist_ok=True)
            (draft / path).write_text(text)
        draft.rename(folder)
