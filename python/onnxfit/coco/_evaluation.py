"""Scoring results, as in `pycocotools.cocoeval`."""

import copy
import datetime
import itertools
import logging
from collections import defaultdict
from functools import cached_property
from typing import Any

import numpy as np

from .. import _native
from .._errors import InputError
from . import _matching, _summary
from . import mask as maskUtils
from ._dataset import COCO, Entry
from ._job import Job, Key, job_of, plain
from ._overrides import overrides
from ._params import Params, settings_of

__all__ = ["COCOeval", "Params"]

_log = logging.getLogger("onnxfit")


class COCOeval:
    """pycocotools' evaluator: set `params`, then call `evaluate`, `accumulate` and `summarize`.

    `evalImgs` and `ious` are built when they are first used. Once `evalImgs` has been read or set, `accumulate` works
    from it, so the lists of several evaluations can be joined.

    If a subclass or a patch replaces a step of `evaluate`, all the steps run in Python, as they do in pycocotools.
    """

    _job: Job | None = None

    def __init__(self, cocoGt: COCO | None = None, cocoDt: COCO | None = None, iouType: str = "segm") -> None:
        """`iouType` is "bbox", "segm" or "keypoints". All images and categories of `cocoGt` are scored by default."""
        self.cocoGt, self.cocoDt = cocoGt, cocoDt
        self.params = Params(iouType)
        self.eval: dict[str, Any] = {}
        self.stats: Any = []
        self._paramsEval: Any = {}
        if cocoGt is not None:
            self.params.imgIds, self.params.catIds = sorted(cocoGt.getImgIds()), sorted(cocoGt.getCatIds())

    def evaluate(self) -> None:
        """Fixes what is to be scored: the truth, the results and the parameters as they are now."""
        params = self.params
        if params.useSegm is not None:
            params.iouType = "segm" if params.useSegm == 1 else "bbox"
        params.imgIds, params.maxDets = sorted(set(plain(params.imgIds))), sorted(params.maxDets)
        if params.useCats:
            params.catIds = sorted(set(plain(params.catIds)))
        if self._is_customised():
            self._evaluate_step_by_step()
        else:
            self._forget()
            self._job = job_of(*self._sides(), params)
        self._paramsEval = copy.deepcopy(self.params)

    def _sides(self) -> tuple[COCO, COCO]:
        if self.cocoGt is None or self.cocoDt is None:
            raise InputError("an evaluation needs both `cocoGt` and `cocoDt`")
        return self.cocoGt, self.cocoDt

    def _is_customised(self) -> bool:
        """Whether anything that pycocotools' `evaluate` calls has been replaced."""
        return (
            overrides(self, "_prepare", "computeIoU", "computeOks", "evaluateImg")
            or overrides(maskUtils, "iou", "area", "toBbox", "frPyObjects", "merge")
            or any(overrides(coco, "getAnnIds", "loadAnns", "annToRLE") for coco in self._sides())
        )

    def _evaluate_step_by_step(self) -> None:
        self._forget()
        self._gts, self._dts = defaultdict(list), defaultdict(list)
        params = self.params
        self._prepare()
        images, categories = params.imgIds, params.catIds if params.useCats else [-1]
        overlaps = self.computeOks if params.iouType == "keypoints" else self.computeIoU
        self.ious = {(image, category): overlaps(image, category) for image in images for category in categories}
        self.evalImgs = [
            self.evaluateImg(image, category, bounds, params.maxDets[-1])
            for category in categories
            for bounds in params.areaRng
            for image in images
        ]

    def _forget(self) -> None:
        self._job, self.eval = None, {}
        for built in ("evalImgs", "ious", "_gts", "_dts"):
            vars(self).pop(built, None)

    def _prepare(self) -> None:
        """Fills `_gts` and `_dts`, for matching in Python."""
        self._forget()
        self._gts, self._dts = self._true_objects(), self._grouped(self._sides()[1])

    @cached_property
    def evalImgs(self) -> Any:
        """The matches of each category, area range and image, in that order, with `None` where there is nothing."""
        if self._job is None:
            return []
        matches, images = self._job.matches(), self._job.image_ids
        return [
            found[1][area] if (found := matches.get((image, category))) else None
            for category in self._job.axis()
            for area in range(len(self._job.settings["area_ranges"]))
            for image in images
        ]

    @cached_property
    def ious(self) -> dict[Key, Any]:
        """By image and category: the overlap of each detection, best first, with each true object."""
        if self._job is None:
            return {}
        matches, keys = self._job.matches(), itertools.product(self._job.image_ids, self._job.axis())
        return {key: matches[key][0] if key in matches else [] for key in keys}

    def _grouped(self, coco: COCO) -> defaultdict[Key, list[Entry]]:
        params, groups = self.params, defaultdict(list)
        categories = {"catIds": params.catIds} if params.useCats else {}
        for annotation in coco.loadAnns(coco.getAnnIds(imgIds=params.imgIds, **categories)):
            if params.iouType == "segm":
                annotation["segmentation"] = coco.annToRLE(annotation)
            groups[annotation["image_id"], annotation["category_id"]].append(annotation)
        return groups

    def _true_objects(self) -> defaultdict[Key, list[Entry]]:
        groups = self._grouped(self._sides()[0])
        for truth in itertools.chain(*groups.values()):
            has_no_points = self.params.iouType == "keypoints" and truth["num_keypoints"] == 0
            truth["ignore"] = has_no_points or truth.get("iscrowd", False)
        return groups

    @cached_property
    def _gts(self) -> defaultdict[Key, list[Entry]]:
        return self._true_objects() if self._job else defaultdict(list)

    @cached_property
    def _dts(self) -> defaultdict[Key, list[Entry]]:
        return self._grouped(self._sides()[1]) if self._job else defaultdict(list)

    def _objects(self, image: Any, category: Any, limit: int) -> tuple[list[Entry], list[Entry]]:
        """The best detections and the true objects."""
        categories = [category] if self.params.useCats else self.params.catIds
        found, truths = ([one for key in categories for one in side[image, key]] for side in (self._dts, self._gts))
        return _matching.best_first(found, limit), truths

    def computeIoU(self, imgId: Any, catId: Any) -> Any:
        """One item of `ious`, from `_gts` and `_dts`."""
        found, truths = self._objects(imgId, catId, self.params.maxDets[-1])
        shape = {"bbox": "bbox", "segm": "segmentation"}.get(self.params.iouType)
        if shape is None:
            raise InputError(f"`computeIoU` compares boxes or masks, but the iouType is {self.params.iouType!r}")
        crowds = [int(truth.get("iscrowd", 0)) for truth in truths]
        return maskUtils.iou([one[shape] for one in found], [truth[shape] for truth in truths], crowds)

    def computeOks(self, imgId: Any, catId: Any) -> Any:
        """One item of `ious`, for keypoints."""
        found, truths = self._objects(imgId, catId, self.params.maxDets[-1])
        if not (found and truths):
            return []
        sigmas = self.params.kpt_oks_sigmas
        return np.stack([_matching.keypoint_similarities(found, truth, sigmas) for truth in truths], axis=1)

    def evaluateImg(self, imgId: Any, catId: Any, aRng: Any, maxDet: int) -> Entry | None:
        """One item of `evalImgs`, from `_gts`, `_dts` and `ious`."""
        found, truths = self._objects(imgId, catId, maxDet)
        if not (found or truths):
            return None
        arrays = _matching.matched(found, truths, self.ious[imgId, catId], aRng, self.params.iouThrs)
        return {"image_id": imgId, "category_id": catId, "aRng": aRng, "maxDet": maxDet, **arrays}

    def accumulate(self, p: Params | None = None) -> None:
        """Sums the matches into `eval`, for `params` or for `p`, which may pick among what was evaluated."""
        params, job = p or self.params, self._job
        if not self._paramsEval:
            raise InputError("call `evaluate` first")
        if not params.useCats:
            params.catIds = [-1]
        asked = (settings_of(params), plain(params.imgIds), plain(params.catIds))
        if job and "evalImgs" not in vars(self) and asked == (job.settings, job.image_ids, job.axis()):
            arrays, faults = _native.score(job)
            for fault in faults:
                _log.warning(fault)
        else:
            # A subclass's entries for one area range need not have the same detections as those for another.
            ranges = zip(asked[0]["area_ranges"], self._entries(params), strict=True)
            parts = [_native.accumulate(asked[0] | {"area_ranges": [named]}, entries) for named, entries in ranges]
            arrays = {key: np.concatenate([part[key] for part in parts], axis=-2) for key in parts[0]}
        date = datetime.datetime.now().astimezone().strftime("%Y-%m-%d %H:%M:%S")
        self.eval = {"params": params, "counts": list(arrays["precision"].shape), "date": date, **arrays}

    def _entries(self, params: Params) -> list[list[list[list[Entry]]]]:
        """Those of `evalImgs` that `params` picks, by area range, category and image, each in a list of its own."""
        done, entries = self._paramsEval, self.evalImgs
        categories = {key: slot for slot, key in enumerate(plain(done.catIds) if done.useCats else [-1])}
        ranges, count = [list(bounds) for bounds in done.areaRng], len(done.imgIds)
        if len(entries) != len(categories) * len(ranges) * count:
            raise InputError(f"`evalImgs` has {len(entries)} items, not one for each category, area range and image")
        if unknown := [bounds for bounds in params.areaRng if list(bounds) not in ranges]:
            raise InputError(f"the area range {unknown[0]} was not evaluated")
        wanted = set(plain(params.imgIds))
        images = [place for place, key in enumerate(plain(done.imgIds)) if key in wanted]

        def of_category(key: Any, bounds: Any) -> list[list[Entry]]:
            if key not in categories:
                return []
            start = (categories[key] * len(ranges) + ranges.index(list(bounds))) * count
            return [[entry] for image in images if (entry := entries[start + image])]

        return [[of_category(key, bounds) for key in plain(params.catIds)] for bounds in params.areaRng]

    def summarize(self) -> None:
        """Prints the summary, and keeps its numbers in `stats`."""
        if not self.eval:
            raise InputError("call `accumulate` first")
        lines = list(_summary.lines(self.params))
        self.stats = np.array([line.value(self.params, self.eval) for line in lines])
        print("\n".join(line.text(self.params, value) for line, value in zip(lines, self.stats, strict=True)))
