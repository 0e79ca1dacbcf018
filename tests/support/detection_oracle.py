"""A saved detector's AP by Pillow, onnxruntime and pycocotools alone.

python tests/support/detection_oracle.py MODEL.onnx TRUTH.json
"""

import contextlib
import io
import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from PIL import Image
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch.nn.functional import interpolate
from torchvision.ops import batched_nms, box_convert

NAMES = ["AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl"]
KEYPOINT_NAMES = [kind + part for kind in ("AP", "AR") for part in ("", "50", "75", "m", "l")]


def open_model(path):
    """A session, and what onnxfit recorded in the model."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return session, json.loads(session.get_modelmeta().custom_metadata_map.get("onnxfit", "{}"))


def prepare(original, settings):
    """The input for an image, and its place there as left, top, width and height."""
    width, height = size = settings["width"], settings["height"]
    if settings["resize"] == "letterbox":
        scale = min(width / original.width, height / original.height)
        size = round(original.width * scale), round(original.height * scale)
    corner = (width - size[0]) // 2, (height - size[1]) // 2
    canvas = Image.new("RGB", (width, height), (114, 114, 114))
    canvas.paste(original.convert("RGB").resize(size, Image.Resampling.BILINEAR), corner)
    values = (np.asarray(canvas) / 255 - settings["mean"]) / settings["std"]
    return values.transpose(2, 0, 1)[None].astype(np.float32), (*corner, *size)


def from_yolo(outputs, classes, size):
    cells = outputs[0][0].T
    cell, labels = (cells[:, 4 : 4 + classes] > 0.001).nonzero().T
    boxes, scores = box_convert(cells[cell, :4], "cxcywh", "xyxy"), cells[cell, 4 + labels]
    kept = batched_nms(boxes, scores, labels, 0.7)[:300]
    found = [boxes[kept], scores[kept], labels[kept]]
    if len(outputs) > 1:
        logits = torch.einsum("kp,phw->khw", cells[cell[kept], 4 + classes :], outputs[1][0])
        left, top, right, bottom = boxes[kept].T[..., None, None]
        y, x = torch.arange(size[0])[:, None] + 0.5, torch.arange(size[1]) + 0.5
        inside = (left < x) & (x < right) & (top < y) & (y < bottom)
        found.append(interpolate(logits[:, None], size, mode="bilinear")[:, 0].sigmoid() * inside)
    return found


def from_anchors(outputs):
    rows = outputs[0][0]
    scores = rows[:, 4:5] * rows[:, 5:]
    row, labels = (scores > 0.001).nonzero().T
    boxes, scores = box_convert(rows[row, :4], "cxcywh", "xyxy"), scores[row, labels]
    kept = batched_nms(boxes, scores, labels, 0.6)[:300]
    return boxes[kept], scores[kept], labels[kept]


def from_queries(outputs, form, size):
    logits, boxes = outputs[0][0], box_convert(outputs[1][0], "cxcywh", "xyxy") * torch.tensor(size[::-1] * 2)
    if form == "detr":
        return boxes, *logits.softmax(1)[:, :-1].max(1)
    scores, places = logits.sigmoid().flatten().topk(len(logits))
    return boxes[places // logits.shape[1]], scores, places % logits.shape[1]


def detect(session, notes, original):
    """Each detection's label, and its COCO result without the ids."""
    values, (left, top, width, height) = prepare(original, notes["image"])
    outputs = [torch.from_numpy(output) for output in session.run(None, {session.get_inputs()[0].name: values})]
    match form := notes["criterion"]["form"]:
        case "pyramid":
            boxes, scores, labels, *masks = (output[0] for output in outputs)
        case "finished":
            boxes, labels, scores, *masks = outputs
        case "yolo":
            boxes, scores, labels, *masks = from_yolo(outputs, len(notes["labels"]), values.shape[2:])
        case "yolo-anchors":
            boxes, scores, labels, *masks = from_anchors(outputs)
        case _:
            boxes, scores, labels, *masks = from_queries(outputs, form, values.shape[2:])
    shares = (boxes.double() - torch.tensor([left, top] * 2)) / torch.tensor([width, height] * 2)
    boxes = box_convert(shares.clamp(0, 1) * torch.tensor(original.size * 2), "xyxy", "xywh")
    for row in scores.nonzero()[:, 0]:
        result = {"bbox": boxes[row].tolist(), "score": scores[row].item()}
        if notes.get("task") == "keypoints":
            points = masks[0][row].double()
            shares = (points[:, :2] - torch.tensor([left, top])) / torch.tensor([width, height])
            points[:, :2] = shares.clamp(0, 1) * torch.tensor(original.size)
            result["keypoints"] = points.flatten().tolist()
        elif masks:
            own = masks[0][row].squeeze()[None, None, top : top + height, left : left + width]
            mask = interpolate(own, original.size[::-1], mode="bilinear")[0, 0] > 0.5
            result["segmentation"] = rle.encode(np.asfortranarray(mask.numpy(), np.uint8))
            result["segmentation"]["counts"] = result["segmentation"]["counts"].decode()
        yield notes["labels"][labels[row]], result


def results_of(session, notes, truth):
    document = json.loads(truth.read_text())
    ids = {category["name"]: category["id"] for category in document["categories"]}
    folder = truth.parent if (truth.parent / document["images"][0]["file_name"]).exists() else truth.parent / "images"
    return [
        {"image_id": image["id"], "category_id": ids[label], **result}
        for image in document["images"]
        for label, result in detect(session, notes, Image.open(folder / image["file_name"]))
        if label in ids
    ]


def score(truth, results):
    """COCO's metrics under onnxfit's names."""
    metrics = {}
    kinds = {"bbox": ("bbox", "segmentation"), "segmentation": ("segm", "bbox"), "keypoints": ("keypoints", "")}
    for kind, unused in [pair for key, pair in kinds.items() if key in results[0]]:
        with contextlib.redirect_stdout(io.StringIO()):
            coco = COCO(truth)
            coco.dataset.setdefault("info", {})
            own = [{key: value for key, value in result.items() if key != unused} for result in results]
            evaluation = COCOeval(coco, coco.loadRes(own), kind)
            if kind == "keypoints":
                count = len(results[0]["keypoints"]) // 3
                evaluation.params.kpt_oks_sigmas = np.array(
                    coco.dataset["categories"][0].get("sigmas", [1 / count] * count)
                )
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
        names = KEYPOINT_NAMES if kind == "keypoints" else NAMES
        metrics |= {f"{kind}/{name}": float(value) for name, value in zip(names, evaluation.stats, strict=True)}
    return metrics


def metrics_of(model, truth):
    return score(truth, results_of(*open_model(model), truth))


if __name__ == "__main__":
    print(json.dumps(metrics_of(*map(Path, sys.argv[1:]))))
