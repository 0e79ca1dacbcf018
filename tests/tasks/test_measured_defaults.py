"""What a run measures on its data: the normalisation, the resizing, the flips, and a length that fits the time."""

import json
import tomllib

import numpy as np
import pytest
import torch
from conftest import logged, onnxfit, refused
from detection_support import COLOURS, classifier, write_shapes
from detection_support import export as export_detector
from onnx_support import evaluate, export, noise, recorded, write_arrays, write_colours
from onnxfit import Loader
from PIL import Image, ImageDraw
from torch import nn

IMAGENET = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
SCALES = {"imagenet": IMAGENET, "unit": (0, 1), "symmetric": (0.5, 0.5), "none": (0, 1 / 255)}


def settings(run):
    return tomllib.loads((run / "config.toml").read_text())


def written(root, images, labels):
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        (root / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(np.clip(image, 0, 255))).convert("RGB").save(root / f"{label}/{number}.png")
    return root


def cnn(side, classes=2, activation=nn.ReLU):
    torch.manual_seed(0)
    layers = [nn.AvgPool2d(side // 16), nn.Conv2d(3, 12, 3), activation(), nn.Conv2d(12, 12, 3), activation()]
    return nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(12, classes))


def saved(module, side, folder):
    return export(module, {"x": torch.zeros(1, 3, side, side)}, folder / "model.onnx")


@pytest.mark.parametrize("scale", SCALES)
def test_a_head_that_knows_the_classes_tells_its_normalisation(tmp_path, scale):
    labels = np.arange(200) % 4
    images = (
        (40 + 55 * labels)[:, None, None, None] + noise(0, 200, 1, 1, 3, scale=6) + noise(1, 200, 16, 16, 3, scale=9)
    )
    (mean, std), module = SCALES[scale], cnn(16, 4)
    x = torch.from_numpy(np.float32((images / 255 - mean) / std)).permute(0, 3, 1, 2)
    optimizer = torch.optim.LBFGS(module.parameters(), max_iter=150, line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        value = nn.functional.cross_entropy(module(x), torch.from_numpy(labels), label_smoothing=0.05)
        value.backward()
        return value

    optimizer.step(loss)
    model, data = saved(module, 16, tmp_path), written(tmp_path / "data", images, labels)
    onnxfit("train", model, data, out=tmp_path / "run", steps=1, lr=0)
    found = recorded(tmp_path / "run/last.onnx")["image"]
    assert np.allclose(found["mean"], mean) and np.allclose(found["std"], std)
    onnxfit("train", model, data, out=tmp_path / "run", steps=2, resume=True)
    assert recorded(tmp_path / "run/last.onnx")["image"] == found


def test_a_probe_tells_a_backbones_normalisation_and_an_option_wins(tmp_path):
    """All but one of its units fire only above levels of 20 to 235."""
    module = nn.Sequential(nn.Conv2d(3, 16, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 9))
    with torch.no_grad():
        module[0].weight.copy_(torch.linspace(0.2, 0.5, 16)[:, None, None, None].expand(16, 3, 1, 1))
        module[0].bias.copy_(-torch.linspace(20, 235, 16))
        module[0].bias[0] = 9
        module[4].weight.mul_(torch.logspace(-1, 1, 9)[:, None])
    labels = np.arange(120) % 2
    images = 128 + noise(0, 120, 16, 16, 1) * (8 + 30 * labels)[:, None, None, None] + noise(1, 120, 1, 1, 3, scale=4)
    model, data = saved(module, 16, tmp_path), written(tmp_path / "data", images, labels)
    onnxfit("train", model, data, out=tmp_path / "run", steps=1)
    assert np.allclose(recorded(tmp_path / "run/last.onnx")["image"]["std"], 1 / 255)
    onnxfit("train", model, data, out=tmp_path / "given", steps=1, normalize="unit")
    assert recorded(tmp_path / "given/last.onnx")["image"]["std"] == [1]


def marked(random, points, size=(64, 64), span=None):
    """A shape anywhere on a noisy ground, and its box."""
    image = Image.fromarray(np.uint8(random.integers(30, 70, (size[1], size[0], 3))))
    span = span or random.uniform(16, 30)
    corner = random.uniform(0, 1, 2) * (np.array(size) - span)
    ImageDraw.Draw(image).polygon((np.array(points) * span + corner).flatten().tolist(), "white")
    return np.array(image), [*corner, span, span]


RIGHT = np.array([[0, 0], [1, 0.5], [0, 1]])
LEFT, DOWN, SQUARE = 1 - RIGHT, RIGHT[:, ::-1], np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
UP, DIAMOND = 1 - DOWN, np.array([[0.5, 0], [1, 0.5], [0.5, 1], [0, 0.5]])


@pytest.mark.parametrize(
    ("classes", "flips"),
    [
        ([[LEFT], [RIGHT]], set()),
        ([[SQUARE], [DIAMOND], [UP], [LEFT], [RIGHT]], set()),
        ([[UP], [DOWN]], {"mirror"}),
        ([[UP], [SQUARE]], {"mirror"}),
        ([[LEFT, RIGHT, UP, DOWN], [SQUARE]], {"mirror", "upside-down"}),
    ],
)
def test_images_are_flipped_only_where_that_keeps_the_class(tmp_path, classes, flips):
    random, labels = np.random.default_rng(0), np.arange(120) % len(classes)
    shapes = [classes[label][number // len(classes) % len(classes[label])] for number, label in enumerate(labels)]
    images = [marked(random, shape)[0] for shape in shapes]
    data = written(tmp_path / "data", images, labels)
    onnxfit("train", saved(cnn(64, len(classes)), 64, tmp_path), data, out=tmp_path / "run", steps=1)
    assert set(settings(tmp_path / "run")["augment"].split(",")) == {"crop", *flips}


def test_left_is_learnt_from_right(tmp_path):
    random, labels = np.random.default_rng(0), np.arange(200) % 2
    data = written(tmp_path / "data", [marked(random, [LEFT, RIGHT][label], span=30)[0] for label in labels], labels)
    onnxfit("train", saved(cnn(64), 64, tmp_path), data, out=tmp_path / "run", steps=300)
    assert evaluate(tmp_path / "run/best.onnx", data)["accuracy"] > 0.95


def test_a_place_that_is_to_be_learnt_is_neither_mirrored_nor_cropped(tmp_path):
    random, rows = np.random.default_rng(0), ["image,target"]
    for number in range(60):
        image, box = marked(random, SQUARE)
        Image.fromarray(image).save(tmp_path / f"{number}.png")
        rows.append(f"{number}.png,{box[0]:.2f}")
    (tmp_path / "places.csv").write_text("\n".join(rows))
    onnxfit("train", saved(cnn(64, 1), 64, tmp_path), tmp_path / "places.csv", out=tmp_path / "run", steps=1)
    assert settings(tmp_path / "run")["augment"] == "none"


@pytest.mark.parametrize(("shapes", "is_mirrored"), [([LEFT, RIGHT], False), ([SQUARE, UP], True)])
def test_boxes_are_mirrored_only_where_that_keeps_their_class(tmp_path, shapes, is_mirrored):
    random, images, boxes = np.random.default_rng(0), [], []
    for number in range(50):
        image, box = marked(random, shapes[number % 2], (96, 64))
        Image.fromarray(image).save(tmp_path / f"{number}.png")
        images.append(dict(id=number, file_name=f"{number}.png", width=96, height=64))
        boxes.append(dict(id=number + 1, image_id=number, category_id=number % 2, bbox=box))
    categories = [dict(id=0, name="one"), dict(id=1, name="other")]
    (tmp_path / "set.json").write_text(json.dumps(dict(images=images, annotations=boxes, categories=categories)))
    model = export_detector(classifier(), tmp_path / "model.onnx")
    onnxfit("train", model, tmp_path / "set.json", out=tmp_path / "run", steps=1, augment="standard")
    assert ("mirror" in settings(tmp_path / "run")["augment"]) == is_mirrored


@pytest.mark.parametrize(("size", "side"), [((54, 96), 16), ((200, 40), 64), ((60, 80), 64)])
def test_a_flaw_at_either_end_of_an_oblong_image_is_seen(tmp_path, size, side):
    random, labels = np.random.default_rng(0), np.arange(160) % 2
    images = random.normal(120, 8, (160, *size, 3))
    for image, label in zip(images, labels, strict=True):
        lengthwise = image if size[0] > size[1] else image.swapaxes(0, 1)
        lengthwise[:: random.choice([1, -1])][: max(size) // 9] += label * np.array([120, -90, -90])
    data = written(tmp_path / "data", images, labels)
    onnxfit("train", saved(cnn(side), side, tmp_path), data, out=tmp_path / "run", steps=150)
    assert evaluate(tmp_path / "run/best.onnx", data)["accuracy"] > 0.95


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_boxes_and_masks_follow_a_mosaic_and_both_flips(tmp_path, layout):
    data = write_shapes(tmp_path, "train", 24)
    options = dict(
        image_size=(64, 96), normalize="none", masks=True, layout=layout, labels=["wedge", "block", "diamond"]
    )
    options["augment"] = "mosaic,scale,mirror,upside-down"
    (batch,), colours = Loader(data, 24, **options), np.array(list(COLOURS.values()))
    images = batch["image"] if layout == "nhwc" else batch["image"].transpose(0, 2, 3, 1)
    assert batch["target/counts"].max() > 2
    for image, classes, boxes, masks in zip(
        images, batch["target"], batch["target/boxes"], batch["target/masks"], strict=True
    ):
        for label, box, mask in zip(classes[classes >= 0], boxes, masks, strict=False):
            assert np.abs(np.median(image[mask > 200], axis=0) - colours[label]).max() < 20
            rows, columns = np.nonzero(mask)
            assert np.abs([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] - box).max() < 2
    halves = [next(iter(Loader(data, 24, worker=(worker, 2), cache_size=0, **options))) for worker in range(2)]
    assert np.array_equal(np.concatenate([half["image"] for half in halves]), batch["image"])


def test_augment_takes_a_list(tmp_path):
    model, data = saved(cnn(16, 3), 16, tmp_path), write_colours(tmp_path / "data")
    (tmp_path / "config.toml").write_text('augment = ["rotate", "Color", "crop"]')
    onnxfit("train", model, data, out=tmp_path / "file", steps=3, config=tmp_path / "config.toml")
    for name in ["crop,colour,rotate", "crop,colour"]:
        onnxfit("train", model, data, out=tmp_path / name, steps=3, augment=name)
    first, same, other = (
        (tmp_path / name / "last.onnx").read_bytes() for name in ["file", "crop,colour,rotate", "crop,colour"]
    )
    assert first == same != other
    assert "upside-down" in refused("train", model, data, augment="crop,blur")
    assert "mosaic" in refused("train", model, data, augment="mosaic", out=tmp_path / "no")
    backbone, boxes = export_detector(classifier(), tmp_path / "backbone.onnx"), write_shapes(tmp_path, "train", 8)
    assert "cannot follow" in refused("train", backbone, boxes, augment="rotate", out=tmp_path / "no")


@pytest.mark.parametrize("workers", [1, 2])
def test_a_time_limit_alone_sets_a_length_that_a_resume_keeps(tmp_path, workers):
    model, x = saved(cnn(16), 16, tmp_path), noise(0, 200, 3, 16, 16)
    data, run = write_arrays(tmp_path / "data.npz", x=x, target=np.arange(200) % 2), tmp_path / "run"
    onnxfit("train", model, data, out=run, time_limit=1, workers=workers)
    fitted = settings(run)
    assert "epochs" not in fitted
    # A machine that slowed down has left the last steps to do.
    onnxfit("train", model, data, out=run, resume=True, workers=workers)
    assert logged(run, "eval")[-1]["step"] == fitted["steps"] == settings(run)["steps"]
    onnxfit("train", model, data, out=tmp_path / "whole", steps=fitted["steps"], workers=workers)
    assert (tmp_path / "whole/last.onnx").read_bytes() == (run / "last.onnx").read_bytes()

    onnxfit("train", model, data, out=tmp_path / "given", time_limit=0.05, epochs=100000, workers=workers)
    assert settings(tmp_path / "given")["epochs"] == 100000 and "steps" not in settings(tmp_path / "given")


def test_large_numbers_are_learnt_from_images_by_a_fresh_model(tmp_path):
    levels, rows = np.random.default_rng(0).uniform(20, 230, 80), ["image,price"]
    for number, level in enumerate(levels):
        Image.fromarray(np.uint8(level + noise(number, 16, 16, 3, scale=4))).save(tmp_path / f"{number}.png")
        rows.append(f"{number}.png,{400_000 + 1000 * level:.1f}")
    (tmp_path / "prices.csv").write_text("\n".join(rows))
    onnxfit("train", saved(cnn(16, 1), 16, tmp_path), tmp_path / "prices.csv", out=tmp_path / "run", steps=150)
    assert evaluate(tmp_path / "run/best.onnx", tmp_path / "prices.csv")["r2"] > 0.9
