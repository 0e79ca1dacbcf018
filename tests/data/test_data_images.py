"""Image files and the image pipeline, against Pillow and torchvision."""

import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from data_support import class_names, load, pipeline, refusal, saved, write_tar
from PIL import Image, ImageOps
from torchvision import transforms


def photo(height=48, width=64):
    coarse = np.random.default_rng(0).integers(0, 256, (4, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.BICUBIC)


def encoded(image, format, **options):
    return saved(lambda file: image.save(file, format, **options))


def distance(ours, theirs):
    return np.abs(ours - np.asarray(theirs, np.float32))


@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [
        *[("JPEG", mode, {}) for mode in ["RGB", "L", "CMYK"]],
        ("JPEG", "RGB", {"progressive": True}),
        ("JPEG", "RGB", {"subsampling": 0}),
        ("JPEG", "RGB", {"keep_rgb": True}),
        *[("PNG", mode, {}) for mode in ["RGB", "RGBA", "L", "LA", "P", "1"]],
        *[("TIFF", mode, {}) for mode in ["RGB", "L", "CMYK"]],
        ("TIFF", "RGB", {"compression": "tiff_lzw"}),
        ("WEBP", "RGB", {"lossless": True}),
        ("WEBP", "RGB", {}),
        *[("BMP", mode, {}) for mode in ["RGB", "P"]],
        ("GIF", "P", {}),
        ("PPM", "RGB", {}),
    ],
)
def test_decoding_matches_pillow_whatever_the_extension(tmp_path, format, mode, options):
    path = tmp_path / "a.JPG"
    photo(45, 61).convert(mode).save(path, format, **options)
    error = distance(load(path, pipeline=pipeline(45, 61))["image"][0], Image.open(path).convert("RGB"))
    assert error.mean() < 1 if format in ["JPEG", "WEBP"] else error.max() <= 1


def test_sixteen_bits_are_scaled_and_transparency_is_white(tmp_path):
    gray = np.asarray(photo().convert("L"))
    Image.fromarray(gray.astype(np.uint16) * 257).save(tmp_path / "a.png")
    Image.new("RGBA", (64, 48), (0, 100, 0, 0)).save(tmp_path / "b.png")
    images = load(tmp_path, pipeline=pipeline(48, 64, channels="gray"))["image"]
    assert np.array_equal(images[0, ..., 0], gray) and (images[1] == 255).all()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_exif_rotation(tmp_path, format):
    exif = Image.Exif()
    for exif[0x0112] in range(1, 9):
        photo(32, 32).save(tmp_path / f"{exif[0x0112]}.jpg", format, exif=exif)
    report = load(tmp_path, pipeline=pipeline(32, 32))
    for ours, path in zip(report["image"], report["origins"], strict=True):
        assert distance(ours, ImageOps.exif_transpose(Image.open(path))).mean() < 1


@pytest.mark.parametrize("size", [(48, 64), (75, 50), (20, 23)])
@pytest.mark.parametrize("filter", ["bilinear", "bicubic"])
def test_resize_crop_and_normalise_match_torchvision(tmp_path, size, filter):
    photo(*size).save(tmp_path / "a.png")
    mean, std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    resize = transforms.Resize(32, transforms.InterpolationMode(filter))
    steps = [resize, transforms.CenterCrop(28), transforms.ToTensor(), transforms.Normalize(mean, std)]
    settings = pipeline(28, 28, resize="crop", crop_fraction=0.875, filter=filter, layout="nchw", mean=mean, std=std)
    ours = load(tmp_path / "a.png", pipeline=settings)["image"][0]
    assert distance(ours, transforms.Compose(steps)(photo(*size)).numpy()).max() < 2.1 / 255 / min(std)


def test_letterbox_bgr_and_gray(tmp_path):
    photo().save(tmp_path / "a.png")
    ours = load(tmp_path / "a.png", pipeline=pipeline(32, 32, resize="letterbox", channels="bgr"))["image"][0]
    assert distance(ours[..., ::-1], ImageOps.pad(photo(), (32, 32), Image.BILINEAR, (114,) * 3)).max() <= 1
    ours = load(tmp_path / "a.png", pipeline=pipeline(48, 64, channels="gray", layout="nchw"))["image"][0, 0]
    assert np.array_equal(ours, photo().convert("L"))


@pytest.fixture
def copies(tmp_path):
    for index in range(40):
        photo().save(tmp_path / f"{index}.jpg")
    return tmp_path


@pytest.mark.parametrize("crop", [{}, {"min_crop_area": 0.08}])
def test_augmentation_depends_on_neither_cache_nor_threads_nor_batch_size(copies, crop):
    augment = dict(flip=True, shift=2, brightness=0.4, contrast=0.4, saturation=0.4, hue=0.1, **crop)
    settings = pipeline(24, 24, resize="crop", augment=augment)
    first = load(copies, pipeline=settings, shuffle=True, threads=0)["image"]
    second = load(copies, pipeline=settings, shuffle=True, threads=3, cache_size=0, batch_size=7)["image"]
    assert np.array_equal(first, second) and len(np.unique(first, axis=0)) == 40


