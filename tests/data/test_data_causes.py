"""Data that could be misread is read rightly, or refused with its true cause."""

import json

import numpy as np
import pandas as pd
import pytest
from conftest import onnxfit, refused
from onnx_support import messages, node, noise, recorded, write_model
from PIL import Image

RANDOM = np.random.default_rng(0)
TAGGED = "Anna\tB-person\nsings\tO\n\nIn\tO\nNew\tB-place\nYork\tI-place\n\n" * 5
SQUAD = {"data": [{"paragraphs": [{"context": "Ice is cold.", "qas": [{"question": "What is cold?"}]}]}]}
VERSE = "First Voice:\nWe go on, and on.\n\nSecond Voice:\nWhere to?\n\n" * 9


def inspect(path, **options):
    return json.loads(onnxfit("inspect", path, json=True, **options))


def sentence():
    return " ".join(RANDOM.choice(["red", "fox", "runs", "far", "off", "now", "and", "then", "slowly"], 9))


@pytest.mark.parametrize(
    ("name", "text", "form"),
    [
        ("train.conll", TAGGED, "conll"),
        ("train.txt", TAGGED.replace("\t", " NN "), "conll"),
        ("questions.json", json.dumps(SQUAD, indent=1), "squad"),
        ("input.txt", VERSE, "plain_text"),
    ],
)
def test_a_form_of_text_is_known_beside_its_notes(tmp_path, name, text, form):
    (tmp_path / name).write_text(text)
    (tmp_path / "README.txt").write_text("About this data\n" * 200)
    for path in (tmp_path, tmp_path / name):
        assert ((found := inspect(path))["form"], found["files"]) == (form, 1)


def test_a_last_column_of_codes_is_no_target(tmp_path):
    labels = ["0", "1", "2", "3", "0,2", "1,3", "0,1,3", "2,3"]
    rows = [f"{sentence()}\t{labels[row % 8]}\te{row:05x}z\n" for row in range(80)]
    (tmp_path / "a.tsv").write_text("".join(rows))
    found = inspect(tmp_path / "a.tsv")
    assert (found["input"]["column"], found["target"]["name"], found["target"]["kind"]) == ("1", "2", "multi_hot")


def test_free_text_is_no_target(tmp_path):
    pd.DataFrame([dict(title=sentence(), body=sentence()) for _ in range(40)]).to_csv(tmp_path / "a.csv")
    assert "`body` holds free text" in refused("inspect", tmp_path / "a.csv")


def classes_learnt(root, folders, labels=None):
    for folder in folders:
        (root / "set" / folder).mkdir(parents=True, exist_ok=True)
        for index in range(3):
            Image.fromarray(RANDOM.integers(0, 256, (8, 8, 3), np.uint8)).save(root / "set" / folder / f"{index}.png")
    nodes = [node("GlobalAveragePool", "x", "p"), node("Flatten", "p", "f"), node("Gemm", "f w b", "y")]
    stored = dict(w=noise(0, 3, 2, scale=0.1), b=np.zeros(2, np.float32))
    model = write_model(root / "model.onnx", nodes, {"x": ["n", 3, 8, 8]}, {"y": ["n", 2]}, stored)
    if labels is None:
        return refused("train", model, root / "set", out=root / "run")
    (root / "labels.txt").write_text("\n".join(labels))
    log = messages("train", model, root / "set", out=root / "run", steps=1, val="none", labels=root / "labels.txt")
    assert recorded(root / "run/last.onnx")["labels"] == labels
    return int(log.split(" samples to train on")[0].split()[-1])


@pytest.mark.parametrize("name", ["valid", "test", "training", "dev"])
@pytest.mark.parametrize("is_class", [True, False])
def test_the_labels_settle_whether_a_parts_name_is_a_class(tmp_path, name, is_class):
    folders = ["expired", "forged", name]
    assert f"`{name}` could be a class beside expired, forged" in classes_learnt(tmp_path, folders)
    assert classes_learnt(tmp_path, folders, folders[: 2 + is_class]) == 6 + 3 * is_class


@pytest.mark.parametrize("labels", [["may", "june"], ["cat", "dog"]])
def test_the_labels_settle_which_level_holds_the_classes(tmp_path, labels):
    folders = ["may/cat", "may/dog", "june/cat", "june/dog"]
    assert "could be june, may, or the folders within them, cat, dog" in classes_learnt(tmp_path, folders)
    assert classes_learnt(tmp_path, folders, labels) == 12


@pytest.mark.parametrize(("shape", "is_mask"), [((6, 8), True), ((1, 6, 8), True), ((4, 3), False)])
def test_whole_floats_are_a_mask_only_at_the_inputs_size(tmp_path, shape, is_mask):
    np.savez(tmp_path / "a.npz", x=noise(0, 9, 3, 6, 8), target=np.float32(RANDOM.integers(0, 4, (9, *shape))))
    assert ("mask" in inspect(tmp_path / "a.npz")["target"]) == is_mask


@pytest.mark.parametrize("columns", ["x1,y1,x2,y2,x3,y3", "x0,y0,x1,y1,x2,y2"])
def test_landmarks_are_no_boxes(tmp_path, columns):
    for index in range(4):
        Image.new("RGB", (16, 16)).save(tmp_path / f"{index}.png")
    (tmp_path / "a.csv").write_text(f"file,{columns}\n" + "".join(f"{i}.png,1.5,2,3,4,9,{i}\n" for i in range(4)))
    assert f"--target {columns}" in refused("inspect", tmp_path / "a.csv")
    found = inspect(tmp_path / "a.csv", target=columns)
    assert (found["input"]["kind"], found["target"]["shape"]) == ("images", [6])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_joined_files_repeat_their_header(tmp_path, encoding):
    table = pd.DataFrame({"a": noise(0, 900), "label": ["p", "q"] * 450})
    (tmp_path / "a.csv").write_bytes(table.to_csv(index=False).encode(encoding) * 3)
    assert inspect(tmp_path / "a.csv")["target"]["classes"] == [dict(name=name, count=1350) for name in "pq"]


def test_pythons_nan_is_a_gap(tmp_path):
    rows = [dict(a=a, b=np.nan if a > 0 else 1.5, label='"NaN\\' if a > 0 else "NaN b") for a in noise(0, 9).tolist()]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    target = inspect(tmp_path / "a.json")["target"]
    assert ([own["name"] for own in target["classes"]], target["bad"]) == (['"NaN\\', "NaN b"], 0)
