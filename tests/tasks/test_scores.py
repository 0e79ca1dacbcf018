"""The metrics against scikit-learn's, the baselines beside them, the report's findings, and `predict --top-k`."""

import json
import re

import numpy as np
import pytest
from conftest import checked_output, logged, onnxfit, refused, weights
from onnx_support import evaluate, messages, node, noise, write_arrays, write_model
from scipy.special import expit, softmax
from sklearn import metrics
from sklearn.dummy import DummyClassifier, DummyRegressor


def write_linear(path, width, scale=1.0, positions=()):
    """Its outputs are its inputs, times `scale`."""
    values = dict(w=np.float32(np.eye(width) * scale), b=np.zeros(width, np.float32))
    shape = ["n", *positions, width]
    return write_model(path, [node("MatMul", "x w", "h"), node("Add", "h b", "y")], {"x": shape}, {"y": shape}, values)


def logits_of(seed, shares, samples=300):
    y = np.random.default_rng(seed).choice(len(shares), samples, p=np.divide(shares, sum(shares)))
    return noise(seed, samples, len(shares)) + np.float32(1.5 * np.eye(len(shares))[y]), y


def class_metrics(y, probabilities):
    answers, classes = probabilities.argmax(1), probabilities.shape[1]
    scores = dict(
        loss=metrics.log_loss(y, probabilities),
        accuracy=metrics.accuracy_score(y, answers),
        balanced_accuracy=metrics.balanced_accuracy_score(y, answers),
        macro_f1=metrics.f1_score(y, answers, average="macro"),
        auc=metrics.roc_auc_score(y, probabilities if classes > 2 else probabilities[:, 1], multi_class="ovr"),
    )
    return scores | (dict(top5=metrics.top_k_accuracy_score(y, probabilities, k=5)) if classes > 5 else {})


def baselines(run):
    return json.loads((run / "baselines.json").read_text())[0]


@pytest.mark.parametrize("shares", [[4, 1], [5, 3, 1], range(2, 10)])
def test_the_metrics_of_classes_are_scikit_learns(tmp_path, shares):
    x, y = logits_of(0, shares)
    if len(shares) == 2:
        x = np.round(x * 2) / 2
    scores = evaluate(write_linear(tmp_path / "m.onnx", len(shares)), write_arrays(tmp_path / "a.npz", x=x, target=y))
    assert scores == pytest.approx(class_metrics(y, softmax(np.float64(x - x[:, :1]), axis=1)), rel=1e-6)


def test_a_class_that_is_only_answered_counts_for_f1_alone(tmp_path):
    x, y = logits_of(0, [1, 0, 1, 1])
    scores = evaluate(write_linear(tmp_path / "m.onnx", 4), write_arrays(tmp_path / "a.npz", x=x, target=y))
    assert scores["macro_f1"] == pytest.approx(metrics.f1_score(y, x.argmax(1), average="macro"))
    assert scores["balanced_accuracy"] == pytest.approx(np.mean([np.mean(x[y == k].argmax(1) == k) for k in (0, 2, 3)]))


@pytest.mark.parametrize("labels", [1, 4])
def test_the_metrics_of_yes_and_no_are_scikit_learns(tmp_path, labels):
    y = np.random.default_rng(0).random((300, labels)) < np.linspace(0.2, 0.6, labels)
    x = noise(0, 300, labels) + np.float32(1.5 * y - 1)
    data = write_arrays(tmp_path / "a.npz", x=x, target=np.float32(y))
    scores = evaluate(write_linear(tmp_path / "m.onnx", labels), data)
    expected = dict(
        loss=metrics.log_loss(y.ravel(), expit(np.float64(x)).ravel()),
        accuracy=np.mean((x > 0) == y),
        f1=metrics.f1_score(y.ravel(), x.ravel() > 0),
        balanced_accuracy=np.mean([metrics.balanced_accuracy_score(*pair) for pair in zip(y.T, x.T > 0, strict=True)]),
        macro_f1=metrics.f1_score(y, x > 0, average="macro"),
        auc=metrics.roc_auc_score(y, x),
    )
    assert scores == pytest.approx(expected, rel=1e-6)


