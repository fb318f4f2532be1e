from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageOps
from transformers import ResNetForImageClassification

# How the network was trained: on a normalised square from the centre.
SIZE, CROP = 224, 0.875
MEAN = np.float32([0.485, 0.456, 0.406])
STD = np.float32([0.229, 0.224, 0.225])


@dataclass
class Guess:
    label: str
    probability: float


def pixels_of(image):
    square = ImageOps.fit(
        image.convert("RGB"), (SIZE, SIZE), Image.Resampling.BICUBIC, bleed=(1 - CROP) / 2
    )
    return ((np.asarray(square, np.float32) / 255 - MEAN) / STD).transpose(2, 0, 1)


class Model:
    max_batch_size = 8

    def __init__(self, device):
        self.network = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").to(
            device
        )

    @torch.inference_mode()
    def predict_batch(self, image: list[Image.Image], top: int = 3) -> list[list[Guess]]:
        """Names the likeliest ImageNet classes of a photograph."""
        names = self.network.config.id2label
        if not 1 <= top <= len(names):
            raise ValueError(f"top must be between 1 and {len(names)}")
        pixels = torch.from_numpy(np.stack([pixels_of(each) for each in image]))
        best = self.network(pixels.to(self.network.device)).logits.softmax(1).topk(top)
        return [
            [Guess(names[index], chance) for index, chance in zip(*row, strict=True)]
            for row in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        ]
