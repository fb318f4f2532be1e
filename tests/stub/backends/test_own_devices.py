"""KIND_MODEL with PyTorch. Its device "meta", which has shapes and no data, stands for a GPU."""

import io

import numpy as np
import pytest
import torch

from tests.support.environments import load
from tests.support.models import signature

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")

CONFIG = 'backend: "pytorch" instance_group { kind: KIND_MODEL }' + signature("FP32", "2", "BOOL")
CLASS = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(2, 2, device="meta")
        self.second = torch.nn.Linear(2, 2)

    def forward(self, x):
        return torch.tensor([self.first(x).is_meta and x.is_meta, self.second.weight.is_cpu])
"""


class Scripted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(2, device="meta"))

    def forward(self, x):
        return torch.tensor([self.weight.is_meta, x.device.type == "cpu"])


class Exported(torch.nn.Module):
    def forward(self, x):
        return torch.ones(2, dtype=torch.bool), x + torch.ones(2, device="meta")


def test_each_form_of_model_keeps_the_devices_that_it_names(serve):
    script, exported = io.BytesIO(), io.BytesIO()
    torch.export.save(torch.export.export(Exported(), (torch.ones(2, device="meta"),)), exported)
    torch.jit.save(torch.jit.script(Scripted()), script)
    models = {
        "class": {"1/model.py": CLASS, "config.pbtxt": CONFIG},
        "script": {"1/model.pt": script.getvalue(), "config.pbtxt": CONFIG},
        "exported": {"1/model.pt2": exported.getvalue(), "config.pbtxt": CONFIG},
    }
    server = serve(models, "--model-control-mode=explicit")
    for name in models:
        assert load(server, name) is None
        assert server.infer(name, IN=np.float32([1, 2]))["OUT"].tolist() == [True, True]