def test_ignored_positions_count_for_no_metric(tmp_path):
    x, y = logits_of(0, range(2, 9))
    marked = np.where(np.arange(300) % 7 == 0, -100, y)
    data = write_arrays(tmp_path / "a.npz", x=x.reshape(60, 5, 7), target=marked.reshape(60, 5))
    expected = class_metrics(y[marked >= 0], softmax(np.float64(x[marked >= 0]), axis=1))
    del expected["auc"]
    assert evaluate(write_linear(tmp_path / "m.onnx", 7, positions=[5]), data) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_run_gives_both_baselines_everywhere(tmp_path, workers):
    (x, y), (held, truth) = logits_of(0, range(9, 2, -1), 2000), logits_of(1, range(3, 10))
    data, val = write_arrays(tmp_path / "a.npz", x=x, target=y), write_arrays(tmp_path / "b.npz", x=held, target=truth)
    model, run = write_linear(tmp_path / "m.onnx", 7, 0.1), tmp_path / "run"
    said = messages("train", model, data, val=val, steps=40, eval_every=20, out=run, workers=workers, threads=1)

    constant = class_metrics(truth, DummyClassifier().fit(x, y).predict_proba(held))
    start = class_metrics(truth, softmax(np.float64(held) / 10, axis=1))
    assert baselines(run) == dict(dataset="val", constant=pytest.approx(constant), start=pytest.approx(start, rel=1e-5))
    assert [row["step"] for row in logged(run, "eval")] == [20, 40]
    page = (run / "report.html").read_text()
    for name, scores in [("constant answer", constant), ("starting model", start)]:
        assert re.search(f"{name}: loss .*, accuracy {scores['accuracy']:.4f}", said)
        assert f"{name} {scores['accuracy']:.4f}" in page
    own_share = np.bincount(truth).max() / len(truth)
    assert re.search(f"constant answer: .* accuracy {own_share:.4f}", messages("eval", model, val))


def test_a_regression_has_the_training_mean_beside_it_and_shows_its_residuals(tmp_path):
    x, held = noise(0, 200, 2) + np.float32([3, -1]), noise(1, 400, 2)
    data = write_arrays(tmp_path / "a.npz", x=x, target=2 * x)
    val = write_arrays(tmp_path / "b.npz", x=held, target=2 * held)
    onnxfit("train", write_linear(tmp_path / "m.onnx", 2), data, val=val, steps=20, out=tmp_path / "run")
    pair = 2 * held, DummyRegressor().fit(x, 2 * x).predict(held)
    error, r2 = metrics.mean_squared_error(*pair), metrics.r2_score(*pair, multioutput="variance_weighted")
    expected = dict(loss=error, rmse=error**0.5, mae=metrics.mean_absolute_error(*pair), r2=r2)
    assert baselines(tmp_path / "run")["constant"] == pytest.approx(expected, rel=1e-5)
    page = (tmp_path / "run/report.html").read_text()
    assert page.split("Residuals by prediction")[1].split("</svg>")[0].count("<circle") == 500


@pytest.fixture
def misled(tmp_path):
    """Trains a good model on wrong labels."""
    (x, y), (held, truth) = logits_of(0, [1, 1, 1]), logits_of(1, [1, 1, 1])
    data = write_arrays(tmp_path / "a.npz", x=x, target=(y + 1) % 3)
    val, model = write_arrays(tmp_path / "b.npz", x=held, target=truth), write_linear(tmp_path / "m.onnx", 3)
    fixed = dict(val=val, lr=0.1, schedule="constant", warmup=0, eval_every=10, threads=1)
    return lambda name, *flags, **options: messages(
        "train", model, data, *flags, out=tmp_path / name, **fixed, **options
    )


@pytest.mark.parametrize("options", [{}, dict(workers=2), dict(freeze="w"), dict(ema=0.5)])
def test_training_that_only_harms_hands_back_the_starting_model_also_after_a_resume(tmp_path, misled, options):
    run, held = tmp_path / "run", logits_of(1, [1, 1, 1])[0]
    for steps in (20, 40):
        said = misled("run", steps=steps, resume=True, **options)
        assert "never beat the starting model" in said and "best.onnx is the starting model" in said
        assert "baseline on val, starting model" in said and "new best" not in said
        np.testing.assert_allclose(checked_output(run / "best.onnx", held), held, atol=1e-5)
        assert "training has not beaten it" in (run / "report.html").read_text()


def test_the_starting_model_steers_nothing_and_a_plain_loop_does_not_keep_it(tmp_path, misled):
    misled("kept", steps=100, patience=2)
    said = misled("plain", "--keep-start=false", config=tmp_path / "kept/config.toml")
    misled("again", config=tmp_path / "kept/config.toml")
    kept, plain, again = (
        [(tmp_path / run / f"{name}.onnx").read_bytes() for name in ("last", "best")]
        for run in ("kept", "plain", "again")
    )
    assert kept == again and kept[0] == plain[0] and kept[1] != plain[1]
    assert "never beat the starting model" in said and "best.onnx is" not in said
    misled("sgd", steps=10, optimizer="sgd")
    assert not np.array_equal(weights(tmp_path / "sgd/best.onnx")["w"], np.eye(3))


