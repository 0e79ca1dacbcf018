"""Detectors that onnxfit builds on a classifier, against onnxruntime and pycocotools."""

import json
import subprocess

import numpy as np
import onnx
import onnx.parser
import pytest
from conftest import command, logged, manual, onnxfit, predictions, weights
from detection_oracle import detect, open_model, score
from detection_support import CATEGORIES, assert_oracle_agrees, classifier, export, notes, scores, write_shapes
from PIL import Image
from pycocotools import mask as rle
from torch import nn

SHORT = {"image_size": 64, "threads": 1, "eval_every": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    write_shapes(folder, "train", 48)
    # These are only padded, so the oracle sees the same pixels. Its resampling could tip an object over a threshold.
    write_shapes(folder, "val", 60, sizes=[(64, 48), (64, 40)])
    export(classifier(), folder / "model.onnx")
    return folder


def train(folder, name, model="model.onnx", data="train.json", **options):
    onnxfit(
        "train", folder / model, folder / data, out=folder / name, **{"val": folder / "val.json", **SHORT, **options}
    )
    return folder / name


@pytest.fixture(scope="module")
def detector(folder):
    return train(folder, "detect", task="detect", steps=150)


@pytest.fixture(scope="module")
def segmenter(folder):
    return train(folder, "segment", steps=150)


def test_a_classifier_learns_boxes(folder, detector):
    assert scores(detector)["bbox/AP50"] > 0.9 and scores(detector)["bbox/AP"] > 0.55
    assert_oracle_agrees(detector, folder / "val.json")
    session, recorded = open_model(detector / "best.onnx")
    assert (recorded["task"], recorded["labels"]) == ("detect", sorted(CATEGORIES.values()))
    ports = {port.name: port.shape[1:] for port in session.get_inputs() + session.get_outputs()}
    assert ports == {"x": [3, 48, 64], "boxes": [100, 4], "scores": [100], "labels": [100]}


def test_the_manuals_code_finds_what_predict_does(folder, detector):
    path = folder / json.loads((folder / "val.json").read_text())["images"][1]["file_name"]
    ours = predictions(detector / "best.onnx", path)[0]["detections"]
    theirs = manual.detect(*manual.load(detector / "best.onnx"), path)
    assert [found["label"] for found in theirs] == [found["label"] for found in ours]
    np.testing.assert_allclose([found["box"] for found in theirs], [found["box"] for found in ours], atol=0.02)


def test_masks_are_learnt_where_the_data_has_them(folder, segmenter):
    assert scores(segmenter)["segm/AP50"] > 0.9 and scores(segmenter)["segm/AP"] > 0.5
    assert_oracle_agrees(segmenter, folder / "val.json")
    assert 'best-by = "segm/AP"' in (segmenter / "config.toml").read_text()


def test_masks_lie_right_at_a_size_that_is_no_multiple_of_the_stride(folder):
    assert scores(train(folder, "odd", steps=150, image_size="49x65"))["segm/AP"] > 0.5


def test_validation_reads_its_own_images(folder, detector, tmp_path):
    # They have the names of the training images, and show nothing.
    blank = write_shapes(tmp_path, "train", 4)
    for path in tmp_path.glob("*.png"):
        Image.new("RGB", Image.open(path).size).save(path)
    run = train(folder, "own", model=detector / "last.onnx", val=blank, images=folder, task="detect", steps=1)
    assert scores(run)["bbox/AP50"] < 0.2


def test_the_images_of_a_batch_do_not_mix(segmenter):
    session, _ = open_model(segmenter / "last.onnx")
    pixels = np.random.default_rng(0).normal(0, 1, (3, 3, 48, 64)).astype(np.float32) * [[[[0]]], [[[1]]], [[[3]]]]
    together = session.run(None, {"x": pixels.astype(np.float32)})
    for row, image in enumerate(pixels.astype(np.float32)):
        for joint, alone in zip(together, session.run(None, {"x": image[None]}), strict=True):
            np.testing.assert_allclose(joint[row], alone[0], atol=1e-3)


def test_an_image_with_no_detection_gives_zeros(folder, segmenter, tmp_path):
    model = onnx.load(segmenter / "last.onnx")
    bias = next(tensor for tensor in model.graph.initializer if tensor.name == "detector.classes.bias")
    bias.CopyFrom(onnx.numpy_helper.from_array(np.full(3, -99, np.float32), bias.name))
    onnx.save(model, tmp_path / "blind.onnx")
    outputs = open_model(tmp_path / "blind.onnx")[0].run(
        ["boxes", "scores", "masks"], {"x": np.zeros((1, 3, 48, 64), np.float32)}
    )
    assert not any(output.any() for output in outputs)
    assert json.loads(onnxfit("eval", tmp_path / "blind.onnx", folder / "val.json", json=True))["segm/AP"] == 0


def test_eval_repeats_the_log_and_writes_results(folder, segmenter, tmp_path):
    results = tmp_path / "new" / "results.json"
    metrics = json.loads(onnxfit("eval", segmenter / "last.onnx", folder / "val.json", json=True, results=results))
    assert metrics == pytest.approx(scores(segmenter), abs=0.002)
    del metrics["loss"]
    assert metrics == pytest.approx(score(folder / "val.json", json.loads(results.read_text())), abs=1e-12)


def test_predict_lists_and_draws_what_onnxruntime_finds(segmenter, tmp_path):
    photo = write_shapes(tmp_path, "val", 4).parent / "val2.png"
    rows = onnxfit("predict", segmenter / "last.onnx", photo, photo, out=tmp_path, min_score=0.3).splitlines()
    found = json.loads(rows[0])["detections"]
    expected = [one for one in detect(*open_model(segmenter / "last.onnx"), Image.open(photo)) if one[1]["score"] > 0.3]
    assert len(found) == len(expected) >= 2
    for own, (label, result) in zip(found, expected, strict=True):
        left, top, width, height = result["bbox"]
        assert (own["label"], own["score"]) == (label, pytest.approx(result["score"], abs=0.01))
        assert own["box"] == pytest.approx([left, top, left + width, top + height], abs=0.2)
        assert rle.iou([own["segmentation"]], [result["segmentation"]], [0])[0, 0] > 0.98
    for own, other in zip(found, manual.detect(*manual.load(segmenter / "last.onnx"), photo, 0.3), strict=True):
        assert (rle.decode(own["segmentation"]) != other["mask"]).sum() < 0.02 * other["mask"].sum()
    first, second = (np.asarray(Image.open(path)) for path in tmp_path.glob("val2*.drawn.png"))
    changed = (first != np.asarray(Image.open(photo))).any(2)
    assert (first == second).all() and changed[rle.decode(found[0]["segmentation"]) > 0].all() and changed.mean() < 0.8


def test_the_report_shows_classes_curves_and_images(segmenter):
    page = (segmenter / "report.html").read_text()
    assert all(f"AP by class: {kind}" in page for kind in ("bbox", "segm"))
    assert page.count("<th scope='row'>diamond") == page.count("precision by recall, at IoU 0.5") == 2
    assert page.count("data:image/png") == 12


def test_a_resumed_run_ends_in_the_same_bytes(folder):
    options = {"schedule": "constant", "eval_every": 4}
    whole = train(folder, "whole", steps=8, **options)
    train(folder, "parts", steps=4, **options)
    onnxfit("train", folder / "model.onnx", folder / "train.json", out=folder / "parts", steps=8, resume=True)
    assert (folder / "parts/last.onnx").read_bytes() == (whole / "last.onnx").read_bytes()
    assert logged(folder / "parts", "eval") == logged(whole, "eval")


def test_parts_of_a_batch_add_up(folder, segmenter):
    plain = {"model": segmenter / "last.onnx", "optimizer": "sgd", "lr": 0.01, "batchnorm": "freeze", "steps": 1}
    whole, parts = (weights(train(folder, f"in{n}", accumulate=n, **plain) / "last.onnx") for n in (1, 3))
    before = weights(segmenter / "last.onnx")
    for name in ("detector.classes.weight", "detector.prototypes.weight"):
        np.testing.assert_allclose(parts[name] - before[name], whole[name] - before[name], rtol=0.01, atol=1e-6)


def test_workers_share_the_scoring(folder, segmenter):
    run = train(folder, "shared", model=segmenter / "last.onnx", workers=2, steps=1, lr=0, batchnorm="freeze")
    assert scores(run) == pytest.approx(scores(segmenter), abs=0.002)
    assert (run / "report.html").read_text().count("data:image/png") == 12


def test_a_saved_detector_goes_on_at_another_size_and_gains_masks(folder, detector):
    run = train(folder, "onward", model=detector / "last.onnx", steps=3, lr=1e-5, image_size="56x64")
    assert scores(run)["bbox/AP50"] > 0.8
    assert_oracle_agrees(run, folder / "val.json")
    nodes = onnx.load(run / "last.onnx").graph.node
    assert sum(node.op_type == "NonMaxSuppression" for node in nodes) == 1
    boxes_only = train(folder, "back", model=run / "last.onnx", task="detect", steps=1)
    assert [output.name for output in onnx.load(boxes_only / "last.onnx").graph.output] == ["boxes", "scores", "labels"]


def test_classes_that_stay_keep_their_weights(folder, detector):
    data = write_shapes(folder, "other", 8, categories={2: "wedge", 11: "rhombus"})
    run = train(folder, "renamed", model=detector / "last.onnx", data=data, val=data, task="detect", steps=1, lr=0)
    assert json.loads(notes(run / "last.onnx")["onnxfit"])["labels"] == ["rhombus", "wedge"]
    old, new = (weights(one / "last.onnx")["detector.classes.weight"] for one in (detector, run))
    assert (new[1] == old[2]).all() and np.abs(new[0]).max() <= 0.01


@pytest.mark.parametrize("kind", ["opset 9", "opset 12", "function", "half", "shallow"])
def test_other_classifiers_become_valid_detectors(folder, kind):
    module = classifier(nn.ReLU6, (3, 8, 16) if kind == "shallow" else (3, 8, 16, 16, 16, 16))
    path = export(module, folder / f"{kind}.onnx", opset={"opset 9": 9, "opset 12": 12, "function": 9}.get(kind, 17))
    if kind == "function":
        model = onnx.load(path)
        model.ir_version = 8
        text = "clip (x) => (y) { y = Clip <min = 0.0, max = 6.0> (x) }"
        model.functions.append(onnx.parser.parse_function(f'<domain: "local", opset_import: ["" : 9]> {text}'))
        model.opset_import.append(onnx.helper.make_opsetid("local", 1))
        for node in model.graph.node:
            if node.op_type == "Clip":
                node.domain, node.op_type = "local", "clip"
                del node.attribute[:]
        onnx.save(model, path)
    if kind == "half":
        from onnxruntime.transformers.float16 import convert_float_to_float16

        onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), path)
    run = train(folder, kind, model=path, steps=2, image_size="40x72")
    onnx.checker.check_model(run / "last.onnx", full_check=True)
    masks = open_model(run / "last.onnx")[0].run(["masks"], {"x": np.ones((2, 3, 40, 72), np.float32)})[0]
    assert masks.shape == (2, 100, 40, 72) and np.isfinite(masks).all()