def test_flips_shifts_and_brightness_do_what_they_say(copies):
    plain = load(copies, pipeline=pipeline(48, 64))["image"][0]

    def augmented(**augment):
        return load(copies, pipeline=pipeline(48, 64, augment=augment))["image"]

    def tally(images, choices):
        return np.bincount([[np.array_equal(image, choice) for choice in choices].index(True) for image in images])

    assert tally(augmented(flip=True), [plain, plain[:, ::-1]]).min() >= 10
    padded = np.pad(plain, [(1, 1), (1, 1), (0, 0)])
    shifts = [padded[top : top + 48, left : left + 64] for top in range(3) for left in range(3)]
    assert np.count_nonzero(tally(augmented(shift=1), shifts)) >= 7
    dim = (plain > 60) & (plain < 160)
    factors = np.array([image[dim] / plain[dim] for image in augmented(brightness=0.5)])
    assert factors.std(1).max() < 0.01 and 0.49 < factors.min() < 0.7 and 1.3 < factors.max() < 1.51


@pytest.mark.parametrize("crop", [{"min_crop_area": 0.02}, {"zoom": 0.9}])
@pytest.mark.parametrize("channels", ["rgb", "bgr"])
def test_random_crops_are_the_same_in_either_layout(tmp_path, crop, channels):
    rng = np.random.default_rng(0)
    for index in range(120):
        noise = rng.choice(np.uint8([0, 40, 200, 255]), (*rng.integers(3, 70, 2), 3))
        Image.fromarray(noise).save(tmp_path / f"{index}.{['png', 'jpg'][index % 2]}")
    mean, std = np.float32([0.1, 0.5, 0.3]), np.float32([0.2, 0.3, 0.4])
    common = dict(resize="crop", channels=channels, augment=dict(flip=True, **crop))
    levels = load(tmp_path, pipeline=pipeline(21, 28, **common))["image"]
    settings = pipeline(21, 28, layout="nchw", mean=mean.tolist(), std=std.tolist(), **common)
    planes = load(tmp_path, pipeline=settings)["image"]
    errors = (planes.transpose(0, 2, 3, 1) * std + mean) * 255 - levels
    assert 0.5 < np.abs(errors).max() < 1.01 and np.abs(errors - errors.round()).max() < 0.01
    assert abs(errors.mean()) < 0.05
    assert np.array_equal(load(tmp_path, pipeline=settings, cache_size=0)["image"], planes)
    before = load(tmp_path, pipeline=settings, edition=2)["image"]
    assert np.abs((before.transpose(0, 2, 3, 1) * std + mean) * 255 - levels).max() < 0.01


def test_random_crops_are_distributed_as_in_torchvision(tmp_path):
    rows, columns = np.mgrid[:150, :200].astype(np.uint8)
    ramp = Image.fromarray(np.stack([rows, columns, rows], 2))
    file = encoded(ramp, "BMP")
    path = write_tar(tmp_path / "a.tar", [(f"{index}.bmp", file) for index in range(600)])
    ours = load(path, pipeline=pipeline(8, 8, augment={"min_crop_area": 0.08}))["image"]
    torch.manual_seed(0)
    theirs = np.array([transforms.RandomResizedCrop(8)(ramp) for _ in range(3000)], np.float32)
    assert distance(ours.mean(0), theirs.mean(0)).max() < 4 and distance(ours.std(0), theirs.std(0)).max() < 4


def test_a_folder_with_strays_and_bad_files(tmp_path):
    good = encoded(photo(), "JPEG")
    files = {"cat/1.jpg": good, "cat/3.JPEG": good, "dog/deep/1.jpg": good, "README.md": b"", ".DS_Store": b""}
    files |= {"cat/.DS_Store": b"x", "cat/Thumbs.db": b"x", "cat/._1.jpg": b"x", "__MACOSX/cat/1.jpg": b"x"}
    for name, contents in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(contents)
    (tmp_path / "dog/loop").symlink_to(tmp_path)

    size_at = good.index(b"\xff\xc0") + 5
    huge = good[:size_at] + struct.pack(">2H", 60000, 60000) + good[size_at + 4 :]
    png = encoded(photo(), "PNG")
    for bad, cause in [
        (b"", "empty"),
        (b"<html>", "not a JPEG"),
        (good[:-200], "cut short"),
        (huge, "over the limit"),
        (png[:-99], "cannot be decoded"),
    ]:
        (tmp_path / "cat/2.jpg").write_bytes(bad)
        for cache_size in [0, 1 << 20]:
            settings = dict(pipeline=pipeline(8, 8, augment={"min_crop_area": 0.08}), cache_size=cache_size)
            message = refusal(tmp_path, **settings)
            assert "cat/2.jpg: " in message and cause in message
        report = load(tmp_path, on_bad_sample="skip", **settings)
        assert (class_names(report), report["target"].tolist(), report["skipped"]) == (["cat", "dog"], [0, 0, 1], 1)


def test_an_empty_folder(tmp_path):
    (tmp_path / "cat").mkdir()
    assert "the folder is empty" in refusal(tmp_path)


