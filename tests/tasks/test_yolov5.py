"""The first YOLOv5, which has anchors."""

import ast
import importlib.util
import math
import types
from pathlib import Path

import pytest
import torch
from conftest import logged, onnxfit, weights
from detection_support import CATEGORIES, assert_oracle_agrees, block, export, notes, scores, write_shapes
from test_detection_conventions import PLAIN, fixed_batch, train
from torch import nn
from yolo_support import library


class Yolov5(nn.Module):
    """With `slices`, it takes its predictions apart as releases before 6.2 do, and also gives its raw maps."""

    STRIDES, ANCHORS = (8, 16), torch.tensor([[[9.5, 12.25], [24.1, 18.3]], [[21.7, 30.2], [50.9, 44.4]]])

    def __init__(self, classes, slices=False):
        super().__init__()
        torch.manual_seed(0)
        self.stages = nn.ModuleList(
            [nn.Sequential(block(3, 8), block(8, 16), block(16, 32), block(32, 32, 1)), block(32, 32)]
        )
        self.m, self.slices = nn.ModuleList(nn.Conv2d(32, 2 * (5 + classes), 1) for _ in self.STRIDES), slices
        places = [torch.arange(64 // stride) - 0.5 for stride in self.STRIDES]
        self.grids = [torch.stack(torch.meshgrid(one, one, indexing="xy"), 2).repeat(1, 2, 1, 1, 1) for one in places]
        self.sides = [one.view(1, 2, 1, 1, 2) + 0 * grid for one, grid in zip(self.ANCHORS, self.grids, strict=True)]

    def maps(self, x):
        maps = [layer(x := stage(x)) for stage, layer in zip(self.stages, self.m, strict=True)]
        return [map.view(map.shape[0], 2, map.shape[1] // 2, *map.shape[2:]).permute(0, 1, 3, 4, 2) for map in maps]

    def forward(self, x):
        maps, rows, width = self.maps(x), [], self.m[0].out_channels // 2
        for map, stride, grid, sides in zip(maps, self.STRIDES, self.grids, self.sides, strict=True):
            y = map.sigmoid()
            xy, wh, rest = (y[..., :2], y[..., 2:4], y[..., 4:]) if self.slices else y.split((2, 2, width - 4), 4)
            rows.append(torch.cat([(xy * 2 + grid) * stride, (wh * 2) ** 2 * sides, rest], 4).view(1, -1, width))
        return (torch.cat(rows, 1), *maps[: 2 * self.slices])


@pytest.mark.parametrize(("slices", "opset", "size"), [(False, 17, "64x64"), (True, 12, "64x96")])
def test_it_learns_other_classes_and_keeps_its_form(tmp_path, slices, opset, size):
    data = write_shapes(tmp_path, "shapes", 8, sizes=[(64, 64)])
    metadata = {"stride": "16", "names": str(dict(enumerate(["a", "b", "c", "d", "block"])))}
    model = export(Yolov5(5, slices), tmp_path / "model.onnx", opset, metadata)
    run = train(model, data, steps=250, lr=0.01, augment="none", image_size=size)
    assert scores(run)["bbox/AP50"] > 0.9
    assert_oracle_agrees(run, data)
    assert ast.literal_eval(notes(run / "last.onnx")["names"]) == dict(enumerate(sorted(CATEGORIES.values())))

    onnxfit("train", model, data, out=tmp_path / "still", steps=1, lr=0, val="none")
    old, new = (weights(path)["m.1.weight"].reshape(2, -1, 32) for path in (model, tmp_path / "still/last.onnx"))
    assert (new[:, :6] == old[:, [0, 1, 2, 3, 4, 9]]).all()


def test_the_loss_and_its_gradients_are_those_of_its_source(tmp_path):
    # Only the loss is taken from the package, whose imports need dozens of others.
    source = ast.parse((Path(importlib.util.find_spec("yolov5").origin).parent / "utils/loss.py").read_text())
    source.body = [part for part in source.body if isinstance(part, ast.ClassDef | ast.FunctionDef)]
    names = dict(torch=torch, nn=nn, math=math, de_parallel=lambda x: x, bbox_iou=library().utils.metrics.bbox_iou)
    exec(ast.unparse(source), names)

    data = write_shapes(tmp_path, "shapes", 8, sizes=[(64, 64)])
    module, (images, objects) = Yolov5(3).eval(), fixed_batch(data)
    anchors = module.ANCHORS / torch.tensor(module.STRIDES).view(2, 1, 1)
    module.model = [types.SimpleNamespace(nl=2, na=2, nc=3, anchors=anchors)]
    # As its train.py scales the gains for two levels, three classes and a side of 64.
    gains = {"box": 0.05 * 3 / 2, "cls": 0.5 * 3 / 80 * 3 / 2, "obj": (64 / 640) ** 2 * 3 / 2}
    module.hyp = {**gains, "cls_pw": 1.0, "obj_pw": 1.0, "fl_gamma": 0, "anchor_t": 4}
    rows = [
        [at, label, *box]
        for at, own in enumerate(objects)
        for label, box in zip(own["class_labels"], own["boxes"], strict=True)
    ]
    loss = names["ComputeLoss"](module)(module.maps(images), torch.tensor(rows))[0] / len(images)
    loss.backward()

    model = export(module, tmp_path / "model.onnx")
    run = train(model, data, steps=1, lr=1, **PLAIN)
    assert logged(run, "train")[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    for name in ("m.0.weight", "m.0.bias", "m.1.weight", "m.1.bias"):
        moved = torch.tensor(weights(model)[name] - weights(run / "last.onnx")[name])
        torch.testing.assert_close(moved, module.get_parameter(name).grad, atol=2e-7, rtol=1e-3)
