"""torchvision's detectors, trained from their exports. The oracles are torchvision, onnxruntime and pycocotools."""

import json
import warnings
from collections import OrderedDict
from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from conftest import logged, onnxfit, refused, weights
from detection_oracle import detect, open_model, results_of, score
from detection_support import CATEGORIES, SIDE, scores, write_shapes
from PIL import Image
from pycocotools.coco import COCO
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops import Conv2dNormActivation, FrozenBatchNorm2d, MultiScaleRoIAlign
from torchvision.transforms.functional import to_tensor

WIDTH = 16
LABELS = ["__background__", *CATEGORIES.values()]
SIZES = {"min_size": SIDE, "max_size": SIDE}
PLAIN = {"optimizer": "sgd", "schedule": "constant", "augment": "none"}
GROUP_NORM = partial(nn.GroupNorm, 2)


def body(norm):
    widths = [3, 8, 16, 24, 32, 32]
    stages = (Conv2dNormActivation(a, b, stride=2, norm_layer=norm) for a, b in zip(widths, widths[1:], strict=False))
    module = nn.Sequential(OrderedDict((f"stride{2 << at}", stage) for at, stage in enumerate(stages)))
    for layer in module.modules():
        if isinstance(layer, FrozenBatchNorm2d):
            layer.weight.uniform_(1.5, 2.5)
            layer.bias.uniform_(-0.1, 0.3)
    return module


def pyramid(norm):
    """Its maps are at strides 8, 16 and 32."""
    return BackboneWithFPN(body(norm), {"stride8": "0", "stride16": "1"}, [24, 32], WIDTH)


def anchors(*ratios):
    return AnchorGenerator(((14,), (26,), (44,)), (ratios,) * 3)


def faster_parts(classes, norm, second_version):
    head = detection.faster_rcnn.TwoMLPHead(WIDTH * 9, 32)
    if second_version:
        head = detection.faster_rcnn.FastRCNNConvFCHead((WIDTH, 3, 3), [WIDTH], [32], nn.BatchNorm2d)
    return {
        "backbone": pyramid(norm),
        "rpn_anchor_generator": anchors(1.0),
        "rpn_head": detection.rpn.RPNHead(WIDTH, 1, conv_depth=1 + second_version),
        "box_roi_pool": MultiScaleRoIAlign(["0", "1"], 3, 2, canonical_scale=24),
        "box_head": head,
        "box_predictor": detection.faster_rcnn.FastRCNNPredictor(32, classes),
        "box_detections_per_img": 12,
    }


def faster_rcnn(classes, norm=FrozenBatchNorm2d, **options):
    """It has one level, and its own settings throughout."""
    parts = faster_parts(classes, norm, False) | {"box_roi_pool": MultiScaleRoIAlign(["0"], 3, 0)}
    settings = {"bbox_reg_weights": (6, 7, 3, 4), "rpn_nms_thresh": 0.6, "box_nms_thresh": 0.4, "box_score_thresh": 0.2}
    return detection.FasterRCNN(**parts, **settings, **SIZES | options)


def mask_rcnn(classes, norm=FrozenBatchNorm2d, second_version=False, **options):
    return detection.MaskRCNN(
        **faster_parts(classes, norm, second_version),
        mask_roi_pool=MultiScaleRoIAlign(["0", "1"], 7, 2, canonical_scale=24),
        mask_head=detection.mask_rcnn.MaskRCNNHeads(WIDTH, [WIDTH], 1, nn.BatchNorm2d if second_version else None),
        mask_predictor=detection.mask_rcnn.MaskRCNNPredictor(WIDTH, WIDTH, classes),
        **SIZES | options,
    )


def retinanet(classes, norm=FrozenBatchNorm2d, second_version=False, **options):
    head = detection.retinanet.RetinaNetHead(WIDTH, 2, classes, GROUP_NORM if second_version else None)
    head.regression_head._loss_type = "giou" if second_version else "l1"
    return detection.RetinaNet(pyramid(norm), classes, anchor_generator=anchors(1, 2), head=head, **SIZES | options)


