"""Which output is scored, what its numbers mean, and what becomes of the others when the head changes."""

import re

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from conftest import logged, predictions, refused
from exporter_support import parsed
from onnx_support import Module, checked_session, evaluate, export, messages, noise, ports, train, write_arrays
from torch import nn

X = noise(0, 200, 8)
CLASSES = X[:, 5:].argmax(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def data(tmp_path):
    return write_arrays(tmp_path / "data.npz", x=X, target=CLASSES)


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 16), nn.ReLU(), nn.Linear(16, outputs))


def exported(module, folder, outputs=("y",), **options):
    free = {name: {0: "batch"} for name in ("x", *outputs)}
    return export(module, {"x": torch.rand(2, 8)}, folder / "model.onnx", outputs, dynamic_axes=free, **options)


MIXTURES = {
    "ensemble": lambda m, x: (m.a(x).softmax(1) + m.b(x).softmax(1)) / 2,
    "mirrored": lambda m, x: (m.a(x).softmax(1) + m.a(-x).softmax(1)) / 2,
    "prior": lambda m, x: F.normalize(m.a(x).softmax(1) * torch.tensor([0.2, 0.3, 0.5]), p=1),
    "one against the rest": lambda m, x: F.normalize(m.a(x).sigmoid(), p=1),
}


@pytest.mark.parametrize("kind", [*MIXTURES, "function"])
def test_probabilities_get_no_second_softmax(tmp_path, data, kind):
    if kind == "function":
        module = nn.Sequential(mlp(8, 3), nn.Softmax(1))
        model = exported(module, tmp_path, export_modules_as_functions={nn.Softmax, nn.Linear}, opset_version=17)
    else:
        model = exported(Module(MIXTURES[kind], a=mlp(8, 3), b=nn.Linear(8, 3)), tmp_path)
    last, metrics = train(model, data, steps=50)
    for path, loss in [(model, evaluate(model, data)["loss"]), (last, metrics["loss"])]:
        (shares,) = checked_session(path).run(None, {"x": X})
        assert loss == pytest.approx(-np.log(shares[np.arange(len(X)), CLASSES]).mean(), rel=1e-3)
        assert predictions(path, data)[0]["score"] == pytest.approx(shares[0].max(), rel=1e-3)


def test_an_average_of_sigmoids_is_a_probability(tmp_path):
    model = exported(Module(lambda m, x: (m.a(x).sigmoid() + m.b(x).sigmoid()) / 2, a=mlp(8, 3), b=mlp(8, 3)), tmp_path)
    (shares,), target = checked_session(model).run(None, {"x": X}), np.float32(X[:, :3] > 0)
    expected = F.binary_cross_entropy(torch.tensor(shares), torch.tensor(target)).item()
    assert evaluate(model, write_arrays(tmp_path / "a.npz", x=X, target=target))["loss"] == pytest.approx(
        expected, 1e-3
    )


def test_a_sigmoid_inside_a_branch_is_a_probability(tmp_path):
    """As in Silero VAD."""
    branch = "() => (float[N, 1] p) {{ z = MatMul(x, {}) s = Sigmoid(z) p = ReduceMean <axes = [1]> (s) }}"
    text = f"""g (float[N, 8] x, int64 sr) => (float[N, 1] y) {{
        is_wide = Equal(sr, wide)
        y = If(is_wide) <then_branch = a {branch.format("w")}, else_branch = b {branch.format("v")}>
    }}"""
    model, target = tmp_path / "model.onnx", np.int64(X[:, 0] > 0)
    onnx.save(parsed(text, wide=np.int64(16000), w=noise(1, 8, 1), v=noise(2, 8, 1)), model)
    data = write_arrays(tmp_path / "data.npz", x=X, sr=16000, target=target)
    last, metrics = train(model, data, steps=100, lr=0.1)
    for path, scored in [(model, evaluate(model, data)), (last, metrics), (last, evaluate(last, data))]:
        (shares,) = checked_session(path).run(None, {"x": X, "sr": np.array(16000)})
        expected = F.binary_cross_entropy(torch.tensor(shares[:, 0]), torch.tensor(target).float()).item()
        assert scored["loss"] == pytest.approx(expected, rel=1e-2)
    assert metrics["accuracy"] > 0.9


def cosine(m, x):
    features = m.a(x)
    return 10 * (F.linear(features, m.b.weight) / (features.norm(dim=1, keepdim=True) * m.b.weight.norm(dim=1)))


HEADS = {
    "towers": lambda: Module(lambda m, x: m.a(x[:, :4]) + m.b(x[:, 4:]), a=mlp(4, 7), b=mlp(4, 7)),
    "ensemble": lambda: Module(MIXTURES["ensemble"], a=nn.Linear(8, 7), b=mlp(8, 7)),
    "cosine": lambda: Module(cosine, a=nn.Linear(8, 16), b=nn.Linear(16, 7)),
    "function": lambda: mlp(8, 7),
}


