"""A new head starts as a linear probe, and the rest of a trained model is moved at a rate that suits it."""

import copy

import numpy as np
import pytest
import torch
from conftest import checked_output, logged, onnxfit, weights
from onnx_support import Module, evaluate, export, messages, noise, write_arrays, write_colours
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

UNTOUCHED = dict(steps=1, lr=0, batch_size=256, val="none")


def pretrained(module):
    """Rows of their own sizes and stored statistics are what training leaves."""
    torch.manual_seed(0)
    with torch.no_grad():
        for layer in module.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                layer.reset_parameters()
                layer.weight.transpose(0, -1).mul_(torch.linspace(0.3, 3, len(layer.weight)))
            if isinstance(layer, nn.BatchNorm2d):
                layer.running_mean.normal_(0, 0.3)
                layer.running_var.uniform_(0.5, 2)
    return module.eval()


def stem():
    return [nn.Conv2d(3, 24, 3, bias=False), nn.BatchNorm2d(24), nn.ReLU()]


def pooled(*last):
    return nn.Sequential(*stem(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), *last)


def tokens():
    def forward(own, x):
        return own.block(own.patches(x).flatten(2).transpose(1, 2))

    return Module(forward, patches=nn.Conv2d(3, 24, 4, 4), block=nn.Sequential(nn.Linear(24, 24), nn.LayerNorm(24)))


# Each with what gives its features.
BACKBONES = {
    "dense head": (lambda: pooled(nn.Linear(24, 50)), lambda own, x: own[:-1](x)),
    "softmax": (lambda: pooled(nn.Linear(24, 50), nn.Softmax(1)), lambda own, x: own[:-2](x)),
    "head at each position": (
        lambda: nn.Sequential(*stem(), nn.Conv2d(24, 50, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        lambda own, x: own[:3](x).mean((2, 3)),
    ),
    "feature maps": (lambda: nn.Sequential(*stem()), lambda own, x: own(x).mean((2, 3))),
    "hidden states": (tokens, lambda own, x: own(x).mean(1)),
}


def samples(seed, count):
    """Far from what the statistics were measured on."""
    colours = noise(seed, count, 3)
    return np.float32(1 + colours[:, :, None, None] + noise(seed + 1, count, 3, 8, 8, scale=0.5)), colours


def saved(module, path):
    axes = {"x": {0: "n"}, "y": {0: "n"}}
    return export(module, {"x": torch.zeros(2, 3, 8, 8)}, path, dynamic_axes=axes, do_constant_folding=False)


@pytest.mark.parametrize("kind", BACKBONES)
def test_a_new_head_starts_as_good_as_a_cross_validated_probe(tmp_path, kind):
    make, features = BACKBONES[kind]
    module = pretrained(make())
    (x, colours), (new, new_colours) = samples(0, 240), samples(2, 2000)
    data = write_arrays(tmp_path / "data.npz", x=x, target=colours.argmax(1))
    onnxfit("train", saved(module, tmp_path / "model.onnx"), data, out=tmp_path / "run", **UNTOUCHED)
    with torch.no_grad():
        seen, unseen = (features(module, torch.from_numpy(own)).numpy() for own in (x, new))
    probe = make_pipeline(StandardScaler(), LogisticRegressionCV(max_iter=1000)).fit(seen, colours.argmax(1))
    accuracy = np.mean(checked_output(tmp_path / "run/last.onnx", new).argmax(1) == new_colours.argmax(1))
    assert accuracy > max(probe.score(unseen, new_colours.argmax(1)) - 0.02, 0.85)
    # The first step normalises by its own batch, and must still see the features that the probe was fitted to.
    assert logged(tmp_path / "run", "train")[0]["loss"] < 0.3


def test_numbers_and_several_labels_are_probed_too(tmp_path):
    module = pretrained(pooled(nn.Linear(24, 50)))
    model, ((x, colours), (new, new_colours)) = (
        saved(module, tmp_path / "model.onnx"),
        (samples(0, 240), samples(2, 500)),
    )
    for name, target in dict(numbers=5000 + 300 * colours[:, :2], labels=np.uint8(colours > 0)).items():
        data = write_arrays(tmp_path / f"{name}.npz", x=x, target=target)
        onnxfit("train", model, data, out=tmp_path / name, **UNTOUCHED)
    with torch.no_grad():
        seen, unseen = (module[:-1](torch.from_numpy(own)).numpy() for own in (x, new))
    ridge = make_pipeline(StandardScaler(), RidgeCV()).fit(seen, colours[:, :2]).score(unseen, new_colours[:, :2])
    assert r2_score(5000 + 300 * new_colours[:, :2], checked_output(tmp_path / "numbers/last.onnx", new)) > ridge - 0.01
    assert np.mean((checked_output(tmp_path / "labels/last.onnx", new) > 0) == (new_colours > 0)) > 0.93


def test_a_plain_loop_has_no_probe_and_a_runs_configuration_gives_the_same_run(tmp_path):
    model, (x, colours) = saved(pretrained(pooled(nn.Linear(24, 50))), tmp_path / "model.onnx"), samples(0, 240)
    data = write_arrays(tmp_path / "data.npz", x=x, target=colours.argmax(1))
    onnxfit("train", model, data, out=tmp_path / "plain", optimizer="sgd", **UNTOUCHED)
    assert evaluate(tmp_path / "plain/last.onnx", data)["loss"] > 0.8
    onnxfit("train", model, data, out=tmp_path / "first", steps=9, relative_lr=True)
    onnxfit("train", model, data, out=tmp_path / "again", config=tmp_path / "first/config.toml", threads=1)
    assert (tmp_path / "again/last.onnx").read_bytes() == (tmp_path / "first/last.onnx").read_bytes()


def test_a_relative_rate_moves_large_and_small_weights_alike(tmp_path):
    """Before a BatchNorm, the size of a layer's weights changes nothing else."""
    small, (x, colours) = pretrained(pooled(nn.Linear(24, 50))), samples(0, 240)
    large, data = copy.deepcopy(small), write_arrays(tmp_path / "data.npz", x=x, target=colours.argmax(1))
    for tensor, factor in [(large[0].weight.data, 4), (large[1].running_mean, 4), (large[1].running_var, 16)]:
        tensor *= factor
    moves = []
    for name, module in dict(small=small, large=large).items():
        model = saved(module, tmp_path / f"{name}.onnx")
        onnxfit("train", model, data, out=tmp_path / name, steps=20, lr=1e-3, relative_lr=True)
        before, after = (weights(path)["0.weight"] for path in (model, tmp_path / name / "last.onnx"))
        moves.append(np.linalg.norm(after - before) / np.linalg.norm(before))
    assert moves[0] > 0.01 and moves[1] == pytest.approx(moves[0], rel=0.15)


def test_a_backbones_first_layers_stay_on_a_few_images_unless_they_are_unfrozen(tmp_path):
    layers = [layer for _ in range(4) for layer in (nn.Conv2d(128, 128, 3, padding=1), nn.ReLU())]
    module = nn.Sequential(nn.Conv2d(3, 128, 1), *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 50))
    model, data = saved(pretrained(module), tmp_path / "model.onnx"), write_colours(tmp_path / "data", size=(8, 8))
    for name, options in dict(usual={}, all=dict(unfreeze="*")).items():
        log = messages("train", model, data, out=tmp_path / name, steps=3, normalize="unit", **options)
        before, after = weights(model), weights(tmp_path / name / "last.onnx")
        moved = [not np.array_equal(before[weight], after[weight]) for weight in ["0.weight", "7.weight"]]
        assert moved == [name == "all", True] and "changes nothing" not in log
