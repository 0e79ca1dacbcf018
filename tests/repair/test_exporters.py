"""Files that are not PyTorch's usual export: training mode, onnxruntime's fusions, nested weights and old opsets."""

import copy
import json
import re

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from conftest import logged, onnxfit, refused, weights
from exporter_support import assert_close, descend, exported, noise, outputs, parsed, repairs, train, twin
from torch import nn
from torchvision.ops import StochasticDepth

TARGET = np.arange(16) % 3
ROWS, IMAGES = noise(16, 4), noise(16, 3, 8, 8)
TRAINING = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
FREE = {"dynamic_axes": {"x": {0: "batch"}}}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def convolutional(*middle):
    return nn.Sequential(nn.Conv2d(3, 4, 3), *middle, nn.Tanh(), nn.Flatten(), nn.Linear(144, 3))


def evaluated(module, x):
    return module.eval()(torch.tensor(x)).detach().numpy()


@pytest.mark.parametrize("opset", [9, 13, 17])
def test_batchnorm_in_training_mode_trains_as_in_pytorch_and_is_saved_for_inference(opset, tmp_path):
    module = convolutional(nn.BatchNorm2d(4, momentum=0.3))
    path = exported(copy.deepcopy(module), IMAGES[:2], tmp_path / "model.onnx", opset_version=opset, **TRAINING, **FREE)
    # The export runs the module once, which may move its statistics.
    stored = {name: torch.tensor(value) for name, value in weights(path).items()}
    module.load_state_dict(stored, strict=False)
    saved = train(tmp_path, path, IMAGES, TARGET)
    descend(lambda: module(torch.tensor(IMAGES)), module.parameters(), TARGET)
    assert_close(outputs(saved, IMAGES[:1])[0], evaluated(module, IMAGES[:1]))


DROPOUTS = {
    "elements": (nn.Dropout(0.5), {"opset_version": 13}),
    "elements, dynamo": (nn.Dropout(0.5), {"dynamo": True}),
    "samples": (StochasticDepth(0.5, "row"), {}),
    "samples, dynamo": (StochasticDepth(0.5, "row"), {"dynamo": True}),
    "channels, dynamo": (nn.Dropout2d(0.5), {"dynamo": True}),
}


@pytest.mark.parametrize("kind", DROPOUTS)
def test_dropout_in_training_mode_drops_only_while_training(kind, tmp_path):
    layer, how = DROPOUTS[kind]
    module = convolutional(layer).train()
    module[-1].weight.data *= 5
    path = exported(module, IMAGES[:2], tmp_path / "model.onnx", **how, **({} if "dynamo" in how else TRAINING))
    saved = train(tmp_path, path, IMAGES, TARGET, lr=1e-9, steps=200)

    losses = [row["loss"] for row in logged(saved.parent, "train")]
    loss = lambda: F.cross_entropy(module(torch.tensor(IMAGES)), torch.tensor(TARGET)).item()  # noqa: E731
    wanted = [loss() for _ in range(400)]
    assert np.mean(losses) == pytest.approx(np.mean(wanted), abs=0.4 * np.std(wanted))
    assert np.std(losses) == pytest.approx(np.std(wanted), rel=0.3)
    assert_close(outputs(saved, IMAGES)[0], evaluated(module, IMAGES))
    scored = json.loads(onnxfit("eval", path, tmp_path / "data.npz", "--json"))
    assert scored["loss"] == pytest.approx(loss(), rel=1e-3)


def mobile():
    """Depthwise convolutions, a residual connection, and each activation that onnxruntime fuses."""

    class Residual(nn.Sequential):
        def forward(self, x):
            return (x + super().forward(x)).relu()

    def block(inputs, outputs, groups, *activation):
        conv, norm = nn.Conv2d(inputs, outputs, 3, padding=1, groups=groups, bias=False), nn.BatchNorm2d(outputs)
        for values in [*norm.parameters(), norm.running_mean, norm.running_var]:
            nn.init.uniform_(values, 0.5, 1.5)
        return [conv, norm, *activation]

    body = [*block(3, 8, 1, nn.ReLU6()), *block(8, 8, 8, nn.LeakyReLU(0.2)), Residual(*block(8, 8, 1))]
    body += block(8, 8, 2, nn.Hardsigmoid())
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3))