def fcos(classes, norm=FrozenBatchNorm2d, **options):
    head = detection.fcos.FCOSHead(32, 1, classes)
    head.classification_head = detection.fcos.FCOSClassificationHead(WIDTH, 1, classes, 2, norm_layer=GROUP_NORM)
    head.regression_head = detection.fcos.FCOSRegressionHead(WIDTH, 1, 2, GROUP_NORM)
    cells = AnchorGenerator(((2,), (6,), (12,)), ((1.0,),) * 3)
    return detection.FCOS(pyramid(norm), classes, anchor_generator=cells, head=head, **SIZES | options)


def ssd(classes, norm=FrozenBatchNorm2d, lite=False):
    boxes = DefaultBoxGenerator([[2]] * 3, min_ratio=0.25, max_ratio=0.7)
    head = detection.ssd.SSDHead([WIDTH] * 3, [4] * 3, classes)
    if lite:
        head = detection.ssdlite.SSDLiteHead([WIDTH] * 3, [4] * 3, classes, nn.BatchNorm2d)
    return detection.ssd.SSD(pyramid(norm), boxes, (SIDE, SIDE), classes, head=head, topk_candidates=20)


def make(family, classes=4, **options):
    torch.manual_seed(0)
    return family(classes, **options)


def export(module, path, example=None, is_free=False, **options):
    example = [torch.rand(3, SIDE, SIDE)] if example is None else example
    axes = {"image": {1: "height", 2: "width"}} if is_free else None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(), (example,), path, input_names=["image"], dynamic_axes=axes, dynamo=False, **options
        )
    return path


def train(model, data, name="run", **options):
    run = data.parent / name
    onnxfit("train", model, data, val=data, out=run, **{"threads": 1, "eval_every": 0} | options)
    return run


def labels_of(path):
    return open_model(path)[1]["labels"]


@pytest.fixture
def data(tmp_path):
    return write_shapes(tmp_path, "shapes", 8, sizes=[(SIDE, SIDE)])


def torch_batch(data):
    coco, images, targets = COCO(data), [], []
    for id, image in coco.imgs.items():
        objects = coco.imgToAnns[id]
        boxes = torch.tensor([one["bbox"] for one in objects], dtype=torch.float32).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        labels = [LABELS.index(CATEGORIES[one["category_id"]]) for one in objects]
        masks = np.array([coco.annToMask(one) for one in objects], np.uint8).reshape(-1, SIDE, SIDE)
        images.append(to_tensor(Image.open(data.parent / image["file_name"])))
        targets.append({"boxes": boxes, "labels": torch.tensor(labels).long(), "masks": torch.from_numpy(masks)})
    return images, targets


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (mask_rcnn, {}),
        (faster_rcnn, {"min_size": 56, "max_size": 56}),
        (retinanet, {"min_size": 80, "max_size": 80}),
        (retinanet, {"second_version": True}),
        (fcos, {}),
        (ssd, {}),
    ],
)
def test_a_step_equals_torchvisions(tmp_path, data, family, options):
    """The R-CNNs have fewer anchors and proposals than are sampled, so both sides take them all."""
    module = make(family, **options)
    model = export(module, tmp_path / "model.onnx")
    task = "segment" if family is mask_rcnn else "detect"
    run = train(model, data, task=task, steps=1, batch_size=8, lr=1, **PLAIN)
    loss = sum(module.train()(*torch_batch(data)).values())
    loss.backward()
    assert logged(run, "train")[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)

    with torch.no_grad():
        largest = max(weight.grad.abs().max().item() for weight in module.parameters() if weight.grad is not None)
        for weight in module.parameters():
            weight -= 0 if weight.grad is None else weight.grad
    actual = onnx.load(run / "last.onnx").graph
    expected = onnx.load(export(module, tmp_path / "stepped.onnx")).graph
    assert stored_operands(actual).keys() == stored_operands(expected).keys()
    for place, tensor in stored_operands(expected).items():
        np.testing.assert_allclose(stored_operands(actual)[place], tensor, atol=2e-5 * largest, err_msg=str(place))


