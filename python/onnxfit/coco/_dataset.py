"""COCO data sets and results, as in `pycocotools.coco`."""

import copy
import json
import os
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import numpy as np

from .. import _native
from .._arrays import Array
from .._errors import InputError, ResultsError
from .._models import Path
from . import mask
from ._overrides import overrides

Entry: TypeAlias = dict[str, Any]

_DICTS = ("dataset", "anns", "imgs", "cats", "imgToAnns", "catToImgs")


def _listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, Collection) and not isinstance(values, str) else [values]


def _parsed(document: _native.Document) -> Any:
    try:
        return json.loads(document.text())
    except ValueError as error:
        raise InputError(f"{document.name}: {error}") from error


def _length(result: Entry, key: str) -> int:
    return 0 if (numbers := result.get(key)) is None else len(numbers)


def _complete(results: list[Entry]) -> None:
    """Adds the ids, areas and shapes that results lack. What the first one has decides for all.

    A result that lacks that is left for scoring to deal with.
    """
    first = dict(results[0]) if results else {}
    for number, result in enumerate(results, 1):
        result["id"] = number
    if _length(first, "bbox") > 0 and "caption" not in first:
        for result in (result for result in results if _length(result, "bbox") == 4):
            x, y, width, height = result["bbox"]
            result.setdefault("segmentation", [[x, y, x, y + height, x + width, y + height, x + width, y]])
            result["area"], result["iscrowd"] = width * height, 0
    elif "segmentation" in first:
        masked = [result for result in results if isinstance(result.get("segmentation"), Mapping)]
        rles = [result["segmentation"] for result in masked]
        for result, area, box in zip(masked, mask.area(rles), mask.toBbox(rles), strict=True):
            result["area"], result["iscrowd"] = area, 0
            result.setdefault("bbox", box)
    elif "keypoints" in first:
        for result in (result for result in results if _length(result, "keypoints") > 0):
            points = np.reshape(result["keypoints"], (-1, 3))[:, :2]
            size = np.ptp(points, axis=0)
            result.update(area=size.prod(), bbox=[*points.min(axis=0), *size])


