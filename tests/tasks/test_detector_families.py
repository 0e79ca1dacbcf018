"""A detector that cannot be trained yet is refused by name, and never taken for a classifier or a backbone."""

import pytest
import torch
from conftest import onnxfit, refused
from detection_support import Yolo, block, export, write_shapes
from onnx_support import write_colours
from torch import nn
from torchvision.ops import nms


class Levels(nn.Module):
    """Predictions at two scales, which `finish` arranges."""

    def __init__(self, channels, finish):
        super().__init__()
        self.stages = nn.ModuleList([nn.Sequential(block(3, 8), block(8, 16), block(16, 32)), block(32, 32)])
        self.heads, self.finish = nn.ModuleList(nn.Conv2d(32, channels, 1) for _ in self.stages), finish

    def forward(self, x):
        maps = [x := stage(x) for stage in self.stages]
        return self.finish([head(map) for head, map in zip(self.heads, maps, strict=True)])


class Centres(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.heads = (
            nn.Sequential(block(3, 8), block(8, 8)),
            nn.ModuleList(nn.Conv2d(8, n, 1) for n in (3, 2, 2)),
        )

    def forward(self, x):
        return tuple(head(self.body(x)) for head in self.heads)


def rows(maps, width):
    return torch.cat([map.permute(0, 2, 3, 1).reshape(1, -1, width) for map in maps], 1)


def with_anchors(maps):
    cells = [map.view(1, 3, 7, *map.shape[2:]).permute(0, 1, 3, 4, 2).sigmoid() for map in maps]
    return torch.cat([torch.cat([cell[..., :4] ** 2, cell[..., 4:]], 4).view(1, -1, 7) for cell in cells], 1)


def suppressed(maps):
    (found,) = rows(maps, 6)
    return found[nms(found[:, :4], found[:, 4], 0.5)][None]


FAMILIES = {
    "variant of YOLOv5": Levels(21, with_anchors),
    "YOLOX": Levels(7, lambda maps: rows(maps, 7)),
    "boxes in": Levels(14, lambda maps: (rows(maps, 7)[..., 4:].softmax(2), rows(maps, 7)[..., :4])),
    "non-maximum suppression": Levels(6, suppressed),
    "YOLOv3": Levels(21, tuple),
    "YOLOv2": Levels(40, lambda maps: maps[1]),
    "CenterNet": Centres(),
    "queries": nn.Sequential(block(3, 8), nn.AdaptiveAvgPool2d(4), nn.Flatten(2), nn.Linear(16, 84)),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    return write_shapes(folder, "train", 4), write_colours(folder / "photos")


@pytest.mark.parametrize("family", FAMILIES)
def test_an_unknown_detector_is_refused_by_name(tmp_path, data, family):
    model, (boxes, photos) = export(FAMILIES[family], tmp_path / "model.onnx"), data
    assert family in refused("train", model, boxes, out=tmp_path / "run") and family in refused("eval", model, boxes)
    # Raw maps and rows could also be a segmenter's or a tagger's, so only a new head on them is refused.
    assert family in refused("train", model, photos, out=tmp_path / "run") and not (tmp_path / "run").exists()
    if family not in ("YOLOv2", "YOLOv3", "queries"):
        assert family in refused("predict", model, photos) and family in onnxfit("inspect", model)


def test_a_known_detector_does_not_become_a_classifier(tmp_path, data):
    model = export(Yolo(3), tmp_path / "model.onnx")
    assert "has no boxes" in refused("train", model, data[1], out=tmp_path / "run")
    assert "has no boxes" in refused("eval", model, data[1])