def stored_operands(graph):
    """By node and input, since the exporter names some anew each time."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Identity" and node.input[0] in stored:
            stored[node.output[0]] = stored[node.input[0]]
    layers = [node for node in graph.node if node.op_type in ("Conv", "ConvTranspose", "Gemm", "Mul", "Add")]
    places = ((node.name, at, name) for node in layers for at, name in enumerate(node.input))
    return {(node, at): onnx.numpy_helper.to_array(stored[name]) for node, at, name in places if name in stored}


def interface(path):
    graph = onnx.load(path).graph
    return list(graph.input), list(graph.output)


def assert_oracle_agrees(run, data):
    onnx.checker.check_model(run / "last.onnx", full_check=True)
    session, notes = open_model(run / "last.onnx")

    def run_one(_, inputs):
        """The oracle gives a batch of one image, and wants labels before scores, as the R-CNNs have them."""
        boxes, *others = session.run(None, {"image": inputs["image"][0]})
        return [boxes, *sorted(others, key=lambda output: output.dtype != np.int64)]

    unbatched = SimpleNamespace(get_inputs=session.get_inputs, run=run_one)
    expected = score(data, results_of(unbatched, notes, data))
    assert scores(run) == pytest.approx(expected, abs=0.002)
    assert json.loads(onnxfit("eval", run / "last.onnx", data, json=True)) == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize(
    ("family", "classes", "options", "opset"),
    [
        (mask_rcnn, 2, {"second_version": True, "min_size": 80, "max_size": 80}, 11),
        (faster_rcnn, 7, {}, 17),
        (retinanet, 2, {"second_version": True}, 17),
        (fcos, 7, {}, 11),
        (ssd, 2, {"lite": True}, 11),
        (ssd, 7, {}, 17),
    ],
)
def test_it_learns_other_classes_and_keeps_its_interface(tmp_path, family, classes, options, opset):
    # These are only padded. Among so few objects, resampling by another library can tip one over a threshold.
    data = write_shapes(tmp_path, "shapes", 8, sizes=[(SIDE, 48), (56, SIDE)])
    module = make(family, classes, norm=nn.BatchNorm2d, **options)
    model = export(module, tmp_path / "model.onnx", opset_version=opset)
    task = "segment" if family is mask_rcnn else "detect"
    run = train(model, data, task=task, steps=300, lr=0.01, augment="none")
    assert scores(run)["segm/AP50" if task == "segment" else "bbox/AP50"] > 0.8
    assert_oracle_agrees(run, data)
    assert interface(run / "last.onnx") == interface(model)
    assert labels_of(run / "last.onnx") == [LABELS[0], *sorted(LABELS[1:])]
    assert "BatchNormalization" not in {node.op_type for node in onnx.load(run / "last.onnx").graph.node}


def test_predictions_are_onnxruntimes_and_the_report_shows_some(tmp_path, data):
    model = export(make(mask_rcnn), tmp_path / "model.onnx", torch.rand(1, 3, SIDE, SIDE))
    run, image = train(model, data, task="segment", steps=80, lr=0.01, augment="none"), tmp_path / "shapes0.png"
    expected = list(detect(*open_model(run / "last.onnx"), Image.open(image)))
    row = json.loads(onnxfit("predict", run / "last.onnx", image, min_score=0, out=tmp_path / "drawn"))
    assert len(row["detections"]) == len(expected) > 1
    for found, (label, result) in zip(row["detections"], expected, strict=True):
        assert (found["label"], found["segmentation"]) == (label, result["segmentation"])
        assert found["score"] == pytest.approx(result["score"], abs=1e-4)
    assert (tmp_path / "drawn/shapes0.drawn.png").exists()
    assert "data:image/png" in (run / "report.html").read_text()


def test_threads_background_scores_and_a_resume_change_no_bit(tmp_path, data):
    """There are more anchors than are sampled."""
    module = make(mask_rcnn, 3, norm=nn.BatchNorm2d, min_size=128, max_size=128)
    model, options = export(module, tmp_path / "model.onnx", is_free=True), {"task": "segment", "schedule": "constant"}
    whole = train(model, data, "whole", **options, steps=6, threads=3, eval_every=2)
    parts = train(model, data, "parts", **options, steps=3)
    onnxfit("train", model, data, out=parts, steps=6, resume=True)
    assert (parts / "last.onnx").read_bytes() == (whole / "last.onnx").read_bytes()
    assert scores(parts) == scores(whole)


def test_workers_take_the_same_step(tmp_path, data):
    """RetinaNet's loss is a mean over images, however they are shared out."""
    model, options = export(make(retinanet), tmp_path / "model.onnx"), {"steps": 2, "batch_size": 8, "lr": 0.1, **PLAIN}
    alone, shared = train(model, data, **options), train(model, data, "shared", workers=2, **options)
    for name, tensor in weights(alone / "last.onnx").items():
        np.testing.assert_allclose(weights(shared / "last.onnx")[name], tensor, atol=1e-5, err_msg=name)
    model = export(make(mask_rcnn), tmp_path / "masks.onnx")
    run = train(model, data, "masks", task="segment", steps=60, lr=0.01, augment="none", workers=2)
    assert scores(run)["segm/AP50"] > 0.3
    assert_oracle_agrees(run, data)


