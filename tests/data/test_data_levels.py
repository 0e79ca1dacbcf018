"""Deep images, TIFF files and rotation against Pillow, and the codings of masks."""

import json
import shutil
import struct
import zlib

import numpy as np
import pytest
from conftest import logged, manual, refused
from data_support import load, pipeline, saved
from onnx_support import checked_session, evaluate, messages, node, noise, recorded, train, write_model
from PIL import Image, ImageOps

PHOTO = Image.fromarray(np.uint8(np.random.default_rng(0).integers(0, 256, (4, 5, 3)))).resize((48, 32))
LEVELS = np.random.default_rng(1).integers(0, 4096, (32, 48))


def seen(path, height=32, width=48, **changes):
    return load(path, pipeline=pipeline(height, width, **changes))["image"][0]


@pytest.mark.parametrize(("name", "dtype"), [("a.png", "u2"), ("a.tif", "u2"), ("a.tif", "i4"), ("a.tif", "f4")])
def test_no_level_is_lost(tmp_path, name, dtype):
    Image.fromarray((LEVELS / 65535 if dtype == "f4" else LEVELS).astype(dtype)).save(tmp_path / name)
    np.testing.assert_allclose(seen(tmp_path / name)[..., 1] * 257, LEVELS, atol=0.01)
    smaller = Image.fromarray(np.float32(LEVELS)).resize((20, 12), Image.BILINEAR)
    np.testing.assert_allclose(seen(tmp_path / name, 12, 20)[..., 0] * 257, smaller, atol=0.1)


def test_deep_images_are_augmented_as_others_are(tmp_path):
    gray = np.asarray(PHOTO.convert("L")) // 2 + 40
    changes = dict(resize="letterbox", layout="nchw", augment=dict(flip=True, shift=2, brightness=0.2, contrast=0.1))
    results = []
    for levels in [gray, np.uint16(gray) * 257]:
        for index in range(6):
            Image.fromarray(levels).save(tmp_path / f"{index}.png")
        results.append(load(tmp_path, pipeline=pipeline(24, 24, **changes))["image"])
    np.testing.assert_allclose(*results, atol=2.5)


@pytest.mark.parametrize(
    ("mode", "compression"), [("YCbCr", "jpeg"), ("RGB", "jpeg"), ("LA", "tiff_lzw"), ("RGBA", None), ("P", None)]
)
def test_tiff_files_match_pillow(tmp_path, mode, compression):
    PHOTO.convert(mode).save(tmp_path / "a.tif", compression=compression)
    assert np.abs(seen(tmp_path / "a.tif") - Image.open(tmp_path / "a.tif").convert("RGB")).mean() < 1


@pytest.mark.parametrize("place", ["long", "xmp", "after the pixels"])
def test_rotation_wherever_pillow_finds_it(tmp_path, place):
    for turn in range(1, 9):
        exif, path = b"MM\0*" + struct.pack(">IHHHIII", 8, 1, 0x112, 4, 1, turn, 0), tmp_path / f"{turn}.png"
        if place == "after the pixels":
            file = saved(lambda file: Image.fromarray(np.uint16(LEVELS[:, :32] % 256 * 257)).save(file, "PNG"))
            chunk = struct.pack(">I", len(exif)) + b"eXIf" + exif + struct.pack(">I", zlib.crc32(b"eXIf" + exif))
            path.write_bytes(file[:-12] + chunk + file[-12:])
        else:
            notes = dict(exif=b"Exif\0\0" + exif) if place == "long" else dict(xmp=b'<a tiff:Orientation="%d"/>' % turn)
            PHOTO.convert("L").resize((32, 32)).save(path, "JPEG", **notes)
    report = load(tmp_path, pipeline=pipeline(32, 32, channels="gray"))
    for ours, path in zip(report["image"], report["origins"], strict=True):
        assert np.abs(ours[..., 0] - np.int32(ImageOps.exif_transpose(Image.open(path))) % 256).mean() < 1