@pytest.mark.parametrize("form", ["tar", "parquet", "hugging_face"])
def test_images_in_shards(tmp_path, form):
    files = [encoded(photo(), "PNG"), encoded(photo().rotate(180), "BMP")]
    if form == "tar":
        write_tar(tmp_path / "a.tar", [("a.png", files[0]), ("a.cls", b"1"), ("b.cls", b"0"), ("b.JPG", files[1])])
    else:
        cells = files if form == "parquet" else [{"bytes": file, "path": "a.png"} for file in files]
        pq.write_table(pa.table({"img": cells, "label": [1, 0]}), tmp_path / "train-00000-of-00001.parquet")
    report = load(tmp_path, pipeline=pipeline(48, 64))
    assert np.array_equal(report["image"], [photo(), photo().rotate(180)]) and report["target"].tolist() == [1, 0]


def test_a_samples_second_image_does_not_replace_its_first(tmp_path):
    first, mask = encoded(photo(), "BMP"), encoded(photo().rotate(180), "PNG")
    members = [("__meta__/notes.txt", b"x"), ("a.bmp", first), ("a.png", mask), ("a.cls", b"0")]
    assert np.array_equal(load(write_tar(tmp_path / "a.tar", members), pipeline=pipeline(48, 64))["image"], [photo()])
    assert "a.cls: its sample has two members" in refusal(write_tar(tmp_path / "a.tar", [*members, members[-1]]))


def test_exif_in_a_webp_with_the_mark_of_a_jpeg(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 3
    marked = exif.tobytes()
    file = encoded(photo(), "WEBP", lossless=True, exif=b"Exif\0\0" + marked)
    assert marked in file
    (tmp_path / "a.webp").write_bytes(file)
    assert np.array_equal(load(tmp_path / "a.webp", pipeline=pipeline(48, 64))["image"], [photo().rotate(180)])


@pytest.mark.parametrize(
    ("table", "folder", "names", "data"),
    [
        ("labels.csv", "images", ["a.png", "b.png"], "labels.csv"),
        ("labels.csv", "images", ["a.png", "b.png"], "."),
        ("train.csv", "train", ["a.png", "B.PNG"], "."),
        ("metadata.csv", "all/part", ["all\\part\\a.png", "./all/part/b.png"], "metadata.csv"),
        ("labels.csv", "far", ["a", "b"], "labels.csv"),
    ],
)
def test_a_table_lists_images_by_name(tmp_path, table, folder, names, data):
    (tmp_path / folder).mkdir(parents=True)
    for stem, angle in zip("abcd", [0, 180, 0, 0], strict=True):
        photo().rotate(angle).save(tmp_path / folder / f"{stem}.png")
    (tmp_path / table).write_text(f"id,breed\n{names[1]},pug\nlost.png,pug\n{names[0]},collie\n")
    (tmp_path / "sample_submission.csv").write_text("id,breed\nc.png,pug\n")
    options = dict(pipeline=pipeline(48, 64)) | (dict(images=str(tmp_path / "far")) if folder == "far" else {})
    assert "row 3: `id`: the image lost.png was not found" in refusal(tmp_path / data, **options)
    report = load(tmp_path / data, on_bad_sample="skip", **options)
    assert np.array_equal(report["image"], [photo().rotate(180), photo()]) and report["target"].tolist() == [1, 0]


def test_which_column_names_the_images(tmp_path):
    for index in range(2):
        photo().save(tmp_path / f"{index}.png")
    options = dict(pipeline=pipeline(8, 8))
    (tmp_path / "bare.csv").write_text("0.png,red\n1.png,blue\n")
    assert load(tmp_path / "bare.csv", **options)["target"].tolist() == [1, 0]
    (tmp_path / "many.csv").write_text("file,cat,dog\n0.png,1,1\n1.png,0,1\n")
    assert load(tmp_path / "many.csv", target="cat,dog", **options)["image"].shape == (2, 8, 8, 3)
    (tmp_path / "ids.csv").write_text("patient,scan,label\n0,0,a\n0,1,b\n")
    assert "choose one with --columns" in refusal(tmp_path / "ids.csv", images=str(tmp_path), **options)
    assert len(load(tmp_path / "ids.csv", images=str(tmp_path), columns=["scan"], **options)["image"]) == 2


@pytest.mark.parametrize("folders", [("car", "train"), ("cat/images", "dog/images")])
def test_a_table_beside_class_folders_is_a_note(tmp_path, folders):
    for folder in folders:
        (tmp_path / folder).mkdir(parents=True)
        for index in range(3):
            photo().save(tmp_path / folder / f"{index}.png")
    (tmp_path / "sources.csv").write_text("file,author\n0.png,unknown\n")
    assert class_names(load(tmp_path, pipeline=pipeline(8, 8))) == [folder.split("/")[0] for folder in folders]


def test_file_names_beside_columns_of_numbers_are_left_out(tmp_path):
    (tmp_path / "a.csv").write_text("file,x,z,label\na.png,1,2,u\nb.png,3,4,v\n")
    assert load(tmp_path / "a.csv")["features"].tolist() == [[1, 2], [3, 4]]