@pytest.mark.parametrize("kind", HEADS)
def test_a_new_head_keeps_every_branch(tmp_path, data, kind):
    options = dict(export_modules_as_functions=True, opset_version=17) if kind == "function" else {}
    model = exported(HEADS[kind](), tmp_path, **options)
    last, metrics = train(model, data, steps=300, head="new")
    (scores,) = checked_session(last).run([ports(model)[1][0]], {"x": X})
    assert scores.shape == (len(X), 3) and np.mean(scores.argmax(1) == CLASSES) == metrics["accuracy"] > 0.9
    old, new = ([tensor.dims for tensor in onnx.load(path).graph.initializer] for path in (model, last))
    assert all(7 not in dims for dims in new) and all(dims in new for dims in old if 7 not in dims)


@pytest.mark.parametrize(
    ("forward", "outputs"),
    [
        (lambda m, x: (features := m.a(x).relu(), m.b(features)), ["embedding", "y"]),
        (lambda m, x: (features := m.a(x).relu(), m.b(features)), ["first", "y"]),
        (lambda m, x: ((z := m.b(m.a(x))).argmax(1), z.softmax(1).amax(1), z), ["label", "confidence", "y"]),
        (lambda m, x: (z := m.b(m.a(x)), *z.topk(5)), ["y", "best", "places"]),
    ],
)
def test_the_head_is_scored_and_the_other_outputs_stay(tmp_path, data, forward, outputs):
    model = exported(Module(forward, a=nn.Linear(8, 16), b=nn.Linear(16, 7)), tmp_path, outputs)
    last, metrics = train(model, data, steps=300)
    (scores,) = checked_session(last).run(["y"], {"x": X})
    assert ports(last) == ports(model) and np.mean(scores.argmax(1) == CLASSES) == metrics["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("forward", "outputs"),
    [
        (lambda m, x: (m.a(x.view(-1, 2, 4)).amax(1), m.b(x)), ["logits", "aux"]),
        (lambda m, x: (m.a(x[:, :4]), m.b(x)), ["feature_class", "aux"]),
        (lambda m, x: (z := m.a(x[:, :4]), torch.tensor([7, 7, 9])[z.argmax(1)]), ["logits", "group"]),
        (lambda m, x: (z := m.a(x[:, :4]), torch.tensor([7, 8, 9])[z.argmax(1)]), ["logits", "group"]),
    ],
)
def test_a_first_output_that_fits_is_trained_as_it_is(tmp_path, data, forward, outputs):
    model = exported(Module(forward, a=nn.Linear(4, 3), b=nn.Linear(8, 1)), tmp_path, outputs)
    said = messages("train", model, data, out=tmp_path / "run", steps=1)
    assert f"cross-entropy on `{outputs[0]}`" in said and "head: new" not in said
    if "group" in outputs:
        assert checked_session(tmp_path / "run/last.onnx").run(["group"], {"x": X})[0].min() >= 7


@pytest.mark.parametrize(
    ("forward", "cause"),
    [(MIXTURES["ensemble"], "put together from others"), (lambda m, x: m.a(x).argmax(1), "gives only a label")],
)
def test_what_follows_the_head_may_bar_numbers(tmp_path, forward, cause):
    model = exported(Module(forward, a=mlp(8, 3), b=mlp(8, 3)), tmp_path)
    assert cause in refused("train", model, write_arrays(tmp_path / "a.npz", x=X, target=X[:, 0]), out=tmp_path / "run")


def test_a_label_follows_new_classes_or_the_run_is_refused(tmp_path):
    target = np.array([10, 30, 50, 70, 90])[X[:, :5].argmax(1)]
    data = write_arrays(tmp_path / "a.npz", x=X, target=target)
    listed = Module(lambda m, x: torch.tensor([4, 6, 8])[m.a(x).argmax(1, keepdim=True).view(-1)], a=mlp(8, 3))
    last, metrics = train(exported(listed, tmp_path), data, steps=300)
    assert np.mean(checked_session(last).run(None, {"x": X})[0] == target) == metrics["accuracy"] > 0.9
    shifted = exported(Module(lambda m, x: m.a(x).argmax(1) + 1, a=mlp(8, 3)), tmp_path)
    assert "gives only a label" in refused("train", shifted, data, out=tmp_path / "other")


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_probabilities_of_any_type_are_saved_in_a_valid_model(tmp_path, data, dtype):
    def forward(m, x):
        shares = 1 / (1 + torch.exp(-m.a(x.to(dtype))))
        return (shares / shares.sum(1, keepdim=True)).float()

    last, metrics = train(exported(Module(forward, a=nn.Linear(8, 3).to(dtype)), tmp_path), data, steps=20)
    (shares,) = checked_session(last).run(None, {"x": X})
    assert metrics["loss"] == pytest.approx(-np.log(shares[np.arange(len(X)), CLASSES]).mean(), rel=1e-2)


