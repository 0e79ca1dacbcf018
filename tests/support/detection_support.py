"""Images of shapes with COCO annotations, and tiny detectors in each convention."""

import json
import warnings

import numpy as np
import onnx
import pytest
import torch
from conftest import logged
from detection_oracle import metrics_of
from PIL import Image, ImageDraw
from torch import nn

# Out of order by name, and with gaps in the ids.
CATEGORIES = {2: "wedge", 7: "block", 11: "diamond"}
OUTLINES = {2: [0, 1, 0.5, 0, 1, 1], 7: [0, 0, 1, 0, 1, 1, 0, 1], 11: [0.5, 0, 1, 0.5, 0.5, 1, 0, 0.5]}
COLOURS = {2: (230, 60, 60), 7: (60, 220, 80), 11: (80, 110, 250)}
SIDE = 64


def write_shapes(folder, name, count, sizes=((96, 72), (64, 48), (128, 80)), categories=CATEGORIES):
    """Writes `name.json` and its images, of which the last is empty."""
    random, images, annotations = np.random.default_rng(list(name.encode())), [], []
    for number in range(count):
        width, height = sizes[number % len(sizes)]
        image = Image.fromarray(random.integers(20, 70, (height, width, 3), dtype=np.uint8))
        for half in range(2 * (number < count - 1)):
            category = int(random.choice(list(categories)))
            size = random.uniform(0.25, 0.48, 2) * width
            corner = (half * width / 2, 0) + random.uniform(0, 1, 2) * ((width / 2, height) - size)
            outline = (np.reshape(OUTLINES[category], (-1, 2)) * size + corner).flatten()
            ImageDraw.Draw(image).polygon((outline - 0.5).tolist(), COLOURS[category])
            geometry = {"bbox": [*corner, *size], "area": size.prod(), "segmentation": [outline.tolist()]}
            ids = {"id": len(annotations) + 1, "image_id": 10 + number, "category_id": category}
            annotations.append({**ids, **geometry, "iscrowd": 0})
        image.save(folder / f"{name}{number}.png")
        images.append({"id": 10 + number, "file_name": f"{name}{number}.png", "width": width, "height": height})
    listed = [{"id": id, "name": name} for id, name in categories.items()]
    path = folder / f"{name}.json"
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": listed}))
    return path


