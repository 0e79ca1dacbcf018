"""Features get a head, and an old head is replaced with whatever spells its softmax."""

import numpy as np
import onnx
import pytest
import torch
import transformers
from conftest import manual, refused, weights
from onnx_support import (
    checked_session,
    cross_entropy,
    export,
    node,
    noise,
    train,
    write_arrays,
    write_colours,
    write_model,
)
from torch import nn

FREE = {"x": {0: "batch"}}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class HiddenStates(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = dict(hidden_size=12, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
        self.vit = transformers.ViTModel(transformers.ViTConfig(image_size=16, patch_size=8, **sizes))

    def forward(self, x):
        return self.vit(x).last_hidden_state


def feature_map(*more):
    return nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU(), *more)


@pytest.mark.parametrize(
    ("make", "width"),
    [(HiddenStates, 12), (feature_map, 32), (lambda: feature_map(nn.AdaptiveAvgPool2d(1), nn.Flatten()), 32)],
)
def test_an_image_encoder_gets_a_pooled_head(tmp_path, make, width):
    model = export(make(), {"x": torch.rand(2, 3, 16, 16)}, tmp_path / "model.onnx", dynamic_axes=FREE)
    photos = write_colours(tmp_path / "photos")
    assert "onnxfit train" in refused("eval", model, photos)
    last, metrics = train(model, photos, steps=60)
    assert metrics["accuracy"] == 1 and weights(last)["head.weight"].shape == (3, width)
    session, notes = checked_session(last), manual.load(last)[1]
    assert manual.classify(session, notes, manual.image_inputs(session, notes, photos / "green/0.png")[0]) == "green"


class States(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 16, batch_first=True)

    def forward(self, x):
        return self.gru(x)[0]


@pytest.mark.parametrize(
    ("module", "shape", "axis"),
    [(States(), (7, 3), 2), (nn.Sequential(nn.Conv2d(3, 16, 1), nn.ReLU()), (3, 4, 5), 1)],
)
def test_features_get_a_head_at_each_position_that_the_target_has(tmp_path, module, shape, axis):
    x = noise(0, 200, *shape)
    model = export(module, {"x": torch.rand(2, *shape)}, tmp_path / "model.onnx", dynamic_axes=FREE)
    last, metrics = train(model, write_arrays(tmp_path / "data.npz", x=x, target=x.argmax(axis)), steps=200)
    (logits,) = checked_session(last).run(None, {"x": x})
    assert logits.shape == x.shape and metrics["accuracy"] > 0.9
    assert np.mean(logits.argmax(axis) == x.argmax(axis)) == pytest.approx(metrics["accuracy"])


def test_features_serve_as_logits_if_the_head_is_kept(tmp_path):
    x = noise(0, 200, 7, 3)
    model = export(States(), {"x": torch.rand(2, 7, 3)}, tmp_path / "model.onnx", dynamic_axes=FREE)
    data = write_arrays(tmp_path / "data.npz", x=x, target=x.argmax(2))
    last, metrics = train(model, data, steps=200, lr=0.02, head="keep")
    (logits,) = checked_session(last).run(None, {"x": x})
    # A GRU's states lie between -1 and 1, so they make poor logits. Chance is a third.
    assert logits.shape == (200, 7, 16) and metrics["accuracy"] > 0.55
    assert np.mean(logits.argmax(2) == x.argmax(2)) == pytest.approx(metrics["accuracy"])
    many = write_arrays(tmp_path / "many.npz", x=x, target=x.argmax(2) * 20)
    assert "--head keep" in refused("train", model, many, head="keep", out=tmp_path / "many")


NORMALISED = [node("Exp", "shifted", "e"), node("ReduceSum", "e last", "sum"), node("Div", "e sum", "y")]
SHIFTED = [node("ReduceMax", "z", "most", axes=[1]), node("Sub", "z most", "shifted")]
# From the logits `z` to `y`, and whether that holds logarithms.
SOFTMAXES = {
    "plain": ([node("Identity", "z", "shifted"), *NORMALISED], False),
    "stable": ([*SHIFTED, *NORMALISED], False),
    "reciprocal": ([*SHIFTED, *NORMALISED[:2], node("Reciprocal", "sum", "r"), node("Mul", "r e", "y")], False),
    "logarithm": ([node("ReduceLogSumExp", "z", "sum", axes=[1]), node("Sub", "z sum", "y")], True),
    "exponential": ([node("LogSoftmax", "z", "logs"), node("Exp", "logs", "y")], False),
    "reshaped": (
        [node("Reshape", "z rows", "flat"), node("Softmax", "flat", "p"), node("Reshape", "p rows", "y")],
        False,
    ),
}
# From the features `h` to the logits `z`.
HEADS = {
    "dense": [node("Gemm", "h w b", "z")],
    "scaled": [node("MatMul", "h w", "raw"), node("Mul", "raw b", "z")],
    "computed": [node("LpNormalization", "w", "unit", axis=0), node("MatMul", "h unit", "z")],
    "averaged": [node("Gemm", "h w b", "one"), node("Gemm", "h v b", "two"), node("Mean", "one two", "z")],
}


@pytest.mark.parametrize("classes", [7, 3])
@pytest.mark.parametrize(
    ("head", "softmax"), [("dense", name) for name in SOFTMAXES] + [(name, "stable") for name in list(HEADS)[1:]]
)
def test_an_old_head_is_replaced_and_never_built_on(tmp_path, head, softmax, classes):
    tail, is_logarithm = SOFTMAXES[softmax]
    nodes = [node("MatMul", "x first", "sums"), node("Relu", "sums", "h"), *HEADS[head], *tail]
    stored = dict(first=noise(1, 9, 20, scale=0.3), w=noise(2, 20, 7, scale=0.3), v=noise(3, 20, 7, scale=0.3))
    stored |= dict(b=1 + noise(4, 7, scale=0.1), last=np.int64([1]), rows=np.int64([-1, 7]))
    model = write_model(tmp_path / "model.onnx", nodes, {"x": ["batch", 9]}, {"y": ["batch", 7]}, stored)
    x = noise(0, 200, 9)
    y = x[:, :classes].argmax(1)
    last, metrics = train(model, write_arrays(tmp_path / "data.npz", x=x, target=y), steps=300)

    (scores,) = checked_session(last).run(["y"], {"x": x})
    logs = scores if is_logarithm else np.log(scores + 1e-30)
    np.testing.assert_allclose(np.exp(logs).sum(1), 1, atol=1e-4)
    assert scores.shape == (200, classes) and metrics["accuracy"] > 0.85
    assert cross_entropy(logs, y) == pytest.approx(metrics["loss"], rel=1e-2)
    assert classes == 7 or all(7 not in tensor.dims for tensor in onnx.load(last).graph.initializer)


class LastToken(nn.Module):
    """Scores each token and picks the last one before the padding, as transformers' decoders do."""

    def __init__(self):
        super().__init__()
        self.embed, self.score = nn.Embedding(9, 12), nn.Linear(12, 7, bias=False)

    def forward(self, x):
        return self.score(self.embed(x).tanh())[torch.arange(x.shape[0]), (x != 0).sum(1) - 1]


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_head_before_the_choice_of_a_token_is_replaced(tmp_path, dynamo):
    torch.manual_seed(0)
    x = np.random.default_rng(0).integers(1, 9, (200, 5))
    x[::2, 3:] = 0
    y, model = np.where(x[:, 4] > 0, x[:, 4], x[:, 2]) % 3, tmp_path / "model.onnx"
    torch.onnx.export(LastToken().eval(), (torch.tensor(x[:2]),), model, input_names=["x"], dynamo=dynamo)
    last, metrics = train(model, write_arrays(tmp_path / "data.npz", x=x, target=y), steps=200, head="new")
    assert metrics["accuracy"] == 1 and np.array_equal(checked_session(last).run(None, {"x": x})[0].argmax(1), y)
    assert all(7 not in tensor.dims for tensor in onnx.load(last).graph.initializer)
