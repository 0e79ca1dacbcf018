"""Keypoints on a plain backbone, against onnxruntime and pycocotools."""

import json

import numpy as np
import pytest
from conftest import logged, manual, onnxfit, predictions, refused
from detection_oracle import detect, open_model, score
from detection_support import assert_oracle_agrees, classifier, export, scores, write_shapes
from PIL import Image
from yolo_support import KEYPOINTS, write_coco, write_yolo

SIGMAS = [0.1, 0.12, 0.12, 0.08]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triangles")
    write_coco(folder, "train", 64, sigmas=SIGMAS)
    write_coco(folder, "val", 30, sigmas=SIGMAS)
    export(classifier(), folder / "model.onnx")
    return folder


def train(folder, name, model="model.onnx", data="train.json", **options):
    options = {"val": folder / "val.json", "threads": 1, "eval_every": 0, **options}
    onnxfit("train", folder / model, folder / data, out=folder / name, **options)
    return folder / name


@pytest.fixture(scope="module")
def run(folder):
    return train(folder, "run", steps=300)


def test_a_classifier_learns_keypoints_from_mirrored_images(folder, run):
    # If a mirror did not swap the feet, each would be learnt halfway between them.
    config = (run / "config.toml").read_text()
    assert "mirror" in config and 'best-by = "keypoints/AP"' in config
    assert next(name for name in scores(run) if name != "loss") == "keypoints/AP"
    assert scores(run)["keypoints/AP"] > 0.6
    assert_oracle_agrees(run, folder / "val.json")
    session, recorded = open_model(run / "last.onnx")
    assert (recorded["task"], recorded["criterion"]["keypoints"]["names"]) == ("keypoints", KEYPOINTS)
    assert (session.get_outputs()[3].name, session.get_outputs()[3].shape[1:]) == ("keypoints", [100, 4, 3])


def test_eval_writes_results_that_pycocotools_scores_the_same(folder, run, tmp_path):
    # Areas from all of COCO's buckets.
    document, truth = json.loads((folder / "val.json").read_text()), folder / "areas.json"
    document["annotations"] = [{**one, "area": [300, 2000, 9500][one["id"] % 3]} for one in document["annotations"]]
    truth.write_text(json.dumps(document))
    metrics = json.loads(onnxfit("eval", run / "last.onnx", truth, json=True, results=tmp_path / "results.json"))
    del metrics["loss"]
    assert metrics == pytest.approx(score(truth, json.loads((tmp_path / "results.json").read_text())), abs=1e-12)


def test_predict_lists_and_draws_what_onnxruntime_finds(run, tmp_path):
    photo = write_coco(tmp_path, "large", 1, size=(192, 128)).parent / "large0.png"
    found = json.loads(onnxfit("predict", run / "last.onnx", photo, out=tmp_path))["detections"][0]
    _, expected = next(detect(*open_model(run / "last.onnx"), Image.open(photo)))
    np.testing.assert_allclose(found["keypoints"], np.reshape(expected["keypoints"], (4, 3)), atol=0.3)
    by_manual = manual.detect(*manual.load(run / "last.onnx"), photo)[0]
    np.testing.assert_allclose(found["keypoints"], by_manual["keypoints"], atol=0.3)
    x, y, _ = found["keypoints"][0]
    assert Image.open(tmp_path / "large0.drawn.png").getpixel((int(x), int(y))) == (255, 196, 0)
    page = (run / "report.html").read_text()
    assert "AP by class: keypoints" in page and "at OKS 0.5" in page and page.count("data:image/png") == 12


def test_a_point_that_is_not_there_scores_low(folder, run):
    annotations, by_visibility = json.loads((folder / "val.json").read_text())["annotations"], {0: [], 2: []}
    for row in predictions(run / "last.onnx", folder / "val.json"):
        number, found = int(row["input"].rpartition("val")[2].partition(".")[0]), row["detections"][0]
        true = annotations[2 * number + (found["box"][0] + found["box"][2] > 64)]
        by_visibility[true["keypoints"][11]].append(found["keypoints"][3][2])
    assert np.mean(by_visibility[0]) + 0.3 < np.mean(by_visibility[2])


def test_workers_share_the_scoring_and_a_resumed_run_ends_in_the_same_bytes(folder, run):
    shared = train(folder, "shared", model=run / "last.onnx", workers=2, steps=1, lr=0, batchnorm="freeze")
    assert scores(shared) == pytest.approx(scores(run), abs=0.002)
    whole = train(folder, "whole", steps=8, schedule="constant", eval_every=4)
    train(folder, "parts", steps=4, schedule="constant", eval_every=4)
    onnxfit("train", folder / "model.onnx", folder / "train.json", out=folder / "parts", steps=8, resume=True)
    assert (folder / "parts/last.onnx").read_bytes() == (whole / "last.onnx").read_bytes()
    assert logged(folder / "parts", "eval") == logged(whole, "eval")


