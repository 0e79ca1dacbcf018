"""Builders, sessions, the harness and the ONNX back end from Python, judged by PyTorch and onnxruntime."""

import dataclasses

import numpy as np
import onnx
import onnxfit
import onnxfit.backend
import onnxruntime
import pytest
import torch
from conftest import cnn, export
from onnxfit import Builder, Harness, Session, gradient_of

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.standard_normal((6, 4), np.float32), RANDOM.integers(0, 3, 6)
W = RANDOM.standard_normal((4, 3), np.float32)


def classifier():
    b = Builder()
    x, y = b.input("x", np.float32, [None, 4]), b.input("y", np.int64, [None])
    with b.prefix("dense"):
        logits = b.op("LeakyRelu", b.matmul(x, b.weight("w", W)), alpha=0.25, name="logits")
    b.output(logits)
    b.set_loss(b.cross_entropy(logits, y))
    return b


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
        ("Adam", {"betas": (0.7, 0.9)}),
        ("AdamW", {}),
        ("Adagrad", {}),
        ("RMSprop", {"alpha": 0.9, "eps": 1e-3}),
    ],
)
def test_steps_follow_pytorch_without_compiling_again(name, settings):
    optimizer = getattr(onnxfit, name)(0.1, **settings)
    session = Session(classifier(), optimizer, anchors=["loss", gradient_of("dense/w")])
    w = torch.tensor(W, requires_grad=True)
    twin = getattr(torch.optim, name)([w], 0.1, **settings)
    for lr in (0.1, 0.05, 0.2):
        session.set_optimizer(dataclasses.replace(optimizer, lr=lr))
        twin.param_groups[0]["lr"] = lr
        twin.zero_grad()
        loss = torch.nn.functional.cross_entropy(
            torch.nn.functional.leaky_relu(torch.tensor(X) @ w, 0.25), torch.tensor(Y)
        )
        loss.backward()
        results = session.run({"x": X, "y": Y})
        np.testing.assert_allclose(results["loss"], loss.item(), rtol=1e-5)
        np.testing.assert_allclose(results["gradient(dense/w)"], w.grad, atol=1e-6)
        twin.step()
    np.testing.assert_allclose(session.read_weights()["dense/w"], w.detach(), atol=1e-5)
    assert session.compilations == 1


def test_any_layout_of_an_array_is_read_and_results_are_the_callers_own():
    session = Session(classifier())
    expected = session.run({"x": X})["dense/logits"]
    kept = expected.copy()
    layouts = [
        np.asfortranarray(X),
        np.repeat(X, 2, axis=1)[:, ::2],
        X[::-1].copy()[::-1],
        X.astype(">f4"),
        torch.tensor(X),
    ]
    for x in layouts:
        result = session.run({"x": x})["dense/logits"]
        np.testing.assert_array_equal(result, kept, strict=True)
        result += 1
    np.testing.assert_array_equal(expected, kept)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": X[:, :3], "y": Y}, "`x`"),
        ({"x": X, "y": Y + 0.5}, "`y`"),
        ({"x": X.astype(str), "y": Y}, "`x` holds"),
        ({"x": [[1], [2, 3]], "y": Y}, "`x` is not an array"),
        ({"x": X, "labels": Y}, "its inputs are `x`, `y`"),
    ],
)
def test_a_wrong_input_is_named(inputs, message):
    with pytest.raises(onnxfit.InputError, match=message):
        Session(classifier(), onnxfit.SGD(0.1)).run(inputs)


def test_anchors_over_several_batches():
    anchors = {"loss": "sum", "dense/logits": 2, "dense/w": "final"}
    whole = Session(classifier(), onnxfit.SGD(0.1), anchors=anchors, batches_per_step=4, passes={"simplify": False})
    results = whole.run({"x": np.stack([X] * 4), "y": np.stack([Y] * 4)})
    single = Session(classifier(), onnxfit.SGD(0.1), anchors=list(anchors), device="reference")
    steps = [single.run({"x": X, "y": Y}) for _ in range(4)]
    np.testing.assert_allclose(results["loss"], sum(step["loss"] for step in steps), rtol=1e-5)
    np.testing.assert_allclose(results["dense/logits"], [step["dense/logits"] for step in steps[1::2]], atol=1e-5)
    np.testing.assert_allclose(results["dense/w"], steps[3]["dense/w"], atol=1e-6)


def test_a_loaded_model_gets_a_loss_and_is_saved_for_onnxruntime(tmp_path):
    module, shape = cnn(3)
    export(module.eval(), shape, tmp_path / "model.onnx")
    x = RANDOM.standard_normal((6, *shape), np.float32)
    b = Builder(onnx.load(tmp_path / "model.onnx"))
    b.set_loss(b.cross_entropy(b.outputs[0], b.input_with_default("labels", Y)))
    session = Session(b, onnxfit.Adam(0.01))
    losses = [session.run({"x": x})["loss"] for _ in range(20)]
    assert losses[-1] < losses[0] / 2
    session.save(tmp_path / "trained.onnx")
    (expected,) = onnxruntime.InferenceSession(tmp_path / "trained.onnx").run(None, {"x": x})
    np.testing.assert_allclose(Session(tmp_path / "trained.onnx").run({"x": x})["y"], expected, atol=1e-4)
    prepared = onnxfit.backend.prepare(onnx.load(tmp_path / "trained.onnx"))
    np.testing.assert_allclose(prepared.run([x])["y"], expected, atol=1e-4)


