"""What a sample may hold besides numbers: strings, and a decoded image."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from ._arrays import Array

#: A smaller array of bytes is likelier a few rows of numbers.
_LEAST_SIDE = 8


def is_pillow_image(value: Any) -> bool:
    """Only those of 8 bits count, since no others have a known white."""
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image) and value.mode[0] not in "IF"


def _looks_decoded(value: Any) -> bool:
    """Bytes in 1 or 3 channels, first or last."""
    if not str(getattr(value, "dtype", "")).endswith("uint8") or len(shape := tuple(value.shape)) != 3:
        return False
    return any(own[0] in (1, 3) and min(own[1:]) >= _LEAST_SIDE for own in (shape, shape[::-1]))


def image_name(sample: Mapping[str, Any], *, may_be_array: bool) -> str | None:
    """The name of the sample's image, if nothing else in it is laid out in pixels, and so would have to follow it."""
    large = [name for name, value in sample.items() if is_pillow_image(value) or np.ndim(value) > 1]
    if len(large) != 1 or large[0] == "target":
        return None
    # An array beside a second input is one of a model's own inputs.
    is_alone = sum(not isinstance(value, str) for value in sample.values()) <= 2
    value = sample[large[0]]
    return large[0] if is_pillow_image(value) or (may_be_array and is_alone and _looks_decoded(value)) else None


def pixels(image: Any) -> Array:
    """Rows of gray or RGB pixels, upright and on white, as its file would be read."""
    if is_pillow_image(image):
        from PIL import Image, ImageOps

        image = ImageOps.exif_transpose(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.atleast_3d(np.asarray(image.convert("L" if image.mode in ("1", "L") else "RGB")))
    array = np.asarray(image)
    if array.dtype != np.uint8 or array.ndim != 3 or not {array.shape[0], array.shape[2]} & {1, 3}:
        raise ValueError(f"the other samples hold an image, but this holds {array.dtype}{list(array.shape)}")
    return array if array.shape[2] in (1, 3) else array.transpose(1, 2, 0)


def texts(column: Any) -> list[str] | None:
    """A batch's strings, with an empty one for `None`, if that is what it holds."""
    if not isinstance(column, list | tuple) and getattr(getattr(column, "dtype", None), "kind", "f") not in "UOT":
        return None
    return [cell or "" for cell in column] if all(isinstance(cell, str | None) for cell in column) else None
