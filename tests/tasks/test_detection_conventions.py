"""Detectors that come from elsewhere, against onnxruntime, pycocotools and the losses of transformers."""

import ast
import json

import pytest
import torch
from conftest import logged, onnxfit, weights
from detection_oracle import open_model, prepare, results_of, score
from detection_support import (
    CATEGORIES,
    SIDE,
    Detr,
    RtDetr,
    Yolo,
    assert_oracle_agrees,
    classifier,
    export,
    notes,
    scores,
    write_shapes,
)
from PIL import Image
from torch import nn
from torchvision.models import detection
from torchvision.ops import MultiScaleRoIAlign

LABELS = list(CATEGORIES.values())
IMAGE = {"height": SIDE, "width": SIDE, "resize": "letterbox", "mean": 0, "std": 1}
PLAIN = {"optimizer": "sgd", "schedule": "constant", "augment": "none", "batchnorm": "keep", "normalize": "unit"}


@pytest.fixture
def data(tmp_path):
    return write_shapes(tmp_path, "shapes", 8, sizes=[(SIDE, SIDE)])


def train(model, data, **options):
    onnxfit("train", model, data, val=data, out=data.parent / "run", threads=1, eval_every=0, **options)
    return data.parent / "run"


@pytest.mark.parametrize(("joins_first", "masks", "opset"), [(False, False, 17), (True, False, 12), (True, True, 17)])
def test_yolo_learns_other_classes_and_keeps_its_form(tmp_path, joins_first, masks, opset):
    # These are only padded. Among so few objects, resampling by another library can tip one over a threshold.
    data = write_shapes(tmp_path, "shapes", 8, sizes=[(SIDE, 48), (56, SIDE)])
    metadata = {"stride": "16", "imgsz": "[64, 64]", "names": str(dict(enumerate(["it's", "b", "c", "d", "block"])))}
    model = export(Yolo(5, joins_first, masks), tmp_path / "yolo.onnx", opset, metadata)
    run = train(model, data, task="segment" if masks else "detect", steps=120, lr=0.01, augment="none")
    assert scores(run)["segm/AP50" if masks else "bbox/AP50"] > 0.9
    assert_oracle_agrees(run, data)
    assert open_model(run / "last.onnx")[0].get_outputs()[0].shape[1:] == [4 + 3 + 8 * masks, 80]
    assert ast.literal_eval(notes(run / "last.onnx")["names"]) == dict(enumerate(sorted(LABELS)))
    assert weights(run / "last.onnx")["mean_bin.weight"].flatten().tolist() == list(range(8))


def test_yolo_names_its_classes_in_its_own_order(tmp_path, data):
    names = {0: "diamond", 1: "wedge", 2: "block"}
    model = export(Yolo(3), tmp_path / "yolo.onnx", metadata={"names": str(names)})
    run = train(model, data, steps=1, lr=0, **PLAIN)
    assert open_model(run / "last.onnx")[1]["labels"] == list(names.values())
    assert (weights(run / "last.onnx")["heads.1.0.1.weight"] == weights(model)["heads.1.0.1.weight"]).all()


@pytest.mark.parametrize(("network", "logits"), [(Detr, 4), (RtDetr, 3)])
def test_queries_learn_other_classes_and_keep_their_form(tmp_path, network, logits):
    data = write_shapes(tmp_path, "shapes", 8)
    run = train(export(network(7), tmp_path / "model.onnx"), data, steps=300, lr=0.005, augment="none")
    assert scores(run)["bbox/AP50"] > 0.8
    assert_oracle_agrees(run, data)
    assert [output.shape[2] for output in open_model(run / "last.onnx")[0].get_outputs()] == [logits, 4]


@pytest.mark.parametrize(("network", "normalize"), [(Detr, "imagenet"), (RtDetr, "unit")])
def test_queries_get_the_values_that_their_published_weights_need(tmp_path, data, network, normalize):
    model = export(network(3), tmp_path / "model.onnx")
    assert onnxfit("eval", model, data, json=True) == onnxfit("eval", model, data, json=True, normalize=normalize)
    image = open_model(train(model, data, steps=1) / "last.onnx")[1]["image"]
    assert ((image["mean"], image["std"]) == ([0], [1])) == (normalize == "unit")


def fixed_batch(data):
    """The images, and their objects as transformers takes them."""
    document = json.loads(data.read_text())
    images = [prepare(Image.open(data.parent / image["file_name"]), IMAGE)[0][0] for image in document["images"]]
    targets = []
    for image in document["images"]:
        objects = [one for one in document["annotations"] if one["image_id"] == image["id"]]
        boxes = torch.tensor([one["bbox"] for one in objects]).view(-1, 4) / SIDE
        boxes[:, :2] += boxes[:, 2:] / 2
        labels = torch.tensor([LABELS.index(CATEGORIES[one["category_id"]]) for one in objects], dtype=torch.long)
        targets.append({"boxes": boxes, "class_labels": labels})
    return torch.stack([torch.from_numpy(one) for one in images]), targets