def test_what_does_not_fit_is_refused(folder, detector, tmp_path):
    flat = export(nn.Sequential(nn.Flatten(), nn.Linear(3 * 64 * 64, 2)), tmp_path / "flat.onnx")
    strange = write_shapes(tmp_path, "strange", 2, categories={2: "owl"})
    np.savez(tmp_path / "rows.npz", x=np.zeros((4, 3), np.float32), target=np.arange(4) % 2)
    model, saved, data = folder / "model.onnx", detector / "last.onnx", folder / "val.json"
    for words, cause in [
        (["train", flat, data], "feature maps of several sizes"),
        (["train", model, data, "--task", "classify"], "does not go with boxes"),
        (["train", model, data, "--head", "keep"], "no head to keep"),
        (["train", model, tmp_path / "rows.npz", "--task", "detect"], "has no boxes"),
        (["train", model, data, "--label-smoothing", "0.1"], "does not go with boxes"),
        (["eval", model, data], "not a detector"),
        (["eval", saved, data, "--task", "segment"], "gives no masks"),
        (["eval", saved, strange], "`owl`"),
        (["eval", saved, tmp_path / "rows.npz"], "has no boxes"),
        (["eval", saved, data, "--results", data], "would overwrite"),
        (["predict", saved, tmp_path / "rows.npz"], "has no images"),
    ]:
        done = subprocess.run(command(*words), cwd=tmp_path, capture_output=True, text=True, timeout=60)
        assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
    assert not (tmp_path / "runs").exists()
