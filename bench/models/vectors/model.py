"""Embeddings that cost next to nothing, so that only the way to and from the model is measured."""

import numpy as np

TABLE = np.random.default_rng(0).standard_normal((256, 384), np.float32)


def embed(texts: list[str]) -> np.ndarray:
    return TABLE[[len(text) % len(TABLE) for text in texts]]
