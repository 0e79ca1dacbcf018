"""Which columns of a table play which role, and the forms and spellings that a table comes in."""

import io
import json
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import onnxfit, refused
from data_support import class_names, load, refusal
from onnx_support import messages

ROWS = 60
RANDOM = np.random.default_rng(0)
VALUES = {
    "real": lambda: RANDOM.normal(size=ROWS).round(4),
    "name": lambda: RANDOM.choice(["oak", "elm", "ash"], ROWS),
    "flag": lambda: RANDOM.integers(0, 2, ROWS),
    "count": lambda: RANDOM.permutation(ROWS) + 1,
    "run": lambda: np.arange(ROWS) + 1001,
    "serial": lambda: RANDOM.permutation(ROWS) * 17 + 4000,
    "code": lambda: [f"K-{number:04x}" for number in range(ROWS)],
    "year": lambda: RANDOM.integers(2001, 2004, ROWS),
    "date": lambda: pd.date_range("2020-01-01", periods=ROWS).strftime("%m/%d/%Y"),
    "spelt": lambda: pd.date_range("2020-01-01", periods=ROWS).strftime("%d %b %Y"),
    "open": lambda: RANDOM.choice(["01/02/2020", "03/04/2020"], ROWS),
    "prose": lambda: [f"this is remark number {number}" for number in range(ROWS)],
}
CLEAN = pd.DataFrame({"width": [1.5, 0.25, 3], "height": [-2, 1000, 4.125], "label": ["café", "thé", "café"]})


def inspect(path, **options):
    return json.loads(onnxfit("inspect", path, json=True, **options))


@pytest.mark.parametrize(
    ("columns", "inputs", "target"),
    [
        ("a:real b:real kind:name line:count", "a b", "kind"),
        ("patient_id:serial a:real ticket:code tree:name out:real", "a tree", "out"),
        ("a:real cost:real ProductID:serial", "a", "cost"),
        ("x:real y:real category:name depth:real", "x y depth", "category"),
        ("y:flag a:real b:real", "a b", "y"),
        ("species:name a:real year:year", "a year", "species"),
        ("species:name a:real mass:real", "species a", "mass"),
        ("Survived:flag a:real port:name", "a port", "Survived"),
        ("cap:name stem:name class:name", "cap stem", "class"),
        ("day:date due:open paid:spelt a:real label:name", "day paid a", "label"),
        ("text:prose text_pair:prose label:name", "text text_pair", "label"),
        ("remark:prose rude:flag spam:flag", "remark", "rude,spam"),
        ("a:real b:flag label_x:flag label_y:flag", "a b", "label_x,label_y"),
        ("a:real b:real position:count", "a b", "position"),
        ("record:run customerid:serial paid:serial year:run target:flag", "paid year", "target"),
        ("name:prose male:flag smoker:flag sick:flag", "male smoker", "sick"),
        ("text:prose is_reply:flag is_fraud:flag", "text", "is_fraud"),
        ("a:real tagged:flag classified:flag", "a tagged", "classified"),
        ("a:real tag_new:flag label_bad:flag", "a tag_new", "label_bad"),
        ("diagnosis:name a:real class:name", "diagnosis a", "class"),
    ],
)
def test_every_column_is_used_or_named(tmp_path, columns, inputs, target):
    table = pd.DataFrame({name: VALUES[kind]() for name, kind in (own.split(":") for own in columns.split())})
    table.to_csv(tmp_path / "a.csv", index=False)
    found = inspect(tmp_path / "a.csv")
    assert (found["input"].get("columns") or [found["input"]["column"]], found["target"]["name"]) == (
        inputs.split(),
        target,
    )
    assert {own["name"] for own in found.get("left_out", [])} == set(table) - {*inputs.split(), *target.split(",")}


def test_what_parquet_declares_comes_before_the_last_column(tmp_path):
    table = pd.DataFrame({"breed": [0, 1, 1], "a": [0.5, 1, 2], "b": [0.5, 3, 2]}, pd.Index([7, 3, 9], name="kennel"))
    table.drop(columns="breed").to_parquet(tmp_path / "a.parquet")
    assert inspect(tmp_path / "a.parquet")["target"]["name"] == "b"
    features = {"breed": {"names": ["pug", "collie"], "_type": "ClassLabel"}}
    notes = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table(table.to_dict("list"), metadata=notes), tmp_path / "b.parquet")
    assert class_names(load(tmp_path / "b.parquet")) == ["pug", "collie"]


@pytest.mark.parametrize("columns", ["category a churn", "survived a class b", "category a price", "class a y b"])
def test_two_plausible_targets_are_refused(tmp_path, columns):
    pd.DataFrame({name: VALUES["flag"]() for name in columns.split()}).to_csv(tmp_path / "a.csv", index=False)
    assert "could each be the target; name it with --target" in refused("inspect", tmp_path / "a.csv")


