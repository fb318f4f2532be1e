"""The values that JSON has no form for: bytes, arrays and images."""

from __future__ import annotations

import base64
import dataclasses
import io
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic_core import to_json

from stubd_stub.api.tensor import Array

# Not all that Pillow knows: for EPS, it would run Ghostscript on a client's file.
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_OTHER_COLOR_MODES = ("CMYK", "YCbCr", "HSV", "LAB")  # which PNG lacks
_SCALARS = frozenset([str, int, float, bool, type(None)])
_KINDS_TAKEN = {"b": "b", "i": "iu", "u": "iu", "f": "iuf"}
_KIND_NAMES = {"b": "booleans", "i": "integers", "u": "integers", "f": "numbers"}


@dataclass(slots=True)
class PixelBudget:
    """Counts the pixels of one request's images, since a small file can hold very many."""

    most: int
    used: int = 0


def as_bytes(value: object) -> object:
    """Decodes base64, or a data: URL as browsers make them."""
    if not isinstance(value, str):
        return value
    text = value.partition(";base64,")[2] or value if value.startswith("data:") else value
    text = "".join(text.split())  # the base64 command wraps its lines
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True)
    except ValueError:
        raise ValueError("should be a file: upload it, or send it as base64") from None


def as_image(value: object, budget: PixelBudget) -> Any:
    """Decodes a file, and turns the picture as its EXIF data says."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    if not isinstance(data := as_bytes(value), bytes):
        raise ValueError("should be an image file: upload it, or send it as base64")
    Image.init()
    formats = [name for name in _IMAGE_FORMATS if name in Image.OPEN]
    try:
        image = Image.open(io.BytesIO(data), formats=formats)  # reads only the header
        budget.used += image.width * image.height
        if budget.used <= budget.most:
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return image
    except Image.DecompressionBombError:
        pass
    except UnidentifiedImageError:
        raise ValueError(f"is not an image in one of the formats {', '.join(formats)}") from None
    except Exception as error:  # decoders raise many kinds
        raise ValueError(f"is a damaged image: {error}") from None
    raise ValueError(f"is too large: a request's images may have {budget.most} pixels in all")


def as_array(value: object, dtype: np.dtype[Any] | None) -> Array:
    """Makes an array of numbers. It refuses what `dtype` cannot hold, where NumPy would wrap."""
    try:
        array = np.asarray(on_host(value))
    except ValueError:
        raise ValueError("is ragged: its lists must have one length at each depth") from None
    kind = "f" if dtype is None else dtype.kind
    if array.size and array.dtype.kind not in ("biuf" if dtype is None else _KINDS_TAKEN[kind]):
        raise ValueError(f"should hold only {_KIND_NAMES[kind]}")
    if dtype is None or array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
    if (np.isinf(cast) != np.isinf(array) if kind == "f" else cast != array).any():
        raise ValueError(f"has a number that is out of range for {dtype}")
    return cast


def on_host(value: Any) -> Any:
    """Makes a torch tensor fit for NumPy, wherever it is and however it was computed."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)


def is_image(kind: object) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(kind, type) and issubclass(kind, module.Image)


def file_of(value: Any) -> bytes:
    """The bytes of a result that is a file. An image becomes a PNG."""
    if is_image(type(value)):
        if value.mode in _OTHER_COLOR_MODES:  # such as the CMYK of a JPEG for print
            value = value.convert("RGB")
        value.save(file := io.BytesIO(), "PNG")
        return file.getvalue()
    return bytes(memoryview(value))


def json_of(value: object) -> bytes:
    """NaN and the infinities become null, since a browser would refuse the whole text."""
    return to_json(_simplified(value), inf_nan_mode="null", fallback=_simplified_or_refused)


def _simplified(value: Any) -> Any:
    """Leaves to pydantic all but bytes, for which it has only base64's URL alphabet."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, list | tuple):
        return value if _SCALARS.issuperset(map(type, value)) else list(map(_simplified, value))
    if isinstance(value, dict):
        return {_simplified(key): _simplified(each) for key, each in value.items()}
    if isinstance(value, bytes | bytearray) or is_image(type(value)):
        return base64.b64encode(file_of(value)).decode()
    if hasattr(value, "__pydantic_serializer__"):
        return value
    if dataclasses.is_dataclass(value):
        return _simplified(fields_of(value))
    return _simplified(value.tolist()) if hasattr(value, "tolist") else value


def _simplified_or_refused(value: object) -> object:
    if (simpler := _simplified(value)) is value:
        raise TypeError(f"{type(value).__name__} has no JSON form")
    return simpler


def fields_of(record: Any) -> dict[str, Any]:
    """The fields of a dataclass, a pydantic model or a dict."""
    if dataclasses.is_dataclass(record):
        return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    return dict(record.model_dump(by_alias=True) if hasattr(record, "model_dump") else record)
