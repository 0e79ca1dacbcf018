"""Tables that train as they are: categories, gaps, dates and several labels, from the file to onnxruntime."""

import json

import numpy as np
import pandas as pd
import pytest
from conftest import checked_output, manual, onnxfit, predictions, refused, weights
from onnx_support import evaluate, messages, node, noise, recorded, write_model
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import MultiLabelBinarizer


def mlp(folder, width, outputs=2, first="Gemm", opset=17):
    start = [node("Identity" if first == "Gemm" else first, "x", "i"), node("Gemm", "i w0 b0", "h", transB=1)]
    nodes = [*start, node("Relu", "h", "r"), node("Gemm", "r w1 b1", "y")]
    stored = dict(w0=noise(1, 24, width, scale=0.3), b0=np.zeros(24, np.float32))
    stored |= dict(w1=noise(2, 24, outputs, scale=0.2), b1=np.zeros(outputs, np.float32))
    return write_model(folder / "model.onnx", nodes, {"x": ["n", width]}, {"y": ["n", outputs]}, stored, opset)


def fit(model, data, name="run", steps=400, **options):
    onnxfit("train", model, data, out=model.parent / name, steps=steps, **options)
    return model.parent / name / "last.onnx"


def orders(rows, seed):
    random = np.random.default_rng(seed)
    table = pd.DataFrame({"OrderId": random.permutation(rows) * 3 + 5000})
    table["depot"] = random.choice(["north", "east", "south", "west"], rows)
    table["weight"] = random.normal(800, 200, rows).round(1)
    table["insured"] = random.random(rows) < 0.5
    table["sent"] = pd.Timestamp("2022-01-01") + pd.to_timedelta(random.integers(0, 700, rows), "D")
    table["note"] = [f"please ring the bell {number} times" for number in range(rows)]
    table.loc[random.random(rows) < 0.15, "weight"] = np.nan
    risk = 2.0 * table.depot.isin(["east", "west"]) + (table.weight.fillna(1200) - 800) / 200 - table.insured
    table["late"] = np.where(risk + 2 * (table.sent.dt.dayofweek > 4) > 1.4, "yes", "no")
    return table


def assert_onnxruntime_agrees(model, data, table):
    session, notes = manual.load(model)
    rows = np.concatenate([manual.row_inputs(session, notes, row)["x"] for row in table.to_dict("records")])
    scores = np.exp(np.float64(checked_output(model, rows)))
    ours = predictions(model, data)
    assert [row["label"] for row in ours] == [notes["labels"][best] for best in scores.argmax(1)]
    assert np.allclose([row["score"] for row in ours], scores.max(1) / scores.sum(1), atol=1e-4)


WRITERS = {
    "csv": lambda table, path: table.to_csv(path, index=False),
    "parquet": lambda table, path: table.to_parquet(path),
    "xlsx": lambda table, path: table.to_excel(path, index=False),
    "json": lambda table, path: table.to_json(path, orient="records", date_format="iso", indent=2),
}


@pytest.mark.parametrize(
    ("form", "width", "opset"), [("csv", 4, 9), ("parquet", 4, 17), ("xlsx", 9, 13), ("json", 4, 17)]
)
def test_a_mixed_table_does_as_well_as_logistic_regression(tmp_path, form, width, opset):
    known, new = orders(1500, 0), orders(400, 1)
    new.loc[:3, "depot"], new.loc[4:6, "depot"], new.loc[7:8, "sent"] = "abroad", None, None
    data, other = tmp_path / f"known.{form}", tmp_path / f"new.{form}"
    WRITERS[form](known, data)
    WRITERS[form](new, other)
    log = messages("train", mlp(tmp_path, width, opset=opset), data, out=tmp_path / "run", steps=1200)
    assert "`OrderId` (an index or an id)" in log and "`note` (free text)" in log and "dates: sent" in log
    model = tmp_path / "run/best.onnx"
    assert recorded(model)["columns"] == ["depot", "weight", "insured", "sent"]
    assert_onnxruntime_agrees(model, other, new)

    both = pd.concat([known, new])
    x = pd.get_dummies(both[["depot", "insured"]]).assign(weight=both.weight.fillna(800) / 200, gap=both.weight.isna())
    oracle = LogisticRegression(max_iter=1000).fit(x[:1500], known.late).score(x[1500:], new.late)
    assert evaluate(model, other)["accuracy"] > oracle


