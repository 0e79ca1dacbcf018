"""Ultralytics' exports, trained on new classes and then run by its own predictor. It stays offline."""

import json
import os

import numpy as np
import pytest
import torch
from conftest import onnxfit, predictions, refused
from detection_support import CATEGORIES, write_shapes
from onnx_support import write_colours
from PIL import Image


@pytest.fixture(scope="module")
def yolo(tmp_path_factory):
    settings = tmp_path_factory.mktemp("settings")
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(settings))
    import ultralytics

    ultralytics.settings.update(sync=False)
    return ultralytics.YOLO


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
    [("yolov8n", {}, {}), ("yolo11n", {}, dict(image_size=96)), ("yolo11n", dict(dynamic=True), {})],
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
    ("name", "form", "named"),
    [("yolo26n", {}, "YOLO26"), ("yolo11n", dict(nms=True), "nms=True"), ("yolo11n-pose", {}, "`pose`")],
    ids=str,
)
def test_a_family_that_cannot_train_is_refused_by_name(exported, tmp_path, name, form, named):
    model, data = exported(name, **form), write_shapes(tmp_path, "train", 4)
    assert named in refused("train", model, data) and named in refused("predict", model, "train0.png")
