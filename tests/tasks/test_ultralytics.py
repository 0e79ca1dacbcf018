"""Ultralytics' exports, trained on new classes and then run by its own predictor. It stays offline."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from conftest import logged, onnxfit, predictions, refused, weights
from detection_support import CATEGORIES, notes, scores, write_shapes
from onnx_support import write_colours
from PIL import Image
from yolo_support import KEYPOINTS, NAMES, build, export, library, write_yolo

SHORT = dict(threads=1, eval_every=0, augment="none")


@pytest.fixture
def yolo():
    return library().YOLO


@pytest.fixture
def exported(yolo, tmp_path, monkeypatch):
    """Makes a model from its definition, with random weights."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    return lambda name, **options: (
        tmp_path / yolo(f"{name}.yaml").export(format="onnx", imgsz=64, simplify=False, **options)
    )


@pytest.mark.parametrize(
    ("name", "form", "options"),
    [("yolo11n", {}, dict(image_size=96)), ("yolo12n", {}, dict(image_size=96)), ("yolo11n", dict(dynamic=True), {})],
    ids=str,
)
def test_a_detector_runs_in_its_own_predictor(yolo, exported, tmp_path, name, form, options):
    data = write_shapes(tmp_path, "train", 9, sizes=[(128, 64)])
    onnxfit("train", exported(name, **form), data, out="run", val="none", steps=80, augment="none", **options)
    (result,) = yolo("run/last.onnx").predict("train0.png", verbose=False)
    assert result.names == dict(enumerate(sorted(CATEGORIES.values())))

    best, (ours, *_) = result.boxes[0], predictions("run/last.onnx", "train0.png")[0]["detections"]
    assert result.names[int(best.cls)] == ours["label"]
    assert float(best.conf) == pytest.approx(ours["score"], abs=0.1)
    np.testing.assert_allclose(best.xyxy[0], ours["box"], atol=2)


def test_a_classifier_runs_in_its_own_predictor(yolo, exported, tmp_path):
    colours = {"red": (220, 30, 30), 'it\'s "grün"': (30, 220, 30), "blue": (30, 30, 220)}
    photos = write_colours(tmp_path / "photos", colours, size=(64, 160))
    onnxfit("train", exported("yolo11n-cls"), photos, out="run", val="none", steps=60)
    model = yolo("run/last.onnx", task="classify")
    for name in colours:
        (result,) = model.predict(Image.open(photos / name / "0.png"), verbose=False)
        assert len(result.names) == 3 and result.names[result.probs.top1] == name
        ours = json.loads(onnxfit("predict", "run/last.onnx", photos / name / "0.png"))
        assert float(result.probs.top1conf) == pytest.approx(ours["score"], abs=0.02)


@pytest.mark.parametrize(
    ("name", "form", "numbers"),
    [
        ("yolov5n", {}, 3),
        ("yolov8n-pose", {}, 2),
        ("yolov8n-seg", dict(nms=True), 3),
        ("yolov10n", dict(nms=False), 3),
        ("yolo11n-pose", dict(nms=True, conf=0.1, agnostic_nms=True), 3),
        ("yolo12n", {}, 3),
        ("yolo26n", {}, 3),
        ("yolo26n-seg", dict(nms=False, dynamic=True), 3),
        ("yolo26n-pose", dict(nms=False), 3),
    ],
    ids=str,
)
def test_each_family_learns_new_classes_and_its_own_val_agrees(yolo, tmp_path, name, form, numbers):
    model = build(name, tmp_path)
    data, run = write_yolo(tmp_path / "set", model.task, numbers=numbers), tmp_path / "run"
    onnxfit("train", export(model, tmp_path / "model.onnx", **form), data, out=run, steps=80, lr=0.005, **SHORT)
    onnx.checker.check_model(run / "last.onnx", full_check=True)
    ours, saved = scores(run), yolo(run / "last.onnx")
    theirs = saved.val(data=data, workers=0, plots=False, verbose=False, project=tmp_path).results_dict
    extra = {"detect": {}, "segment": {"segm": "M"}, "pose": {"keypoints": "P"}}[model.task]
    for kind, letter in {"bbox": "B", **extra}.items():
        assert ours[f"{kind}/AP50"] > 0.6
        assert ours[f"{kind}/AP50"] == pytest.approx(theirs[f"metrics/mAP50({letter})"], abs=0.02)
        # It compares masks at a quarter of the size, where these have a few cells each.
        if kind != "segm":
            assert ours[f"{kind}/AP"] == pytest.approx(theirs[f"metrics/mAP50-95({letter})"], abs=0.02)
    assert json.loads(onnxfit("eval", run / "last.onnx", data, json=True)) == pytest.approx(ours, abs=0.002)

    (result,) = saved.predict(data.parent / "images/0.png", verbose=False)
    found = predictions(run / "last.onnx", data.parent / "images/0.png")[0]["detections"][0]
    assert result.names == dict(enumerate(NAMES)) and NAMES[int(result.boxes.cls[0])] == found["label"]
    np.testing.assert_allclose(
        [*result.boxes.xyxy[0], result.boxes.conf[0]], [*found["box"], found["score"]], atol=0.02
    )
    if model.task == "pose":
        np.testing.assert_allclose(result.keypoints.data[0], np.array(found["keypoints"])[:, :numbers], atol=0.02)


