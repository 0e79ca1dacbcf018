"""A class for each pixel: steps against PyTorch's, scores against scikit-learn's, and files in onnxruntime."""

import json

import numpy as np
import onnx
import onnxfit as package
import pytest
import torch
import torchvision
import transformers
from conftest import logged, manual, onnxfit, refused, weights
from PIL import Image
from pixel_support import (
    PLAIN,
    UNet,
    built,
    evaluated,
    exported,
    last_scores,
    masks_beside_images,
    opened,
    save,
    trained,
    written,
)
from sklearn import metrics
from torch import nn
from torch.nn import functional
from torchvision.models.segmentation import deeplabv3, fcn, lraspp

SIZES = [(32, 48), (41, 37), (64, 90)]


def with_void(mask):
    return np.where(np.arange(mask.shape[1]) < 5, 255, mask).astype(np.uint8)


def enlarged(logits, size):
    return functional.interpolate(logits, size, mode="bilinear")


def in_onnxruntime(model, images, channels_last=False):
    """The classes at each image's own size."""
    session, notes = opened(model)
    for path in sorted(images.iterdir()):
        inputs, _ = manual.image_inputs(session, notes, path)
        scores = torch.from_numpy(session.run([notes["output"]], inputs)[0])
        scores = scores.permute(0, 3, 1, 2) if channels_last else scores.reshape(1, -1, *scores.shape[-2:])
        scores = enlarged(scores, Image.open(path).size[::-1])[0]
        is_share = scores.min() >= 0 and scores.max() <= 1
        yield np.array(scores.argmax(0) if len(scores) > 1 else scores[0] > 0.5 * is_share, int)


def by_sklearn(masks, answers):
    truth, answer = (np.concatenate([np.ravel(one) for one in maps]) for maps in (masks, answers))
    pair = truth[truth != 255], answer[truth != 255]
    miou, dice = metrics.jaccard_score(*pair, average="macro"), metrics.f1_score(*pair, average="macro")
    return dict(miou=miou, dice=dice, accuracy=metrics.accuracy_score(*pair))


def without_loss(scores):
    return {name: scores[name] for name in ("miou", "dice", "accuracy")}


class Body(nn.Module):
    def __init__(self, *names):
        super().__init__()
        self.first, self.second, self.names = nn.Conv2d(3, 16, 3, 2, 1), nn.Conv2d(16, 32, 3, 2, 1), names

    def forward(self, x):
        fine = self.first(x).relu()
        return dict(zip(self.names, (fine, self.second(fine).relu()), strict=True))


def with_aux(classes):
    return fcn.FCN(Body("aux", "out"), fcn.FCNHead(32, classes), fcn.FCNHead(16, classes))


def deeplab(classes):
    return deeplabv3.DeepLabV3(Body("aux", "out"), deeplabv3.DeepLabHead(32, classes, (2,)), fcn.FCNHead(16, classes))


def segformer(classes):
    sizes = dict(num_encoder_blocks=2, depths=[1, 1], hidden_sizes=[8, 16], num_attention_heads=[1, 2])
    config = transformers.SegformerConfig(**sizes, sr_ratios=[2, 1], decoder_hidden_size=16, num_labels=classes)
    return transformers.SegformerForSemanticSegmentation(config)


class Then(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def quarter_size(classes):
    return nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.Tanh(), nn.Conv2d(8, classes, 1))


def torch_loss(outputs, masks, weight):
    if isinstance(outputs, dict):
        return torch_loss(outputs["out"], masks, weight) + 0.5 * torch_loss(outputs["aux"], masks, weight)
    if outputs.shape[1] == 1:
        return functional.binary_cross_entropy(outputs[:, 0][masks != 255], masks[masks != 255].float())
    terms = functional.cross_entropy(
        enlarged(outputs, masks.shape[1:]), masks, weight, ignore_index=255, reduction="sum"
    )
    return terms / (masks != 255).sum()


@pytest.mark.parametrize(
    ("make", "classes", "options"),
    [
        (UNet, 3, {}),
        (UNet, 3, dict(class_weights="balanced", accumulate=2)),
        (lambda _: UNet(1, nn.Sigmoid()), 2, {}),
        (quarter_size, 3, dict(workers=2)),
        (with_aux, 3, dict(batchnorm="freeze")),
    ],
    ids=["u-net", "balanced", "sigmoid", "quarter size", "aux"],
)
def test_first_steps_match_pytorch(tmp_path, make, classes, options):
    scenes = masks_beside_images(tmp_path / "set", classes=classes, code=with_void)
    module = built(make, classes)
    model = exported(module, tmp_path / "m.onnx", outputs=["out", "aux"][: 1 + (make is with_aux)])
    run = trained(tmp_path / "run", model, tmp_path / "set", steps=4, batch_size=4, normalize="unit", **PLAIN | options)

    images = torch.tensor(np.array([image for image, _ in scenes])).permute(0, 3, 1, 2) / 255
    masks = torch.tensor(np.array([with_void(mask) for _, mask in scenes])).long()
    counts = masks[masks != 255].bincount()
    weight = counts.sum() / (classes * counts) if "class_weights" in options else None
    optimizer, before = torch.optim.SGD(module.parameters(), 0.1), weights(model)
    for batch in [slice(0, 4), slice(4, 8)] * 2:
        optimizer.zero_grad()
        torch_loss(module(images[batch]), masks[batch], weight).backward()
        optimizer.step()
    ours = weights(run / "last.onnx")
    compared = [(name, value.detach()) for name, value in module.named_parameters() if value.ndim > 1 and name in ours]
    assert len(compared) > 1
    for name, value in compared:
        assert np.abs(ours[name] - before[name]).max() > 1e-4
        np.testing.assert_allclose(ours[name], value, atol=2e-5, err_msg=name)


