"""A rare class is not given up, and data that has none trains as before."""

import json
import tomllib

import numpy as np
import pytest
import torch
from conftest import checked_output, logged, onnxfit, weights
from onnx_support import node, noise, write_arrays, write_model
from sklearn.utils.class_weight import compute_class_weight


def write_mlp(path, width, outputs, positions=()):
    nodes = [node("MatMul", "x w1", "a"), node("Add", "a b1", "h"), node("Relu", "h", "k")]
    nodes += [node("MatMul", "k w2", "c"), node("Add", "c b2", "y")]
    values = dict(w1=noise(1, width, 16, scale=0.5), b1=noise(2, 16, scale=0.1))
    values |= dict(w2=noise(3, 16, outputs, scale=0.3), b2=noise(4, outputs, scale=0.1))
    return write_model(path, nodes, {"x": ["n", *positions, width]}, {"y": ["n", *positions, outputs]}, values)


def blobs(seed, sizes):
    """Classes whose centres lie two standard deviations apart."""
    y = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(sizes)), sizes))
    return noise(seed, len(y), len(sizes)) + np.float32(np.eye(len(sizes))[y] * 2**0.5), y


def trained(folder, x, y, outputs, name="run", **options):
    model = write_mlp(folder / "model.onnx", x.shape[-1], outputs, x.shape[1:-1])
    data = write_arrays(folder / "data.npz", x=x, target=y)
    onnxfit("train", model, data, out=folder / name, threads=1, **dict(steps=600) | options)
    return folder / name


def recalls(answers, y):
    return [np.mean(answers[y == label] == label) for label in np.unique(y)]


def best_by(run):
    return tomllib.loads((run / "config.toml").read_text())["best-by"]


@pytest.mark.parametrize(
    ("sizes", "outputs", "options"),
    [
        ([3920, 80], 2, {}),
        ([3920, 80], 1, {}),
        ([2400, 1400, 120, 80], 4, {}),
        ([3920, 80], 2, dict(label_smoothing=0.1)),
        ([3920, 80], 2, dict(class_weights="balanced")),
    ],
)
def test_most_of_each_class_is_found(tmp_path, sizes, outputs, options):
    run = trained(tmp_path, *blobs(0, sizes), outputs, **options)
    x, y = blobs(1, [500] * len(sizes))
    logits = checked_output(run / "best.onnx", x)
    assert min(recalls(logits[:, 0] > 0 if outputs == 1 else logits.argmax(1), y)) > (0.7 if outputs < 4 else 0.55)
    assert best_by(run) == "balanced_accuracy"


def test_without_weights_the_rare_class_is_lost(tmp_path):
    run = trained(tmp_path, *blobs(0, [3920, 80]), 2, class_weights="none")
    x, y = blobs(1, [500, 500])
    assert recalls(checked_output(run / "last.onnx", x).argmax(1), y)[1] < 0.4


def test_a_rare_label_among_several_is_found(tmp_path):
    def sample(seed, shares):
        y = np.random.default_rng(seed).random((4000, 3)) < shares
        return noise(seed, 4000, 3) + np.float32(2 * y), np.float32(y)

    run = trained(tmp_path, *sample(0, [0.5, 0.3, 0.02]), 3)
    x, y = sample(1, [0.5, 0.3, 0.3])
    answers = checked_output(run / "best.onnx", x) > 0
    assert min(min(recalls(answers[:, label], y[:, label])) for label in range(3)) > 0.65


@pytest.mark.parametrize(("outputs", "positions"), [(1, (2, 4)), (1, (16,)), (3, (8,))])
def test_a_class_that_is_rare_among_positions_is_found(tmp_path, outputs, positions):
    sizes = [7840, 160] if outputs == 1 else [5000, 2840, 160]
    x, y = blobs(0, sizes)
    run = trained(tmp_path, x.reshape(-1, *positions, len(sizes)), y.reshape(-1, *positions), outputs)
    x, y = blobs(1, [800] * len(sizes))
    logits = checked_output(run / "best.onnx", x.reshape(-1, *positions, len(sizes))).reshape(len(y), -1)
    assert min(recalls(logits[:, 0] > 0 if outputs == 1 else logits.argmax(1), y)) > 0.6


@pytest.mark.parametrize("sizes", [[730, 270], [187, 35, 120], [500, 500, 2, 1]])
def test_uneven_classes_and_stray_samples_change_nothing(tmp_path, sizes):
    data = (*blobs(0, sizes), len(sizes))
    auto, none = (trained(tmp_path, *data, name=how, class_weights=how, steps=40) for how in ("auto", "none"))
    assert (auto / "best.onnx").read_bytes() == (none / "best.onnx").read_bytes()
    assert best_by(auto) == "accuracy"


def test_a_stray_sample_beside_a_rare_class_draws_no_answers(tmp_path):
    run = trained(tmp_path, *blobs(0, [3900, 100, 2]), 3)
    x, y = blobs(1, [500, 500, 0])
    answers = checked_output(run / "best.onnx", x).argmax(1)
    assert min(recalls(answers, y)) > 0.7 and np.mean(answers == 2) < 0.01


@pytest.mark.parametrize("sharing", [{}, dict(accumulate=3), dict(workers=2)])
@pytest.mark.parametrize("how", ["balanced", "auto"])
def test_steps_are_pytorchs_and_the_validation_loss_is_plain(tmp_path, how, sharing):
    x, y = blobs(0, [150, 36, 14])
    other = write_arrays(tmp_path / "val.npz", **dict(zip(["x", "target"], blobs(1, [20, 20, 20]), strict=True)))
    options = dict(
        optimizer="sgd",
        lr=0.1,
        schedule="constant",
        batch_size=50,
        steps=4,
        no_shuffle=True,
        val=other,
        class_weights=how,
    )
    run = trained(tmp_path, x, y, 3, **options, **sharing)

    own = {name: torch.tensor(value, requires_grad=True) for name, value in weights(tmp_path / "model.onnx").items()}
    factors = torch.tensor(compute_class_weight("balanced", classes=np.arange(3), y=y), dtype=torch.float32)
    optimizer = torch.optim.SGD(own.values(), lr=0.1)
    for inputs, targets in zip(torch.tensor(x).split(50), torch.tensor(y).split(50), strict=True):
        logits = (inputs @ own["w1"] + own["b1"]).relu() @ own["w2"] + own["b2"]
        if how == "auto":
            loss = torch.nn.functional.cross_entropy(logits - factors.log(), targets)
        else:
            loss = torch.nn.functional.cross_entropy(logits, targets, factors, reduction="sum") / 50
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    for name, value in weights(run / "last.onnx").items():
        np.testing.assert_allclose(value, own[name].detach(), atol=1e-5)
    scored = json.loads(onnxfit("eval", run / "last.onnx", other, json=True))
    assert logged(run, "eval")[-1]["metrics"] == pytest.approx(scored, rel=1e-5)
