"""Labels that stand for no label, and the same values where they are classes."""

import json

import numpy as np
import pandas as pd
import pytest
from conftest import logged, onnxfit, refused, weights
from language_support import TOPICS, encoder, scores, seeded, sentence, written
from onnx_support import checked_session, evaluate, messages, node, noise, recorded, write_model
from sklearn.metrics import log_loss


def table(counts, text=True):
    random = seeded()
    labels = [label for label, count in counts.items() for _ in range(count)]
    labels = [labels[at] for at in random.permutation(len(labels))]
    inputs = [sentence(random, least=5, most=9) if text else random.normal() for _ in labels]
    return pd.DataFrame({"text" if text else "x": inputs, "label": labels})


def inspected(path, **options):
    return json.loads(onnxfit("inspect", path, json=True, **options))


def classes(found):
    return {entry["name"]: entry["count"] for entry in found["target"]["classes"]}


@pytest.mark.parametrize(
    ("counts", "mark"),
    [
        ({0: 30, 1: 30, 2: 30, -1: 3}, -1),
        ({1: 20, 2: 20, 3: 20, -1: 20}, -1),
        ({0: 30, 1: 30, -100: 40}, -100),
        ({"yes": 30, "no": 30, "-1": 30}, "-1"),
        ({"entailment": 30, "neutral": 30, "-": 2}, "-"),
        ({"pos": 30, "neg": 30, "unsup": 60}, "unsup"),
        (dict.fromkeys(range(30), 5) | {-1: 4}, -1),
        ({-1: 3, 1: 60}, None),
        ({-1: 15, 0: 50, 1: 30}, None),
        ({-2: 20, -1: 2, 0: 20, 1: 20, 2: 20}, None),
        ({-100: 30, 0: 30, 100: 30}, None),
        ({"+": 40, "0": 40, "-": 2}, None),
    ],
)
def test_a_mark_is_told_from_a_class(tmp_path, counts, mark):
    frame = table(counts).rename(columns={"label": "kind"})
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.to_parquet(tmp_path / "a.parquet")
    for path in tmp_path.iterdir():
        found = inspected(path)
        assert found["target"]["kind"] == "classes"
        assert classes(found) == {str(label): count for label, count in counts.items() if label != mark}
        named = [f"{counts[mark]} rows with the label {mark}"] if mark else []
        assert [entry["name"] for entry in found.get("left_out", [])] == named


def test_a_run_is_that_on_the_labelled_rows_alone(tmp_path):
    path, random = encoder(tmp_path / "model")[2], seeded()
    frame = table({0: 10, 1: 10, 2: 10, -1: 10}).rename(columns={"text": "premise"})
    frame.insert(1, "hypothesis", [sentence(random, TOPICS["card"]) for _ in frame.label])
    frame.to_csv(tmp_path / "all.csv", index=False)
    frame[frame.label >= 0].to_csv(tmp_path / "kept.csv", index=False)
    for name in "all", "kept":
        data = tmp_path / f"{name}.csv"
        log = messages("train", path, data, val=data, steps=3, no_shuffle=True, threads=1, out=tmp_path / name)
        assert ("left out 10 rows with the label -1" in log) == (name == "all")
    ours, theirs = ([row["loss"] for row in logged(tmp_path / name, "train")] for name in ("all", "kept"))
    assert ours == theirs and recorded(tmp_path / "all/last.onnx")["labels"] == ["0", "1", "2"]
    model = tmp_path / "all/last.onnx"
    assert scores(model, tmp_path / "all.csv") == scores(model, tmp_path / "kept.csv")


def test_a_lone_negative_among_scores_is_no_score(tmp_path):
    frame = table({0.5: 10, 2.25: 10, 4.75: 10, -1.0: 5})
    frame.to_csv(tmp_path / "a.csv", index=False)
    assert inspected(tmp_path / "a.csv")["target"]["range"] == [0.5, 4.75]
    frame.replace({0.5: -0.5}).to_csv(tmp_path / "a.csv", index=False)
    assert inspected(tmp_path / "a.csv")["target"]["range"] == [-1, 4.75]


@pytest.mark.parametrize("form", ["rare", "common", "appended", "arrays"])
def test_the_labels_settle_what_is_open(tmp_path, form):
    counts = {0: 40, 1: 40, -1: 4} if form == "rare" else {0: 30, 1: 30, 2: 30, -1: 20}
    frame, data = table(counts, text=False), tmp_path / ("a.npz" if form == "arrays" else "a.csv")
    if form == "appended":
        frame = pd.concat([table({0: 30, 1: 30}, text=False), table({-1: 30}, text=False)])
    np.savez(data, x=np.float32(frame[["x"]]), y=frame.label) if form == "arrays" else frame.to_csv(data, index=False)
    assert "`-1` may be a class, or may stand for no label" in refused("train", data, out=tmp_path / "run")
    everything = sorted(set(frame.label))
    for labels in everything, everything[1:]:
        (tmp_path / "labels.txt").write_text("\n".join(map(str, labels)))
        run = tmp_path / str(len(labels))
        log = messages("train", data, labels=tmp_path / "labels.txt", val="none", steps=1, out=run)
        assert f"{frame.label.isin(labels).sum()} samples to train on" in log
        assert recorded(run / "last.onnx")["labels"] == list(map(str, labels))