def test_a_last_column_that_counts_up_is_no_sure_target(tmp_path):
    pd.DataFrame({"a": VALUES["real"](), "b": 0.5, "place": range(ROWS)}).to_csv(tmp_path / "a.csv", index=False)
    assert "`place`, numbers the rows; name the target with --target" in refused("inspect", tmp_path / "a.csv")


@pytest.mark.parametrize(
    "names",
    [
        ["very good", "good", "very bad", "bad"],
        ["Paris, TX", "Paris, ON", "Rome"],
        ["North", "North East", "East", "South East", "South", "South West", "West", "North West"],
        ["low", "low medium", "medium", "medium high", "high"],
        ["Yes, fully", "Yes, partly", "Yes", "No", "No, fully", "No, partly"],
    ],
)
def test_names_that_hold_a_separator_are_single_labels(tmp_path, names):
    pd.DataFrame({"a": 0.5, "label": names * 5}).to_csv(tmp_path / "a.csv", index=False)
    assert class_names(load(tmp_path / "a.csv")) == sorted(names)


@pytest.mark.parametrize(("labels", "splits"), [([0, 1], ["train"]), ([-1, 1], ["train", "test"])])
def test_a_test_part_of_minus_ones_is_unlabelled_unless_that_is_a_class(tmp_path, labels, splits):
    pd.DataFrame({"a": [0.5, 1.5], "label": labels}).to_csv(tmp_path / "train.csv", index=False)
    pd.DataFrame({"a": [0.5, 1.5], "label": -1}).to_csv(tmp_path / "test.csv", index=False)
    assert list(inspect(tmp_path)["splits"]) == splits


@pytest.mark.parametrize(("delimiter", "group", "decimal"), [(";", ".", ","), (";", ",", "."), ("\t", ".", ",")])
def test_thousands_are_refused_until_the_decimal_mark_is_named(tmp_path, delimiter, group, decimal):
    rows = [f"{number % 3}{delimiter}{number:,}".replace(",", group) for number in range(900, 1200, 7)]
    (tmp_path / "a.csv").write_text("\n".join([f"rooms{delimiter}rent", *rows]))
    assert "--decimal" in refusal(tmp_path / "a.csv")
    rent = pd.read_csv(tmp_path / "a.csv", sep=delimiter, thousands=group, decimal=decimal).rent
    assert inspect(tmp_path / "a.csv", decimal=decimal)["target"]["range"] == [rent.min(), rent.max()]


@pytest.mark.parametrize(("encoding", "names"), [("cp1252", ["café", "thé"]), ("shift_jis", ["犬", "猫"])])
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_another_encoding_is_named(tmp_path, encoding, names, name):
    table = pd.DataFrame({"a": [0.5, 1], "label": names})
    text = (
        table.to_csv(index=False) if name == "a.csv" else table.to_json(orient="records", lines=True, force_ascii=False)
    )
    (tmp_path / name).write_text(text, encoding)
    assert "--encoding" in refusal(tmp_path / name)
    assert [own["name"] for own in inspect(tmp_path / name, encoding=encoding)["target"]["classes"]] == names


def test_invalid_text_never_becomes_a_name(tmp_path):
    (tmp_path / "a.csv").write_bytes("a,label\n1,x\n2,".encode("utf-16") + b"\x00\xd8\n\x00")
    assert "a.csv, line 3: " in refusal(tmp_path / "a.csv")
    (tmp_path / "data.yaml").write_text("train: images\nnames: [café]\n", "cp1252")
    assert "data.yaml, line 2: " in refusal(tmp_path / "data.yaml")


def test_half_of_a_pair_of_texts_is_not_dropped(tmp_path):
    pd.DataFrame({"premise": VALUES["prose"](), "text": VALUES["prose"](), "label": "x"}).to_csv(tmp_path / "a.csv")
    assert "`text` and `premise` are a pair of texts" in refusal(tmp_path / "a.csv")


def test_the_first_line_is_a_sample_unless_it_is_a_header(tmp_path):
    (tmp_path / "a.txt").write_text("what a fine day\tglad\nit rains again\tsad\nthe sun is out\tglad\n")
    assert inspect(tmp_path / "a.txt")["samples"] == 3
    (tmp_path / "a.csv").write_text("bruises,cap,kind\nbruises,flat,a\nno,flat,b\nno,bell,a\n")
    assert inspect(tmp_path / "a.csv")["samples"] == 3
    (tmp_path / "b.txt").write_text("one, two:odd\nthree, four:even\n")
    assert inspect(tmp_path / "b.txt", delimiter=":", no_header=True)["samples"] == 2
    assert "--delimiter" in refused("inspect", tmp_path / "b.txt", delimiter="::")


