import io
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tritonclient.utils import InferenceServerException

from tests.support.examples import EXAMPLES, SECONDS_TO_START, run_client
from tests.support.manual import ROOT, runs
from tests.support.shell import Shell

pytestmark = pytest.mark.timeout(SECONDS_TO_START + 120)
PHOTOGRAPHS = Path(sysconfig.get_path("platlib"), "sklearn/datasets/images")
PAGODA, DAHLIA = PHOTOGRAPHS / "china.jpg", PHOTOGRAPHS / "flower.jpg"
BUILDINGS = {b"bell cote, bell cot", b"castle", b"monastery", b"palace"}  # ImageNet has no pagoda


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(EXAMPLES / "image_pipeline", seconds=SECONDS_TO_START)


def rows(*files):
    return np.array(files, object)[:, None]


def resnet18(pixels):
    """The network written out, straight from timm's file and under timm's names."""
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torch.nn import functional

    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))

    def layer(values, convolution, norm, stride=1):
        kernel = weights[f"{convolution}.weight"]
        values = functional.conv2d(values, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        parts = "running_mean", "running_var", "weight", "bias"
        return functional.batch_norm(values, *(weights[f"{norm}.{part}"] for part in parts))

    values = functional.max_pool2d(layer(torch.tensor(pixels), "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        halves = f"{block}.downsample.0.weight" in weights
        change = layer(values, f"{block}.conv1", f"{block}.bn1", 2 if halves else 1).relu()
        if halves:
            values = layer(values, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        values = (values + layer(change, f"{block}.conv2", f"{block}.bn2")).relu()
    return functional.linear(values.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


def test_a_pagoda_is_a_building_and_a_dahlia_is_like_a_daisy(server, protocol):
    files = rows(PAGODA.read_bytes(), DAHLIA.read_bytes())
    pagoda, dahlia = server.infer("classify", protocol, JPEG=files)["LABELS"]
    assert set(pagoda[:3]) <= BUILDINGS
    assert b"daisy" in dahlia


def test_probabilities_are_those_of_a_resnet18_written_out(server):
    files = rows(PAGODA.read_bytes(), DAHLIA.read_bytes())
    expected = resnet18(server.infer("preprocess", JPEG=files)["PIXELS"]).softmax(1).topk(5).values
    found = server.infer("classify", JPEG=files)["PROBABILITIES"]
    np.testing.assert_allclose(found, expected.numpy(), atol=1e-4)


def test_a_grey_photograph_taken_sideways_is_set_upright(server):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6  # orientation: to be turned clockwise
    Image.open(PAGODA).convert("L").rotate(90, expand=True).save(file, "JPEG", exif=exif)
    assert server.infer("classify", JPEG=rows(file.getvalue()))["LABELS"][0, 0] in BUILDINGS


@pytest.mark.parametrize("length", [0, 10, 20_000])
def test_a_truncated_file_is_an_invalid_argument(server, length):
    with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*not a usable JPEG"):
        server.infer("classify", JPEG=rows(PAGODA.read_bytes()[:length]))


def test_the_client_prints_the_labels(server):
    assert "daisy" in run_client(server, DAHLIA)


@runs("examples/image_pipeline/README.md", text="stubd serve")
def test_the_commands_of_the_readme_work(server, tmp_path, text):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    printed = Shell(tmp_path, server).run(text, {"PHOTOGRAPH.jpg": PAGODA})
    assert any(label.decode() in printed for label in BUILDINGS)