def export(module, path, opset=17, metadata=None, batch=1):
    """As users export: in eval mode, so that BatchNorm is folded, and with fixed sizes."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        example = torch.rand(batch, 3, SIDE, SIDE)
        torch.onnx.export(module.eval(), (example,), path, input_names=["x"], opset_version=opset, dynamo=False)
    model = onnx.load(path)
    onnx.helper.set_model_props(model, metadata or {})
    onnx.save(model, path)
    return path


def notes(path):
    return {entry.key: entry.value for entry in onnx.load(path).metadata_props}


def scores(run):
    return logged(run, "eval")[-1]["metrics"]


def assert_oracle_agrees(run, truth):
    """The last model is valid, and gives outside onnxfit the AP that was logged."""
    onnx.checker.check_model(run / "last.onnx", full_check=True)
    expected, actual = metrics_of(run / "last.onnx", truth), scores(run)
    assert {"loss", *expected} == set(actual)
    for name in [name for name in expected if name.endswith(("AP", "AP50", "AR100"))]:
        assert actual[name] == pytest.approx(expected[name], abs=0.002), name


def block(inputs, outputs, stride=2, activation=nn.ReLU):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), activation())


def classifier(activation=nn.ReLU, widths=(3, 8, 16, 24, 32)):
    """Its maps go down to stride 16, and its dense layer fits one size of image alone."""
    torch.manual_seed(0)
    blocks = [block(inputs, outputs, 2, activation) for inputs, outputs in zip(widths, widths[1:], strict=False)]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(widths[-1] * (SIDE >> len(blocks)) ** 2, 10))


class Yolo(nn.Module):
    """Gives [N, 4 + classes, cells]. With `joins_first`, a level's two maps are joined before they are flattened."""

    BINS, STRIDES, PROTOTYPES = 8, (8, 16), 8

    def __init__(self, classes, joins_first=False, masks=False):
        super().__init__()
        torch.manual_seed(0)
        self.classes, self.joins_first = classes, joins_first
        self.stem = nn.Sequential(block(3, 8), block(8, 16))
        self.stages = nn.ModuleList([nn.Sequential(block(16, 32), block(32, 32, 1)), block(32, 32)])
        outputs = [4 * self.BINS, classes] + [self.PROTOTYPES] * masks
        self.heads = nn.ModuleList(
            nn.ModuleList(nn.Sequential(block(32, 32, 1), nn.Conv2d(32, count, 1)) for _ in self.STRIDES)
            for count in outputs
        )
        self.prototypes = nn.Sequential(block(16, 16, 1), nn.Conv2d(16, self.PROTOTYPES, 1)) if masks else None
        self.mean_bin = nn.Conv2d(self.BINS, 1, 1, bias=False)
        self.mean_bin.weight.data = torch.arange(float(self.BINS)).view(1, -1, 1, 1)
        places = [(x + 0.5, y + 0.5, s) for s in self.STRIDES for y in range(SIDE // s) for x in range(SIDE // s)]
        self.centres, self.strides = torch.tensor(places).T[None].split([2, 1], 1)

    def forward(self, x):
        maps = [self.stem(x)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        parts = [[head(map) for head, map in zip(heads, maps[1:], strict=True)] for heads in self.heads]

        def flat(levels, channels):
            return torch.cat([level.view(1, channels, -1) for level in levels], 2)

        if self.joins_first:
            joined = [torch.cat(pair, 1) for pair in zip(*parts[:2], strict=True)]
            bins, logits = flat(joined, 4 * self.BINS + self.classes).split([4 * self.BINS, self.classes], 1)
        else:
            bins, logits = flat(parts[0], 4 * self.BINS), flat(parts[1], self.classes)
        distances = self.mean_bin(bins.view(1, 4, self.BINS, -1).transpose(1, 2).softmax(1)).view(1, 4, -1)
        low, high = self.centres - distances[:, :2], self.centres + distances[:, 2:]
        rows = [torch.cat([(low + high) / 2, high - low], 1) * self.strides, logits.sigmoid()]
        if self.prototypes is None:
            return torch.cat(rows, 1)
        return torch.cat([*rows, flat(parts[2], self.PROTOTYPES)], 1), self.prototypes(maps[0])


class Detr(nn.Module):
    """Each cell of the last map is a query. There is a logit for "no object"."""

    def __init__(self, classes):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(block(3, 8), block(8, 16), block(16, 32), block(32, 32))
        self.places = nn.Parameter(torch.randn(16, 32))
        self.logits, self.boxes = nn.Linear(32, classes + 1), nn.Linear(32, 4)

    def forward(self, x):
        queries = self.body(x).flatten(2).transpose(1, 2) + self.places
        return self.logits(queries), self.boxes(queries).sigmoid()


class RtDetr(nn.Module):
    """The cells that score best become queries, whose boxes two layers refine."""

    def __init__(self, classes):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(block(3, 8), block(8, 16), block(16, 32), block(32, 32))
        self.places = nn.Parameter(torch.randn(16, 32))
        self.layers, self.logits, self.boxes = (
            nn.ModuleList(nn.Linear(32, outputs) for _ in range(count))
            for outputs, count in [(32, 2), (classes, 3), (4, 3)]
        )

    def stages(self, x):
        cells = self.body(x).flatten(2).transpose(1, 2) + self.places
        proposed = self.logits[0](cells)
        chosen = proposed.max(2).values.topk(6).indices[..., None]
        queries, logits, boxes = (
            values.gather(1, chosen.repeat(1, 1, values.shape[2])) for values in (cells, proposed, self.boxes[0](cells))
        )
        stages = [(logits, boxes.sigmoid())]
        for layer, classify, refine in zip(self.layers, self.logits[1:], self.boxes[1:], strict=True):
            queries, before = layer(queries).relu(), stages[-1][1]
            stages.append((classify(queries), (refine(queries) + (before / (1 - before)).log()).sigmoid()))
        return stages

    def forward(self, x):
        return tuple(torch.stack(values, 1)[:, -1] for values in zip(*self.stages(x)[1:], strict=True))
