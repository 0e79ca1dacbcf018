"""NPZ, IDX and WebDataset files, against NumPy and Python's own archives."""

import gzip
import json
import struct
import zipfile

import numpy as np
import pytest
from data_support import class_names, load, pipeline, refusal, saved, write_tar

X = np.random.default_rng(0).integers(0, 100, (700, 3, 4, 5))
Y = np.arange(700) % 3


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
def test_arrays_are_passed_on_unchanged(tmp_path, save, order):
    dtypes = ["f2", "f4", "f8", ">f4", "i1", ">i2", "i4", "i8", "u1", "u8", "bool"]
    arrays = {f"x{index}": X.astype(dtype, order=order) for index, dtype in enumerate(dtypes)}
    save(tmp_path / "a.npz", target=Y, **arrays)
    report = load(tmp_path / "a.npz")
    for name, array in arrays.items():
        assert np.array_equal(report[name], array) and report[name].dtype == array.dtype.newbyteorder("=")
    assert np.array_equal(report["target"], Y)


def test_a_target_of_strings(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, target=np.array(["owl", "émeu", "cat"])[Y])
    report = load(tmp_path / "a.npz")
    assert class_names(report) == ["cat", "owl", "émeu"] and np.array_equal(report["target"], np.array([1, 2, 0])[Y])


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": X, "target": Y[:5]}, "`x` has 700 samples, but `target` has 5"),
        ({"x": np.array([[1], [1, 2]], dtype=object)}, "pickled"),
        ({"x": np.zeros(2, "i4,f4")}, "structured"),
        ({"x": np.array([[1.0], [np.nan]])}, "a.npz, row 1: `x`: a value is missing"),
        ({"x": X[:0], "target": Y[:0]}, "no samples"),
        ({}, "no arrays"),
    ],
)
def test_arrays_that_cannot_be_used(tmp_path, arrays, cause):
    np.savez(tmp_path / "a.npz", **arrays)
    assert cause in refusal(tmp_path / "a.npz")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damaged_npz_files_are_refused(tmp_path, save):
    good = saved(lambda file: save(file, x=X))
    for bad in [good[: len(good) // 2], good[:5000] + bytes([good[5000] ^ 1]) + good[5001:], b""]:
        (tmp_path / "a.npz").write_bytes(bad)
        assert "a.npz" in refusal(tmp_path / "a.npz")


def test_claimed_sizes_are_checked_before_anything_is_unpacked(tmp_path):
    header = {"descr": "<f4", "fortran_order": False, "shape": (1 << 40, 8)}
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", saved(lambda file: np.lib.format.write_array_header_1_0(file, header)))
    assert "but there are 0" in refusal(tmp_path / "a.npz")
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", b"")
        archive.infolist()[0].file_size = 1 << 40
    assert "unpacks to more than the limit" in refusal(tmp_path / "a.npz")


def idx(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


def test_an_idx_folder(tmp_path):
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(X[:, 0])))
    (tmp_path / "train-images-idx3-ubyte").write_bytes(idx(X[:, 0]))
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(Y)))
    (tmp_path / "t10k-images.idx3-ubyte").write_bytes(idx(X[:9, 1]))
    (tmp_path / "t10k-labels.idx1-ubyte").write_bytes(idx(Y[:9]))
    report = load(tmp_path, pipeline=pipeline(4, 5))
    assert report["description"]["splits"] == {"train": 700, "test": 9}
    assert np.array_equal(report["image"], X[:, 0, :, :, None].repeat(3, 3)) and np.array_equal(report["target"], Y)
    assert load(tmp_path / "t10k-images.idx3-ubyte", pipeline=pipeline(4, 5))["target"].tolist() == Y[:9].tolist()

    (tmp_path / "t10k-images.idx3-ubyte").write_bytes(idx(X[:9, 1])[:-1])
    assert "t10k-images.idx3-ubyte: the file is cut short" in refusal(tmp_path)


def members(rows, label=lambda row: ("cls", b"%d\n" % Y[row])):
    for row in rows:
        key = f"some.folder/{'long' * (row % 50)}{row}"
        yield f"{key}.x.npy", saved(lambda file, row=row: np.save(file, X[row]))
        extension, contents = label(row)
        yield f"{key}.{extension}", contents


def test_tar_shards_in_order(tmp_path):
    write_tar(tmp_path / "s-0.tar", members(range(400)))
    write_tar(tmp_path / "s-1.tar.gz", [("._0.cls", b"stray"), *members(range(400, 700))], "w:gz")
    report = load(tmp_path)
    assert np.array_equal(report["x.npy"], X) and np.array_equal(report["target"], Y)
    assert report["origins"][400] == f"{tmp_path}/s-1.tar.gz, sample some.folder/400"


def test_a_label_in_a_json_member(tmp_path):
    path = write_tar(tmp_path / "a.tar", members(range(9), lambda row: ("json", json.dumps({"label": row}).encode())))
    assert load(path)["target"].tolist() == list(range(9))


def test_a_sample_that_lacks_a_member_and_a_shard_that_is_cut_short(tmp_path):
    path = write_tar(tmp_path / "a.tar", list(members(range(3)))[:-1])
    assert "a.tar, sample some.folder/longlong2: `cls`: the value is missing" in refusal(path)
    assert load(path, on_bad_sample="skip")["samples"] == 2
    whole = path.read_bytes()
    for len_ in [700, 1536, 1600]:
        path.write_bytes(whole[:len_])
        assert "cut short" in refusal(path)