def test_classes_that_it_knows_keep_their_weights(tmp_path, data):
    still = {"steps": 1, "lr": 0, "task": "segment", **PLAIN}
    first = train(export(make(mask_rcnn), tmp_path / "model.onnx"), data, **still) / "last.onnx"
    assert labels_of(first) == LABELS
    other = write_shapes(tmp_path, "other", 4, categories={2: "arrow", 11: "diamond"})
    second = train(first, other, "second", **still) / "last.onnx"
    assert labels_of(second) == [LABELS[0], "arrow", "diamond"]
    for layer in ["box_predictor.cls_score", "box_predictor.bbox_pred", "mask_predictor.mask_fcn_logits"]:
        old, new = (weights(path)[f"roi_heads.{layer}.weight"] for path in (first, second))
        assert (new.reshape(3, -1)[[0, 2]] == old.reshape(4, -1)[[0, 3]]).all()
    assert "--labels" in refused("train", tmp_path / "model.onnx", other, head="keep", out=tmp_path / "kept")


def test_fresh_heads_learn_faster_than_a_trained_body(tmp_path, data):
    """The heads have more layers than the body."""
    module = make(retinanet, norm=nn.BatchNorm2d)
    with torch.no_grad():
        for layer in module.backbone.modules():
            if isinstance(layer, nn.Conv2d):
                layer.weight[::2] *= 3
            elif isinstance(layer, nn.BatchNorm2d):
                layer.bias.uniform_(0.1, 0.3)
    model = export(module, tmp_path / "model.onnx")
    before = stored_operands(onnx.load(model).graph)
    run = train(model, data, steps=1, lr=1e-4, head_lr_factor=100, batch_size=4, weight_decay=0)
    moved = {
        node: np.abs(new - before[node, at]).max()
        for (node, at), new in stored_operands(onnx.load(run / "last.onnx").graph).items()
        if at == 1 and "Conv" in node
    }
    assert all(step > 5e-3 for node, step in moved.items() if node.startswith("/head"))
    assert all(0 < step < 5e-3 for node, step in moved.items() if "stride8" in node or "stride16" in node)
    assert all(step == 0 for node, step in moved.items() if "stride2/" in node or "stride4" in node)


def test_a_free_size_follows_the_option(tmp_path):
    data = write_shapes(tmp_path, "shapes", 8, sizes=[(SIDE, 48)])
    module = make(faster_rcnn, norm=nn.BatchNorm2d, min_size=96, max_size=200)
    model = export(module, tmp_path / "model.onnx", is_free=True)
    image = open_model(train(model, data, "own", steps=1) / "last.onnx")[1]["image"]
    assert (image["height"], image["width"]) == (96, 128)

    run = train(model, data, image_size="48x64", steps=100, lr=0.01, augment="none")
    assert scores(run)["bbox/AP50"] > 0.8
    assert_oracle_agrees(run, data)
    saved = onnx.load(run / "last.onnx")
    batch = next(node for node in saved.graph.node if node.op_type == "Resize").output[0]
    saved.graph.output.insert(0, onnx.helper.make_tensor_value_info(batch, onnx.TensorProto.FLOAT, None))
    session = open_model(saved.SerializeToString())[0]
    assert session.run([batch], {"image": np.zeros((3, 300, 400), np.float32)})[0].shape == (1, 3, 48, 64)