@pytest.mark.parametrize(
    ("settings", "is_mirrored"), [({}, False), ({"flip_idx": [0, 2, 1, 3]}, True), ({"kpt_names": KEYPOINTS}, True)]
)
def test_images_are_mirrored_only_if_the_pairs_are_known(folder, tmp_path, settings, is_mirrored):
    data = write_yolo(tmp_path / "set", "pose", **settings)
    for augment in ("none", "mirror"):
        onnxfit("train", folder / "model.onnx", data, out=tmp_path / augment, steps=2, augment=augment, val="none")
    plain, asked = (logged(tmp_path / name, "train")[-1]["loss"] for name in ("none", "mirror"))
    assert (plain != asked) == is_mirrored


def test_a_saved_model_changes_its_points_or_its_task(folder, run, tmp_path):
    document = json.loads((folder / "val.json").read_text())
    for one in document["annotations"]:
        one["keypoints"] = one["keypoints"][6:9] + one["keypoints"][:3]
    for category in document["categories"]:
        category |= {"keypoints": ["right_foot", "tip"], "sigmas": [0.12, 0.1]}
    (fewer := folder / "fewer.json").write_text(json.dumps(document))
    again = train(folder, "fewer", model=run / "last.onnx", data=fewer, val=fewer, steps=1, lr=0, batchnorm="freeze")
    assert scores(again)["keypoints/AP"] > 0.5
    assert_oracle_agrees(again, fewer)
    assert "it gives 4 keypoints, but the data has 2" in refused("eval", run / "last.onnx", fewer)
    assert "have 2 keypoints" in refused("train", folder / "model.onnx", folder / "train.json", val=fewer, out=tmp_path)

    boxes = write_shapes(tmp_path, "boxes", 4, categories={2: "wedge"})
    assert "keypoints/AP" not in json.loads(onnxfit("eval", run / "last.onnx", boxes, json=True))
    for task, extra in [("detect", []), ("segment", ["masks"])]:
        saved = train(folder, task, model=run / "last.onnx", task=task, steps=1) / "last.onnx"
        assert [output.name for output in open_model(saved)[0].get_outputs()][3:] == extra


def test_classes_may_have_different_numbers_of_points(folder):
    document = json.loads((folder / "val.json").read_text())
    document["categories"][1] |= {"keypoints": ["tip"], "sigmas": [0.1]}
    for one in document["annotations"]:
        one["keypoints"] = one["keypoints"][: 3 if one["category_id"] else 12]
    (mixed := folder / "mixed.json").write_text(json.dumps(document))
    assert "keypoints/AP" in scores(train(folder, "mixed", data=mixed, val=mixed, steps=1))


@pytest.mark.parametrize(
    ("settings", "line", "cause"),
    [
        ({"kpt_shape": [4, 5]}, None, "data.yaml: `kpt_shape` must be"),
        ({"flip_idx": [0, 1, 1, 3]}, None, "data.yaml: `flip_idx` must hold each number from 0 to 3 once"),
        ({"kpt_oks_sigmas": [0.1, 0, 0.1, 0.1]}, None, "data.yaml: `kpt_oks_sigmas` must be 4 positive numbers"),
        ({}, "0 .5 .5 .2 .2 .5 .5 2", "line 1: expected 4 keypoints of 3 numbers after the box, but found 3"),
        ({}, "0 .5 .5 .2 .2" + " 30 30 2" * 4, "line 1: 30 is out of range"),
    ],
)
def test_bad_keypoints_are_refused_but_their_boxes_are_not(folder, tmp_path, settings, line, cause):
    data = write_yolo(tmp_path / "set", "pose", **settings)
    if line:
        (data.parent / "labels/3.txt").write_text(line)
    assert cause in refused("train", folder / "model.onnx", data, out=tmp_path / "run")
    onnxfit("train", folder / "model.onnx", data, out=tmp_path / "run", task="detect", steps=1)


def test_cocos_own_folder_gives_its_keypoints_when_those_are_wanted(folder, run, tmp_path):
    for part in "train", "val":
        file = write_coco(tmp_path, part, 4, sigmas=SIGMAS)
        document = json.loads(file.rename(tmp_path / f"person_keypoints_{part}2017.json").read_text())
        for one in document["annotations"] + document["categories"]:
            del one["keypoints"]
        (tmp_path / f"instances_{part}2017.json").write_text(json.dumps(document))
        (tmp_path / f"captions_{part}2017.json").write_text(json.dumps(document | {"annotations": []}))
    assert "points:" not in onnxfit("inspect", tmp_path)
    assert "points:" in onnxfit("inspect", tmp_path, task="keypoints")
    assert "keypoints/AP" in onnxfit("eval", run / "last.onnx", tmp_path)
    onnxfit("train", folder / "model.onnx", tmp_path, task="keypoints", steps=1, out=folder / "own")
    assert "keypoints/AP" in scores(folder / "own")
