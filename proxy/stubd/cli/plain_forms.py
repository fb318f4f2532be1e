"""The plain models that `stubd new --form` writes, each with a request to try."""

from typing import NamedTuple


class Form(NamedTuple):
    code: str
    request: str  # curl's arguments after the server's address, with NAME for the model's


_PREDICT = '''\
def predict(width: float, height: float = 2.0) -> float:
    """The area of a rectangle."""
    if width < 0 or height < 0:
        raise ValueError("width and height must not be negative")  # the client gets status 400
    return width * height
'''
_BATCH = '''\
from dataclasses import dataclass


@dataclass
class Sentiment:
    label: str
    score: int


class Model:
    max_batch_size = 16

    def __init__(self):
        """Runs once in each instance. Load weights here."""
        self.weights = {"good": 1, "great": 2, "bad": -1, "awful": -2}

    def predict_batch(self, text: list[str]) -> list[Sentiment]:
        """Judges a text. Each list has one item for each request."""
        scores = [sum(self.weights.get(word, 0) for word in each.split()) for each in text]
        return [Sentiment("negative" if score < 0 else "positive", score) for score in scores]
'''
_IMAGE = '''\
from PIL import Image, ImageStat  # pip install pillow


def predict(image: Image.Image) -> dict[str, float]:
    """The size and the brightness of an image."""
    (brightness,) = ImageStat.Stat(image.convert("L")).mean
    return {"width": image.width, "height": image.height, "brightness": brightness / 255}
'''
_EMBED = '''\
import numpy as np


class Model:
    max_batch_size = 32

    def __init__(self):
        """Runs once in each instance. Load weights here."""
        self.letters = "aeiou"

    def embed(self, texts: list[str]) -> np.ndarray:
        """Gives a vector for each text."""
        return np.array([[text.count(letter) for letter in self.letters] for text in texts])
'''
_RERANK = '''\
def rerank(query: str, documents: list[str]) -> list[float]:
    """Gives a score for each document. Higher is more relevant."""
    words = set(query.lower().split())
    return [len(words & set(document.lower().split())) for document in documents]
'''
_CHAT = '''\
from collections.abc import Iterator


def chat(messages: list[dict], max_tokens: int = 256) -> Iterator[str]:
    """Repeats the last message. To get an option such as temperature, add that parameter."""
    for word in messages[-1]["content"].split()[:max_tokens]:
        yield f"{word} "
'''
FORMS = {
    "predict": Form(_PREDICT, """/v2/models/NAME/predict -d '{"width": 3}'"""),
    "batch": Form(_BATCH, """/v2/models/NAME/predict -d '{"text": "a great day"}'"""),
    "image": Form(_IMAGE, "/v2/models/NAME/predict -F image=@photo.jpg"),
    "embed": Form(_EMBED, """/v1/embeddings -d '{"model": "NAME", "input": "banana"}'"""),
    "rerank": Form(
        _RERANK,
        """/v1/rerank -d '{"model": "NAME", "query": "cat", "documents": ["a dog", "a cat"]}'""",
    ),
    "chat": Form(
        _CHAT,
        "/v1/chat/completions -d "
        """'{"model": "NAME", "messages": [{"role": "user", "content": "hello there"}]}'""",
    ),
}