def assert_step_agrees(module, data, loss, names):
    """One step of SGD gives this loss, and moves the weights by its gradient."""
    loss.backward()
    model = export(module, data.parent / "model.onnx")
    run = train(model, data, steps=1, lr=1, **PLAIN)
    assert logged(run, "train")[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    for name in names:
        moved = torch.tensor(weights(model)[name] - weights(run / "last.onnx")[name])
        torch.testing.assert_close(moved, module.get_parameter(name).grad, atol=1e-5, rtol=1e-3)
    return json.loads(onnxfit("eval", model, data, json=True, normalize="unit"))["loss"]


def test_the_loss_of_detr_is_that_of_transformers(data):
    from transformers.loss.loss_for_object_detection import HungarianMatcher, ImageLoss

    module, (images, targets) = Detr(3).eval(), fixed_batch(data)
    outputs = dict(zip(["logits", "pred_boxes"], module(images), strict=True))
    terms = ImageLoss(HungarianMatcher(1, 5, 2), 3, 0.1, ["labels", "boxes"])(outputs, targets)
    loss = terms["loss_ce"] + 5 * terms["loss_bbox"] + 2 * terms["loss_giou"]
    # Each query has a row of `places`, whose gradient shows which objects it was matched with.
    scored = assert_step_agrees(module, data, loss, ["places", "logits.bias", "boxes.bias"])
    assert scored == pytest.approx(loss.item(), rel=1e-5)


def test_the_loss_of_rt_detr_is_that_of_transformers(data):
    from transformers import RTDetrConfig
    from transformers.loss.loss_rt_detr import RTDetrLoss

    module, (images, targets) = RtDetr(3).eval(), fixed_batch(data)
    *earlier, last = ({"logits": logits, "pred_boxes": boxes} for logits, boxes in module.stages(images))
    criterion = RTDetrLoss(RTDetrConfig(num_labels=3))
    loss = sum(criterion({**last, "auxiliary_outputs": earlier}, targets).values())
    scored = assert_step_agrees(module, data, loss, ["places", *(f"logits.{stage}.bias" for stage in range(3))])
    assert scored == pytest.approx(sum(criterion(last, targets).values()).item(), rel=1e-5)


class MaskRcnn(nn.Module):
    def __init__(self):
        super().__init__()
        backbone = classifier()[:3]
        backbone.out_channels = 24
        self.model = detection.MaskRCNN(
            backbone,
            min_size=SIDE,
            max_size=SIDE,
            rpn_anchor_generator=detection.anchor_utils.AnchorGenerator(((24,),), ((1.0,),)),
            rpn_post_nms_top_n_test=8,
            box_detections_per_img=6,
            box_roi_pool=MultiScaleRoIAlign(["0"], 2, 2),
            box_head=detection.faster_rcnn.TwoMLPHead(24 * 4, 16),
            box_predictor=detection.faster_rcnn.FastRCNNPredictor(16, 3),
            mask_roi_pool=MultiScaleRoIAlign(["0"], 4, 2),
            mask_head=nn.Identity(),
            mask_predictor=detection.mask_rcnn.MaskRCNNPredictor(24, 8, 3),
        )

    def forward(self, x):
        found = self.model([x[0]])[0]
        return tuple(found[key] for key in ("boxes", "labels", "scores", "masks"))


def test_a_torchvision_mask_r_cnn_is_scored(tmp_path):
    """Its weights are random, so every other one of its own detections is made the truth."""
    data = write_shapes(tmp_path, "shapes", 3, sizes=[(SIDE, 48), (40, SIDE)], categories={2: "two"})
    model, document = export(MaskRcnn(), tmp_path / "model.onnx"), json.loads(data.read_text())
    document["categories"].append({"id": 1, "name": "one"})
    data.write_text(json.dumps(document))
    settings = {"criterion": {"form": "finished"}, "image": IMAGE, "labels": ["", "one", "two"]}
    results = results_of(open_model(model)[0], settings, data)
    solid = [result for result in results if min(result["bbox"][2:]) > 1]
    document["annotations"] = [{**one, "id": id, "area": 99, "iscrowd": 0} for id, one in enumerate(solid[::2], 1)]
    data.write_text(json.dumps(document))
    metrics, expected = json.loads(onnxfit("eval", model, data, json=True)), score(data, results)
    assert expected["segm/AP"] > 0.2
    assert metrics == pytest.approx(expected, abs=0.002)
