"""Mask R-CNN trained from its ONNX export with no option, against torchvision's own training. Linux only.

    cargo build --release
    python benchmarks/mask_rcnn.py TRAIN.json VAL.json --side 160 --epochs 4 [--images 150] [--only torchvision]

Both start from the same weights: a pretrained ResNet-18 under fresh heads of 64 channels, which takes square images of
`--side` pixels. The data is two COCO files with masks and square images. `--images` cuts the training set short.

torchvision runs for `--epochs`, with AdamW on a one-cycle schedule in batches of 8, and with mirrored images if
`--mirror` is given. Its CPU time is that of the loop alone, on images that are already in memory. That of onnxfit is
the whole command's, validation included. Each side's last weights are scored as an ONNX file, by onnxruntime and
pycocotools.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import timm
import torch
from common import BINARY, launch, print_head, print_row
from PIL import Image
from pycocotools import mask as rle
from torch import nn
from torchvision.models import detection
from torchvision.ops import MultiScaleRoIAlign
from torchvision.transforms.functional import to_tensor

ORACLE = Path(__file__).parents[1] / "tests/support/detection_oracle.py"
SHOWN = ["bbox/AP", "bbox/AP50", "segm/AP", "segm/AP50"]
WIDTH, BATCH, RATE = 64, 8, 2e-3

Scene = tuple[torch.Tensor, dict[str, torch.Tensor]]


def mask_rcnn(classes: int, side: int, anchors: list[int]) -> nn.Module:
    torch.manual_seed(0)
    resnet = timm.create_model("resnet18.a1_in1k", pretrained=True)
    layers, maps = {"layer2": "0", "layer3": "1", "layer4": "2"}, ["0", "1", "2"]
    model: nn.Module = detection.MaskRCNN(
        detection.backbone_utils.BackboneWithFPN(resnet, layers, [128, 256, 512], WIDTH),
        min_size=side,
        max_size=side,
        rpn_anchor_generator=detection.anchor_utils.AnchorGenerator([(size,) for size in anchors], [(0.5, 1, 2)] * 4),
        rpn_post_nms_top_n_train=200,
        rpn_post_nms_top_n_test=100,
        box_batch_size_per_image=48,
        box_roi_pool=MultiScaleRoIAlign(maps, 7, 2),
        box_head=detection.faster_rcnn.TwoMLPHead(WIDTH * 49, 256),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(256, classes),
        mask_roi_pool=MultiScaleRoIAlign(maps, 14, 2),
        mask_head=detection.mask_rcnn.MaskRCNNHeads(WIDTH, (WIDTH, WIDTH), 1),
        mask_predictor=detection.mask_rcnn.MaskRCNNPredictor(WIDTH, WIDTH, classes),
    )
    return model


def export(model: nn.Module, side: int, path: Path) -> Path:
    torch.onnx.export(model.eval(), (torch.rand(1, 3, side, side),), path, dynamo=False)
    return path


def first_images(source: Path, count: int | None, path: Path) -> Path:
    """A COCO file with the first images of another, under their whole paths, and with only the classes in use."""
    document = json.loads(source.read_text())
    used = {one["category_id"] for one in document["annotations"]}
    files = {file.name: str(file) for file in source.parent.rglob("*")}
    images = [{**image, "file_name": files[Path(image["file_name"]).name]} for image in document["images"][:count]]
    ids = {image["id"] for image in images}
    # pycocotools takes an annotation whose id is 0 for no match.
    annotations = [{**one, "id": id} for id, one in enumerate(document["annotations"], 1) if one["image_id"] in ids]
    categories = [category for category in document["categories"] if category["id"] in used]
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return path


def scenes(document: dict[str, Any], side: int) -> list[Scene]:
    labels = {category["id"]: label for label, category in enumerate(document["categories"], 1)}

    def mask(one: dict[str, Any], own_side: int) -> torch.Tensor:
        runs = one["segmentation"]
        if isinstance(runs, list):
            runs = rle.merge(rle.frPyObjects(runs, own_side, own_side))
        elif isinstance(runs["counts"], list):
            runs = rle.frPyObjects(runs, own_side, own_side)
        resized = Image.fromarray(255 * rle.decode(runs)).resize((side, side), Image.Resampling.BOX)
        return torch.from_numpy(np.array(resized) > 127).to(torch.uint8)

    def scene(image: dict[str, Any]) -> Scene:
        objects = [
            one for one in document["annotations"] if one["image_id"] == image["id"] and min(one["bbox"][2:]) > 0
        ]
        boxes = torch.tensor([one["bbox"] for one in objects]).reshape(-1, 4) * side / image["width"]
        boxes[:, 2:] += boxes[:, :2]
        masks = [mask(one, image["width"]) for one in objects]
        pixels = Image.open(image["file_name"]).convert("RGB").resize((side, side), Image.Resampling.BILINEAR)
        return to_tensor(pixels), {
            "boxes": boxes,
            "labels": torch.tensor([labels[one["category_id"]] for one in objects], dtype=torch.int64),
            "masks": torch.stack(masks) if masks else torch.zeros(0, side, side, dtype=torch.uint8),
        }

    return [scene(image) for image in document["images"]]


def mirrored(scene: Scene) -> Scene:
    image, target = scene
    boxes = target["boxes"].clone()
    boxes[:, [0, 2]] = image.shape[2] - boxes[:, [2, 0]]
    return image.flip(2), {**target, "boxes": boxes, "masks": target["masks"].flip(2)}


def train_in_torch(model: nn.Module, data: list[Scene], epochs: int, mirror: bool) -> float:
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, epochs * -(-len(data) // BATCH), pct_start=0.1)
    model.train()
    start = time.process_time()
    for _ in range(epochs):
        for rows in torch.split(torch.randperm(len(data)), BATCH):
            batch = [mirrored(data[row]) if mirror and torch.rand(()) < 0.5 else data[row] for row in rows]
            optimizer.zero_grad()
            losses = model(*map(list, zip(*batch, strict=True)))
            torch.autograd.backward(list(losses.values()))
            optimizer.step()
            schedule.step()
    return time.process_time() - start


def with_notes(path: Path, labels: list[str], side: int) -> Path:
    """Adds what the oracle needs to know."""
    image = {"height": side, "width": side, "resize": "letterbox", "mean": [0], "std": [1]}
    model, notes = onnx.load(path), {"criterion": {"form": "finished"}, "image": image, "labels": labels}
    onnx.helper.set_model_props(model, {"onnxfit": json.dumps(notes)})
    onnx.save(model, path)
    return path


def report(name: str, samples: int, seconds: float, model: Path, truth: Path) -> None:
    # onnxruntime warns about a shape in the export's loop, once for each mask.
    metrics = json.loads(launch(1, sys.executable, ORACLE, model, truth).output)
    print_row(name, samples, f"{seconds:.0f}", *(f"{metrics[metric]:.3f}" for metric in SHOWN))


def seconds_of_children() -> float:
    return os.times().children_user + os.times().children_system


def compare(args: argparse.Namespace, folder: Path) -> None:
    train = first_images(args.train.absolute(), args.images, folder / "train.json")
    val, document = first_images(args.val.absolute(), None, folder / "val.json"), json.loads(train.read_text())
    labels = ["__background__", *(category["name"] for category in document["categories"])]
    model = mask_rcnn(len(labels), args.side, args.anchors)
    start = export(model, args.side, folder / "start.onnx")
    print_head("Trained by", "Samples", "CPU seconds", "Box AP", "Box AP50", "Mask AP", "Mask AP50")
    if args.only != "torchvision":
        run, before = folder / "run", seconds_of_children()
        launch(args.cores, BINARY, "train", start, train, "--val", val, "--out", run)
        seconds = seconds_of_children() - before
        last = [row for row in map(json.loads, (run / "metrics.jsonl").open()) if row["kind"] == "train"][-1]
        report("onnxfit", round(last["epoch"] * len(document["images"])), seconds, run / "last.onnx", val)
    if args.only != "onnxfit":
        torch.set_num_threads(args.cores)
        seconds = train_in_torch(model, scenes(document, args.side), args.epochs, args.mirror)
        trained = with_notes(export(model, args.side, folder / "torchvision.onnx"), labels, args.side)
        report("torchvision", args.epochs * len(document["images"]), seconds, trained, val)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("val", type=Path)
    parser.add_argument("--side", type=int, required=True)
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--anchors", type=int, nargs=4, default=[24, 48, 80, 128], help="a size for each level")
    parser.add_argument("--images", type=int)
    parser.add_argument("--mirror", action="store_true")
    parser.add_argument("--only", choices=["onnxfit", "torchvision"])
    parser.add_argument("--cores", type=int, default=1)
    parser.add_argument("--out", type=Path, help="a folder in which to keep the models")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.out or Path(temporary)
        folder.mkdir(exist_ok=True)
        compare(args, folder)


if __name__ == "__main__":
    main()
