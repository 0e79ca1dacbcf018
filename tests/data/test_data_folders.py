"""Which folders are classes, what labels an image, and which members of a shard make a sample."""

import gzip
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_support import class_names, load, pipeline, refusal, saved, write_tar
from PIL import Image

SMALL = dict(pipeline=pipeline(8, 8))
PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), dtype=np.uint8))
MASK = Image.fromarray(np.uint8(255 * np.tri(32)))
PNG = saved(lambda file: PHOTO.save(file, "PNG"))


def fill(root, *folders, image=PHOTO, name="{}.png"):
    for folder in folders:
        (root / folder).mkdir(parents=True, exist_ok=True)
        for index in range(4):
            image.save(root / folder / name.format(index))
    return root


@pytest.mark.parametrize(
    ("classes", "other"),
    [("", "Unlabeled"), ("", "test1"), ("train/", "val/all"), ("train_images/", "test_images"), ("train/", "extra")],
)
def test_a_folder_that_is_no_class_is_named(tmp_path, classes, other):
    report = load(fill(tmp_path, classes + "ash", classes + "oak", other), **SMALL)
    assert class_names(report) == ["ash", "oak"] and report["description"]["samples"] == 8
    assert [entry["name"].startswith(str(tmp_path / other)) for entry in report["description"]["left_out"]] == [True]


@pytest.mark.parametrize("classes", [["invalid", "valid"], ["mask", "no_mask"], ["bus", "train"]])
def test_classes_may_sound_like_something_else(tmp_path, classes):
    assert class_names(load(fill(tmp_path, *classes), **SMALL)) == classes


def test_parts_are_no_classes(tmp_path):
    assert "test, train are parts" in refusal(fill(tmp_path, "train", "test"), **SMALL)


@pytest.mark.parametrize(
    ("images", "masks"), [("Img", "GT"), ("train/image", "train/label"), ("val", "valannot"), ("scans", "outlines")]
)
def test_masks_beside_images_are_refused(tmp_path, images, masks):
    fill(fill(tmp_path, images), masks, image=MASK)
    assert f"`{masks.split('/')[-1]}` holds the masks of" in refusal(tmp_path, **SMALL)


@pytest.mark.parametrize(("folder", "name"), [("masks", "{}.png"), ("images", "{}_mask.png"), ("images", "{}.png")])
def test_masks_within_classes_are_left_out(tmp_path, folder, name):
    fill(tmp_path, "ash/images", "oak/images", name="{}.jpg")
    report = load(fill(tmp_path, f"ash/{folder}", f"oak/{folder}", image=MASK, name=name), **SMALL)
    assert report["samples"] == 8 and all(origin.endswith(".jpg") for origin in report["origins"])


@pytest.mark.parametrize("is_zipped", [False, True])
def test_a_table_of_labels_comes_before_folders(tmp_path, is_zipped):
    root = fill(tmp_path / "set", "may", "june")
    rows = [f"{month}/{i}.png,{20 + i / 3},{'ab'[i % 2]}\n" for month in ["may", "june"] for i in range(4)]
    (root / "notes.csv").write_text("file,warmth,label\n" + "".join(rows))
    report = load(shutil.make_archive(root, "zip", root) if is_zipped else root, **SMALL)
    assert class_names(report) == ["a", "b"] and report["image"].shape == (8, 8, 8, 3)


@pytest.mark.parametrize("first", [None, PNG], ids=["paths", "mixed"])
def test_parquet_gives_paths_for_missing_bytes(tmp_path, first):
    fill(tmp_path, "pictures")
    cells = [dict(bytes=first, path="pictures/0.png"), dict(bytes=None, path="pictures/1.png")]
    images = pa.array(cells, pa.struct(dict(bytes=pa.binary(), path=pa.string())))
    pq.write_table(pa.table(dict(image=images, weight=[0.5, 2.5], label=[1, 0])), tmp_path / "a.parquet")
    assert np.array_equal(load(tmp_path / "a.parquet", pipeline=pipeline(32, 32))["image"], [PHOTO, PHOTO])


@pytest.mark.parametrize(
    ("key", "more"), [("cat.{}", []), ("a{0}_jpg.rf.f{0}", []), ("{0}.5", []), ("a{}", ["seg.png", "0.jpg"])]
)
def test_keys_of_a_shard(tmp_path, key, more):
    members = []
    for index in range(6):
        own = {"png": PNG, "cls.gz": gzip.compress(b"%d" % (index % 2))} | dict.fromkeys(more, PNG)
        members += [(f"{key.format(index)}.{extension}", contents) for extension, contents in own.items()]
    assert load(write_tar(tmp_path / "a.tar", members), **SMALL)["target"].tolist() == [0, 1] * 3
    members.sort(key=lambda member: member[0][-3:])
    assert "tar --sort=name" in refusal(write_tar(tmp_path / "a.tar", members), **SMALL)