def test_the_encoding_comes_from_the_training_part_and_outlasts_more_training(tmp_path):
    (tmp_path / "set").mkdir()
    known, held = orders(200, 0), orders(50, 1).assign(depot="abroad", weight=9000)
    known.to_csv(tmp_path / "set/train.csv")
    held.to_csv(tmp_path / "set/val.csv")
    first = fit(mlp(tmp_path, 4), tmp_path / "set", steps=20)
    depot, weight, *_ = recorded(first)["features"]["columns"]
    assert depot["categories"] == sorted(set(known.depot)) and weight["fill"] == pytest.approx(known.weight.mean())
    again = fit(first, tmp_path / "set/val.csv", "again", steps=1, head="keep", lr=1e-9)
    assert recorded(again)["features"]["columns"] == [
        depot | dict(categories=[*depot["categories"], "abroad"]),
        *recorded(first)["features"]["columns"][1:],
    ]
    before, after = ([row["score"] for row in predictions(own, tmp_path / "set/train.csv")] for own in (first, again))
    assert after == pytest.approx(before, abs=1e-4)
    assert len(weights(again)) == len(weights(first))
    assert_onnxruntime_agrees(again, tmp_path / "set/train.csv", known)


def test_more_training_learns_new_categories(tmp_path):
    for name, kinds in dict(old=["m", "n"], new=["a", "m", "z", "n"]).items():
        table = pd.DataFrame({"a": noise(0, 200), "kind": kinds * (200 // len(kinds))})
        table.assign(label=np.where(table.kind < "n", "p", "q")).to_csv(tmp_path / f"{name}.csv", index=False)
    model = fit(fit(mlp(tmp_path, 2), tmp_path / "old.csv", steps=50), tmp_path / "new.csv", lr=0.01)
    assert evaluate(model, tmp_path / "new.csv")["accuracy"] == 1
    assert_onnxruntime_agrees(model, tmp_path / "new.csv", table)


def test_a_resumed_run_encodes_as_it_did(tmp_path):
    orders(200, 0).to_csv(tmp_path / "a.csv")
    model, steady = mlp(tmp_path, 4), dict(schedule="constant", warmup=0)
    whole = weights(fit(model, tmp_path / "a.csv", "whole", 20, **steady))
    fit(model, tmp_path / "a.csv", steps=10, **steady)
    resumed = weights(fit(model, tmp_path / "a.csv", steps=20, resume=True))
    assert all(np.array_equal(whole[name], resumed[name]) for name in whole)


@pytest.mark.parametrize(("width", "first", "columns"), [(2, "Gemm", 2), (4, "Abs", 4)])
def test_a_model_for_the_numbers_alone_or_with_no_dense_start(tmp_path, width, first, columns):
    table = orders(200, 0)
    table.to_csv(tmp_path / "a.csv")
    model = fit(mlp(tmp_path, width, first=first), tmp_path / "a.csv", steps=5, lr=1e-6)
    assert len(recorded(model)["columns"]) == columns
    assert len(predictions(model, tmp_path / "a.csv")) == 200
    assert np.isfinite(checked_output(model, np.full((1, width), np.nan, np.float32))).all()


def test_a_gap_is_answered_where_training_had_none(tmp_path):
    table = pd.DataFrame(noise(0, 100, 2), columns=["a", "b"]).assign(label=lambda own: np.where(own.a > 0, "p", "q"))
    table.to_csv(tmp_path / "a.csv", index=False)
    model = fit(mlp(tmp_path, 2), tmp_path / "a.csv", steps=20)
    table.loc[::3, "a"] = np.nan
    table.to_csv(tmp_path / "b.csv", index=False)
    assert_onnxruntime_agrees(model, tmp_path / "b.csv", table)
    assert weights(model).keys() == weights(tmp_path / "model.onnx").keys()
    assert recorded(fit(model, tmp_path / "b.csv", steps=2))["features"]["columns"][0]["indicator"]


@pytest.mark.parametrize("form", ["csv", "xlsx"])
@pytest.mark.parametrize("columns", [["a"], ["a", "b"]])
def test_a_row_of_nothing_but_gaps_is_answered(tmp_path, form, columns):
    table = pd.DataFrame(noise(0, 20, len(columns)), columns=columns)
    table.assign(label=["p", "q"] * 10).to_csv(tmp_path / "a.csv", index=False)
    model = fit(mlp(tmp_path, len(columns)), tmp_path / "a.csv", steps=2)
    table.loc[[0, 7, 8]] = np.nan
    WRITERS[form](table, tmp_path / f"b.{form}")
    assert_onnxruntime_agrees(model, tmp_path / f"b.{form}", table)


def test_the_manual_spells_categories_as_the_model_does(tmp_path):
    cells = [" Private", "True", "FALSE", "1.0", "1", "01", "2.50", "cafe\u0301", "?", *"ABCDEFG"]
    table = pd.DataFrame({"a": noise(0, 160), "kind": cells * 10, "label": ["p", "q"] * 80})
    table.to_csv(tmp_path / "a.csv", index=False)
    assert_onnxruntime_agrees(fit(mlp(tmp_path, 2), tmp_path / "a.csv", steps=20), tmp_path / "a.csv", table)


@pytest.mark.parametrize("zone", ["Asia/Kolkata", "America/New_York"])
def test_a_time_with_a_zone_is_the_same_in_every_form(tmp_path, zone):
    table = orders(100, 0).assign(sent=pd.date_range("2022-01-01", periods=100, freq="31h", tz="UTC").tz_convert(zone))
    for form in ["csv", "parquet"]:
        WRITERS[form](table, tmp_path / f"a.{form}")
    model = fit(mlp(tmp_path, 4), tmp_path / "a.csv", steps=20)
    assert_onnxruntime_agrees(model, tmp_path / "a.csv", table)
    assert_onnxruntime_agrees(model, tmp_path / "a.parquet", table)


def test_skipping_finds_nothing_bad_in_a_clean_table(tmp_path):
    orders(100, 0).to_csv(tmp_path / "a.csv")
    data, model = tmp_path / "a.csv", tmp_path / "run/last.onnx"
    log = messages("train", mlp(tmp_path, 4), data, out=model.parent, steps=2, on_bad_sample="skip")
    log += "".join(messages(command, model, data, on_bad_sample="skip") for command in ["eval", "predict"])
    assert "a.csv, row" not in log


@pytest.mark.parametrize(("width", "columns"), [(2, ["dose", "b"]), (1, ["b"])])
def test_the_models_width_settles_whether_a_column_is_an_index(tmp_path, width, columns):
    pd.DataFrame({"dose": range(50), "b": noise(0, 50), "out": noise(1, 50)}).to_csv(tmp_path / "a.csv", index=False)
    model = mlp(tmp_path, width, 1)
    assert "`dose`" in messages("eval", model, tmp_path / "a.csv")
    assert recorded(fit(model, tmp_path / "a.csv", steps=2))["columns"] == columns


def test_the_given_classes_settle_which_column_is_the_target(tmp_path):
    table = pd.DataFrame({"category": list("xyz") * 10, "a": noise(0, 30), "churn": ["no", "yes"] * 15})
    table.to_csv(tmp_path / "a.csv", index=False)
    (tmp_path / "labels.txt").write_text("no\nyes\n")
    model = fit(mlp(tmp_path, 2), tmp_path / "a.csv", steps=2, labels=tmp_path / "labels.txt")
    assert recorded(model)["target"] == "churn"


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["a", "b", "a b", "b a"], ["a", "b", "a b", "b a"]),
        (["a", "b", "a|b"], ["a", "b", "a|b"]),
        (["a", "b", "a b"], ["a", "b"]),
    ],
)
def test_known_classes_settle_whether_a_cell_lists_several(tmp_path, cells, labels):
    pd.DataFrame({"a": noise(0, 60), "target": cells * (60 // len(cells))}).to_csv(tmp_path / "a.csv", index=False)
    (tmp_path / "labels.txt").write_text("\n".join(labels))
    model = fit(mlp(tmp_path, 1), tmp_path / "a.csv", steps=2, labels=tmp_path / "labels.txt")
    assert recorded(model)["labels"] == labels and ("label_separator" in recorded(model)) == (cells != labels)
    if cells == labels:
        answers = [row["label"] for row in predictions(model, tmp_path / "a.csv")]
        accuracy = np.mean(pd.read_csv(tmp_path / "a.csv").target == answers)
        assert evaluate(model, tmp_path / "a.csv")["accuracy"] == pytest.approx(accuracy)


def test_a_class_for_each_row_is_refused(tmp_path):
    orders(100, 0).to_csv(tmp_path / "a.csv")
    assert "nearly one for each sample" in refused(
        "train", mlp(tmp_path, 5), tmp_path / "a.csv", target="note", out=tmp_path / "run"
    )


NAMES = ["dry", "hot", "wet", "windy"]
SPELLINGS = {
    "names.json": lambda on: [NAMES[at] for at in on],
    "names.parquet": lambda on: [NAMES[at] for at in on],
    "numbers.parquet": lambda on: on,
    "python.csv": lambda on: [NAMES[at] for at in on],
    "bars.csv": lambda on: "|".join(NAMES[at] for at in on),
    "spaces.csv": lambda on: " ".join(NAMES[at] for at in on),
    "numbers.csv": lambda on: ",".join(map(str, on)),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_several_labels_in_a_cell(tmp_path, name):
    x = noise(0, 300, 4)
    sets = [np.flatnonzero(row > 0.3).tolist() for row in x]
    table = pd.DataFrame(x, columns=list("abcd")).assign(weather=list(map(SPELLINGS[name], sets)))
    write = WRITERS[name.split(".")[1]]
    write(table, tmp_path / name)
    model = fit(mlp(tmp_path, 4, 2), tmp_path / name, steps=600)
    assert recorded(model)["labels"] == (list("0123") if "numbers" in name else NAMES)
    assert np.mean((checked_output(model, x) > 0) == MultiLabelBinarizer().fit_transform(sets)) > 0.93
    # Data that lacks some classes is read by the model's.
    write(table[[on in ([1], [3]) for on in sets]], tmp_path / f"few-{name}")
    assert evaluate(model, tmp_path / f"few-{name}")["accuracy"] > 0.8


def test_a_column_for_each_class_beside_images(tmp_path):
    rows = []
    for number in range(24):
        flags = [number % 2, number // 2 % 2]
        Image.new("RGB", (8, 8), (200 * flags[0], 200 * flags[1], 0)).save(tmp_path / f"{number}.png")
        rows.append([number, f"{number}.png", *flags])
    pd.DataFrame(rows, columns=["PhotoId", "photo", "rust", "moss"]).to_csv(tmp_path / "a.csv", index=False)
    found = json.loads(onnxfit("inspect", tmp_path / "a.csv", json=True))
    assert (found["input"]["kind"], found["target"]["name"]) == ("images", "rust,moss")


def test_a_run_of_the_first_edition_resumes_with_no_encoding(tmp_path):
    orders(200, 0).dropna().to_csv(tmp_path / "a.csv")
    model, settings = mlp(tmp_path, 2), tmp_path / "run/config.toml"
    assert "features" in recorded(fit(model, tmp_path / "a.csv", steps=5, schedule="constant", val="none"))
    lines = settings.read_text().splitlines()
    settings.write_text("\n".join(line for line in lines if not line.startswith(("edition", "facts-checksum"))))
    notes = recorded(fit(model, tmp_path / "a.csv", steps=10, resume=True))
    assert notes["columns"] == ["weight", "insured"] and "features" not in notes