@pytest.mark.parametrize(("first", "is_open"), [("prose", False), ("name", False), ("code", True)])
def test_a_header_may_name_one_of_its_classes(tmp_path, first, is_open):
    table = pd.DataFrame({"message": VALUES[first](), "spam": ["spam", "ham"] * (ROWS // 2)})
    table.to_csv(tmp_path / "a.csv", index=False)
    assert inspect(tmp_path / "a.csv")["samples"] == ROWS
    assert ("--no-header" in messages("inspect", tmp_path / "a.csv")) == is_open


@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_a_pair_of_labels_is_not_taken_for_a_fraction(tmp_path, delimiter):
    table = pd.DataFrame({"a": 7, "target": ["1", "2", "3", "1,2", "2,3", "1,3"] * 5})
    table.to_csv(tmp_path / "a.csv", sep=delimiter, index=False)
    assert 'row 5: `target`: "1,2" is ambiguous: give --decimal' in refusal(tmp_path / "a.csv")
    assert inspect(tmp_path / "a.csv", decimal=".")["target"]["kind"] == "multi_hot"
    assert inspect(tmp_path / "a.csv", decimal=",")["target"]["range"] == [1, 3]


@pytest.mark.parametrize(("cell", "cause"), [("é", "--encoding"), ("69%", "plain number"), ('"42,135"', "--decimal")])
def test_inspect_says_what_training_would_refuse(tmp_path, cell, cause):
    (tmp_path / "a.csv").write_text("a,b,label\n" + f"0.5,{cell},x\n" * 9, "cp1252")
    message = refused("inspect", tmp_path / "a.csv")
    assert "a.csv, row 2: `b`: " in message and cause in message
    (tmp_path / "a.csv").write_text("a,b,label\n" + "0.5,1.5,x\n" * 9 + f"0.5,{cell},x\n", "cp1252")
    assert "a.csv, row 11: `b`: " in messages("inspect", tmp_path / "a.csv")


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
def test_pandas_other_json_layouts_come_with_advice(tmp_path, orient):
    CLEAN.to_json(tmp_path / "a.json", orient=orient)
    assert 'orient="records"' in refusal(tmp_path / "a.json")


def write_workbook(path):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet("Drinks")
    for row in [["Drinks of 2024"], [], list(CLEAN), ["cm", "cm"], *CLEAN.values.tolist(), ["Total", 1002]]:
        sheet.append([None, *row])
    book.save(path)


def write_archive(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("set/a.csv", CLEAN.to_csv(index=False))
        archive.writestr("__MACOSX/set/._a.csv", b"\0")
        archive.writestr("set/README.md", "Drinks")


FORMS = {
    "a.xlsx": lambda path: CLEAN.to_excel(path),
    "titled.xlsx": write_workbook,
    "a.zip": write_archive,
    "a.json": lambda path: CLEAN.assign(note='a\\"},{')[["note", *CLEAN]].to_json(path, orient="records", indent=1),
    "units.csv": lambda path: path.write_text(CLEAN.to_csv(index=False).replace("\n", "\n[cm],[cm],\n", 1)),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_clean_result(tmp_path, name):
    FORMS[name](tmp_path / name)
    report = load(tmp_path / name)
    assert report["features"].tolist() == CLEAN[["width", "height"]].values.tolist()
    assert (class_names(report), report["target"].tolist()) == (["café", "thé"], [0, 1, 0])


@pytest.mark.parametrize("name", ["a.xlsx", "a.zip", "a.json"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, name):
    FORMS[name](tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-30])
    assert f"{name}: " in refusal(tmp_path / name)


@pytest.mark.parametrize("name", ["a.zip", "a.xlsx"])
@pytest.mark.parametrize(("claimed", "cause"), [(2**31, "more than the limit"), (10, "")])
def test_an_archive_cannot_unpack_to_more_than_it_may(tmp_path, name, claimed, cause):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.csv", "a,b\n" + "1,2\n" * 100_000)
        archive.filelist[0].file_size = claimed
    (tmp_path / name).write_bytes(file.getvalue())
    assert cause in refusal(tmp_path / name)


@pytest.mark.parametrize("form", ["npz", "npy"])
def test_arrays_that_are_named_as_keras_names_them(tmp_path, form):
    x, y = np.asfortranarray(RANDOM.normal(size=(9, 2, 3))), np.arange(9) % 2
    arrays = dict(x_train=x[:6], y_train=y[:6], x_test=x[6:], y_test=y[6:])
    if form == "npz":
        np.savez(tmp_path / "a.npz", **arrays)
    else:
        for name, array in arrays.items():
            np.save(tmp_path / name, array)
        assert np.array_equal(load(tmp_path / "x_test.npy")["x"], x[6:])
    report = load(tmp_path)
    assert report["description"]["splits"] == {"train": 6, "test": 3}
    assert np.array_equal(report["x"], x[:6]) and np.array_equal(report["target"], y[:6])