@pytest.mark.parametrize(
    "form",
    [
        dict(nms=False, max_det=20, opset=12),
        dict(nms=False, agnostic_nms=True),
        dict(nms=True, conf=0.3, iou=0.2, max_det=40, batch=2),
        dict(nms=True, agnostic_nms=True, dynamic=True, opset=12),
    ],
    ids=str,
)
def test_a_saved_model_chooses_the_rows_that_the_export_did(tmp_path, form):
    model, shape = build("yolo26n-pose", tmp_path, nc=2, kpt_shape=[4, 3]), (form.get("batch", 1), 3, 64, 64)
    model.model.names, images = dict(enumerate(NAMES)), torch.rand(8, *shape[1:])
    for layer in model.model.modules():
        layer.momentum = 1
        if isinstance(layer, torch.nn.Conv2d) and layer.out_channels == 2:
            torch.nn.init.constant_(layer.bias, -1)
    model.model.train()(images)
    paths, data = [export(model, tmp_path / "model.onnx", **form)], write_yolo(tmp_path / "set", "pose")
    for run in (tmp_path / "once", tmp_path / "twice"):
        onnxfit("train", paths[-1], data, out=run, steps=1, lr=0, batchnorm="keep", image_size=64, val="none", **SHORT)
        paths.append(run / "last.onnx")
    inputs = {"images": images[: shape[0]].numpy()}
    first, *others = (onnxruntime.InferenceSession(path).run(["output0"], inputs)[0] for path in paths)
    assert (first[..., 4] > 0).sum() > 5
    for rows in others:
        np.testing.assert_allclose(rows, first, atol=1e-3)
    assert not any("one2many" in name for name in weights(paths[-1])) and "onnxfit.ending" not in notes(paths[-1])


@pytest.mark.parametrize(("name", "form"), [("yolov8n-seg", {}), ("yolo26n-pose", dict(nms=False))], ids=str)
def test_a_head_that_nothing_trains_is_not_saved(yolo, tmp_path, name, form):
    model, data = export(build(name, tmp_path), tmp_path / "model.onnx", **form), write_yolo(tmp_path / "set", "detect")
    onnxfit("train", model, data, out=tmp_path / "run", steps=1, **SHORT)
    onnx.checker.check_model(tmp_path / "run/last.onnx", full_check=True)
    (result,) = yolo(tmp_path / "run/last.onnx").predict(data.parent / "images/0.png", conf=0, verbose=False)
    assert len(result.boxes) > 0 and result.masks is None and result.keypoints is None
    assert len(onnx.load(tmp_path / "run/last.onnx").graph.output) == 1


def test_shared_classes_and_keypoints_keep_their_weights(tmp_path):
    model = build("yolo26n-pose", tmp_path, nc=3, kpt_shape=[2, 3])
    model.model.names, model.model.kpt_names = {0: "owl", 1: "bat", 2: "wedge"}, {0: ["beak", "tip"]}
    data = write_yolo(tmp_path / "set", "pose", kpt_names={0: KEYPOINTS, 1: KEYPOINTS})
    path = export(model, tmp_path / "model.onnx", nms=False)
    onnxfit("train", path, data, out=tmp_path / "run", steps=1, lr=0, val="none", **SHORT)
    old, new = weights(path), weights(tmp_path / "run/last.onnx")
    classes, points = "model.23.one2one_cv3.0.2.weight", "model.23.one2one_cv4_kpts.0.weight"
    assert (new[classes][0] == old[classes][2]).all() and (new[points][:3] == old[points][3:]).all()
    assert len(new[points]) == 12 and "left_foot" in notes(tmp_path / "run/last.onnx")["kpt_names"]
    assert "it gives 2 keypoints, but the data has 4" in refused("eval", path, data)


def test_an_end_to_end_model_resumes_to_the_same_bytes_on_two_workers(tmp_path):
    model = export(build("yolo26n-pose", tmp_path), tmp_path / "model.onnx", nms=False)
    data, options = write_yolo(tmp_path / "set", "pose"), dict(schedule="constant", eval_every=2, workers=2, threads=1)
    onnxfit("train", model, data, out=tmp_path / "whole", steps=4, **options)
    onnxfit("train", model, data, out=tmp_path / "parts", steps=2, **options)
    onnxfit("train", model, data, out=tmp_path / "parts", steps=4, workers=2, resume=True)
    assert (tmp_path / "parts/last.onnx").read_bytes() == (tmp_path / "whole/last.onnx").read_bytes()
    assert logged(tmp_path / "parts", "eval") == logged(tmp_path / "whole", "eval")


@pytest.mark.parametrize(("name", "form"), [("yolo11n-obb", {}), ("yolo26n-obb", dict(nms=False))], ids=str)
def test_rotated_boxes_are_refused_by_name(tmp_path, name, form):
    path, data = export(build(name, tmp_path), tmp_path / "model.onnx", **form), write_shapes(tmp_path, "train", 4)
    model = onnx.load(path)
    del model.metadata_props[:]
    onnx.save(model, path)
    assert "rotated boxes" in refused("train", path, data, out=tmp_path / "run")
    assert "rotated boxes" in refused("predict", path, tmp_path / "train0.png")