def test_raw_images_of_either_shape_are_seen_at_the_scale_of_training(tmp_path):
    data = write_shapes(tmp_path, "shapes", 8, sizes=[(96, 64), (64, 96)])
    model = export(make(retinanet, min_size=64, max_size=96), tmp_path / "model.onnx", is_free=True)
    run = train(model, data, steps=1)
    image, saved = open_model(run / "last.onnx")[1]["image"], onnx.load(run / "last.onnx")
    batch = next(node for node in saved.graph.node if node.op_type == "Resize").output[0]
    saved.graph.output.insert(0, onnx.helper.make_tensor_value_info(batch, onnx.TensorProto.FLOAT, None))
    seen = open_model(saved.SerializeToString())[0].run([batch], {"image": np.zeros((3, 64, 96), np.float32)})[0]
    assert seen.shape[3] / 96 == pytest.approx(min(image["height"] / 64, image["width"] / 96), abs=0.02)


class Wrapped(nn.Module):
    def __init__(self, before=lambda image: image, after=lambda found: found):
        super().__init__()
        self.model, self.before, self.after = make(faster_rcnn), before, after

    def forward(self, image):
        return self.after(self.model([self.before(image)])[0])


def test_a_wrapper_may_convert_the_image(tmp_path, data):
    module = Wrapped(before=lambda image: image[0].permute(2, 0, 1).float() / 255)
    model = export(module, tmp_path / "model.onnx", torch.zeros(1, SIDE, SIDE, 3, dtype=torch.uint8))
    run = train(model, data, steps=1, batch_size=8, lr=0, **PLAIN)
    loss = sum(module.model.train()(*torch_batch(data)).values())
    assert logged(run, "train")[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)


def keypoint_rcnn():
    return detection.KeypointRCNN(
        **faster_parts(2, FrozenBatchNorm2d, False),
        keypoint_roi_pool=MultiScaleRoIAlign(["0"], 3, 2),
        keypoint_head=nn.Identity(),
        keypoint_predictor=detection.keypoint_rcnn.KeypointRCNNPredictor(WIDTH, 2),
        **SIZES,
    )


@pytest.mark.parametrize(
    ("module", "example", "options", "cause"),
    [
        (keypoint_rcnn, None, {}, "Keypoint R-CNN"),
        (lambda: make(retinanet), torch.rand(2, 3, SIDE, SIDE), {}, "several images"),
        (lambda: make(ssd), None, {"image_size": 96}, "fits that size alone"),
        (lambda: Wrapped(before=lambda image: image.flip(0)), torch.rand(3, SIDE, SIDE), {}, "changes the image"),
        (
            lambda: Wrapped(after=lambda found: found | {"labels": found["labels"] - 1}),
            torch.rand(3, SIDE, SIDE),
            {},
            "is not torchvision's own",
        ),
    ],
)
def test_what_cannot_train_is_refused_with_the_cause(tmp_path, data, module, example, options, cause):
    model = export(module(), tmp_path / "model.onnx", example)
    assert cause in refused("train", model, data, out=tmp_path / "run", **options)


def test_a_class_that_was_trained_on_boxes_alone_has_its_box_for_a_mask(tmp_path, data):
    model = export(make(mask_rcnn, 6), tmp_path / "model.onnx")
    session = open_model(train(model, data, task="detect", steps=1) / "last.onnx")[0]
    boxes, _, _, masks = session.run(None, {"image": torch_batch(data)[0][0].numpy()})
    assert len(boxes)
    for (left, top, right, bottom), mask in zip(np.int32(boxes), masks[:, 0] > 0.5, strict=True):
        inside = mask[top + 1 : bottom, left + 1 : right]
        assert inside.all() and mask.sum() <= (right - left + 3) * (bottom - top + 3)