def test_a_mean_that_a_softmax_weighs_is_a_number(tmp_path, data):
    module = Module(lambda m, x: (m.a(x).softmax(1) * torch.tensor([0, 0.5, 1])).sum(1, keepdim=True), a=mlp(8, 3))
    assert "value" in predictions(exported(module, tmp_path), data)[0]


def test_a_name_does_not_make_features_of_a_head_that_fits(tmp_path, data):
    model = exported(mlp(8, 3), tmp_path, ["hidden_layer_3"])
    assert "head: new" not in messages("train", model, data, out=tmp_path / "run", steps=1)


@pytest.mark.parametrize("end", [nn.SiLU(), nn.GELU(), nn.Hardswish(), nn.Mish(), nn.Identity()], ids=str)
def test_a_map_gets_a_pooled_head_whatever_it_ends_in(tmp_path, end):
    images, module = noise(1, 90, 3, 6, 6, scale=0.3), nn.Sequential(nn.Conv2d(3, 32, 3), end)
    target = np.arange(len(images)) % 3
    images[np.arange(len(images)), target] += 1
    model = export(module, {"x": torch.rand(1, 3, 6, 6)}, tmp_path / "model.onnx", opset_version=13)
    data = write_arrays(tmp_path / "data.npz", x=images, target=target)
    assert "has no head" in refused("eval", model, data)
    last, metrics = train(model, data, steps=100)
    assert metrics["accuracy"] == 1 and np.array_equal(
        checked_session(last).run(None, {"x": images})[0].argmax(1), target
    )


def test_a_state_is_told_from_an_output_of_its_shape(tmp_path):
    cell = Module(lambda m, x, state: (new := m.a(x, state), m.b(new)), a=nn.GRUCell(8, 8), b=nn.Linear(8, 8))
    examples = {"x": torch.rand(2, 8), "state": torch.zeros(2, 8)}
    model = export(cell, examples, tmp_path / "cell/model.onnx", ["new_state", "y"])
    data = write_arrays(tmp_path / "a.npz", x=X, target=X.argmax(1))
    assert "cross-entropy on `y`" in messages("train", model, data, out=tmp_path / "a", steps=1)

    # What a model is mainly given is no carried state, whatever its name.
    world = Module(lambda m, state, action: (m.a(state + action), m.b(state)), a=nn.Linear(8, 8), b=nn.Linear(8, 1))
    examples = {"state": torch.rand(2, 8), "action": torch.rand(2, 8)}
    model = export(world, examples, tmp_path / "world/model.onnx", ["next_state", "reward"])
    data = write_arrays(tmp_path / "b.npz", state=X, action=X, target=X / 2)
    assert "error on `next_state`" in messages("train", model, data, out=tmp_path / "b", steps=1)

    # Nor is the answer the next state, for having its shape.
    policy = Module(lambda m, obs, state: (m.a(obs + state).tanh(), m.b(obs)), a=nn.Linear(8, 8), b=nn.Linear(8, 1))
    examples = {"obs": torch.rand(2, 8), "state": torch.rand(2, 8)}
    model = export(policy, examples, tmp_path / "policy/model.onnx", ["action", "value"])
    data = write_arrays(tmp_path / "c.npz", obs=X, state=X, target=np.tanh(X))
    assert "error on `action`" in messages("train", model, data, out=tmp_path / "c", steps=1)


def test_a_run_of_the_first_edition_keeps_its_loss(tmp_path):
    """It took a softmax that a Transpose follows for logits."""
    module = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Softmax(1))
    model = export(module, {"x": torch.rand(8, 3, 4, 4)}, tmp_path / "model.onnx", opset_version=11)
    images = noise(0, 8, 3, 4, 4)
    job = ("train", model, write_arrays(tmp_path / "a.npz", x=images, target=images.argmax(1)))
    options = dict(out=tmp_path / "run", resume=True, optimizer="sgd", lr=1e-9, schedule="constant", val="none")
    messages(*job, steps=1, **options)
    config = tmp_path / "run/config.toml"
    config.write_text(re.sub(r"(?m)^(edition|facts-checksum) = .*\n", "", config.read_text()))
    messages(*job, steps=2, **options)
    shares, target = module(torch.tensor(images)).detach(), torch.tensor(images.argmax(1))
    expected = [F.cross_entropy(scores, target).item() for scores in (shares.log(), shares)]
    assert [row["loss"] for row in logged(tmp_path / "run", "train")] == pytest.approx(expected, rel=1e-4)
