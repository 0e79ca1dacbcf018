"""Twenty steps of `onnxfit train` against the same loop in PyTorch."""

import itertools
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import cnn, command, logged, mlp, onnxfit, weights
from torch import nn, optim

STEPS, BATCH_SIZE = 20, 16
PLAIN_LOOP = dict(
    steps=STEPS,
    batch_size=BATCH_SIZE,
    weight_decay=0,
    schedule="constant",
    warmup=0,
    clip_norm=0,
    ema=0,
    label_smoothing=0,
    no_shuffle=True,
    augment="none",
    batchnorm="keep",
    head="keep",
    val="none",
)
# The command's options, then PyTorch's class and what it needs besides the rate and the weight decay.
OPTIMIZERS = {
    "sgd": (dict(optimizer="sgd", lr=0.1, momentum=0), optim.SGD, {}),
    "momentum": (dict(optimizer="sgd", lr=0.05, momentum=0.8), optim.SGD, dict(momentum=0.8)),
    "nesterov": (dict(optimizer="nesterov", lr=0.05, momentum=0.8), optim.SGD, dict(momentum=0.8, nesterov=True)),
    "adam": (dict(optimizer="adam", lr=0.005), optim.Adam, {}),
    "adamw": (dict(optimizer="adamw", lr=0.005, momentum=0.8), optim.AdamW, dict(betas=(0.8, 0.999))),
    "adagrad": (dict(optimizer="adagrad", lr=0.02), optim.Adagrad, {}),
    "rmsprop": (dict(optimizer="rmsprop", lr=0.002), optim.RMSprop, {}),
}
both_networks = pytest.mark.parametrize("network", [mlp, cnn])


def torch_losses(case, optimizer, criterion, clip_norm, parts):
    """Trains the case's module. Each epoch ends with a short batch."""
    batches = [torch.from_numpy(array).split(BATCH_SIZE) for array in (case.inputs, case.targets)]
    losses = []
    for inputs, targets in itertools.islice(itertools.cycle(zip(*batches, strict=True)), STEPS):
        optimizer.zero_grad()
        pieces = zip(inputs.chunk(parts), targets.chunk(parts), strict=True)
        loss = sum(criterion(case.module(x), y) * len(x) for x, y in pieces) / len(inputs)
        loss.backward()
        if clip_norm:
            assert nn.utils.clip_grad_norm_(case.module.parameters(), clip_norm) > clip_norm
        optimizer.step()
        losses.append(loss.item())
    return losses


def assert_follows_pytorch(case, optimizer="momentum", criterion=nn.functional.cross_entropy, **options):
    chosen, torch_class, torch_options = OPTIMIZERS[optimizer]
    options = PLAIN_LOOP | chosen | options
    run = case.train(**options)
    oracle = torch_class(case.module.parameters(), options["lr"], weight_decay=options["weight_decay"], **torch_options)
    expected = torch_losses(case, oracle, criterion, options["clip_norm"], options.get("accumulate", 1))

    rows = logged(run, "train")
    assert [row["step"] for row in rows] == list(range(1, STEPS + 1))
    np.testing.assert_allclose([row["loss"] for row in rows], expected, rtol=1e-4)
    saved = weights(run / "last.onnx")
    for name, value in case.module.state_dict().items():
        if value.is_floating_point():
            np.testing.assert_allclose(saved[name], value, rtol=1e-3, atol=1e-4, err_msg=name)


@both_networks
@pytest.mark.parametrize("weight_decay", [0, 0.1])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_optimizer(make_case, network, optimizer, weight_decay):
    assert_follows_pytorch(make_case(network), optimizer, weight_decay=weight_decay)


@both_networks
@pytest.mark.parametrize(
    "options", [dict(clip_norm=0.1), dict(accumulate=2), dict(clip_norm=0.1, accumulate=2)], ids=str
)
def test_clipping_and_accumulation(make_case, network, options):
    assert_follows_pytorch(make_case(network), **options)


def test_uneven_parts_weigh_by_their_samples(make_case):
    assert_follows_pytorch(make_case(mlp), accumulate=3)


def test_label_smoothing(make_case):
    assert_follows_pytorch(make_case(mlp), criterion=nn.CrossEntropyLoss(label_smoothing=0.2), label_smoothing=0.2)


@both_networks
@pytest.mark.parametrize("outputs", [1, 3])
def test_regression(make_case, network, outputs):
    assert_follows_pytorch(make_case(network, outputs=outputs, regress=True), "adam", nn.MSELoss())


def test_frozen_weights(make_case):
    case = make_case(mlp)
    case.module[0].requires_grad_(False)
    assert_follows_pytorch(case, freeze="0.*", weight_decay=0.1)


def test_a_new_head_takes_its_own_rate(make_case):
    case, options = make_case(mlp), PLAIN_LOOP | dict(optimizer="sgd", momentum=0, head="new", steps=1)
    runs = [
        case.train(f"{lr}-{factor}", **options, lr=lr, head_lr_factor=factor) for lr, factor in [(1, 1), (1, 4), (4, 1)]
    ]
    slow, mixed, fast = (weights(run / "last.onnx") for run in runs)
    for name, value in mixed.items():
        np.testing.assert_allclose(value, (slow if name[0] in "02" else fast)[name], atol=1e-6, err_msg=name)


def test_frozen_statistics(make_case):
    case = make_case(cnn)
    case.module.eval()
    assert_follows_pytorch(case, batchnorm="freeze")


def test_a_profile_names_kinds_and_nodes(make_case):
    case = make_case(cnn)
    lines = onnxfit("train", case.model, case.data, out=case.model.parent / "run", steps=4, profile=True).splitlines()
    rows = {name: columns for *columns, name in (line.split(maxsplit=3) for line in lines if "%" in line)}
    assert float(rows["convolution"][2]) > 0 < float(rows["/0/Conv: convolution"][0])
    assert (rows["batch norm and max pool"][2], rows["all"][1]) == ("-", "100.0%")
    taken, bound, cause = next(line for line in lines if line.endswith("  all steps")).split()[:3]
    assert taken == rows["all"][0] and float(bound) > 0 and cause in ("arithmetic", "memory")


@pytest.mark.parametrize("activation", [nn.ReLU6, nn.Hardswish, nn.SiLU, nn.GELU])
def test_activations_after_batch_norm(make_case, activation):
    def network(outputs):
        layers, shape = cnn(outputs)
        layers[2], layers[6] = activation(), activation()
        nn.init.constant_(layers[5].weight, 3)
        return layers, shape

    assert_follows_pytorch(make_case(network), lr=0.005)


@both_networks
def test_bf16_stays_near_float32(make_case, network):
    if "avx512_bf16" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("this CPU has no AVX-512 BF16")
    case = make_case(network, width=64)
    runs = [case.train(precision, precision=precision, **PLAIN_LOOP, lr=1e-4) for precision in ("f32", "bf16")]
    exact, rounded = ([row["loss"] for row in logged(run, "train")] for run in runs)
    assert rounded != exact
    np.testing.assert_allclose(rounded, exact, rtol=0.02)


def test_bf16_without_its_instruction_says_so_and_is_float32(make_case, monkeypatch):
    monkeypatch.setenv("ONNXFIT_ISA", "portable")
    case = make_case(mlp, width=64)
    run = case.model.parent / "bf16"
    words = command("train", case.model, case.data, out=run, steps=3, precision="bf16")
    assert "needs AVX-512 BF16" in subprocess.run(words, capture_output=True, text=True, check=True).stderr
    np.testing.assert_equal(weights(run / "last.onnx"), weights(case.train(steps=3) / "last.onnx"))