def test_a_tie_goes_to_the_lower_loss(tmp_path):
    y = np.arange(30) % 3
    data, run = write_arrays(tmp_path / "a.npz", x=np.float32(np.eye(3)[y]), target=y), tmp_path / "run"
    said = messages("train", write_linear(tmp_path / "m.onnx", 3), data, val=data, epochs=5, out=run)
    assert baselines(run)["start"]["accuracy"] == 1 and "never beat" not in said
    assert (run / "best.onnx").read_bytes() == (run / "last.onnx").read_bytes()


def test_the_report_has_scores_by_class_calibration_and_the_wrong_label(tmp_path):
    x, y = logits_of(0, [3, 2, 1])
    x[41], y[41] = [9, 0, 0], 2
    data, run = write_arrays(tmp_path / "a.npz", x=x, target=y), tmp_path / "run"
    onnxfit("train", write_linear(tmp_path / "m.onnx", 3), data, val=data, steps=5, out=run)
    page, probabilities = (run / "report.html").read_text(), softmax(checked_output(run / "best.onnx", x), axis=1)
    answers, confidence = probabilities.argmax(1), probabilities.max(1)
    for label, row in enumerate(zip(*metrics.precision_recall_fscore_support(y, answers), strict=True)):
        assert "<th scope='row'>{}<td>{:.3f}<td>{:.3f}<td>{:.3f}<td>{}".format(label, *row) in page
    gaps = np.bincount(np.minimum(confidence * 10, 9).astype(int), (answers == y) - confidence)
    shown = float(re.search(r"calibration error is <b>(.*?)<", page)[1])
    assert shown == pytest.approx(np.abs(gaps).sum() / len(y), abs=1e-4)
    worst = json.loads(onnxfit("predict", run / "best.onnx", data).splitlines()[41])["input"]
    assert worst in page.split("likeliest wrong labels")[1].split("</div>")[0]


def test_the_report_of_many_classes_is_small(tmp_path):
    values = dict(w=noise(0, 4, 3000), b=noise(1, 3000))
    model = write_model(tmp_path / "m.onnx", [node("Gemm", "x w b", "y")], {"x": ["n", 4]}, {"y": ["n", 3000]}, values)
    data = write_arrays(tmp_path / "a.npz", x=noise(2, 6000, 4), target=np.arange(6000) % 3000)
    onnxfit("train", model, data, steps=2, out=tmp_path / "run")
    page = (tmp_path / "run/report.html").read_text()
    assert "These are 100 of" in page and len(page) < 60_000


@pytest.mark.parametrize("kind", ["classes", "positions", "labels", "logit"])
def test_top_k_lists_the_likeliest_classes(tmp_path, kind):
    width, positions = 1 if kind == "logit" else 4, [3] if kind == "positions" else []
    x = noise(0, 20, *positions, width)
    target = np.float32(x > 0) if kind in ("labels", "logit") else x.argmax(-1)
    data, saved = write_arrays(tmp_path / "a.npz", x=x, target=target), tmp_path / "run/last.onnx"
    onnxfit("train", write_linear(tmp_path / "m.onnx", width, positions=positions), data, steps=1, out=saved.parent)
    logits = checked_output(saved, x)
    expected = {"labels": expit(logits), "logit": expit(np.hstack([-logits, logits]))}.get(
        kind, softmax(logits, axis=-1)
    )

    printed = onnxfit("predict", saved, data, top_k=3, out=tmp_path / "rows")
    assert (tmp_path / "rows/predictions.jsonl").read_text() == printed
    rows = [json.loads(line) for line in printed.splitlines()]
    top = np.array([row.pop("top") for row in rows])
    order = np.argsort(-expected, axis=-1)[..., :3]
    assert np.vectorize(lambda entry: int(entry["label"]))(top).tolist() == order.tolist()
    scores = np.vectorize(lambda entry: entry["score"])(top)
    np.testing.assert_allclose(scores, np.take_along_axis(expected, order, -1), rtol=1e-4)
    assert rows == [json.loads(line) for line in onnxfit("predict", saved, data).splitlines()]


def test_top_k_needs_classes_and_a_count(tmp_path):
    model, data = write_linear(tmp_path / "m.onnx", 2), write_arrays(tmp_path / "a.npz", x=noise(0, 4, 2))
    assert "the model's task is regress" in refused("predict", model, data, task="regress", top_k=2)
    assert "at least 1" in refused("predict", model, data, top_k=0)
