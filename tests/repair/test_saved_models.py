"""The models that `onnxfit train` saves, judged by the ONNX checker and onnxruntime."""

import json

import numpy as np
import onnx
import pytest
import torch
from conftest import CLASSES, ROOT, checked_output, cnn, logged, manual, mlp, onnxfit, predictions, weights

both_networks = pytest.mark.parametrize("network", [mlp, cnn])


def assert_run_agrees(model, inputs):
    given, written = model.with_name("inputs.npz"), model.with_name("outputs.npz")
    np.savez(given, x=inputs)
    onnxfit("run", model, inputs=given, outputs=written)
    with np.load(written) as outputs:
        np.testing.assert_allclose(outputs["y"], checked_output(model, inputs), rtol=1e-4, atol=1e-5, strict=True)


def assert_classifier_agrees(model, data, inputs, labels):
    """Compares `predict` and `eval` with onnxruntime. Gives the accuracy."""
    logits = torch.from_numpy(checked_output(model, inputs))
    scores, classes = logits.softmax(dim=1).max(dim=1)
    rows = predictions(model, data)
    assert [int(row["label"]) for row in rows] == classes.tolist()
    np.testing.assert_allclose([row["score"] for row in rows], scores, rtol=1e-4)

    metrics = json.loads(onnxfit("eval", model, data, json=True))
    loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels))
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert metrics["accuracy"] == pytest.approx(np.mean(classes.numpy() == labels))
    return metrics["accuracy"]


@both_networks
@pytest.mark.parametrize("saved", ["last.onnx", "best.onnx"])
def test_onnxruntime_gives_our_outputs(make_case, network, saved):
    case = make_case(network, samples=300)
    model = case.train(epochs=8) / saved
    assert_run_agrees(model, case.inputs[:7])
    assert assert_classifier_agrees(model, case.data, case.inputs, case.targets) > 2 / CLASSES


@both_networks
def test_only_the_weights_of_the_graph_change(make_case, network):
    case = make_case(network)
    original = onnx.load(case.model)
    original.opset_import[0].domain = ""  # Absent and empty mean the same, but compare as different.
    original.doc_string = "A description"
    original.metadata_props.add(key="owner", value="a team")
    onnx.save(original, case.model)

    last = case.train(steps=5) / "last.onnx"
    before, after = weights(case.model), weights(last)
    assert list(before) == list(after)
    assert not any(np.array_equal(before[name], after[name]) for name in before)
    saved = onnx.load(last)
    assert saved.metadata_props.pop().key == "onnxfit"
    for model in (original, saved):
        del model.graph.initializer[:]
    assert saved == original


def test_the_best_model_is_the_one_that_was_scored(make_case):
    case = make_case(cnn)
    run = case.train(val=case.data, epochs=12, lr=0.3, schedule="constant", best_by="loss", ema=0.5)
    best = min(row["metrics"]["loss"] for row in logged(run, "eval"))
    logits = torch.from_numpy(checked_output(run / "best.onnx", case.inputs))
    assert torch.nn.functional.cross_entropy(logits, torch.from_numpy(case.targets)) == pytest.approx(best, rel=1e-3)


@both_networks
@pytest.mark.parametrize("outputs", [3, 11])
def test_other_classes_get_a_new_head(make_case, network, outputs):
    case = make_case(network, samples=300, outputs=outputs)
    model = case.train(epochs=8) / "last.onnx"
    assert checked_output(model, case.inputs[:2]).shape == (2, CLASSES)
    assert_run_agrees(model, case.inputs[:7])
    assert assert_classifier_agrees(model, case.data, case.inputs, case.targets) > 2 / CLASSES


def test_a_new_head_keeps_the_body(make_case):
    case = make_case(mlp, outputs=11)
    before, after = weights(case.model), weights(case.train(steps=5, freeze="*") / "last.onnx")
    for name in ("0.weight", "0.bias", "2.weight", "2.bias"):
        np.testing.assert_array_equal(after[name], before[name])


def test_a_regression_takes_and_gives_raw_values(make_case):
    case = make_case(mlp, samples=600, outputs=2, regress=True)
    inputs, targets = 20 * case.inputs + 50, 300 * case.targets + 2000
    np.savez(case.data, x=inputs, target=targets)
    model = case.train(epochs=20) / "last.onnx"

    outputs = checked_output(model, inputs)
    error = np.mean((outputs - targets) ** 2)
    assert error < 0.1 * targets.var()
    assert json.loads(onnxfit("eval", model, case.data, json=True))["loss"] == pytest.approx(error, rel=1e-3)
    np.testing.assert_allclose([row["value"] for row in predictions(model, case.data)], outputs, rtol=1e-4)


@pytest.mark.parametrize("in_one_file", [True, False])
def test_external_data_trains_like_embedded_data(make_case, tmp_path, in_one_file):
    case = make_case(cnn)
    embedded = case.train("embedded", steps=10) / "last.onnx"
    layout = dict(all_tensors_to_one_file=in_one_file, location="model.data", size_threshold=0)
    onnx.save(onnx.load(case.model), case.model, save_as_external_data=True, **layout)
    files = {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}

    external = case.train("external", steps=10) / "last.onnx"
    assert all(path.read_bytes() == content for path, content in files.items())
    np.testing.assert_equal(weights(external), weights(embedded))
    (tmp_path / "elsewhere").mkdir()
    assert_run_agrees(external.rename(tmp_path / "elsewhere/alone.onnx"), case.inputs[:7])


@pytest.mark.parametrize(("network", "width"), [(mlp, 700), (cnn, 70)])
@pytest.mark.parametrize("options", [{}, dict(clip_norm=0.1, accumulate=2)], ids=str)
def test_threads_change_no_byte(make_case, network, width, options):
    # Wide enough for the kernels to share out their work.
    case = make_case(network, samples=300, width=width)
    runs = [
        case.train(f"run-{n}", threads=n, loader_threads=n - 1, epochs=2, batch_size=90, **options) for n in (1, 2, 3)
    ]
    for name in ("last.onnx", "best.onnx"):
        assert len({(run / name).read_bytes() for run in runs}) == 1, name


def test_the_digits_example_reaches_97_percent_with_no_options(tmp_path):
    example = ROOT / "examples/digits"
    onnxfit("train", example / "model.onnx", example / "digits.csv", cwd=tmp_path)
    run = tmp_path / "runs/digits"
    assert logged(run, "eval")[-1]["metrics"]["accuracy"] >= 0.97

    table = np.loadtxt(example / "digits.csv", np.float32, delimiter=",", skiprows=1)
    pixels, labels = table[:, :-1], table[:, -1].astype(np.int64)
    assert assert_classifier_agrees(run / "best.onnx", example / "digits.csv", pixels, labels) >= 0.97
    session, notes = manual.load(run / "best.onnx")
    inputs = manual.row_inputs(session, notes, dict(zip(notes["columns"], pixels[3], strict=True)))
    assert manual.classify(session, notes, inputs) == str(labels[3])
