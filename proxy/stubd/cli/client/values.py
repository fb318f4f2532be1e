"""Turns the NAME=VALUE words of `stubd infer` into tensors and parameters."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stubd.base.errors import ServingError
from stubd.config.reading import suggestion
from stubd.embedded.arrays import PlainValues, as_declared
from stubd.inference.request import Tensor
from stubd.inference.signature import TensorSpec, shape_text
from stubd.inference.values import Array, as_objects, finite_float
from stubd_shm.datatypes import BY_NUMPY

Tell = Callable[[str], None]
_IMAGE_MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # by channels


def pairs(words: Sequence[str], subject: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not name or not equals:
            shown = "" if subject == "--header" else f", not '{word}'"  # it may be a secret
            raise ServingError(f"{subject} is written NAME=VALUE{shown}")
        if name in found:
            raise ServingError(f"'{name}' is given twice")
        found[name] = value
    return found


def parameter_value(text: str) -> bool | int | float | str:
    value = _json_or_text(text)
    if type(value) is int and not -(1 << 63) <= value < 1 << 64:
        return text
    return value if isinstance(value, bool | int | float | str) else text


def tensors_for(given: dict[str, str], specs: dict[str, TensorSpec], tell: Tell) -> list[Tensor]:
    """The tensors for the given inputs. A model that declares no inputs takes any name."""
    for name in given:
        if specs and name not in specs:
            raise ServingError(f"the model has no input '{name}'. {suggestion(name, specs)}")
    if missing := [spec for spec in specs.values() if not (spec.optional or spec.name in given)]:
        listed = (f"{spec.name} ({spec.datatype} {shape_text(spec.shape)})" for spec in missing)
        raise ServingError(f"give a value for {' and '.join(listed)}, as NAME=VALUE")
    return [_tensor(name, text, specs.get(name), tell) for name, text in given.items()]


def _tensor(name: str, text: str, spec: TensorSpec | None, tell: Tell) -> Tensor:
    if text.startswith("@") and not text.startswith("@@"):
        array = _from_file(name, Path(os.path.expanduser(text[1:])), spec, tell)
    else:
        array = _literal(name, text.removeprefix("@"), spec)
    array = array.reshape((1,) * ((len(spec.shape) if spec else 1) - array.ndim) + array.shape)
    datatype = BY_NUMPY.get(array.dtype) if array.dtype.kind in "biuf" else None
    if datatype is not None and (spec is None or spec.datatype == datatype.name):
        return name, datatype.name, array.shape, array.tobytes()
    return as_declared(PlainValues(name, array.astype(object), is_shaped=True), spec)


def _literal(name: str, text: str, spec: TensorSpec | None) -> Array:
    if spec is not None and spec.datatype == "BYTES":
        value = _json_or_text(text)
        if not (isinstance(value, list) and _holds_only_text(value)):
            value = os.fsencode(text)
    else:
        value = _json_or_text(f"[{text}]")
        if not isinstance(value, list) or not text:
            if spec is not None:
                raise ServingError(
                    f"input '{name}' is {spec.datatype}, and '{text}' is not. Write it like 2.5, "
                    "true, 1,2,3 or [[1,2],[3,4]], or name a file with @."
                )
            value = os.fsencode(text)
        elif len(value) == 1:
            value = value[0]
    return as_objects(f"input '{name}'", value)


def _holds_only_text(values: list[Any]) -> bool:
    return bool(values) and all(
        _holds_only_text(each) if isinstance(each, list) else isinstance(each, str)
        for each in values
    )


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text, parse_float=finite_float)
    except (ValueError, RecursionError):
        return text


def _from_file(name: str, path: Path, spec: TensorSpec | None, tell: Tell) -> Array:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ServingError(
            f"cannot read {path} for input '{name}': {error.strerror}. "
            "For text that starts with @, write @@."
        ) from None
    if path.suffix == ".npy":
        try:
            return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
        except (ValueError, EOFError) as error:
            raise ServingError(f"{path} is not an array that can be read: {error}") from None
    if spec is None or spec.datatype == "BYTES":
        return np.array([data], object).reshape(())
    if spec.datatype == "UINT8" and len(spec.shape) <= 2 and spec.shape[-1] == -1:
        return np.frombuffer(data, np.uint8)  # the model decodes it
    return _pixels(path, data, spec, tell)


def _pixels(path: Path, data: bytes, spec: TensorSpec, tell: Tell) -> Array:
    """Decodes an image, in the layout and size that the input's last dimensions call for."""
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise ServingError(
            f"input '{spec.name}' is {spec.datatype}, so {path} must be decoded as an image. That "
            "needs Pillow: pip install pillow"
        ) from None
    shape = (-1, -1, *spec.shape)
    channels_last = shape[-1] in _IMAGE_MODES or (shape[-3:] == (-1,) * 3 and len(spec.shape) > 2)
    channels_first = not channels_last and shape[-3] in _IMAGE_MODES
    height, width = shape[-3:-1] if channels_last else shape[-2:]
    channels = shape[-1] if channels_last else shape[-3] if channels_first else 1
    try:
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        if upright.mode.startswith(("I", "F")):  # converting would clip it
            raise ServingError(f"{path} has over 8 bits a pixel. Send it as a .npy file.")
        image = upright.convert(_IMAGE_MODES.get(channels, "RGB"))
    except (OSError, ValueError, Image.DecompressionBombError):
        raise ServingError(
            f"input '{spec.name}' is {spec.datatype}, and {path} is neither a .npy file nor an "
            "image that Pillow can read"
        ) from None
    size = image.width if width == -1 else width, image.height if height == -1 else height
    if size != image.size:
        tell(f"{path} is resized from {image.width}x{image.height} to {size[0]}x{size[1]}")
    if spec.datatype.startswith(("FP", "BF")):
        tell(f"the pixels of {path} are sent as 0 to 255. To scale them, use a .npy file.")
    pixels = np.asarray(image.resize(size)).reshape(size[1], size[0], -1)
    return (
        pixels if channels_last else pixels.transpose(2, 0, 1) if channels_first else pixels[..., 0]
    )
