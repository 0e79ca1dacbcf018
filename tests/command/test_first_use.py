"""Data as it comes out of users' own tools, from the first command to the manual's functions."""

import json
import subprocess

import numpy as np
import pandas as pd
import pytest
from conftest import cnn, command, export, manual, mlp, onnxfit, predictions, refused
from language_support import FILLER, TOPICS, encoder, sentence
from onnx_support import node, write_model
from PIL import Image


def inspected(path):
    return json.loads(onnxfit("inspect", path, json=True))


def tickets(rows=120):
    """Sorted by team, which only the description tells."""
    random = np.random.default_rng(0)
    teams = sorted(list(TOPICS) * (rows // len(TOPICS)))
    table = pd.DataFrame({"Ticket #": 5000 + 3 * np.arange(len(teams))})
    table["Created"] = pd.date_range("2024-01-01", periods=len(teams), freq="7h")
    table["Priority"], table["Cost"] = random.integers(1, 4, len(teams)), random.random(len(teams))
    table["Description"] = [f"{sentence(random, TOPICS[team])} {sentence(random, FILLER, 3)}" for team in teams]
    return table.assign(Team=teams)


def test_a_text_beside_numbers_is_the_input_only_if_it_says_far_more(tmp_path):
    table, random = tickets(), np.random.default_rng(1)
    codes = pd.factorize(table.Team)[0]
    for changes, is_text in [
        ({}, True),
        ({"Team": codes * 100 + random.random(len(table))}, True),
        ({"Priority": codes}, False),
        ({"Team": random.permutation(table.Team)}, False),
    ]:
        table.assign(**changes).to_csv(tmp_path / "a.csv", index=False)
        found = inspected(tmp_path / "a.csv")["input"]
        assert found.get("column") == "Description" if is_text else found["columns"] == ["Created", "Priority", "Cost"]


def test_columns_that_tell_only_together_beat_a_weak_text(tmp_path):
    random = np.random.default_rng(0)
    a, b = random.standard_normal((2, 1500))
    hints = np.where((a * b > 0) ^ (random.random(len(a)) < 0.28), "good", "poor")
    remarks = [f"{sentence(random, FILLER)} {sentence(random, FILLER)} {hint}" for hint in hints]
    pd.DataFrame(dict(remarks=remarks, a=a, b=b, label=1 * (a * b > 0))).to_csv(tmp_path / "a.csv", index=False)
    assert inspected(tmp_path / "a.csv")["input"]["columns"] == ["a", "b"]


def test_counts_are_no_ids_and_signs_are_no_targets(tmp_path):
    random, texts = np.random.default_rng(0), tickets().Description
    counts = {name: random.integers(40_000, 60_000, len(texts)) for name in ("Followers #", "b", "Units Sold #")}
    signs = {name: random.choice([-1, 1], len(texts)) for name in ("q1", "q2", "bought")}
    for columns, beside in (counts, {}), (signs, {"comment": texts}):
        pd.DataFrame(beside | columns).to_csv(tmp_path / "a.csv", index=False)
        found = inspected(tmp_path / "a.csv")
        assert [*found["input"]["columns"], found["target"]["name"]] == list(columns)


def test_a_text_encoder_gets_the_text_whatever_lies_beside_it(tmp_path):
    table = tickets()
    table.assign(Priority=pd.factorize(table.Team)[0]).to_csv(tmp_path / "a.csv", index=False)
    onnxfit("train", encoder(tmp_path / "model")[2], tmp_path / "a.csv", steps=1, out=tmp_path / "run")
    assert manual.load(tmp_path / "run/last.onnx")[1]["text"]["column"] == "Description"


@pytest.mark.parametrize("is_numbered", [False, True])
def test_classes_may_come_before_their_texts(tmp_path, is_numbered):
    table = tickets()
    labels = pd.factorize(table.Team)[0] if is_numbered else table.Team
    pd.DataFrame({"v1": labels, "v2": table.Description}).to_csv(tmp_path / "a.csv", index=False)
    found = inspected(tmp_path / "a.csv")
    assert (found["input"]["column"], found["target"]["name"]) == ("v2", "v1")


def test_label_studios_own_columns_are_no_target(tmp_path):
    table = tickets()
    when = table.Created.astype(str)
    cells = dict(text=table.Description, id=table.index, topic=table.Team, annotator=1, annotation_id=table.index + 7)
    pd.DataFrame(dict(cells, created_at=when, updated_at=when, lead_time=table.Cost)).to_csv(tmp_path / "a.csv")
    assert inspected(tmp_path / "a.csv")["target"]["name"] == "topic"


@pytest.mark.parametrize(
    ("form", "is_amount"), [("${:,}", True), ("{} kg", True), ("{}%", True), ("room {}", False), ("{}A", False)]
)
def test_amounts_are_not_taken_for_classes(tmp_path, form, is_amount):
    amounts = 500 * (np.arange(150) % 30)
    table = pd.DataFrame({"a": amounts / 7, "b": amounts % 7, "price": map(form.format, amounts)})
    table.to_csv(tmp_path / "a.csv", index=False)
    if is_amount:
        assert "`price` holds amounts such as" in refused("train", tmp_path / "a.csv", out=tmp_path / "run")
    onnxfit("train", tmp_path / "a.csv", steps=1, out=tmp_path / "run", **({"task": "classify"} if is_amount else {}))
    assert len(manual.load(tmp_path / "run/last.onnx")[1]["labels"]) == 30


def test_a_missing_target_is_named_with_the_way_past_it(tmp_path):
    table = tickets().drop(columns="Description")
    table.loc[5, "Team"] = None
    table.to_csv(tmp_path / "a.csv", index=False)
    message = refused("train", tmp_path / "a.csv", out=tmp_path / "run")
    assert "row 7: `Team`: the value is missing; --on-bad-sample skip" in message


def test_arrays_that_describe_the_samples_are_left_out(tmp_path):
    x, y = np.random.default_rng(0).random((30, 8, 2)), np.arange(30) % 2
    np.savez(tmp_path / "a.npz", times=np.arange(8), X=x, targets=y, channels=["left", "right"], note="walks")
    np.savez(tmp_path / "b.npz", x, y)
    for name, input, target in [("a.npz", "X", "targets"), ("b.npz", "arr_0", "arr_1")]:
        found = inspected(tmp_path / name)
        assert ([array["name"] for array in found["input"]["arrays"]], found["target"]["name"]) == ([input], target)
    np.savez(tmp_path / "a.npz", x=x, weights=np.ones(29), y=y)
    assert "`weights` has 29" in refused("inspect", tmp_path / "a.npz")


def test_a_broken_image_is_named_once_and_with_the_way_past_it(tmp_path):
    export(*cnn(2), tmp_path / "model.onnx")
    for number in range(12):
        (tmp_path / f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (11, 14), (20 * number, 0, 0)).save(tmp_path / f"photos/{number % 2}/{number}.png")
    (tmp_path / "photos/0/lost.jpg").write_text("<html>404</html>")
    paths = tmp_path / "model.onnx", tmp_path / "photos"
    assert all("--on-bad-sample skip" in refused(name, *paths) for name in ("eval", "predict"))
    train = command("train", *paths, epochs=3, on_bad_sample="skip", out=tmp_path / "run")
    assert subprocess.run(train, capture_output=True, text=True, check=True).stderr.count("lost.jpg") == 1


@pytest.mark.parametrize("kind", ["transparent", "16 bits", "cropped"])
def test_the_manual_reads_an_image_as_predict_does(tmp_path, kind):
    ports = {"x": ["n", 3, 14, 14]}, {"y": ["n", 588]}
    model = write_model(tmp_path / "m.onnx", [node("Flatten", "x", "y")], *ports, {})
    levels = np.random.default_rng(0).integers(0, 256, (37, 51, 4), np.uint8)
    deep = np.uint16(levels[..., 0]) * 200
    Image.fromarray({"transparent": levels, "16 bits": deep, "cropped": levels[..., :3]}[kind]).save(tmp_path / "a.png")
    settings = dict(input_size=[3, 14, 14], crop_pct=0.875, interpolation="bilinear", mean=[0] * 3, std=[1] * 3)
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "vit_tiny", "pretrained_cfg": settings}))
    how = dict(height=14, width=14, resize="crop", crop_fraction=0.875, filter="bilinear", channels="rgb")
    notes = {"image": how | dict(layout="nchw", mean=[0], std=[1])}
    theirs = manual.image_inputs(manual.onnxruntime.InferenceSession(model), notes, tmp_path / "a.png")[0]["x"]
    ours = json.loads(onnxfit("predict", model, tmp_path / "a.png", task="regress"))["value"]
    np.testing.assert_allclose(theirs.ravel(), ours, atol=2.1 / 255)


@pytest.mark.parametrize("outputs", [1, 3])
def test_the_manual_classifies_by_yes_and_no(tmp_path, outputs):
    export(*mlp(outputs), tmp_path / "model.onnx")
    x = np.random.default_rng(0).standard_normal((60, 23), np.float32)
    np.savez(tmp_path / "a.npz", x=x, target=np.int64(x[:, :outputs] > 0).squeeze())
    onnxfit("train", tmp_path / "model.onnx", tmp_path / "a.npz", steps=60, out=tmp_path / "run")
    session, notes = manual.load(tmp_path / "run/last.onnx")
    ours = [str(row["label"]) for row in predictions(tmp_path / "run/last.onnx", tmp_path / "a.npz")]
    assert [str(manual.classify(session, notes, {"x": row[None]})) for row in x] == ours and len(set(ours)) > 1
