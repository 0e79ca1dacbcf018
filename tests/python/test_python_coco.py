"""`onnxfit.coco` against pycocotools, used as training frameworks use that."""

import copy
import json
import pickle
import subprocess
import sys

import numpy as np
import pycocotools.coco
import pycocotools.cocoeval
import pycocotools.mask
import pytest
from onnxfit import coco
from test_coco import Scene, save

OURS, THEIRS = (coco.COCO, coco.COCOeval), (pycocotools.coco.COCO, pycocotools.cocoeval.COCOeval)
KINDS = {"bbox": "bbox", "segm": "segmentation", "keypoints": "keypoints"}
each_kind = pytest.mark.parametrize("kind", KINDS)


def scene(folder, kind, seed=0):
    """The truth's file, the results' file, and the results."""
    made = Scene(seed)
    categories = [{"id": key, "name": f"class {key}", "supercategory": f"group {key % 2}"} for key in made.categories]
    truth = {"info": {}, "images": made.images, "categories": categories, "annotations": made.annotations}
    results = [{key: found[key] for key in ("image_id", "category_id", "score", KINDS[kind])} for found in made.results]
    return *map(str, save(folder, truth, results)), results


def scored(library, truth, results, kind, **params):
    truth = library[0](truth)
    scorer = library[1](truth, truth.loadRes(copy.deepcopy(results)), kind)
    vars(scorer.params).update(copy.deepcopy(params))
    scorer.evaluate()
    return scorer


def uses_categories(kind):
    """0 where it can be compared: without categories, pycocotools matches no keypoints at all."""
    return int(kind == "keypoints")


def assert_same_scores(ours, theirs):
    for scorer in (ours, theirs):
        scorer.accumulate()
        scorer.summarize()
    for name in ("precision", "recall", "scores", "counts"):
        np.testing.assert_array_equal(ours.eval[name], theirs.eval[name], err_msg=name)
    np.testing.assert_array_equal(ours.stats, theirs.stats, strict=True)


