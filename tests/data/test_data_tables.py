"""CSV, TSV, JSON Lines and Parquet, as people and their tools write them."""

import csv
import datetime
import decimal
import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_support import class_names, load, refusal

CLEAN = "width,height,label\n1.5,-2,cat\n0.25,1000,dog\n3,4.125,cat\n"
FEATURES = [[1.5, -2], [0.25, 1000], [3, 4.125]]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")

SAVED = {
    "clean": CLEAN.encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf16_tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "no_last_newline": CLEAN.strip().encode(),
    "decimal_commas": GERMAN.encode(),
    "decimal_commas_tabs": GERMAN.replace(";", "\t").encode(),
    "semicolons": CLEAN.replace(",", ";").encode(),
    "sep_line": ("sep=;\n" + GERMAN).encode(),
    "blank_rows": ("\n" + CLEAN.replace("\n", "\n\n,,\n")).encode(),
    "title": ("Pets of 2024\n\n" + CLEAN).encode(),
    "title_with_comma": ("Pets, 2024\n" + CLEAN).encode(),
    "padded_title": ("Pets;;\n;;\n" + GERMAN).encode(),
    "spaces_and_case": CLEAN.replace("width,height,label", "Width, HEIGHT , Label").replace(",", " , ").encode(),
    "all_quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()).encode(),
    "trailing_delimiter": CLEAN.replace("\n", ",\n").encode(),
    "index_column": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())).encode(),
    "no_header": CLEAN.split("\n", 1)[1].encode(),
    "quoted_line_breaks": b'width,note,height,label\n1.5,"a,\n""b""",-2,cat\n0.25,x,1e3,dog\n3,"\r\ny",4.125,cat\n',
}


def assert_clean(report):
    assert report["features"].tolist() == FEATURES
    assert (class_names(report), report["target"].tolist()) == (["cat", "dog"], [0, 1, 0])


