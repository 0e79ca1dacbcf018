"""Models exported as users export them, in eval mode at one batch size, must train as their PyTorch twins do."""

import copy
import json
import subprocess
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from conftest import CLASSES, command, logged, onnxfit, weights
from onnxruntime.quantization import quantize_dynamic
from PIL import Image
from torch import nn

PLAIN = {
    "optimizer": "sgd",
    "lr": 0.1,
    "schedule": "constant",
    "batchnorm": "keep",
    "head": "keep",
    "val": "none",
    "no_shuffle": True,
}
TOKENS = 11


class Vit(nn.Module):
    """A class token, attention that merges the batch with its heads, and untrained norms that exporters merge."""

    def __init__(self):
        super().__init__()
        self.patches, self.token = nn.Conv2d(3, 8, 4, 4), nn.Parameter(torch.randn(1, 1, 8))
        self.before, self.after = nn.LayerNorm(8), nn.LayerNorm(8)
        self.attention, self.head = nn.MultiheadAttention(8, 2, batch_first=True), nn.Linear(8, CLASSES)

    def forward(self, x):
        x = torch.cat([self.token.expand(len(x), -1, -1), self.patches(x).flatten(2).transpose(1, 2)], 1)
        normed = self.before(x)
        return self.head(self.after(x + self.attention(normed, normed, normed)[0])[:, 0])


class Speller(nn.Module):
    """A sine table, zero states, a lookup by each sample's position, and an output layer tied to the embedding."""

    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(TOKENS, 8), nn.LSTM(8, 8, batch_first=True)
        angles = torch.arange(6)[:, None] * 0.3 ** torch.arange(4)
        self.register_buffer("positions", torch.cat([angles.sin(), angles.cos()], 1)[None])
        self.head = nn.Linear(8, TOKENS, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, x):
        states = self.lstm(self.embed(x) + self.positions, (torch.zeros(1, len(x), 8), torch.zeros(1, len(x), 8)))[0]
        return self.head(states)[torch.arange(len(x)), x[:, -1].clamp(max=5)]


class Pyramid(nn.Module):
    """Folded BatchNorm, GroupNorm, and sizes that follow the image's."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU())
        self.down = nn.Sequential(nn.Conv2d(4, 4, 3, 2, 1), nn.GroupNorm(2, 4), nn.Tanh())
        self.head = nn.Linear(4, CLASSES)
        for values in [*self.stem[1].parameters(), self.stem[1].running_mean, self.stem[1].running_var]:
            nn.init.uniform_(values, 0.5, 1.5)

    def forward(self, x):
        x = self.stem(x)
        x = x + F.interpolate(self.down(x), size=[int(side) for side in x.shape[2:]], mode="bilinear")
        return self.head(x.view(len(x), 4, -1).mean(2))


class Translator(nn.Module):
    """A learned state and number, weights that reach the loss only as a state, and a layer that is called twice."""

    def __init__(self):
        super().__init__()
        self.embed, self.encoder, self.decoder = nn.Embedding(TOKENS, 8), nn.GRU(8, 8), nn.GRU(8, 8)
        self.h0, self.temperature = nn.Parameter(torch.randn(1, 1, 8)), nn.Parameter(torch.tensor(1.5))
        self.twice, self.head = nn.Linear(8, 8), nn.Linear(8, CLASSES)
        self.register_buffer("eps", torch.tensor(0.25))

    def forward(self, x):
        words = self.embed(x).transpose(0, 1)
        states = self.decoder(words, self.encoder(words, self.h0.expand(1, x.size(0), 8).contiguous())[1])[0]
        return self.head(self.twice(self.twice(states).tanh())[1] + self.eps) * self.temperature


class Anchored(nn.Module):
    """Two maps in a row, a decoding layer that counts, and anchors and strides that the export stores for one size."""

    def __init__(self):
        super().__init__()
        self.levels = nn.ModuleList([nn.Conv2d(3, 16, 2, 2), nn.Conv2d(3, 16, 4, 4)])
        self.decode, self.head = nn.Conv1d(16, 2, 1, groups=2, bias=False), nn.Linear(2, CLASSES)
        self.decode.requires_grad_(False).weight.copy_(torch.arange(16.0).view(2, 8, 1))

    def forward(self, x):
        height, width = map(int, x.shape[2:])
        grids = {stride: np.mgrid[: height // stride, : width // stride].reshape(2, -1) for stride in (2, 4)}
        anchors = torch.tensor(np.hstack(list(grids.values())) + 0.5).float()
        strides = torch.tensor(np.hstack([np.full(grid.shape[1], stride) for stride, grid in grids.items()])).float()
        row = torch.cat([level(x).view(len(x), 16, -1) for level in self.levels], 2)
        return self.head(((anchors - self.decode(row.softmax(1))) * strides).mean(2) / 10)


class Gem(nn.Module):
    """Pooling that learns its exponent."""

    def __init__(self):
        super().__init__()
        self.body, self.p, self.head = nn.Conv2d(3, 4, 3), nn.Parameter(torch.tensor([3.0])), nn.Linear(4, CLASSES)

    def forward(self, x):
        return self.head(self.body(x).clamp(min=1e-6).pow(self.p).mean((2, 3)).pow(1 / self.p))


class Standardised(nn.Module):
    """A convolution whose weights pass through a BatchNorm with no running statistics, as in BiT and NFNet."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Conv2d(3, 4, 3), nn.Linear(4, CLASSES)

    def forward(self, x):
        weight = F.batch_norm(self.body.weight.reshape(1, 4, -1), None, None, training=True, momentum=0.0)
        return self.head(F.conv2d(x, weight.reshape(4, 3, 3, 3), self.body.bias).tanh().mean((2, 3)))


