"""Ordinary data sets that only look like another form."""

import json

import numpy as np
import pytest
from conftest import onnxfit, refused
from PIL import Image


def photographs(root, classes):
    random = np.random.default_rng(0)
    names = [f"{folder}/{number}.jpg" for folder in classes for number in range(6)]
    for name in names:
        (root / name).parent.mkdir(exist_ok=True)
        Image.fromarray(random.integers(0, 256, (24, 24, 3), np.uint8)).save(root / name)
    return names


def classes_of(data):
    return {one["name"]: one["count"] for one in json.loads(onnxfit("inspect", data, json=True))["target"]["classes"]}


@pytest.mark.parametrize(
    ("file", "header", "cells", "rows"),
    [
        ("metadata.csv", "file_name,camera", ["north", "south"], 12),
        ("scores.csv", "file_name,label", ["oak", "elm"], 12),
        ("regions.csv", "filename,xmin,ymin,xmax,ymax,class", ["1,1,9,9,leaf"], 2),
    ],
)
def test_a_note_does_not_replace_class_folders(tmp_path, file, header, cells, rows):
    names = photographs(tmp_path, ["elm", "oak"])
    lines = [f"{name},{cells[at % 3 % len(cells)]}" for at, name in enumerate(names[:rows])]
    (tmp_path / file).write_text("\n".join([header, *lines, ""]))
    assert classes_of(tmp_path) == {"elm": 6, "oak": 6}


@pytest.mark.parametrize("classes", [["goggles", "masks"], ["photos", "price_labels", "tickets"]])
def test_photographs_are_no_masks_whatever_their_folder_is_called(tmp_path, classes):
    photographs(tmp_path, classes)
    assert classes_of(tmp_path) == dict.fromkeys(classes, 6)


def test_a_table_of_shapes_with_no_images_is_a_table(tmp_path):
    lines = [f"{at},{at % 7}.5,{at % 5}.5,{at % 4 + 2},{at % 3 + 2},{'ab'[at % 2]}" for at in range(40)]
    (tmp_path / "cells.csv").write_text("\n".join(["image_id,x,y,width,height,label", *lines, ""]))
    assert classes_of(tmp_path / "cells.csv") == {"a": 20, "b": 20}


@pytest.mark.parametrize(
    ("columns", "numbers", "cause"),
    [("x,y,w,h", "0.8,0.5,0.3,0.3", "x_center"), ("x1,y1,x2,y2,x3,y3,x4,y4", "1,1,9,2,9,9,1,8", "two points")],
)
def test_numbers_that_are_no_corners_are_refused(tmp_path, columns, numbers, cause):
    lines = [f"{name},{numbers},leaf" for name in photographs(tmp_path, ["images"])]
    (tmp_path / "boxes.csv").write_text("\n".join([f"filename,{columns},class", *lines, ""]))
    assert cause in refused("inspect", tmp_path / "boxes.csv")
