"""The labelling tools' own files, and the less tidy layouts of YOLO and VOC."""

import json
import shutil
import unicodedata
from urllib.parse import quote

import numpy as np
import pytest
import test_data_objects as known
import yaml
from conftest import onnxfit, refused
from data_support import class_names, load, refusal
from detection_support import Yolo, export
from onnx import TensorProto
from onnx_support import evaluate, node, write_model
from test_data_objects import AS_IS, HEIGHT, NAMES, SCENES, WIDTH, assert_clean, faults, objects_of, write, write_images


def labelme(root):
    write_images(root)
    for name, objects in SCENES.items():
        boxes = [(NAMES[c], [[x2, y1], [x1, y2]]) for c, x1, y1, x2, y2 in objects]
        shapes = [dict(label=label, points=points, shape_type="rectangle") for label, points in boxes]
        write(root / f"{name}.json", json.dumps(dict(shapes=shapes, imagePath=f"..\\old\\{name}.png")))
    return root


def cvat(root, more=""):
    write_images(root / "images/Train")
    box = '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"><attribute name="a">b</attribute></box>'
    text = "<annotations><version>1.1</version><meta></meta>\n"
    for name, objects in SCENES.items():
        boxes = "".join(box.format(NAMES[c].replace("&", "&amp;"), *corners) for c, *corners in objects) or more
        text += f'<image name="{name}.png" subset="Train" width="{WIDTH}" height="{HEIGHT}">{boxes}</image>\n'
    write(root / "annotations.xml", text + "</annotations>")
    return root


def label_studio(root, is_min=False):
    write_images(root / "images")
    tasks, size = [], dict(original_width=WIDTH, original_height=HEIGHT)
    for name, objects in SCENES.items():
        values = []
        for c, x1, y1, x2, y2 in objects:
            box = np.array([x1, y1, x2 - x1, y2 - y1]) * 100 / [WIDTH, HEIGHT, WIDTH, HEIGHT]
            values.append(dict(zip(["x", "y", "width", "height"], box, strict=True), rectanglelabels=[NAMES[c]]))
        data = dict(image=f"/data/upload/3/0a1b2c3d-{name}.png")
        done = [dict(result=[dict(value=value) | size for value in values]), dict(result=[], was_cancelled=True)]
        tasks.append(data | dict(label=values, annotation_id=1) if is_min else dict(data=data, annotations=done))
    return write(root / "project.json", json.dumps([*tasks, dict(data=dict(image="d.png"), annotations=[])]))


def table(header, row, empty="b.png,,,,,"):
    def layout(root):
        write_images(root / "images")
        rows = [[row(f"{name}.png", NAMES[c], *box) for c, *box in objects] for name, objects in SCENES.items()]
        lines = [*header, *(",".join(map(str, cells)) for own in rows for cells in own or [[empty]])]
        write(root / "boxes.csv", "\r\n".join(lines) + "\r\n")
        return root

    return layout


def yolo_names_alone(root):
    write_images(root / "Train/IMAGES")
    known.yolo(root / "Train/Labels")
    return write(root / "bugs.yml", yaml.safe_dump(dict(names=NAMES, nc=2.0)))


def yolo_listed_with_repeats(root):
    known.yolo_label_studio(root)
    write(root / "labels/a.txt", 2 * (root / "labels/a.txt").read_text())
    write(root / "data.yaml", yaml.safe_dump(dict(train=[f"images/{name}.png" for name in SCENES], names=NAMES)))
    return root


def voc_in_capitals(root):
    write_images(root / "JPEGIMAGES")
    known.voc(root / "ANNOTATIONS")
    return root


def zipped(layout):
    def archive(root):
        layout(root)
        file = shutil.make_archive(root, "zip", root.parent, root.name)
        shutil.rmtree(root)
        return file

    return archive


@pytest.mark.parametrize(
    "layout",
    [
        *[labelme, cvat, label_studio, lambda root: label_studio(root, True)],
        table(["filename,class,xmin,ymin,xmax,ymax"], lambda *cells: cells),
        table(["Image,Species,X,Y,W,H"], lambda f, c, x, y, r, b: (f, c, x, y, r - x, b - y)),
        table(
            ["ImageID,LabelName,XMin,XMax,YMin,YMax"], lambda f, c, x, y, r, b: (f, c, x / 64, r / 64, y / 40, b / 40)
        ),
        table([], lambda f, c, *box: (f, *box, c)),
        *[yolo_names_alone, yolo_listed_with_repeats, voc_in_capitals],
        *map(zipped, [cvat, known.coco_download, known.yolo_roboflow, known.voc_devkit, voc_in_capitals]),
    ],
)
def test_every_layout_gives_the_same_objects(tmp_path, layout):
    assert_clean(load(layout(tmp_path / "set"), pipeline=AS_IS))