class Mixer(nn.Linear):
    def forward(self, x):
        return super().forward(x + x.mean(0))


@dataclass
class Export:
    module: nn.Module
    x: torch.Tensor
    target: torch.Tensor
    path: Path

    def train(self, folder, model=None, **options):
        np.savez(folder / "data.npz", x=self.x.numpy(), target=self.target.numpy())
        options = PLAIN | {"steps": 3, "batch_size": len(self.x)} | options
        onnxfit("train", model or self.path, folder / "data.npz", out=folder / "run", **options)
        return folder / "run/last.onnx"

    def twin(self, module=None, training=False):
        """The module after the same steps."""
        module = copy.deepcopy(module or self.module).train(training)
        optimizer = torch.optim.SGD(module.parameters(), PLAIN["lr"])
        for _ in range(3):
            optimizer.zero_grad()
            F.cross_entropy(module(self.x), self.target).backward()
            optimizer.step()
        return module.eval()


def export(kind, folder, dynamo=False, batch=1):
    torch.manual_seed(0)
    module = (Mixer(4, CLASSES) if kind is Mixer else kind()).eval()
    x = (
        torch.randint(TOKENS, (9, 6))
        if kind in (Speller, Translator)
        else torch.randn((9, 4) if kind is Mixer else (9, 3, 8, 8))
    )
    path = folder / "model.onnx"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, (x[:batch],), path, input_names=["x"], output_names=["y"], dynamo=dynamo)
    return Export(module, x, torch.arange(9) % CLASSES, path)


@pytest.fixture(scope="module", params=[False, True], ids=["legacy", "dynamo"])
def exports(request, tmp_path_factory):
    kinds = (Vit, Speller, Translator, Pyramid, Anchored, Gem)
    return {kind: export(kind, tmp_path_factory.mktemp("export"), request.param) for kind in kinds}


def output(path, x):
    onnx.checker.check_model(path, full_check=True)
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"x": x.numpy()})[0]


def assert_computes(path, module, x):
    np.testing.assert_allclose(output(path, x), module(x).detach(), rtol=1e-3, atol=1e-4)


def inspect(path):
    return json.loads(onnxfit("inspect", path, "--json"))


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def images(folder):
    random = np.random.default_rng(0)
    for label in range(CLASSES):
        (folder / str(label)).mkdir(parents=True)
        Image.fromarray(random.integers(0, 256, (20, 20, 3), dtype=np.uint8)).save(folder / f"{label}/0.png")
    return folder


@pytest.mark.parametrize("kind", [Vit, Speller, Translator, Anchored, Gem])
def test_an_export_trains_as_its_twin_does_at_any_batch_size(exports, kind, tmp_path):
    case = exports[kind]
    assert all(repair["applied"] for repair in inspect(case.path)["repairs"])
    saved, twin = case.train(tmp_path), case.twin()
    for size in (1, 2, 9):
        assert_computes(saved, twin, case.x[:size])


def test_standardised_weights_stay_so_while_they_train(tmp_path):
    case = export(Standardised, tmp_path)
    assert_computes(case.train(tmp_path), case.twin(), case.x)


@pytest.mark.parametrize("kind", [Vit, Speller])
def test_a_baked_batch_of_several_is_freed(kind, tmp_path):
    case = export(kind, tmp_path, batch=4)
    assert_computes(case.train(tmp_path), case.twin(), case.x[:7])


def test_a_batch_axis_that_was_only_renamed_is_freed(exports, tmp_path):
    case = exports[Vit]
    model = onnx.load(case.path)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "N"
    onnx.save(model, tmp_path / "renamed.onnx")
    assert_computes(case.train(tmp_path, tmp_path / "renamed.onnx"), case.twin(), case.x)


def test_a_model_that_mixes_samples_keeps_its_batch_size_and_says_why(tmp_path):
    case = export(Mixer, tmp_path)
    [repair] = inspect(case.path)["repairs"]
    assert not repair["applied"]
    assert "ReduceMean" in repair["summary"]
    saved = case.train(tmp_path, lr=1e-9)
    assert inspect(saved)["fixed_batch_size"] == 1
    assert_computes(saved, case.module, case.x[:1])


