"""Run-length encoded masks, as in `pycocotools.mask`. An RLE is `{"size": [height, width], "counts": bytes}`.

Each function takes one RLE or a list of them, and answers in kind.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from .. import _native
from .._arrays import Array
from .._errors import InputError

__all__ = ["area", "decode", "encode", "frPyObjects", "iou", "merge", "toBbox"]

Rle: TypeAlias = dict[str, Any]


def _packed(rle: Mapping[str, Any]) -> tuple[int, int, bytes]:
    (height, width), counts = rle["size"], rle["counts"]
    if isinstance(counts, str | bytes):
        return height, width, counts.encode() if isinstance(counts, str) else counts
    return _native.compress_counts(list(counts), height, width)


def _all_packed(rles: Rle | Sequence[Rle]) -> list[tuple[int, int, bytes]]:
    return [_packed(rle) for rle in ([rles] if isinstance(rles, Mapping) else rles)]


def _rle(packed: tuple[int, int, bytes]) -> Rle:
    return {"size": list(packed[:2]), "counts": packed[2]}


def _filled(ring: Any, height: int, width: int) -> Rle:
    return _rle(_native.fill_polygon(list(ring), height, width))


def encode(bimask: ArrayLike) -> Any:
    """The RLE of a mask of shape `[height, width]`, or a list of them for `[height, width, masks]`."""
    pixels = np.asarray(bimask)
    if pixels.ndim not in (2, 3) or pixels.dtype not in (np.uint8, np.bool_):
        raise InputError(f"masks are uint8 or bool with 2 or 3 axes, not {pixels.dtype} of shape {pixels.shape}")
    rles = [_rle(packed) for packed in _native.encode_masks(np.atleast_3d(pixels).T)]
    return rles[0] if pixels.ndim == 2 else rles


def decode(rleObjs: Rle | Sequence[Rle]) -> Array:
    """The pixels, as `uint8` in Fortran order: `[height, width]`, or `[height, width, masks]` for a list."""
    pixels = _native.decode_masks(_all_packed(rleObjs)).T
    return pixels[:, :, 0] if isinstance(rleObjs, Mapping) else pixels


def area(rleObjs: Rle | Sequence[Rle]) -> Any:
    """The number of foreground pixels."""
    areas = np.array([pixels for pixels, _ in _native.measure_masks(_all_packed(rleObjs))], np.uint32)
    return areas[0] if isinstance(rleObjs, Mapping) else areas


def toBbox(rleObjs: Rle | Sequence[Rle]) -> Array:
    """The tight box `[x, y, width, height]`."""
    boxes = np.array([box for _, box in _native.measure_masks(_all_packed(rleObjs))], np.float64)
    return boxes.reshape(4 if isinstance(rleObjs, Mapping) else (-1, 4))


def merge(rleObjs: Sequence[Rle], intersect: int = 0) -> Rle:
    """The union of the masks, or their intersection."""
    return _rle(_native.merge_masks(_all_packed(rleObjs), bool(intersect)))


def iou(dt: Any, gt: Any, pyiscrowd: Sequence[int]) -> Any:
    """The overlap of each detection (rows) with each truth (columns): both RLEs, or both boxes.

    For a truth that is a crowd, it is the share of the detection that lies inside.
    """
    if len(dt) == 0 or len(gt) == 0:
        return []
    crowds = [bool(crowd) for crowd in pyiscrowd]
    if isinstance(dt[0], Mapping) != isinstance(gt[0], Mapping):
        raise InputError("the detections and the truths must both be RLEs, or both be boxes")
    if isinstance(dt[0], Mapping):
        return _native.mask_ious(_all_packed(dt), _all_packed(gt), crowds)
    found, truths = (np.atleast_2d(np.asarray(boxes, np.float64)) for boxes in (dt, gt))
    if found.shape[1:] != (4,) or truths.shape[1:] != (4,):
        raise InputError(f"a box has 4 numbers, but these have the shapes {found.shape} and {truths.shape}")
    return _native.box_ious(found.tolist(), truths.tolist(), crowds)


def frPyObjects(pyobj: Any, h: int, w: int) -> Any:
    """The RLE of a polygon, a box or a plain RLE on an image of this size, or a list of RLEs for a list of those."""
    if isinstance(pyobj, Mapping):
        return _rle(_packed(pyobj))
    if len(pyobj) > 0 and np.isscalar(pyobj[0]):
        return frPyObjects([pyobj], h, w)[0]
    if len(pyobj) > 0 and isinstance(pyobj[0], Mapping):
        return [_rle(_packed(rle)) for rle in pyobj]
    if all(len(numbers) == 4 for numbers in pyobj):
        pyobj = [[x, y, x, y + height, x + width, y + height, x + width, y] for x, y, width, height in pyobj]
    return [_filled(ring, h, w) for ring in pyobj]
