"""What `COCOeval.evaluate` fixes: the truth, the results and the parameters of that moment."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .. import _native
from ._dataset import COCO, Entry
from ._params import Params, settings_of

Key = tuple[Any, Any]


def plain(ids: Any) -> list[Any]:
    """Ids as Python's own numbers and texts."""
    return [key.item() if isinstance(key, np.generic) else key for key in ids]


def annotations_of(coco: COCO, image_ids: list[Any], category_ids: list[Any]) -> list[Entry]:
    """This serves pycocotools' own objects too."""
    wanted = set(category_ids)
    listed = (entry for image in image_ids for entry in coco.imgToAnns.get(image, ()) if entry["category_id"] in wanted)
    # pycocotools looks each one up by its id, and so sees an annotation that was replaced in `anns`.
    repeated = len(coco.anns) != len(coco.dataset.get("annotations", ()))
    return [entry if repeated else coco.anns.get(entry.get("id"), entry) for entry in listed]


def _selection(name: str, coco: COCO, image_ids: list[Any], category_ids: list[Any]) -> _native.Document:
    """Only what is scored, so that going batch by batch does not convert the whole data set each time."""
    images = [coco.imgs.get(image, {"id": image}) for image in image_ids]
    annotations = annotations_of(coco, image_ids, category_ids)
    categories = [{"id": category} for category in category_ids]
    return _native.Document.of(name, {"images": images, "categories": categories, "annotations": annotations})


@dataclass
class Job:
    """Holds texts and plain values, so it pickles, and later changes to the dicts do not reach it."""

    truth: _native.Document
    results: _native.Document
    settings: dict[str, Any]
    image_ids: list[Any]
    category_ids: list[Any]
    result_ids: list[Any] | None
    checks_images: bool
    _matches: dict[Key, tuple[Any, list[Entry]]] | None = field(default=None, repr=False)

    def axis(self) -> list[Any]:
        """The categories of the scores."""
        return [-1] if self.settings["class_agnostic"] else self.category_ids

    def matches(self) -> Mapping[Key, tuple[Any, list[Entry]]]:
        """By image and category that holds something: the overlaps, and the entry of each area range."""
        if self._matches is None:
            found, axis, limit = {}, self.axis(), max(self.settings["max_dets"])
            ranges = [bounds for _, *bounds in self.settings["area_ranges"]]
            for image, slot, ious, entries in _native.matches(self):
                for entry, bounds in zip(entries, ranges, strict=True):
                    entry.update(image_id=image, category_id=axis[slot], aRng=bounds, maxDet=limit)
                found[image, axis[slot]] = ious, entries
            self._matches = found
        return self._matches


def job_of(truth: COCO, results: COCO, params: Params) -> Job:
    """Texts that have not become dicts are used as they are."""
    image_ids, category_ids = plain(params.imgIds), plain(params.catIds)
    truth_text, results_text = (getattr(coco, "_document", None) for coco in (truth, results))
    result_ids = None
    if results_text is None or results._truth is None:
        given = getattr(results, "_given", None)
        found = annotations_of(results, image_ids, category_ids) if given is None else given
        results_text, result_ids = _native.Document.of("the results", found), [result["id"] for result in found]
    is_unchecked = result_ids is None
    if truth_text is None or truth._truth is not None:
        # A file's results are checked against all of the images, though only some may be scored.
        listed = list(dict.fromkeys([*image_ids, *truth.imgs])) if is_unchecked else image_ids
        truth_text = _selection("the truth", truth, listed, category_ids)
    return Job(truth_text, results_text, settings_of(params), image_ids, category_ids, result_ids, is_unchecked)
