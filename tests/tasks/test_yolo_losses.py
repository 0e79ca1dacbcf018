"""One step on each of Ultralytics' families has the loss and the gradients of its own training."""

import numpy as np
import pytest
import torch
from conftest import logged, onnxfit, weights
from pycocotools import mask as rle
from yolo_support import NAMES, box_of, build, export, library, triangles, write_yolo

IMAGES, SIZE = 3, (96, 64)
PLAIN = dict(optimizer="sgd", schedule="constant", augment="none", batchnorm="keep", val="none", threads=1)


def batch():
    """What `write_yolo` writes, as Ultralytics' loader would give it. A mask is the covered part of each cell."""
    images, by_image = zip(*triangles(IMAGES, SIZE, 0), strict=True)
    objects = [(number, *one) for number, own in enumerate(by_image) for one in own]
    numbers, labels, outlines, points = (torch.tensor(np.array(column)) for column in zip(*objects, strict=True))
    boxes = torch.tensor(np.array([box_of(outline / SIZE) for outline in outlines.numpy()]))
    boxes[:, :2] += boxes[:, 2:] / 2
    masks = rle.decode(rle.frPyObjects(outlines.flatten(1).tolist(), SIZE[1], SIZE[0]))
    masks = torch.nn.functional.avg_pool2d(torch.tensor(masks).permute(2, 0, 1).float(), 4)
    return {
        "img": torch.tensor(np.array(images)).permute(0, 3, 1, 2) / 255,
        "batch_idx": numbers.float(),
        "cls": labels.float(),
        "bboxes": boxes.float(),
        "keypoints": (points / torch.tensor([*SIZE, 1])).float(),
        "masks": (masks * 255 + 0.5).floor() / 255,
    }


def enliven(module, images):
    """Gives BatchNorm the statistics of these images, and the boxes sizes like those of the objects."""
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
            torch.nn.init.constant_(layer.weight, 0.3)
    head = module.model[-1]
    with torch.no_grad():
        for tower in [*head.cv2, *getattr(head, "one2one_cv2", [])] if head.reg_max > 1 else []:
            tower[-1].bias.copy_(-0.5 * torch.arange(head.reg_max).repeat(4))
        module.train()(images)
    module.eval()


def own_loss(module, data, is_end_to_end):
    """The loss for each image, from the parts of the model that an export has."""
    module.args = library().cfg.get_cfg(overrides={"overlap_mask": False})
    criterion = module.init_criterion()
    many = getattr(criterion, "one2many", criterion)
    for one in (many, getattr(criterion, "one2one", many)):
        one.rle_loss = None
    module.model[-1].training = True
    predictions = module(data["img"])
    if is_end_to_end:
        return criterion(predictions, data)[0].sum() / IMAGES
    return many(predictions.get("one2many", predictions), data)[0].sum() / IMAGES


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("yolov5n", {}),
        ("yolov8n-seg", {}),
        ("yolov10n", dict(nms=False)),
        ("yolo11n-pose", dict(nms=True)),
        ("yolo12n", {}),
        ("yolo26n", {}),
        ("yolo26n-seg", dict(nms=False)),
        ("yolo26n-pose", dict(nms=False)),
    ],
    ids=str,
)
def test_the_loss_and_its_gradients_are_those_of_ultralytics(tmp_path, name, form):
    model, data = build(name, tmp_path, nc=2, kpt_shape=[4, 3]), batch()
    module, files = model.model, write_yolo(tmp_path / "set", model.task, IMAGES, SIZE)
    module.names = dict(enumerate(NAMES))
    enliven(module, data["img"])
    path = export(model, tmp_path / "model.onnx", SIZE[::-1], **form)
    onnxfit("train", path, files, out=tmp_path / "run", steps=1, lr=1, **PLAIN)

    loss = own_loss(module, data, form.get("nms") is False)
    loss.backward()
    assert logged(tmp_path / "run", "train")[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    before, after, compared = weights(path), weights(tmp_path / "run/last.onnx"), 0
    for key, parameter in module.named_parameters():
        # A BatchNorm's shift has become the bias of its convolution, whose weights it has scaled.
        exported = "model." * bool(form.get("nms")) + key.replace(".bn.bias", ".conv.bias")
        if parameter.grad is not None and exported in before and not key.endswith(".conv.weight"):
            moved, size = torch.tensor(before[exported] - after[exported]), parameter.grad.abs().max().item()
            torch.testing.assert_close(moved, parameter.grad, atol=1e-6 + 2e-3 * size, rtol=0, msg=f"{key} differs")
            compared += size > 1e-4
    assert compared > 30