AUX = dict(outputs=["out", "aux"], do_constant_folding=True)
SEGMENTERS = {
    "u-net": (lambda: UNet(7), {}),
    "fixed size and batch": (lambda: UNet(7, nn.Softmax(1)), dict(dynamic_axes=None)),
    "one channel": (lambda: UNet(1, nn.Sigmoid()), {}),
    "channels last": (lambda: UNet(7, Then(lambda x: x.permute(0, 2, 3, 1))), dict(free=False)),
    "fcn": (lambda: with_aux(21), AUX | dict(dynamic_axes=None)),
    "fcn by dynamo": (lambda: with_aux(21), dict(outputs=["out", "aux"], dynamo=True, dynamic_axes=None)),
    "deeplab": (lambda: deeplab(21), AUX),
    "lr-aspp": (lambda: lraspp.LRASPP(Body("low", "high"), 16, 32, 21, 16), dict(do_constant_folding=True)),
    "segformer": (lambda: segformer(150), dict(do_constant_folding=True)),
    "backbone": (lambda: torchvision.models.squeezenet1_1(), dict(shape=(3, 224, 224), free=False)),
    "transformer": (
        lambda: torchvision.models.VisionTransformer(96, 8, 2, 2, 32, 64),
        dict(shape=(3, 96, 96), free=False, do_constant_folding=True),
    ),
    "features": (
        lambda: nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()),
        {},
    ),
}


@pytest.mark.parametrize("name", SEGMENTERS)
def test_a_model_learns_new_classes_and_scores_the_same_in_onnxruntime(tmp_path, name):
    make, how = SEGMENTERS[name]
    masks_beside_images(tmp_path / "set/train", 16, SIZES, code=with_void)
    held = masks_beside_images(tmp_path / "set/val", 3, SIZES, code=with_void, first=50)
    model, size = exported(built(make), tmp_path / "m.onnx", **how), dict(image_size=64) if name == "backbone" else {}
    run = trained(tmp_path / "run", model, tmp_path / "set", steps=50, lr=0.01, **size)
    reported, masks = last_scores(run), [with_void(mask) for _, mask in held]
    assert reported["miou"] > 0.7
    answers = list(in_onnxruntime(run / "last.onnx", tmp_path / "set/val/images", name == "channels last"))
    assert without_loss(reported) == pytest.approx(by_sklearn(masks, answers), abs=0.01)
    assert evaluated(run / "last.onnx", tmp_path / "set") == pytest.approx(reported, abs=1e-3)
    predicted = written(run / "last.onnx", tmp_path / "set/val", tmp_path / "out", "mask")
    assert by_sklearn(masks, predicted) == pytest.approx(without_loss(reported), abs=1e-3)
    if name == "features":
        by_manual = manual.pixel_classes(*opened(run / "last.onnx"), min((tmp_path / "set/val/images").iterdir()))
        assert np.mean(by_manual == np.array(predicted[0])) > 0.99
    if name not in ("backbone", "transformer", "features"):
        session, names = opened(run / "last.onnx")[0], [output.name for output in onnx.load(model).graph.output]
        assert [output.name for output in session.get_outputs()] == names
        assert all(3 in output.shape for output in session.run(None, {"x": np.zeros((1, 3, 32, 48), np.float32)}))