def optimised(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_name("optimised.onnx"))
    onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return path.with_name("optimised.onnx")


@pytest.mark.parametrize("how", [{}, {"opset_version": 10}, {"dynamo": True}], ids=str)
def test_a_model_that_onnxruntime_fused_trains_as_its_source_does(how, tmp_path):
    path = exported(mobile().eval(), IMAGES[:1], tmp_path / "model.onnx", **how)
    fused = optimised(path)
    assert {"FusedConv", "FusedGemm"} <= {node.op_type for node in onnx.load(fused).graph.node}
    assert len(repairs(fused)["batchnorm"]) == 4
    saved = [train(tmp_path, model, IMAGES, TARGET, model.stem) for model in (fused, path)]
    assert_close(outputs(saved[0], IMAGES)[0], outputs(saved[1], IMAGES)[0])


def test_batchnorm_that_onnxruntime_itself_folded_comes_back(tmp_path):
    module = convolutional(nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1)).eval()
    module[1].running_mean += 0.5
    path = exported(module, IMAGES[:1], tmp_path / "model.onnx", do_constant_folding=False)
    assert len(repairs(optimised(path))["batchnorm"]) == 1


def tensor(values):
    return f"float{list(values.shape)} {{{', '.join(map(str, values.flat))}}}"


W, B, HEAD = noise(4, 4, scale=0.5), noise(4), noise(4, 3)
LAYER = f"w = Constant <value = {tensor(W)}> () b = Constant <value = {tensor(B)}> () p = MatMul(h, w) q = Add(p, b)"
UNUSED = noise(4, 4, seed=1)
NESTED = {
    "function": f"""
        g (float[N, 4] x) => (float[N, 3] y) {{ a = local.twice <slope = 0.25> (x) y = MatMul(a, head) }}
        <domain: "local", opset_import: ["" : 17, "local" : 1]>
        twice <slope> (x) => (y) {{ a = local.layer <s: float = @slope> (x) y = local.layer <s: float = @slope> (a) }}
        <domain: "local", opset_import: ["" : 17]>
        layer <s> (h) => (k) {{ {LAYER} k = LeakyRelu <alpha: float = @s> (q) }}
    """,
    "loop": f"""
        g (float[N, 4] x) => (float[N, 3] y) {{
            two = Constant <value = int64 {{2}}> ()
            a = Loop(two, "", x) <body = body (int64 i, bool go, float[N, 4] h) => (bool on, float[N, 4] k) {{
                {LAYER} k = LeakyRelu <alpha = 0.25> (q) on = Identity(go)
            }}>
            y = MatMul(a, head)
        }}
    """,
    "branch": f"""
        g (float[N, 4] x) => (float[N, 3] y) {{
            shape = Shape <start = 1> (x)
            four = Constant <value_ints = [4]> ()
            is_four = Equal(shape, four)
            h = Identity(x)
            a = If(is_four) <
                then_branch = used () => (float[N, 4] k) {{
                    {LAYER} r = LeakyRelu <alpha = 0.25> (q)
                    s = MatMul(r, w) t = Add(s, b) k = LeakyRelu <alpha = 0.25> (t)
                }},
                else_branch = unused () => (float[N, 4] k) {{
                    w = Constant <value = {tensor(UNUSED)}> () k = MatMul(h, w)
                }}
            >
            y = MatMul(a, head)
        }}
    """,
}


@pytest.mark.parametrize("place", NESTED)
def test_nested_weights_train_and_stay_shared(place, tmp_path):
    def forward(x, w, b, head):
        return F.leaky_relu(F.leaky_relu(x @ w + b, 0.25) @ w + b, 0.25) @ head

    saved = train(tmp_path, parsed(NESTED[place], head=HEAD), ROWS, TARGET)
    assert_close(outputs(saved, ROWS)[0], twin(forward, ROWS, TARGET, w=W, b=B, head=HEAD))


def test_a_branch_that_is_never_taken_keeps_its_weights(tmp_path):
    saved = train(tmp_path, parsed(NESTED["branch"], head=HEAD), ROWS, TARGET, optimizer="adamw", weight_decay=0.5)
    assert any(np.array_equal(values, UNUSED) for values in weights(saved).values())


