"""ResNet-50 and BERT-base with random weights, which cost the device what trained ones do."""

import torch
from torch import nn

VOCABULARY, TOKENS = 30522, 128


def convolution(inputs, outputs, size, stride=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.branch = nn.Sequential(
            *(convolution(inputs, width, 1), nn.ReLU(inplace=True)),
            *(convolution(width, width, 3, stride), nn.ReLU(inplace=True)),
            convolution(width, 4 * width, 1),
        )
        keeps_shape = inputs == 4 * width
        self.shortcut = nn.Identity() if keeps_shape else convolution(inputs, 4 * width, 1, stride)

    def forward(self, x):
        return (self.branch(x) + self.shortcut(x)).relu_()


class ResNet50(nn.Module):
    def __init__(self):
        super().__init__()
        layers, inputs = [convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
        for width, count, stride in (64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2):
            for index in range(count):
                layers.append(Bottleneck(inputs, width, 1 if index else stride))
                inputs = 4 * width
        layers += nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000)
        self.layers = nn.Sequential(*layers).to(memory_format=torch.channels_last)

    def forward(self, images):
        return self.layers(images.to(torch.half, memory_format=torch.channels_last)).float()


class BertBase(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, 768)
        self.places = nn.Parameter(torch.randn(TOKENS, 768))
        layers = [
            nn.TransformerEncoderLayer(768, 12, 3072, activation="gelu", batch_first=True)
            for _ in range(12)
        ]
        self.layers = nn.Sequential(nn.LayerNorm(768), *layers)
        self.pooler = nn.Linear(768, 768)

    def forward(self, tokens):
        # perf_analyzer sends random bytes.
        states = self.layers(self.words(tokens % VOCABULARY) + self.places)
        return self.pooler(states[:, 0]).tanh().float()


def build(name):
    torch.manual_seed(0)
    return {"resnet50": ResNet50, "bert": BertBase}[name]().half().eval().to("cuda")


def capture(network, inputs):
    """Returns a graph of one call, and the tensor that it writes."""
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            network(inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        outputs = network(inputs)
    return graph, outputs