@each_kind
@pytest.mark.parametrize("seed", range(4))
def test_files_and_lists_give_the_same_bits_and_the_same_summary(tmp_path, capsys, kind, seed):
    truth, path, results = scene(tmp_path, kind, seed)
    params = [
        {},
        {"useCats": uses_categories(kind)},
        {"imgIds": [found["image_id"] for found in results[:25]]},
        {"iouThrs": np.array([0.3, 0.5])},
    ]
    for given in (path, results):
        ours, theirs = (scored(library, truth, given, kind, **params[seed]) for library in (OURS, THEIRS))
        capsys.readouterr()
        assert_same_scores(ours, theirs)
        lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith(" Average")]
        assert lines[: len(lines) // 2] == lines[len(lines) // 2 :]
        assert "dataset" not in vars(ours.cocoGt) | vars(ours.cocoDt)


@each_kind
@pytest.mark.parametrize("seed", range(3))
def test_matches_and_overlaps_are_those_of_pycocotools(tmp_path, kind, seed):
    truth, _, results = scene(tmp_path, kind, seed)
    ours, theirs = (
        scored(library, truth, results, kind, useCats=int(seed > 0) or uses_categories(kind))
        for library in (OURS, THEIRS)
    )
    ours = pickle.loads(pickle.dumps(copy.deepcopy(ours)))
    np.testing.assert_equal(ours.evalImgs, theirs.evalImgs)
    assert list(ours.ious) == list(theirs.ious)
    for key, ious in theirs.ious.items():
        np.testing.assert_allclose(ours.ious[key], ious, rtol=1e-14, atol=1e-300)
    assert_same_scores(ours, theirs)


@each_kind
def test_evaluations_of_batches_can_be_joined(tmp_path, kind):
    path, _, results = scene(tmp_path, kind)
    truth = copy.deepcopy(coco.COCO(path))
    scorer, images, parts = coco.COCOeval(truth, iouType=kind), sorted(truth.imgs), []
    for batch in np.array_split(images, 5):
        found = [dict(result) for result in results if result["image_id"] in batch]
        scorer.cocoDt = coco.COCO.loadRes(truth, found) if found else coco.COCO()
        scorer.params.imgIds = list(batch)
        scorer.evaluate()
        parts.append(np.asarray(scorer.evalImgs).reshape(-1, len(scorer.params.areaRng), len(batch)))
    scorer.evalImgs, scorer.params.imgIds = list(np.concatenate(parts, 2).flatten()), images
    scorer._paramsEval = copy.deepcopy(scorer.params)
    assert_same_scores(scorer, scored(THEIRS, path, results, kind))


def test_the_dicts_answer_as_pycocotools_does_and_edits_to_them_count(tmp_path):
    path, _, results = scene(tmp_path, "bbox")
    rows = np.array([[found["image_id"], *found["bbox"], found["score"], found["category_id"]] for found in results])
    ours, theirs = coco.COCO(path), pycocotools.coco.COCO(path)
    image, category = results[0]["image_id"], results[0]["category_id"]
    for ask in [
        lambda c: (c.getImgIds(), c.getCatIds()),
        lambda c: (c.dataset, c.anns, c.imgs, c.cats, c.imgToAnns, c.catToImgs),
        lambda c: (c.getAnnIds(image), c.getAnnIds(catIds=[category], areaRng=[0, 2000], iscrowd=0)),
        lambda c: (sorted(c.getImgIds(catIds=category)), c.getCatIds(supNms=["group 1"]), c.loadImgs(image)),
        lambda c: [c.annToMask(annotation) for annotation in c.loadAnns(c.getAnnIds())],
        lambda c: c.loadRes(rows).dataset,
    ]:
        np.testing.assert_equal(ask(ours), ask(theirs))

    scorers = []
    for truth, scorer in [(ours, OURS[1]), (theirs, THEIRS[1])]:
        found = truth.loadRes(rows)
        for annotation in [*truth.dataset["annotations"][::2], *found.dataset["annotations"][::2]]:
            annotation["area"] = np.float32(5)
        scorers.append(scorer(truth, found, "bbox"))
        scorers[-1].evaluate()
    assert_same_scores(*scorers)
    with pytest.raises(AssertionError, match="no image 12345"):
        ours.loadRes([{**results[0], "image_id": 12345}])


def test_masks_are_those_of_pycocotools():
    pixels = np.asfortranarray(np.random.default_rng(0).random((9, 7, 4)) < 0.4, np.uint8)
    boxes = np.array([[1, 2, 3, 4.5], [0, 0, 5, 5]])
    for ask in [
        lambda m: (m.encode(pixels), m.encode(pixels[:, :, 0])),
        lambda m: (m.decode(m.encode(pixels)), m.decode(m.encode(pixels)[1])),
        lambda m: (m.area(m.encode(pixels)), m.toBbox(m.encode(pixels)), m.toBbox(m.encode(pixels)[2])),
        lambda m: (m.merge(m.encode(pixels)), m.merge(m.encode(pixels)[:2], intersect=1)),
        lambda m: (
            m.iou(m.encode(pixels), m.encode(pixels)[:2], [0, 1]),
            m.iou(boxes, boxes, [1, 0]),
            m.iou([], boxes, [0, 0]),
        ),
        lambda m: (m.frPyObjects(boxes, 9, 7), m.frPyObjects([[1, 1, 6, 2, 3, 8]], 9, 7)),
        lambda m: m.frPyObjects({"size": [2, 3], "counts": [1, 4, 1]}, 2, 3),
    ]:
        np.testing.assert_equal(ask(coco.mask), ask(pycocotools.mask))


@pytest.mark.parametrize("kind", ["bbox", "segm"])
def test_streaming_evaluators_merge_to_the_scores_of_one_pass(tmp_path, kind):
    path, _, results = scene(tmp_path, kind)
    halves = [coco.Evaluator(path, kind), coco.Evaluator(coco.COCO(path), kind)]
    for number, image in enumerate({found["image_id"] for found in results}):
        found = [result for result in results if result["image_id"] == image]
        categories, scores, shapes = ([one[key] for one in found] for key in ("category_id", "score", KINDS[kind]))
        halves[number % 2].add(image, categories, scores, **{"boxes" if kind == "bbox" else "masks": shapes})
    halves[0].merge(pickle.loads(pickle.dumps(halves[1])))
    theirs = scored(THEIRS, path, results, kind)
    theirs.accumulate()
    theirs.summarize()
    assert halves[0].finish()["stats"] == theirs.stats.tolist()


FRAMEWORKS = """
import json, sys, torch
if sys.argv[1] == "ours":
    import onnxfit.coco
    onnxfit.coco.install_as_pycocotools()
from torchmetrics.detection import MeanAveragePrecision
from torchvision.datasets import CocoDetection, wrap_dataset_for_transforms_v2

data = CocoDetection(".", "truth.json")
assert type(data.coco).__module__.startswith("onnxfit") == (sys.argv[1] == "ours")
torch.manual_seed(0)
metric = MeanAveragePrecision(iou_type=("bbox", "segm"), class_metrics=True)
for _, target in wrap_dataset_for_transforms_v2(data, target_keys=("boxes", "labels", "masks")):
    if "boxes" in target:
        boxes, labels, masks = target["boxes"].float(), target["labels"], target["masks"].bool()
        found = {"boxes": boxes + 2 * torch.rand(boxes.shape), "masks": masks.roll(1, 2), "labels": labels}
        found["scores"] = torch.rand(len(boxes))
        metric.update([found], [{"boxes": boxes, "labels": labels, "masks": masks}])
print(json.dumps({name: value.tolist() for name, value in metric.compute().items()}))
"""


def test_torchvision_and_torchmetrics_run_unchanged(tmp_path):
    from PIL import Image

    scene(tmp_path, "bbox")
    truth = json.loads((tmp_path / "truth.json").read_text())
    for image in truth["images"]:
        image["file_name"] = f"{image['id']}.png"
        Image.new("RGB", (image["width"], image["height"])).save(tmp_path / image["file_name"])
    (tmp_path / "truth.json").write_text(json.dumps(truth))
    runs = [
        subprocess.Popen([sys.executable, "-c", FRAMEWORKS, side], cwd=tmp_path, stdout=subprocess.PIPE, text=True)
        for side in ("ours", "theirs")
    ]
    ours, theirs = (json.loads(run.communicate()[0].splitlines()[-1]) for run in runs)
    assert ours == theirs
    assert min(ours["bbox_map"], ours["segm_map"]) > 0.1