def test_a_new_head_gets_no_class_in_doubt(tmp_path):
    table({0: 40, 1: 40, -1: 4}).to_csv(tmp_path / "a.csv", index=False)
    path = encoder(tmp_path / "model")[2]
    for options in {}, dict(task="embed"):
        assert "a.csv, row " in refused("train", path, tmp_path / "a.csv", out=tmp_path / "run", **options)
    onnxfit("train", path, tmp_path / "a.csv", task="regress", steps=1, out=tmp_path / "run")


def test_a_word_whose_tag_is_minus_one_has_none(tmp_path):
    path, random = encoder(tmp_path / "model")[2], seeded()
    words = [sentence(random, least=4, most=5).split() for _ in range(8)]
    for mark in -1, -100:
        data = written(
            tmp_path / "a.jsonl", [dict(tokens=own, tags=[0, mark, 2, at % 2]) for at, own in enumerate(words)]
        )
        onnxfit("train", path, data, task="tag", steps=2, threads=1, out=tmp_path / str(mark))
    ours, theirs = ([row["loss"] for row in logged(tmp_path / name, "train")] for name in ("-1", "-100"))
    assert ours == theirs and recorded(tmp_path / "-1/last.onnx")["labels"] == ["0", "1", "2"]


FLAGS = ["toxic", "insult", "threat"]


def flagged(rows=60, seed=0):
    x = noise(seed, rows, 3)
    return pd.DataFrame(x, columns=list("abc")).join(pd.DataFrame(np.int64(x > 0), columns=FLAGS))


def linear(folder, last="Identity"):
    nodes, shape = [node("MatMul", "x w", "z"), node(last, "z", "y")], ["n", 3]
    return write_model(folder / "model.onnx", nodes, {"x": shape}, {"y": shape}, dict(w=noise(1, 3, 3)))


def run_on(folder, name, last="Identity", **parts):
    (folder / name).mkdir()
    for part, frame in parts.items():
        frame.to_csv(folder / name / f"{part}.csv", index=False)
    options = dict(target=",".join(FLAGS), steps=3, no_shuffle=True, threads=1, out=folder / f"{name}-run")
    return messages("train", linear(folder, last), folder / name, **options), folder / f"{name}-run"


@pytest.mark.parametrize("part", ["train", "val", "test"])
def test_rows_marked_in_every_column_are_left_out(tmp_path, part):
    kept = dict(train=flagged()) | {"val" if part == "train" else part: flagged(20, 2)}
    marked = pd.concat([kept[part], flagged(30, 3).assign(**dict.fromkeys(FLAGS, -1))])
    (log, ours), (_, theirs) = run_on(tmp_path, "all", **kept | {part: marked}), run_on(tmp_path, "kept", **kept)
    assert "left out 30 rows with -1 for every label" in log and recorded(ours / "last.onnx")["task"] == "classify"
    np.testing.assert_equal(weights(ours / "last.onnx"), weights(theirs / "last.onnx"))
    assert evaluate(ours / "last.onnx", tmp_path / "all") == evaluate(ours / "last.onnx", tmp_path / "kept")


def test_marked_columns_beside_a_text_are_the_targets(tmp_path):
    frame = pd.concat([flagged(), flagged(9).assign(**dict.fromkeys(FLAGS, -1))], ignore_index=True)[FLAGS]
    table({0: 69})[["text"]].join(frame).to_csv(tmp_path / "a.csv", index=False)
    found = inspected(tmp_path / "a.csv")
    assert (found["target"]["name"], found["target"]["kind"], found["samples"]) == (",".join(FLAGS), "multi_hot", 60)


def test_columns_of_minus_one_and_one_are_no_and_yes(tmp_path):
    signs = flagged().assign(**{name: 2 * flagged()[name] - 1 for name in FLAGS})
    ours, theirs = run_on(tmp_path, "signs", train=signs)[1], run_on(tmp_path, "plain", train=flagged())[1]
    np.testing.assert_equal(weights(ours / "last.onnx"), weights(theirs / "last.onnx"))
    assert recorded(run_on(tmp_path, "tanh", "Tanh", train=signs)[1] / "last.onnx")["task"] == "regress"


@pytest.mark.parametrize("mark", [-1, np.nan])
def test_a_label_that_is_not_known_counts_for_nothing(tmp_path, mark):
    frame, data, model = flagged(), tmp_path / "a.csv", linear(tmp_path)
    is_known, truth = seeded().random((60, 3)) < 0.7, frame[FLAGS].to_numpy()
    frame[FLAGS] = np.where(is_known, truth, mark)
    frame.to_csv(data, index=False)
    options = dict(target=",".join(FLAGS), steps=3, threads=1)
    if mark == -1:
        assert "--task classify learns the other labels" in refused("train", model, data, out=tmp_path / "a", **options)
        log = messages("train", model, data, task="regress", val="none", out=tmp_path / "numbers", **options)
        assert "60 samples to train on" in log
        options["task"] = "classify"
    assert f"missing ({(~is_known).sum()})" in messages("train", model, data, out=tmp_path / "run", **options)
    logits = checked_session(tmp_path / "run/last.onnx").run(None, {"x": np.float32(frame[list("abc")])})[0][is_known]
    ours = evaluate(tmp_path / "run/last.onnx", data)
    assert ours["loss"] == pytest.approx(log_loss(truth[is_known], 1 / (1 + np.exp(-logits))), rel=1e-4)
    assert ours["accuracy"] == pytest.approx(np.mean((logits > 0) == truth[is_known]))