def test_repairs_can_be_turned_off(exports, tmp_path):
    case = exports[Speller]
    saved = case.train(tmp_path, no_repair="batch,tables")
    assert onnx.load(saved).graph.input[0].type.tensor_type.shape.dim[0].dim_value == 1
    assert not np.array_equal(weights(saved)["positions"], case.module.positions)


def test_anonymous_weights_can_be_frozen_by_a_readable_name(exports, tmp_path):
    case = exports[Pyramid]
    [stored] = [row["name"] for row in inspect(case.path)["weights"] if "down.1.weight" in (row["alias"], row["name"])]
    before, after = weights(case.path), weights(case.train(tmp_path, freeze="down.1.w*"))
    assert np.array_equal(before[stored], after[stored])
    assert not np.array_equal(before["down.0.weight"], after["down.0.weight"])


def test_restored_batchnorm_trains_as_pytorch_does_and_is_folded_again(exports, tmp_path):
    case = exports[Pyramid]
    module = copy.deepcopy(case.module)
    folded = nn.utils.fuse_conv_bn_eval(module.stem[0], module.stem[1])
    conv, norm = module.stem[:2]
    with torch.no_grad():
        variance, mean = torch.var_mean(folded(case.x), (0, 2, 3), correction=0)
        conv.weight.copy_(folded.weight)
        norm.weight.copy_((variance + norm.eps).sqrt())
        norm.bias.copy_(mean)
        norm.running_mean.copy_(mean - folded.bias)
        norm.running_var.copy_(variance)
    saved = case.train(tmp_path, batchnorm="auto")
    original_loss = F.cross_entropy(case.module(case.x), case.target).item()
    assert_computes(saved, case.twin(module, training=True), case.x)
    assert logged(saved.parent, "train")[0]["loss"] == pytest.approx(original_loss, rel=0.05)
    assert "BatchNormalization" not in operators(saved)


class Faint(Pyramid):
    """Untrained, with BatchNorm scales near zero, as transformers draws RT-DETR's."""

    def __init__(self):
        super().__init__()
        self.stem[1].reset_parameters()
        nn.init.normal_(self.stem[1].weight, std=0.002)


def test_fresh_weights_that_folding_shrank_train_at_an_ordinary_length(tmp_path):
    case = export(Faint, tmp_path)
    module = copy.deepcopy(case.module)
    conv, norm = module.stem[:2]
    with torch.no_grad():
        conv.weight.copy_(F.normalize(nn.utils.fuse_conv_bn_eval(conv, norm).weight, dim=(1, 2, 3)))
    norm.reset_parameters()
    assert_computes(case.train(tmp_path, batchnorm="auto"), case.twin(module, training=True), case.x)


@pytest.mark.parametrize("kind", [Pyramid, Anchored])
def test_a_convolutional_model_takes_another_image_size(exports, kind, tmp_path):
    case = exports[kind]
    options = PLAIN | {"lr": 1e-9, "steps": 1, "image_size": "12x16"}
    onnxfit("train", case.path, images(tmp_path / "images"), out=tmp_path / "run", **options)
    assert_computes(tmp_path / "run/last.onnx", case.module, torch.randn(2, 3, 12, 16))


def test_weights_in_constant_nodes_train(exports, tmp_path):
    case = exports[Vit]
    model = onnx.load(case.path)
    for tensor in model.graph.initializer:
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor))
    del model.graph.initializer[:]
    onnx.save(model, tmp_path / "constants.onnx")
    assert_computes(case.train(tmp_path, tmp_path / "constants.onnx"), case.twin(), case.x)


def test_half_precision_is_saved_as_half_precision(tmp_path):
    case = export(Pyramid, tmp_path)
    half = tmp_path / "half.onnx"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(case.module.half(), (case.x[:1].half(),), half, input_names=["x"], dynamo=False)
    saved = case.train(tmp_path, half, batchnorm="restore")
    assert {values.dtype for values in weights(saved).values()} == {np.dtype(np.float16)}
    loss = F.cross_entropy(torch.tensor(output(saved, case.x.half())).float(), case.target)
    assert loss < F.cross_entropy(case.module.float()(case.x), case.target)


def test_quantized_convolutions_are_refused(tmp_path):
    case = export(Gem, tmp_path)
    quantize_dynamic(case.path, tmp_path / "int8.onnx")
    np.savez(tmp_path / "data.npz", x=case.x.numpy(), target=case.target.numpy())
    words = command("train", tmp_path / "int8.onnx", tmp_path / "data.npz", out=tmp_path / "run")
    done = subprocess.run(words, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2
    assert "use the float model" in done.stderr
