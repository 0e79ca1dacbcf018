"""The functions of `pycocotools._mask`, which take and give lists of RLEs."""

from collections.abc import Sequence
from typing import Any

from . import mask
from .mask import Rle, area, decode, encode, frPyObjects, iou, merge, toBbox

__all__ = ["area", "decode", "encode", "frBbox", "frPoly", "frPyObjects", "frUncompressedRLE", "iou", "merge", "toBbox"]


def frBbox(bb: Any, h: int, w: int) -> Any:
    """The RLE of each box on an image of this size."""
    return mask.frPyObjects(bb, h, w)


def frPoly(poly: Sequence[Any], h: int, w: int) -> list[Rle]:
    """The RLE of each polygon."""
    return [mask._filled(ring, h, w) for ring in poly]


def frUncompressedRLE(ucRles: Sequence[Rle], h: int, w: int) -> Any:
    """Each plain RLE, compressed."""
    return mask.frPyObjects(ucRles, h, w)