class COCO:
    """A COCO data set, or results for one, with the attributes and methods of pycocotools' class.

    The dicts are built when one of them is first used. Until then, scoring reads the file's text directly.
    """

    dataset: dict[str, Any]
    anns: dict[Any, Entry]
    imgs: dict[Any, Entry]
    cats: dict[Any, Entry]
    imgToAnns: defaultdict[Any, list[Entry]]
    catToImgs: defaultdict[Any, list[Any]]

    # What the dicts will be built from: a text or a list of results, and for results also their truth.
    _document: _native.Document | None = None
    _truth: "COCO | None" = None
    _given: list[Entry] | None = None

    def __init__(self, annotation_file: Path | None = None) -> None:
        """Reads an annotation file. Without one, set `dataset` and call `createIndex`."""
        if annotation_file is None:
            self.dataset = {}
            COCO.createIndex(self)
        else:
            self._document = _native.Document.read(os.fspath(annotation_file))
            self._index_if_customised()

    def _is_pending(self) -> bool:
        return self._document is not None or self._given is not None

    def _index_if_customised(self) -> None:
        """Scoring the text would pass over what another `createIndex` does."""
        if overrides(self, "createIndex"):
            self._build_dicts()

    def __getattr__(self, name: str) -> Any:
        if name not in _DICTS or not self._is_pending():
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        self._build_dicts()
        return getattr(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _DICTS and self._is_pending():
            self._build_dicts()
        super().__setattr__(name, value)

    def _build_dicts(self) -> None:
        dataset: Any = self._given
        if self._document is not None:
            dataset = _parsed(self._document)
            if self._truth is not None:
                dataset = dataset["annotations"] if isinstance(dataset, dict) else dataset
                self._truth._check_images(dataset)
                _complete(dataset)
            elif not isinstance(dataset, dict):
                raise InputError(f"{self._document.name}: this is a list, as results are; give it to `loadRes`")
        if self._truth is not None:
            dataset = self._truth._with_results(dataset)
        self._document = self._truth = self._given = None
        self.dataset = dataset
        self.createIndex()

    def _with_results(self, results: list[Entry]) -> dict[str, Any]:
        images = list(self.dataset["images"])
        if results and "caption" in results[0]:
            described = {result["image_id"] for result in results}
            images = [image for image in images if image["id"] in described]
        info, categories = copy.deepcopy([self.dataset.get("info", {}), self.dataset.get("categories", [])])
        return {"info": info, "images": images, "categories": categories, "annotations": results}

    def _check_images(self, results: list[Entry]) -> None:
        if unknown := {result["image_id"] for result in results}.difference(self.getImgIds()):
            shown = ", ".join(sorted(map(repr, unknown))[:5])
            raise ResultsError(f"Results do not correspond to current coco set: it has no image {shown}")

    def _ids(self) -> list[list[Any]] | None:
        """The ids of the images and of the categories, if they can be had without the dicts."""
        if self._document is None or self._truth is not None:
            return None
        try:
            return self._document.ids()
        except InputError:
            # Captions and panoptic files hold nothing to score, but their dicts can still be used.
            return None

    def createIndex(self) -> None:
        """Builds `anns`, `imgs`, `cats`, `imgToAnns` and `catToImgs` from `dataset`."""
        annotations = self.dataset.get("annotations", [])
        self.anns = {annotation["id"]: annotation for annotation in annotations}
        self.imgs = {image["id"]: image for image in self.dataset.get("images", [])}
        self.cats = {category["id"]: category for category in self.dataset.get("categories", [])}
        by_image, by_category = defaultdict(list), defaultdict(list)
        for annotation in annotations:
            by_image[annotation["image_id"]].append(annotation)
            if "categories" in self.dataset and "category_id" in annotation:
                by_category[annotation["category_id"]].append(annotation["image_id"])
        self.imgToAnns, self.catToImgs = by_image, by_category

    def info(self) -> None:
        """Prints the data set's `info`."""
        for key, value in self.dataset.get("info", {}).items():
            print(f"{key}: {value}")

    def _annotations(self, image_ids: list[Any], category_ids: list[Any]) -> list[Entry]:
        """An empty list of ids stands for all."""
        found: list[Entry] = self.dataset.get("annotations", [])
        if image_ids:
            found = [annotation for image in image_ids for annotation in self.imgToAnns.get(image, ())]
        wanted = set(category_ids)
        return [annotation for annotation in found if not wanted or annotation["category_id"] in wanted]

    def getAnnIds(self, imgIds: Any = (), catIds: Any = (), areaRng: Any = (), iscrowd: Any = None) -> list[Any]:
        """The ids of the annotations that pass every filter that is given. Both ends of `areaRng` are left out."""
        return [
            annotation["id"]
            for annotation in self._annotations(_listed(imgIds), _listed(catIds))
            if (len(areaRng) == 0 or areaRng[0] < annotation["area"] < areaRng[1])
            and (iscrowd is None or annotation["iscrowd"] == iscrowd)
        ]

    def getCatIds(self, catNms: Any = (), supNms: Any = (), catIds: Any = ()) -> list[Any]:
        """The ids of the categories that have one of these names, supercategories and ids, where those are given."""
        filters = {"name": _listed(catNms), "supercategory": _listed(supNms), "id": _listed(catIds)}
        if not any(filters.values()) and (ids := self._ids()):
            return ids[1]
        return [
            category["id"]
            for category in self.dataset.get("categories", [])
            if all(category[key] in wanted for key, wanted in filters.items() if wanted)
        ]

    def getImgIds(self, imgIds: Any = (), catIds: Any = ()) -> list[Any]:
        """The ids of the images, among `imgIds` if given, that hold an object of every one of `catIds`."""
        image_ids = _listed(imgIds)
        groups = [set(self.catToImgs.get(category, ())) for category in _listed(catIds)]
        if image_ids or groups:
            return list(set.intersection(*([set(image_ids)] if image_ids else []), *groups))
        return ids[0] if (ids := self._ids()) else list(self.imgs)

    def loadAnns(self, ids: Any = ()) -> list[Entry]:
        """The annotations with these ids."""
        return [self.anns[key] for key in _listed(ids)]

    def loadCats(self, ids: Any = ()) -> list[Entry]:
        """The categories with these ids."""
        return [self.cats[key] for key in _listed(ids)]

    def loadImgs(self, ids: Any = ()) -> list[Entry]:
        """The images with these ids."""
        return [self.imgs[key] for key in _listed(ids)]

    def loadRes(self, resFile: Path | list[Entry] | Array) -> "COCO":
        """Results for this data set: a file, a list of dicts, or an array for `loadNumpyAnnotations`.

        A file is checked when it is first used. A list's dicts get their `id` and `area` at once, as in pycocotools.
        """
        results = COCO()
        if isinstance(resFile, str | os.PathLike):
            document, given = _native.Document.read(os.fspath(resFile)), None
        else:
            given = self.loadNumpyAnnotations(resFile) if isinstance(resFile, np.ndarray) else resFile
            if not isinstance(given, list):
                raise ResultsError(f"results are a file, a list of dicts or an array, not {type(given).__name__}")
            self._check_images(given)
            try:
                _complete(given)
            except (KeyError, TypeError, ValueError) as error:
                raise InputError(f"the results: a box, a mask or some keypoints cannot be read: {error}") from error
            document, given = None, list(given)
        vars(results).clear()
        results._document, results._truth, results._given = document, self, given
        results._index_if_customised()
        return results

    def loadNumpyAnnotations(self, data: Array) -> list[Entry]:
        """Results from rows of image id, x, y, width, height, score and category id."""
        if data.ndim != 2 or data.shape[1] != 7:
            raise ResultsError(f"an array of results has 7 columns, but this has the shape {data.shape}")
        return [
            {"image_id": int(image), "bbox": box, "score": score, "category_id": int(category)}
            for image, *box, score, category in data.tolist()
        ]

    def annToRLE(self, ann: Entry) -> mask.Rle:
        """An annotation's mask as compressed RLE, whichever form it has."""
        image, segmentation = self.imgs[ann["image_id"]], ann["segmentation"]
        if isinstance(segmentation, dict) and not isinstance(segmentation["counts"], list):
            return segmentation
        rle: mask.Rle = mask.frPyObjects(segmentation or [[]], image["height"], image["width"])
        return mask.merge(rle) if isinstance(rle, list) else rle

    def annToMask(self, ann: Entry) -> Array:
        """An annotation's mask as `uint8` pixels."""
        return mask.decode(self.annToRLE(ann))

    def showAnns(self, anns: list[Entry], draw_bbox: bool = False) -> None:
        """Draws masks, keypoints and optionally boxes on matplotlib's current axes, and prints captions."""
        for number, annotation in enumerate(anns):
            if "caption" in annotation:
                print(annotation["caption"])
            else:
                self._draw(annotation, f"C{number}", draw_bbox)

    def _draw(self, annotation: Entry, colour: str, with_box: bool) -> None:
        from matplotlib import colors, patches, pyplot

        axes = pyplot.gca()
        if annotation.get("segmentation"):
            axes.imshow(self.annToMask(annotation)[:, :, None] * np.array(colors.to_rgba(colour, 0.5)))
        points = np.reshape(annotation.get("keypoints", []), (-1, 3))
        axes.plot(*points[points[:, 2] > 0, :2].T, "o", color=colour)
        if with_box:
            x, y, width, height = annotation["bbox"]
            axes.add_patch(patches.Rectangle((x, y), width, height, fill=False, color=colour))
