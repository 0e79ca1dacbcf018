"""Seeded images with masks or cleaner versions, and small PyTorch models that answer for each pixel."""

import json
import warnings

import numpy as np
import onnx
import onnxruntime
import torch
from conftest import logged, onnxfit
from PIL import Image, ImageDraw
from torch import nn
from torch.nn import functional

TINTS = np.array([[40, 60, 50], [220, 70, 60], [70, 90, 230]])
PLAIN = dict(optimizer="sgd", lr=0.1, schedule="constant", augment="none", no_shuffle=True, val="none", threads=1)


def scene(number, size=(32, 48), classes=3):
    """A noisy image of a disc and a box, and the class of each pixel."""
    random, (height, width) = np.random.default_rng(number), size
    mask = Image.new("L", (width, height))
    for label, shape in enumerate(["ellipse", "rectangle"][: classes - 1], 1):
        left, top = random.uniform(0, 0.55, 2) * (width, height)
        getattr(ImageDraw.Draw(mask), shape)([left, top, left + 0.45 * width, top + 0.45 * height], fill=label)
    mask = np.array(mask)
    return np.uint8((TINTS[mask] + random.normal(0, 12, (*size, 3))).clip(0, 255)), mask


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)


def masks_beside_images(root, count=8, sizes=((32, 48),), classes=3, code=np.copy, suffix="png", first=0):
    scenes = [scene(first + number, sizes[number % len(sizes)], classes) for number in range(count)]
    for number, (image, mask) in enumerate(scenes):
        save(image, root / f"images/{number:02}.png")
        save(code(mask), root / f"masks/{number:02}.{suffix}")
    return scenes


class UNet(nn.Module):
    def __init__(self, outputs, last=None, inputs=3):
        super().__init__()
        self.first, self.down = nn.Conv2d(inputs, 6, 3, padding=1), nn.Conv2d(6, 8, 3, padding=1)
        self.up, self.head, self.last = nn.ConvTranspose2d(8, 6, 2, 2), nn.Conv2d(12, outputs, 1), last or nn.Identity()

    def forward(self, x):
        x = self.first(x).relu()
        below = self.up(self.down(functional.max_pool2d(x, 2)).relu())
        return self.last(self.head(torch.cat([x, below], 1)))


def built(make, *arguments, **options):
    torch.manual_seed(0)
    return make(*arguments, **options).eval()


def exported(module, path, shape=(3, 32, 48), free=True, outputs=("out",), **options):
    sides = {2: "height", 3: "width"} if free else {}
    axes = {"x": {0: "batch"} | sides} | {name: {0: "batch"} for name in outputs}
    options = dict(dynamo=False, dynamic_axes=axes, do_constant_folding=False) | options
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module, (torch.zeros(1, *shape),), path, input_names=["x"], output_names=[*outputs], **options
        )
    return path


def opened(path):
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session, json.loads(session.get_modelmeta().custom_metadata_map["onnxfit"])


def trained(run, *paths, **options):
    onnxfit("train", *paths, out=run, **dict(threads=1) | options)
    return run


def last_scores(run):
    return logged(run, "eval")[-1]["metrics"]


def evaluated(model, data, **options):
    return json.loads(onnxfit("eval", model, data, json=True, **options))


def written(model, inputs, out, key, **options):
    rows = map(json.loads, onnxfit("predict", model, inputs, out=out, **options).splitlines())
    return [Image.open(row[key]) for row in rows]


def inspected(data, **options):
    return json.loads(onnxfit("inspect", data, json=True, **options))