def test_the_harness_starts_each_run_anew_and_checks_gradients():
    def scaled(b):
        w = b.weight("w", 3.0)
        return [b.mul(b.input_with_default("x", [1.0, 2.0]), b.op("Tanh", w)), gradient_of(w)]

    harness = Harness(scaled)
    for _ in range(2):
        np.testing.assert_allclose(harness.run()["gradient(w)"], 3 * (1 - np.tanh(3) ** 2), rtol=1e-4)
    assert harness.check_gradients() < 1e-3
    assert list(Harness(scaled, training=False).run()) == ["Mul"]


def test_a_subgraph_is_built_by_a_function_that_may_fail():
    b = Builder()
    x, flag = b.input("x", np.float32, [2]), b.input("flag", bool, [])
    with pytest.raises(ZeroDivisionError):
        b.subgraph(lambda b: 1 / 0)
    branches = {"then_branch": lambda b: [b.op("Neg", x)], "else_branch": lambda b: [b.op("Abs", x)]}
    b.output(b.op("Cast", b.op("If", flag, **{name: b.subgraph(f) for name, f in branches.items()}), to=np.int32))
    inputs = {"x": np.float32([-1, 2]), "flag": np.array(True)}
    (result,) = onnxfit.backend.run_model(onnx.load_from_string(b.to_bytes()), inputs)
    np.testing.assert_array_equal(result, np.int32([1, -2]), strict=True)


def test_the_back_end_runs_single_nodes_and_refuses_what_it_lacks():
    values, places = onnxfit.backend.run_node(onnx.helper.make_node("TopK", ["x", "k"], ["v", "i"]), [X, np.int64([2])])
    expected = torch.tensor(X).topk(2)
    np.testing.assert_array_equal(values, expected.values)
    np.testing.assert_array_equal(places, expected.indices)
    with pytest.raises(onnxfit.InputError, match="StringSplit"):
        onnxfit.backend.run_node(onnx.helper.make_node("StringSplit", ["x"], ["y", "n"]), [X])
    assert (onnxfit.backend.supports_device("CPU"), onnxfit.backend.supports_device("CUDA:0")) == (True, False)


def test_a_weight_that_is_an_activations_gradient_is_read_before_its_update():
    b, inputs = Builder(), {"x": RANDOM.standard_normal((3, 5, 24, 24), np.float32)}
    vectors = [b.weight(name, np.ones(5, np.float32)) for name in ("scale", "bias", "mean", "variance")]
    activated = b.relu(b.op("BatchNormalization", b.input("x", np.float32, [3, 5, 24, 24]), *vectors))
    b.set_loss(b.mul(activated, b.weight("factor", np.full((5, 1, 1), 2, np.float32))))
    sessions = [Session(b, onnxfit.SGD(0.1), device=device) for device in ("cpu", "reference")]
    for session in sessions:
        session.run(inputs)
    np.testing.assert_allclose(*(session.read_weights()["bias"] for session in sessions), rtol=1e-4)


def test_a_batch_that_is_not_finite_leaves_the_statistics_alone():
    def trained(*batches):
        b = Builder()
        vectors = [b.weight(name, np.ones(4, np.float32)) for name in ("scale", "bias", "mean", "variance")]
        b.output(y := b.op("BatchNormalization", b.input("x", np.float32, [None, 4]), *vectors))
        b.set_loss(b.op("ReduceMean", b.op("Exp", y), keepdims=0))
        session = Session(b, onnxfit.SGD(0.1))
        for batch in batches:
            session.run({"x": batch})
        return session.read_weights()

    spoilt, clean = trained(X, X * np.nan, X + 1), trained(X, X + 1)
    assert not np.allclose(clean["mean"], 1)
    np.testing.assert_equal(spoilt, clean)


@pytest.mark.parametrize("name", ["Erf", "Round", "Celu", "HardSwish", "Mish", "Gelu", "Swish"])
def test_an_operator_is_saved_only_in_an_opset_that_has_it(name):
    def saved(opset):
        b = Builder(opset=opset)
        b.output(b.op(name, b.input("x", np.float32, [None, 4])))
        return onnx.load_from_string(b.to_bytes())

    first = min(one.since_version for one in onnx.defs.get_all_schemas_with_history() if one.name == name)
    onnx.checker.check_model(saved(first))
    with pytest.raises(onnxfit.Error, match=f"{name} can be saved from opset {first}"):
        saved(first - 1)