@pytest.mark.parametrize("augment", ["crop,mirror,upside-down", "scale,rotate,mirror", "shift,rotate,upside-down"])
def test_masks_follow_the_augmentation(tmp_path, augment):
    """A model that reads each pixel's class off its colour keeps a low loss only if both move alike."""
    for number, (_, mask) in enumerate(masks_beside_images(tmp_path / "set", sizes=[(150, 200), (200, 120)])):
        save(255 * np.eye(3, dtype=np.uint8)[mask], tmp_path / f"set/images/{number:02}.png")
    reader = nn.Conv2d(3, 3, 1, bias=False)
    reader.weight.data = 10 * torch.eye(3).reshape(3, 3, 1, 1)
    options = PLAIN | dict(augment=augment, lr=0, steps=4, normalize="unit", resize="letterbox", image_size="96x96")
    run = trained(tmp_path / "run", exported(reader, tmp_path / "m.onnx"), tmp_path / "set", **options)
    assert max(row["loss"] for row in logged(run, "train")) < 0.02


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Images that a decoder trains on in patches, and a small backbone."""
    root = tmp_path_factory.mktemp("large")
    masks_beside_images(root / "set/train", 8, [(300, 340)])
    masks_beside_images(root / "set/val", 4, [(300, 340)], first=50)
    layers = [nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Conv2d(8, 8, 3, 2, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1)]
    exported(built(nn.Sequential, *layers, nn.Flatten(), nn.Linear(8, 10)), root / "m.onnx", free=False)
    return root


def test_a_run_on_patches_resumes_to_the_same_bytes_and_reports(large):
    paths, options = (large / "m.onnx", large / "set"), dict(schedule="constant", eval_every=3, batch_size=4)
    whole = trained(large / "whole", *paths, steps=6, **options)
    parts = trained(large / "parts", *paths, steps=3, **options)
    trained(parts, *paths, steps=6, resume=True)
    assert (parts / "last.onnx").read_bytes() == (whole / "last.onnx").read_bytes()
    assert last_scores(parts) == last_scores(whole)

    [baselines] = json.loads((whole / "baselines.json").read_text())
    masks = [np.array(Image.open(path)) for path in sorted((large / "set/val/masks").iterdir())]
    assert without_loss(baselines["constant"]) == pytest.approx(by_sklearn(masks, np.zeros_like(masks)))
    assert baselines["start"]["miou"] < 0.5
    page = (whole / "report.html").read_text()
    assert page.count("data:image/png") >= 3 and "<th>IoU" in page and "Confusion matrix" in page

    again = trained(large / "again", whole / "last.onnx", large / "set", workers=2, steps=1, lr=0, batchnorm="freeze")
    assert last_scores(again) == pytest.approx(last_scores(whole), abs=1e-3)


def test_labels_name_the_classes_and_an_index_beyond_them_is_void(tmp_path):
    scenes = masks_beside_images(tmp_path / "set")
    (tmp_path / "names.txt").write_text("soil\n<weed>\n")
    model, options = (
        exported(built(UNet, 5), tmp_path / "m.onnx"),
        dict(labels=tmp_path / "names.txt", steps=30, lr=0.03),
    )
    run = trained(tmp_path / "run", model, tmp_path / "set", val=tmp_path / "set", **options)
    masks = [np.where(mask == 2, 255, mask) for _, mask in scenes]
    expected = by_sklearn(masks, written(run / "last.onnx", tmp_path / "set/images", tmp_path / "out", "mask"))
    assert without_loss(evaluated(run / "last.onnx", tmp_path / "set")) == pytest.approx(expected)
    row = json.loads(onnxfit("predict", run / "last.onnx", tmp_path / "set/images/00.png"))
    assert [entry["label"] for entry in row["classes"]] == ["soil", "<weed>"]
    assert "<weed>" not in (run / "report.html").read_text()

    masks_beside_images(tmp_path / "other", code=lambda mask: mask * 7)
    assert "not those of" in refused("eval", run / "last.onnx", tmp_path / "other")
    message = refused("train", model, tmp_path / "set", val=tmp_path / "other", out=tmp_path / "no")
    assert "other/masks/00.png: its value 14" in message


def test_a_segmenter_from_elsewhere_is_scored_and_run_as_it_is(tmp_path):
    scenes, module = masks_beside_images(tmp_path / "set"), built(UNet, 4)
    module.head.bias.data *= 0
    images = torch.tensor(np.array([image for image, _ in scenes])).permute(0, 3, 1, 2) / 255
    answers, model = module(images).argmax(1).numpy(), exported(module, tmp_path / "m.onnx")
    scores = evaluated(model, tmp_path / "set", normalize="unit")
    assert without_loss(scores) == pytest.approx(by_sklearn([mask for _, mask in scenes], answers), abs=1e-3)
    masks = written(model, tmp_path / "set/images", tmp_path / "out", "mask", normalize="unit")
    assert (np.array(masks) == answers).mean() > 0.999
    [row] = package.predict(model, tmp_path / "set/images/00.png", out=tmp_path / "python", normalize="unit")
    assert np.array_equal(Image.open(row["mask"]), masks[0])


def test_class_folders_with_masks_can_still_be_classified(tmp_path):
    for name in ("ash", "oak"):
        masks_beside_images(tmp_path / "set" / name, 4)
    layers = [nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2)]
    model = exported(built(nn.Sequential, *layers), tmp_path / "m.onnx", free=False)
    run = trained(tmp_path / "run", model, tmp_path / "set", task="classify", steps=1, val="none")
    assert opened(run / "last.onnx")[1]["labels"] == ["ash", "oak"]
    assert "balanced_accuracy" in evaluated(run / "last.onnx", tmp_path / "set")


def test_a_map_of_only_the_middle_is_refused(tmp_path):
    masks_beside_images(tmp_path / "set")
    model = exported(built(nn.Conv2d, 3, 3, 7), tmp_path / "m.onnx", free=False)
    assert "pad its convolutions" in refused("train", model, tmp_path / "set", out=tmp_path / "run")