@pytest.mark.parametrize("how", SAVED)
def test_a_table_as_people_save_it_gives_the_clean_result(tmp_path, how):
    (tmp_path / "a.csv").write_bytes(SAVED[how])
    assert_clean(load(tmp_path / "a.csv"))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (b",7,dog", "`width`: the value is missing"),
        (b"NA,7,dog", "`width`: the value is missing"),
        (b"1,nan,dog", "`height`: the value is missing"),
        (b"1,7,", "`label`: the value is missing"),
        (b"1,7,NA", "`label`: the value is missing"),
        (b"1,seven,dog", '"seven" is not a plain number'),
        (b'1,"1,234",dog', '"1,234" is not a plain number'),
        (b"1,1e99,dog", "too large"),
        (b"1,dog", "2 cells"),
        (b"1,2,3,dog", "4 cells"),
        (b"1,2,caf\xe9", "not UTF-8"),
    ],
)
def test_a_bad_row_is_named_or_skipped(tmp_path, row, cause):
    lines = CLEAN.encode().splitlines()
    (tmp_path / "a.csv").write_bytes(b"\r\n".join([*lines[:2], b"", row, *lines[2:]]))
    message = refusal(tmp_path / "a.csv")
    assert "a.csv, row 4: " in message and cause in message
    report = load(tmp_path / "a.csv", on_bad_sample="skip")
    assert_clean(report)
    assert report["skipped"] == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no rows"),
        ("a,b\n", "no samples"),
        (GERMAN + "1.234;2;dog\n", "ambiguous"),
        (CLEAN + '1,2,"dog\n3,4,cat\n', "row 5: a quote is never closed"),
        (CLEAN + "1" * (17 << 20), "row 5: the row is longer than the limit"),
        ("a,a,label\n1,2,x\n", "2 columns are named `a`"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_table_that_cannot_be_read_says_why(tmp_path, text, cause):
    (tmp_path / "a.csv").write_text(text)
    assert cause in refusal(tmp_path / "a.csv")


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_long_table_keeps_its_order_and_row_numbers(tmp_path, newline):
    values = np.random.default_rng(0).normal(size=(5000, 5)).astype(np.float32)
    np.savetxt(tmp_path / "a.csv", values, delimiter=",", header="a,b,c,d,price", comments="", newline=newline)
    report = load(tmp_path / "a.csv", columns=["C", "a"], target="price,b")
    assert report["description"]["target"]["kind"] == "real"
    assert np.array_equal(report["features"], values[:, [2, 0]]) and np.array_equal(report["target"], values[:, [4, 1]])
    assert report["origins"] == [f"{tmp_path}/a.csv, row {row + 2}" for row in range(5000)]


def test_json_lines(tmp_path):
    rows = [
        {"size": FEATURES[0][:1], "height": -2, "label": "cat"},
        {"label": "dog", "height": "1000", "size": [0.25]},
        {"size": [3], "height": 4.125, "label": "cat"},
    ]
    lines = [json.dumps(row) for row in rows]
    path = tmp_path / "a.jsonl"
    path.write_text("\r\n\r\n".join(lines), encoding="utf-8-sig")
    assert_clean(load(path))
    for bad, cause in [('{"size": [1], "label": "cat"}', "missing"), ('{"size": [1', "JSON"), ("[" * 9999, "JSON")]:
        path.write_text("\n".join([lines[0], bad, *lines[1:]]))
        message = refusal(path)
        assert "a.jsonl, row 2" in message and cause in message
        assert_clean(load(path, on_bad_sample="skip"))


@pytest.fixture(params=[{}, {"copy_bytes": 0}], ids=["unpacked", "in_place"])
def through_parquet(request, tmp_path):

    def through(columns, read=load, write=None, **settings):
        pq.write_table(pa.table(columns), tmp_path / "a.parquet", **write or {})
        return read(tmp_path / "a.parquet", **request.param, **settings)

    return through


@pytest.mark.parametrize("compression", ["none", "snappy", "gzip", "zstd", "lz4"])
def test_parquet_matches_pyarrow(through_parquet, compression):
    x = np.random.default_rng(0).integers(-100, 100, 3000)
    numbers = {
        "i8": x.astype(np.int8),
        "u32": (x + 4_000_000_000).astype(np.uint32),
        "f16": (x / 4).astype(np.float16),
        "f64": x / 3,
        "flag": x > 0,
    }
    others = {
        "money": pa.array([decimal.Decimal(int(value)) / 100 for value in x], pa.decimal128(9, 2)),
        "when": [datetime.datetime(2024, 1, 1)] * len(x),
        "label": pa.array(np.where(x > 0, "up", "down")).dictionary_encode(),
    }
    report = through_parquet(numbers | others, write={"compression": compression, "row_group_size": 700})
    assert np.array_equal(report["features"], np.stack([*numbers.values(), x / 100], 1).astype(np.float32))
    assert np.array_equal(report["target"], x > 0) and report["origins"][-1].endswith("a.parquet, row 2999")


def test_parquet_lists_are_arrays_and_large_row_groups_are_sliced(through_parquet):
    x = np.arange(3000 * 3 * 200, dtype=np.float64).reshape(3000, 3, 200)
    report = through_parquet({"x": x.tolist(), "ids": x[:, 0, :2].astype(int).tolist(), "target": x[:, 0, 0] / 16})
    assert np.array_equal(report["x"], x) and np.array_equal(report["target"], x[:, 0, 0] / 16)
    assert report["ids"].dtype == np.int64 and np.array_equal(report["ids"], x[:, 0, :2])


def test_an_unsigned_list_never_turns_negative(through_parquet):
    columns = {"x": list(np.array([[1], [2**63], [3]], np.uint64)), "label": ["a", "b", "c"]}
    assert "holds 9223372036854775808, which is too large for int64" in through_parquet(columns, refusal)


@pytest.mark.parametrize("cells", [[1, None, 3], [1, float("nan"), 3], [[1], [None], [3]], [[1], [2, 2], [3]]])
def test_a_parquet_gap_is_never_a_zero(through_parquet, cells):
    columns = {"x": cells, "label": ["a", "b", "c"]}
    assert "a.parquet, row 1: `x`" in through_parquet(columns, refusal)
    assert through_parquet(columns, on_bad_sample="skip")["target"].tolist() == [0, 2]


def test_a_parquet_file_that_is_cut_short(through_parquet, tmp_path):
    through_parquet({"x": [1], "label": [0]})
    path = tmp_path / "a.parquet"
    path.write_bytes(path.read_bytes()[:-20])
    assert "a.parquet: it cannot be read as Parquet" in refusal(path)


def test_dates_with_dots_are_left_out(tmp_path):
    (tmp_path / "a.csv").write_text("x;day;label\n1,5;02.01.2024;a\n2;3.11.24;b\n")
    assert load(tmp_path / "a.csv")["features"].tolist() == [[1.5], [2]]


def test_pythons_nan_in_json_lines_that_are_called_json(tmp_path):
    (tmp_path / "a.json").write_text('{"x": 1, "label": "a"}\n{"x": NaN, "label": "b"}\n')
    assert "row 2: `x`: the value is missing" in refusal(tmp_path / "a.json")


def test_quotes_in_plain_tsv_are_text_and_never_join_rows(tmp_path):
    notes = ['"starts', "plain", 'says "this" too', '"whole"', "last"]
    rows = [f"{index}\t{note}\t{index % 2}\n" for index, note in enumerate(notes)]
    (tmp_path / "a.tsv").write_text("".join(["x\tnote\tlabel\n", *rows]))
    assert load(tmp_path / "a.tsv")["features"].ravel().tolist() == [0, 1, 2, 3, 4]

    with open(tmp_path / "b.tsv", "w", newline="") as file:
        quoted = [(index, f"{note}\n\t", index % 2) for index, note in enumerate(notes)]
        csv.writer(file, delimiter="\t").writerows([("x", "note", "label"), *quoted])
    assert load(tmp_path / "b.tsv")["features"].ravel().tolist() == [0, 1, 2, 3, 4]

    late = ["0\tplain\t0\n"] * 120_000 + ['1\t"opens\t1\n', "2\tplain\t0\n", '3\tcloses"\t1\n']
    (tmp_path / "c.tsv").write_text("".join(["x\tnote\tlabel\n", *late]))
    assert load(tmp_path / "c.tsv")["features"][-3:].tolist() == [[1], [2], [3]]

    (tmp_path / "a.csv").write_text((tmp_path / "a.tsv").read_text().replace("\t", ","))
    assert "a.csv, row 2: a quote is never closed" in refusal(tmp_path / "a.csv")


def test_a_byte_order_mark_within_a_file_is_a_bad_row(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN.replace("\n", "\n\ufeff\n", 1))
    assert "a.csv, row 2: " in refusal(tmp_path / "a.csv")
    assert_clean(load(tmp_path / "a.csv", on_bad_sample="skip"))


def test_numpys_header_names_the_columns(tmp_path):
    np.savetxt(tmp_path / "a.csv", [[0, 0.5], [1, 2.5]], delimiter=",", header="label,x")
    assert load(tmp_path / "a.csv")["features"].tolist() == [[0.5], [2.5]]


def test_hugging_faces_class_labels_are_names_in_their_own_order(tmp_path):
    features = {"label": {"names": ["pos", "rare", "NA"], "_type": "ClassLabel"}, "x": {"_type": "Value"}}
    notes = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table({"x": range(5), "label": [2, 0, -1, 3, 2]}, metadata=notes), tmp_path / "a.parquet")
    assert "row 3: `label`: the label 3 stands for none" in refusal(tmp_path / "a.parquet")
    for copy_bytes in (0, 1 << 30):
        report = load(tmp_path / "a.parquet", on_bad_sample="skip", copy_bytes=copy_bytes)
        assert (class_names(report), report["target"].tolist()) == (["pos", "rare", "NA"], [2, 0, 2])