def test_other_shapes_of_cvat(tmp_path):
    mask = '<mask label="ant" rle="1, 3, 2" left="5" top="7" width="3" height="2"/>'
    turned = '<box label="ant" xtl="10" ytl="18" xbr="30" ybr="22" rotation="90"/><polyline label="ant" points="1,1"/>'
    report = load(cvat(tmp_path, mask + turned), pipeline=AS_IS, mask_stride=1)
    np.testing.assert_allclose(objects_of(report)[1], [[0, 5, 7, 8, 9], [0, 18, 10, 22, 30]], atol=1e-4)
    assert np.argwhere(report["target/masks"][1, 0]).tolist() == [[7, 6], [7, 7], [8, 5]]
    assert [fault[:7] for fault in faults(report)] == ["1 line(", "1 rotat"]
    message = refusal(cvat(tmp_path, '<box label="ant"/>'), pipeline=AS_IS)
    assert "image b.png: its shape 1: `xtl`" in message


@pytest.mark.parametrize(
    "names", ["names: [ant,\n'bee & co'\n]", "names: ['ant', \"bee & co\"]#2", "all: &a [ant, bee & co]\nnames: *a"]
)
def test_yaml_as_pyyaml_reads_it(tmp_path, names):
    file = write(known.yolo_label_studio(tmp_path) / "data.yaml", "train: images\n" + names)
    assert class_names(load(file, pipeline=AS_IS)) == yaml.safe_load(names)["names"]


@pytest.mark.parametrize("respell", [quote, lambda name: unicodedata.normalize("NFD", name)])
def test_names_spelt_another_way(tmp_path, respell):
    write_images(tmp_path / "été 1")
    file = write(tmp_path / "truth.json", json.dumps(known.coco(respell("été 1") + "/{}.png")))
    assert_clean(load(file, pipeline=AS_IS))


def test_keypoints_are_not_dropped_unasked(tmp_path):
    data = known.yolo_label_studio(tmp_path / "set")
    write(data / "labels/c.txt", "0 .5 .5 .4 .4 .4 .4 2 .6 .6 1\n")
    assert "2 keypoints for each object" in onnxfit("inspect", data)
    export(Yolo(3), tmp_path / "model.onnx")
    assert "--task detect asks for it" in refused("train", tmp_path / "model.onnx", data, out=tmp_path / "run")


@pytest.mark.parametrize(("guess", "expected"), [([40, 10, 44, 14], 0.5), ([31, 2, 64, 38], 1)])
def test_a_difficult_object_is_matched_by_plain_iou(tmp_path, guess, expected):
    text = known.xml("a", [(0, 4, 6, 20, 30), (0, 30, 2, 64, 38)]).replace("ant", "épi")
    text = text.replace("<bndbox><xmin>30", "<difficult>1</difficult><bndbox><xmin>30")
    write_images(tmp_path / "set")
    write(tmp_path / "set/a.xml", text.encode("cp1252"))
    nodes = [node("ReduceMean", "x", "m", keepdims=0), node("Mul", "m zero", "z"), node("Cast", "z", "i", to=7)]
    nodes += [node("Add", "b z", "boxes"), node("Add", "l i", "labels"), node("Add", "s z", "scores")]
    boxes = np.float32([guess, [4, 6, 20, 30]])
    weights = dict(zero=np.float32(0), b=boxes, l=np.zeros(2, "i8"), s=np.float32([0.9, 0.8]))
    outputs = {"boxes": ["k", 4], "labels": (TensorProto.INT64, ["k"]), "scores": ["k"]}
    model = write_model(tmp_path / "model.onnx", nodes, {"x": [3, HEIGHT, WIDTH]}, outputs, weights)
    labels = write(tmp_path / "names.txt", "épi\n".encode("cp1252"))
    scores = evaluate(model, tmp_path / "set", labels=labels, encoding="windows-1252")
    assert scores["bbox/AP50"] == pytest.approx(expected)
