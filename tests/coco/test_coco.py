"""`onnxfit coco` against pycocotools: equal to the last bit on valid input, and right on messy input."""

import copy
import json
import os
import random
import re
import subprocess

import numpy as np
import pytest
from conftest import BINARY, ROOT
from pycocotools import mask as mask_api
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

SHARED = ROOT.parent / "shared"
SEEDS = int(os.environ.get("ONNXFIT_COCO_SEEDS", "20"))
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the data in ../shared")


def run(*args):
    return subprocess.run([BINARY, "coco", *map(str, args)], capture_output=True, text=True, timeout=60)


def report(*args):
    done = run(*args, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def save(folder, truth, results):
    paths = folder / "truth.json", folder / "results.json"
    for path, content in zip(paths, (truth, results), strict=True):
        path.write_text(json.dumps(content))
    return paths


def reference(truth_path, results_path, iou_type, **params):
    truth = COCO(truth_path)
    scorer = COCOeval(truth, truth.loadRes(str(results_path)), iou_type)
    vars(scorer.params).update(params)
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    return scorer


def assert_same_bits(paths, iou_type, options=(), **params):
    ours = report(*paths, "--iou-type", iou_type, "--arrays", *options)[iou_type]
    theirs = reference(*paths, iou_type, **params)
    assert ours["arrays"]["shape"] == theirs.eval["counts"]
    for name in ("recall", "precision", "scores"):
        np.testing.assert_array_equal(ours["arrays"][name], theirs.eval[name].ravel(), err_msg=name)
    assert ours["stats"] == theirs.stats.tolist()
    return ours


class Scene:
    """Random truth and results, with ties, crowds, empty images, odd polygons and areas on bucket borders."""

    def __init__(self, seed, keypoints=17):
        self.rng = rng = random.Random(seed)
        self.keypoints = keypoints
        self.digits = rng.choice([-1, 0, 2, 12])
        self.categories = rng.sample(range(50), 4)
        self.images = [
            {"id": i, "height": rng.randint(40, 200), "width": rng.randint(40, 200)} for i in rng.sample(range(999), 9)
        ]
        self.annotations, self.results = [], []
        for image in self.images:
            self.fill(image)
        rng.shuffle(self.annotations)
        if rng.random() < 0.5:
            rng.shuffle(self.results)

    def fill(self, image):
        rng = self.rng
        objects = [self.shape(image) for _ in range(rng.choice([0, 1, 4, 10]))]
        objects += [copy.deepcopy(twin) for twin in objects if rng.random() < 0.2]
        for shape in objects:
            crowd = rng.random() < 0.15
            self.annotations.append(
                {
                    **shape,
                    "id": len(self.annotations) + 1,
                    "iscrowd": int(crowd),
                    "area": rng.choice([32**2, 96**2, *[shape["bbox"][2] * shape["bbox"][3]] * 6]),
                    "num_keypoints": sum(v > 0 for v in shape["keypoints"][2::3]),
                    "segmentation": self.plain_rle(shape, image) if crowd else shape["segmentation"],
                }
            )
        for _ in range(rng.choice([0, 3, 20, 130] if self.results else [20])):
            shape = self.near(rng.choice(objects)) if objects and rng.random() < 0.7 else self.shape(image)
            rle = self.rle(shape, image)
            score = round(rng.random(), rng.choice([1, 1, 17]))
            self.results.append({**shape, "score": score, "segmentation": {**rle, "counts": rle["counts"].decode()}})

    def shape(self, image):
        rng = self.rng
        x, y = rng.uniform(-20, image["width"] - 20), rng.uniform(-20, image["height"] - 20)
        w, h = rng.uniform(0, 140), rng.uniform(0, 140)

        def point():
            return [round(x + w * rng.random(), self.digits), round(y + h * rng.random(), self.digits)]

        rings = [[v for _ in range(rng.randint(3, 9)) for v in point()] for _ in range(rng.choice([1, 1, 3]))]
        rings[0] += rng.choice([[], [], rings[0][-2:], rings[0][:2], [5.0], [-900.3, 2000.7]])
        visibilities = rng.choice([[0], [0, 1, 2], [2]])
        return {
            "image_id": image["id"],
            "category_id": rng.choice(self.categories[:3] + self.categories[:1] * 4),
            "bbox": [round(v, self.digits) for v in (x, y, w, h)],
            "segmentation": rings,
            "keypoints": [v for _ in range(self.keypoints) for v in (*point(), rng.choice(visibilities))],
        }

    def near(self, shape):
        spread = self.rng.choice([0, 1, 3, 8])

        def shake(values):
            return [round(v + self.rng.gauss(0, spread), self.digits) for v in values]

        return {
            "image_id": shape["image_id"],
            "category_id": self.rng.choice(self.categories + [shape["category_id"]] * 12),
            "bbox": shake(shape["bbox"]),
            "segmentation": [shake(ring) for ring in shape["segmentation"]],
            "keypoints": shake(shape["keypoints"]),
        }

    @staticmethod
    def rle(shape, image):
        return mask_api.merge(mask_api.frPyObjects(shape["segmentation"], image["height"], image["width"]))

    def plain_rle(self, shape, image):
        pixels = mask_api.decode(self.rle(shape, image)).ravel(order="F")
        flips = np.flatnonzero(np.diff(pixels, prepend=0))
        return {"size": [image["height"], image["width"]], "counts": np.diff([0, *flips, pixels.size]).tolist()}

    def save(self, folder, fields):
        truth = {"images": self.images, "categories": [{"id": c} for c in self.categories]}
        kept = ["image_id", "category_id", "score", *fields]
        results = [{key: result[key] for key in kept} for result in self.results]
        return save(folder, {**truth, "annotations": self.annotations}, results)


def joined(values):
    return ",".join(map(str, values))


def other_parameters(scene, iou_type):
    """A random choice of parameters, as our options and as those of pycocotools."""
    rng = scene.rng
    limits = [3, 20] if iou_type == "keypoints" else rng.choice([[2, 100, 5], [100, 300, 1000]])
    images = [image["id"] for image in rng.sample(scene.images, 6)]
    categories = rng.sample(scene.categories, 3)
    thresholds = rng.choice([[0.0, 0.5, 1.0], [0.75], [0.9, 0.1, 0.5]])
    recalls = sorted(rng.random() for _ in range(7))
    ranges = [[10, 1e4], [0, 500], [500, 2000.5], [2000.5, 1e10]]
    if iou_type == "keypoints":
        del ranges[1]
    names = ["all", "small", "medium", "large"] if len(ranges) == 4 else ["all", "medium", "large"]
    buckets = [f"{name}={low}:{high}" for name, (low, high) in zip(names, ranges, strict=True)]
    choices = [
        (["--max-dets", joined(limits)], {"maxDets": limits}),
        (["--image-ids", joined(images)], {"imgIds": images}),
        (["--categories", joined(categories)], {"catIds": categories}),
        (["--iou-thresholds", joined(thresholds)], {"iouThrs": np.array(thresholds)}),
        (["--recall-thresholds", joined(recalls)], {"recThrs": np.array(recalls)}),
        (["--area-ranges", joined(buckets)], {"areaRng": ranges}),
    ]
    if iou_type != "keypoints":
        choices.append((["--class-agnostic"], {"useCats": 0}))
    chosen = rng.sample(choices, 3)
    return [word for words, _ in chosen for word in words], {k: v for _, params in chosen for k, v in params.items()}


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("iou_type", ["bbox", "segm", "keypoints"])
def test_random_scenes_match_pycocotools(tmp_path, iou_type, seed):
    scene = Scene(f"{iou_type} {seed}")
    layouts = {
        "bbox": [["bbox"], ["bbox", "segmentation"], ["segmentation"], ["keypoints"]],
        "segm": [["segmentation"], ["bbox", "segmentation"], ["bbox"]],
        "keypoints": [["keypoints"], ["bbox", "keypoints"], ["segmentation", "keypoints"]],
    }[iou_type]
    paths = scene.save(tmp_path, layouts[seed % len(layouts)])
    assert_same_bits(paths, iou_type)
    options, params = other_parameters(scene, iou_type)
    assert_same_bits(paths, iou_type, options, **params)


def test_other_skeletons_take_their_sigmas(tmp_path):
    paths = Scene(0, keypoints=3).save(tmp_path, ["keypoints"])
    sigmas = [0.03, 0.1, 0.07]
    ours = assert_same_bits(paths, "keypoints", ["--sigmas", joined(sigmas)], kpt_oks_sigmas=np.array(sigmas))
    assert ours["stats"][0] > 0
    assert report("--sigmas", joined(sigmas), *paths)["keypoints"]["stats"] == ours["stats"]
    refused = run(*paths)
    assert refused.returncode == 2 and "--sigmas" in refused.stderr


def without(entries, *fields):
    for entry in entries:
        for field in fields:
            del entry[field]


def assert_twins(folder, clean, messy, iou_type, fields, warning=None):
    """We score the messy scene as pycocotools scores the clean one."""
    theirs = reference(*clean.save(folder, fields), iou_type)
    ours = report(*messy.save(folder, fields), "--iou-type", iou_type)[iou_type]
    assert ours["stats"] == theirs.stats.tolist() and ours["stats"][0] > 0
    assert warning is None or warning in [entry["kind"] for entry in ours["warnings"]]


def twins():
    return Scene("twins"), Scene("twins")


FIELDS = {"bbox": ["bbox"], "segm": ["segmentation"], "keypoints": ["keypoints"]}


@pytest.mark.parametrize("iou_type", FIELDS)
def test_missing_fields_are_derived(tmp_path, iou_type):
    clean, messy = twins()
    images = {image["id"]: image for image in clean.images}
    for annotation, twin in zip(clean.annotations, messy.annotations, strict=True):
        annotation["iscrowd"] = 0
        image, mask = images[annotation["image_id"]], annotation["segmentation"]
        mask = mask_api.frPyObjects(mask, *mask["size"]) if isinstance(mask, dict) else clean.rle(annotation, image)
        annotation["area"] = float(mask_api.area(mask)) or annotation["bbox"][2] * annotation["bbox"][3]
        if iou_type == "bbox" and mask_api.area(mask):
            annotation["bbox"], twin["bbox"] = mask_api.toBbox(mask).tolist(), None
    without(messy.annotations, "id", "area", "iscrowd", "num_keypoints")
    assert_twins(tmp_path, clean, messy, iou_type, FIELDS[iou_type], "missing_area")


def test_an_object_with_no_keypoints_is_never_found(tmp_path):
    clean, messy = twins()
    without(messy.annotations[::3], "keypoints")
    for annotation in clean.annotations[::3]:
        annotation.update(keypoints=[0] * 51, num_keypoints=0)
    assert_twins(tmp_path, clean, messy, "keypoints", ["keypoints"], "missing_keypoints")


@pytest.mark.parametrize("rename", [lambda i: i - 500, lambda i: i + 2**70, lambda i: i / 4, "é{:03}".format])
def test_any_ids_in_the_same_order_give_the_same_scores(tmp_path, rename):
    clean, messy = twins()
    messy.categories = [rename(category) for category in messy.categories]
    for image in messy.images:
        image["id"] = rename(image["id"])
    for entry in messy.annotations + messy.results:
        entry.update(id=0, image_id=rename(entry["image_id"]), category_id=rename(entry["category_id"]))
    assert_twins(tmp_path, clean, messy, "bbox", ["bbox"], "repeated_annotation_id")


@pytest.mark.parametrize("fields", [["segmentation"], ["bbox", "segmentation"]])
def test_any_mask_encoding_on_either_side(tmp_path, fields):
    clean, messy = twins()
    images = {image["id"]: image for image in clean.images}
    polygons = [annotation for annotation in messy.annotations if not annotation["iscrowd"]]
    for index, annotation in enumerate(polygons):
        image, rings = images[annotation["image_id"]], annotation["segmentation"]
        points = [list(zip(ring[::2], ring[1::2], strict=False)) for ring in rings]
        rle = clean.rle(annotation, image)
        encodings = [
            clean.plain_rle(annotation, image),
            {**rle, "counts": rle["counts"].decode()},
            [[1, 2, 30, 40], *rings],
            points[0] if len(points) == 1 else points,
        ]
        annotation["segmentation"] = encodings[index % 4]
        for scene, mask in (clean, encodings[1]), (messy, encodings[(index + index // 4) % 4]):
            scene.results.append({**annotation, "score": 0.7, "segmentation": mask})
    for result, twin in zip(clean.results[::5], messy.results[::5], strict=True):
        empty = mask_api.encode(np.zeros(result["segmentation"]["size"], np.uint8, order="F"))
        result["segmentation"], twin["segmentation"] = {**empty, "counts": empty["counts"].decode()}, []
    assert_twins(tmp_path, clean, messy, "segm", fields, "empty_mask")
    without(messy.images, "height", "width")
    assert_twins(tmp_path, clean, messy, "segm", fields)


@pytest.mark.parametrize("number", [float("nan"), float("inf"), float("-inf")])
@pytest.mark.parametrize(
    ("iou_type", "field"), [("bbox", "bbox"), ("bbox", "keypoints"), ("keypoints", "keypoints"), ("bbox", "score")]
)
def test_results_with_a_non_finite_number_gain_and_cost_nothing(tmp_path, iou_type, field, number):
    clean, messy = twins()
    del clean.results[::3]
    for result in messy.results[::3]:
        result[field] = number if field == "score" else [number, *result[field][1:]]
    assert_twins(tmp_path, clean, messy, iou_type, ["bbox" if field == "score" else field], "non_finite_result")


def test_polygons_fill_the_very_pixels_of_pycocotools(tmp_path):
    scene = Scene(0)
    rng, truth, results = scene.rng, [], []
    images = [{"id": i, "height": rng.randint(1, 150), "width": rng.randint(1, 150)} for i in range(100 * SEEDS)]
    for image in images:
        scene.digits = rng.choice([-1, 0, 1, 2, 12])
        shape = {**scene.shape(image), "category_id": 1}
        rle = scene.rle(shape, image)
        if mask_api.area(rle) > 0:
            truth.append({**shape, "area": 1})
            mask = {**rle, "counts": rle["counts"].decode()}
            results.append({"image_id": image["id"], "category_id": 1, "score": 1, "segmentation": mask})
    paths = save(tmp_path, {"images": images, "categories": [{"id": 1}], "annotations": truth}, results)
    assert report(*paths, "--iou-thresholds", "1")["segm"]["metrics"]["AR1"] == 1


def test_the_summary_reads_as_that_of_pycocotools(tmp_path, capsys):
    paths = Scene(1).save(tmp_path, ["bbox"])
    scorer = reference(*paths, "bbox")
    assert run(*paths).stdout.splitlines() == capsys.readouterr().out.splitlines()[-12:]

    ours = report(*paths)["bbox"]
    precision = scorer.eval["precision"][:, :, :, 0, 2]
    assert [row["id"] for row in ours["per_class"]] == scorer.params.catIds
    assert [row["AP"] for row in ours["per_class"]] == pytest.approx(precision.mean(axis=(0, 1)))
    assert ours["curves"][5]["precision"] == pytest.approx(precision[5][:, precision[0, 0] > -1].mean(axis=1))
    table = run(*paths, "--per-class").stdout.splitlines()[-4:]
    for line, row in zip(table, ours["per_class"], strict=True):
        assert line.split()[:2] == [str(row["objects"]), f"{row['AP']:.3f}" if row["objects"] else "-"]


def test_every_type_that_the_results_carry_is_scored_by_default(tmp_path):
    assert list(report(*Scene(2).save(tmp_path, ["bbox", "segmentation"]))) == ["bbox", "segm"]


def test_unknown_images_fail_unless_dropped(tmp_path):
    scene = Scene(3)
    clean = report(*scene.save(tmp_path, ["bbox"]))["bbox"]["stats"]
    scene.results += [{**scene.results[0], "image_id": 4321}] * 2
    paths = scene.save(tmp_path, ["bbox"])
    refused = run(*paths)
    assert refused.returncode == 2 and not refused.stdout
    assert re.search(r"2 result.*4321.*--drop-unknown-images", refused.stderr)
    assert report(*paths, "--drop-unknown-images")["bbox"]["stats"] == clean


@pytest.mark.parametrize("options", [["--max-dets", "0"], ["--iou-thresholds", "50"], ["--categories", "unicorn"]])
def test_bad_options_are_refused(tmp_path, options):
    refused = run(*Scene(4).save(tmp_path, ["bbox"]), *options)
    assert refused.returncode == 2 and refused.stderr.startswith("error: ")


@needs_shared
@pytest.mark.parametrize("iou_type", ["bbox", "segm"])
def test_the_published_numbers_are_reproduced(iou_type):
    folder = SHARED / "data/coco-val2014-100"
    paths = folder / "instances_val2014_100.json", folder / f"instances_val2014_fake{iou_type}100_results.json"
    published = (folder / "val2014_fake_eval_res.txt").read_text().split(f"type={iou_type}")[1]
    stats = assert_same_bits(paths, iou_type)["stats"]
    assert [f"{value:.3f}" for value in stats] == re.findall(r"\] = (\S+)", published)[:12]


@needs_shared
def test_the_keypoint_sample_is_reproduced():
    folder = SHARED / "data/coco-keypoints"
    ours = assert_same_bits((folder / "gt_dataset.json", folder / "dt_dataset.json"), "keypoints")
    assert ours["stats"][0] == 0.5048844884488449


CASE_MESSAGES = {
    "ann_id_zero": "warning: .*id 0.*pycocotools",
    "empty_results": "warning: .*empty",
    "id_type_mismatch": 'error: .*image_id is 1, .*"1"',
    "keypoints_not_17": "error: .*3 keypoints.*--sigmas",
    "maxdets_without_100": "$",
    "missing_area": "warning: 2 .*no area",
    "missing_info": "$",
    "nan_boxes": "warning: 2 .*non-finite",
    "polygon_4_numbers": "warning: 1 polygon ring",
    "sampler_duplicates": "warning: 1 .*duplicates",
    "segm_with_bbox_area": "warning: .*box area",
    "string_image_ids": "$",
    "unknown_image": "error: .*1 result.*77",
}


@needs_shared
@pytest.mark.parametrize("case", CASE_MESSAGES)
def test_inputs_that_break_other_evaluators(case):
    folder = SHARED / "cases/coco" / case
    expected = json.loads((folder / "expected.json").read_text())
    limits = ["--max-dets", joined(expected["params"]["maxDets"])] if "params" in expected else []
    done = run(folder / "gt.json", folder / "dt.json", "--iou-type", expected["iou_type"], "--json", *limits)
    assert re.match(CASE_MESSAGES[case], done.stderr)
    assert done.returncode == (2 if expected.get("error") else 0)
    if done.returncode == 0:
        assert json.loads(done.stdout)[expected["iou_type"]]["stats"] == expected["stats"]