def test_partitioned_parquet_matches_pyarrow(tmp_path):
    table = pa.table({"x": range(12), "year": [2023, 2024] * 6, "label": ["a/b", "c d", "e"] * 4})
    pq.write_to_dataset(table, tmp_path, partition_cols=["label", "year"])
    pq.write_to_dataset(table, tmp_path / "_temporary", partition_cols=["label", "year"])
    report = load(tmp_path, columns=["x", "year"])
    labels = [class_names(report)[at] for at in report["target"]]
    ours = zip(*report["features"].T, labels, strict=True)
    assert load(tmp_path)["features"].shape == (12, 1)
    assert sorted(ours) == [tuple(row.values()) for row in table.to_pylist()]


def test_parquet_columns_that_are_no_input_are_left_out_and_large_labels_stay_apart(through_parquet):
    columns = {"x": [1, 2], "none": [None, None], "marks": [[{"a": "u", "b": "v"}]] * 2, "label": [2**60, 2**60 + 1]}
    report = through_parquet(columns)
    assert (report["features"].tolist(), class_names(report)) == ([[1], [2]], [str(2**60), str(2**60 + 1)])


@pytest.mark.parametrize(
    ("name", "advice"), [("a.xls", "save the sheet as CSV"), ("a.7z", "unpack it"), ("a.json", "as JSON Lines")]
)
def test_forms_that_are_not_read_come_with_advice(tmp_path, name, advice):
    (tmp_path / name).write_text('[[1, "a"]]')
    assert advice in refusal(tmp_path / name)
