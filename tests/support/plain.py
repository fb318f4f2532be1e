"""Plain models, which the tests of the stub and of each HTTP dialect share."""

import io
import textwrap

from PIL import Image

from tests.support.models import PRELUDE

_HEAD = """\
from __future__ import annotations
import asyncio
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Literal, TypedDict
"""


def plain(code, config=None):
    """The files of a plain model. It has `mark` and `hold` of PRELUDE, and nothing of stubd."""
    prelude = PRELUDE.replace("import triton_python_backend_utils as pb_utils\n", "")
    files = {"model.py": _HEAD + prelude + textwrap.dedent(code)}
    return files if config is None else files | {"config.pbtxt": textwrap.dedent(config)}


def image_file(size=(4, 2), mode="RGB", kind="PNG", **options):
    Image.new(mode, size).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


AREA = plain('''
    def predict(width: float, height: float = 2.0) -> float:
        """The area of a rectangle."""
        if width < 0:
            raise ValueError("width must not be negative")
        return np.float32(width * height) if width != 13 else {}["unlucky"]
''')
PICTURE = plain("""
    from PIL import Image

    max_image_pixels = 1_000_000

    @dataclass
    class Seen:
        size: list[int]
        mode: str
        note: str
        others: int

    def predict(
        image: Image.Image, note: str = "", scale: int = 1, more: list[Image.Image] = ()
    ) -> Seen:
        return Seen([side * scale for side in image.size], image.mode, note, len(more))
""")