def test_functions_that_double_at_each_level_are_refused(tmp_path):
    header = '<domain: "local", opset_import: ["" : 17, "local" : 1]>'
    levels = [f"{header} f{i} (x) => (y) {{ a = local.f{i + 1}(x) y = local.f{i + 1}(a) }}" for i in range(40)]
    text = "g (float[N, 4] x) => (float[N, 4] y) { y = local.f0(x) }" + " ".join(levels)
    onnx.save(parsed(f"{text} {header} f40 (x) => (y) {{ y = Relu(x) }}"), tmp_path / "model.onnx")
    assert "past the limit" in refused("inspect", tmp_path / "model.onnx")


@pytest.mark.parametrize("opset", [7, 8, 9, 10])
def test_a_freed_batch_is_legal_in_an_old_opset(opset, tmp_path):
    text = "g (float[1, 2, 2] x) => (float[1, 3] y) { rows = Reshape(x, shape) y = Gemm(rows, head, b) }"
    model, x = parsed(text, opset, shape=np.int64([1, 4]), head=HEAD, b=B[:3]), ROWS.reshape(-1, 2, 2)
    # Files of that age list their weights among the inputs.
    model.ir_version = 3
    describe = onnx.helper.make_tensor_value_info
    model.graph.input.extend(describe(each.name, each.data_type, each.dims) for each in model.graph.initializer)
    saved = train(tmp_path, model, x, TARGET)
    assert onnx.load(saved).opset_import[0].version == opset
    assert_close(outputs(saved, x)[0], twin(lambda x, w, b: x @ w + b, ROWS, TARGET, w=HEAD, b=B[:3]))


@pytest.mark.parametrize("indices", [np.int64([1, 5, 9]), np.int64([[0, 1], [1, 2], [3, 0]])], ids=["flat", "by axis"])
def test_a_sparse_weight_trains(indices, tmp_path):
    model, values = parsed("g (float[N, 4] x) => (float[N, 3] y) { y = MatMul(x, w) }"), np.float32([1, -2, 0.5])
    stored = map(onnx.numpy_helper.from_array, (values, indices), ("w", ""))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*stored, [4, 3]))
    dense = np.zeros((4, 3), "f")
    dense.flat[[1, 5, 9]] = values
    saved = train(tmp_path, model, ROWS, TARGET)
    assert_close(outputs(saved, ROWS)[0], twin(lambda x, w: x @ w, ROWS, TARGET, w=dense))

    model.graph.sparse_initializer[0].dims[0] = 2
    onnx.save(model, tmp_path / "model.onnx")
    assert "tensor 'w': an index is outside" in refused("inspect", tmp_path / "model.onnx")


@pytest.mark.parametrize("kind", ["fused", "keras", "mode", "nested"])
def test_a_run_of_the_first_edition_resumes_with_its_own_repairs(kind, tmp_path):
    x, model = IMAGES, tmp_path / "model.onnx"
    if kind == "fused":
        model = optimised(exported(mobile().eval(), x[:1], model))
    elif kind == "mode":
        exported(convolutional(nn.BatchNorm2d(4)), x[:2], model, **TRAINING, **FREE)
    elif kind == "keras":
        text = "g (float[N, 4] x) => (float[N, 3] y) { y = MatMul(x, head) }"
        x, model = ROWS, parsed(text, producer="tf2onnx", head=HEAD)
    else:
        x, model = ROWS, parsed(NESTED["function"], head=HEAD)
    old = train(tmp_path, model, x, TARGET, no_repair=kind)
    config = old.with_name("config.toml")
    settings, removed = re.subn(r"(?m)^(edition|facts-checksum|no-repair) = .*\n", "", config.read_text())
    assert removed == 3
    config.write_text(settings)
    resumed = train(tmp_path, model, x, TARGET, resume=True, steps=6)
    without = train(tmp_path, model, x, TARGET, "without", no_repair=kind, steps=6)
    repaired = train(tmp_path, model, x, TARGET, "repaired", steps=6)
    assert onnx.load(resumed).graph == onnx.load(without).graph != onnx.load(repaired).graph