@pytest.mark.parametrize(
    ("outputs", "values", "dtype"),
    [(4, [0, 1, 2, 3, 255], "u1"), (3, [0, 1, 2, -1], "i2"), (3, [0, 1, 2], "f8"), (2, [0, 255], "u1")]
    + [(1, [0, 255], "f4"), (1, [0, 1, 255], "u1")],
)
def test_masks_are_classes_in_any_coding(tmp_path, outputs, values, dtype):
    x, weights = noise(0, 20, 2, 5, 6), dict(w=noise(1, outputs, 2, 1, 1))
    shapes = {"x": ["n", 2, 5, 6]}, {"y": ["n", outputs, 5, 6]}
    model = write_model(tmp_path / "model.onnx", [node("Conv", "x w", "y")], *shapes, weights)
    classes = np.random.default_rng(0).integers(0, len(values), (20, 5, 6))
    np.savez(tmp_path / "data.npz", x=x, target=np.array(values, dtype)[classes])
    train(model, tmp_path / "data.npz", steps=3)
    scores = checked_session(tmp_path / "run/best.onnx").run(None, {"x": x})[0]
    hits = (scores.argmax(1) if outputs > 1 else scores[:, 0] > 0) == classes
    accuracy = evaluate(tmp_path / "run/best.onnx", tmp_path / "data.npz")["accuracy"]
    assert scores.shape[1] == outputs and accuracy == pytest.approx(hits[classes < max(outputs, 2)].mean())


def test_the_range_that_deep_images_use_is_measured(tmp_path):
    nodes = [node("Flatten", "x", "f"), node("MatMul", "f w", "y")]
    shapes = {"x": ["n", 1, 6, 6]}, {"y": ["n", 2]}
    model = write_model(tmp_path / "model.onnx", nodes, *shapes, dict(w=noise(1, 36, 2, scale=0.1)))
    images = np.random.default_rng(0).integers(0, 256, (12, 6, 6))
    images[:, 0, :2] = 0, 255
    codings = {"bytes": ("u1", 1, 0), "16": ("u2", 257, 0), "12": ("u2", 16, 0), "band": ("u2", 4, 8000)}
    losses = {}
    for name, (dtype, gain, black) in (codings | {"floats": ("f4", 12, -1000)}).items():
        for number, image in enumerate(images):
            (folder := tmp_path / name / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
            Image.fromarray((black + gain * image).astype(dtype)).save(folder / f"{number}.tif")
        run, options = tmp_path / f"{name}-run", dict(augment="none", val="none", threads=1)
        log = messages("train", model, tmp_path / name, steps=4, out=run, **options)
        assert ("for the images' levels" in log) == (name not in ("bytes", "16")) and "scale them" not in log
        losses[name] = logged(run, "train")[-1]["loss"], evaluate(run / "last.onnx", tmp_path / name)["loss"]
        assert losses[name] == pytest.approx(losses["bytes"], rel=1e-3)

    first = tmp_path / "12-run/last.onnx"
    assert recorded(first)["image"]["std"] == pytest.approx([255 * 16 / 65535])
    messages("train", first, tmp_path / "12", steps=1, out=tmp_path / "further", **options)
    messages("train", model, tmp_path / "12", steps=5, out=first.parent, resume=True)
    assert recorded(tmp_path / "further/last.onnx")["image"] == recorded(first)["image"]
    assert "--mean and --std scale them" in messages("eval", tmp_path / "bytes-run/last.onnx", tmp_path / "12")

    assert "it has 8 bits" in refused("eval", first, tmp_path / "bytes")
    assert evaluate(first, tmp_path / "bytes", normalize="unit")["loss"] == pytest.approx(losses["12"][1], rel=1e-3)
    for before, name in ("floats", "12"), ("floats", "bytes"), ("12", "band"), ("band", "16"):
        run = tmp_path / f"{before}-{name}"
        messages("train", tmp_path / f"{before}-run/last.onnx", tmp_path / name, steps=1, lr=1e-9, out=run, **options)
        assert evaluate(run / "last.onnx", tmp_path / name)["loss"] == pytest.approx(losses["bytes"][1], rel=2e-3)

    parts, run = tmp_path / "parts", tmp_path / "tested"
    shutil.copytree(tmp_path / "12", parts / "train")
    for number in 0, 1:
        (parts / "test" / "ab"[number]).mkdir(parents=True)
        (parts / "train" / "ab"[number] / f"{number}.tif").rename(parts / "test" / "ab"[number] / "0.tif")
    messages("train", model, parts, steps=4, normalize="symmetric", resize="letterbox", out=run)
    assert json.loads((run / "test-scores.json").read_text()) == pytest.approx(evaluate(run / "best.onnx", parts))

    Image.fromarray(np.uint16(16 * images[0, :4])).save(wide := tmp_path / "wide.png")
    session, notes = manual.load(run / "best.onnx")
    assert np.abs(manual.image_inputs(session, notes, wide)[0]["x"]).max() < 1.1


def test_padding_does_not_drown_a_narrow_range(tmp_path):
    Image.fromarray(np.uint16(LEVELS)).save(tmp_path / "a.png")
    assert seen(tmp_path / "a.png", 48, 48, resize="letterbox").max() * 257 == pytest.approx(LEVELS.max())
