"""scikit-learn's models as skl2onnx exports them, against scikit-learn itself."""

import json
import warnings

import numpy as np
import onnx
import onnx_support
import pytest
from conftest import onnxfit, predictions, refused, weights
from exporter_support import assert_close, noise, outputs, train, twin
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType
from sklearn import preprocessing
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA
from sklearn.ensemble import VotingClassifier
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier, SGDClassifier
from sklearn.metrics import log_loss
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

X = noise(60, 4) * np.float32([1, 2, 3, 0.5]) + 1
CLASSES = X[:, :3].argmax(1)
SGD = {"solver": "sgd", "learning_rate_init": 0.1, "momentum": 0, "alpha": 0, "shuffle": False, "random_state": 0}
STEPS = {
    "none": lambda: [],
    "standard": lambda: [preprocessing.StandardScaler()],
    "range": lambda: [SimpleImputer(), preprocessing.MinMaxScaler(), preprocessing.Normalizer()],
    "pca": lambda: [preprocessing.RobustScaler(), PCA(3, whiten=True)],
    "chosen": lambda: [preprocessing.PolynomialFeatures(), SelectKBest(k=5), preprocessing.MaxAbsScaler()],
    "columns": lambda: [
        ColumnTransformer([("a", preprocessing.StandardScaler(), [0, 2]), ("b", preprocessing.Binarizer(), [1, 3])])
    ],
}


@pytest.fixture(autouse=True)
def quiet():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def convert(model, **options):
    return to_onnx(model, initial_types=[("x", FloatTensorType([None, 4]))], options=options or None)


def go_on(pipeline, target):
    for _ in range(3):
        pipeline[-1].partial_fit(pipeline[:-1].transform(X) if len(pipeline) > 1 else X, target)


@pytest.mark.parametrize(
    ("steps", "classes", "zipmap"),
    [(steps, 3, index % 2 == 0) for index, steps in enumerate(STEPS)] + [("none", 2, True), ("standard", 2, False)],
)
def test_an_mlp_classifier_goes_on_as_in_scikit_learn(steps, classes, zipmap, tmp_path):
    target = CLASSES % classes
    pipeline = make_pipeline(*STEPS[steps](), MLPClassifier((8, 5), max_iter=2, **SGD)).fit(X, target)
    saved = train(tmp_path, convert(pipeline, zipmap=zipmap), X, target)
    go_on(pipeline, target)
    labels, probabilities = outputs(saved, X)
    assert_close([list(row.values()) for row in probabilities] if zipmap else probabilities, pipeline.predict_proba(X))
    assert list(labels) == list(pipeline.predict(X))
    scored = json.loads(onnxfit("eval", saved, tmp_path / "data.npz", "--json"))
    assert scored["accuracy"] == pytest.approx(pipeline.score(X, target))


@pytest.mark.parametrize("steps", ["none", "pca"])
def test_an_mlp_regressor_goes_on_as_in_scikit_learn(steps, tmp_path):
    target = X[:, 0] - X[:, 1] / 2
    pipeline = make_pipeline(*STEPS[steps](), MLPRegressor(hidden_layer_sizes=(8,), max_iter=2, **SGD)).fit(X, target)
    # scikit-learn halves the squared error.
    saved = train(tmp_path, convert(pipeline), X, target, lr=0.05)
    go_on(pipeline, target)
    assert_close(outputs(saved, X)[0].ravel(), pipeline.predict(X))


@pytest.mark.parametrize("classes", [2, 3])
def test_logistic_regression_trains(classes, tmp_path):
    model = LogisticRegression(C=0.01).fit(X, CLASSES % classes)
    saved = train(tmp_path, convert(model, zipmap=False), X, CLASSES % classes)
    w, b = np.float32(model.coef_.T), np.float32(model.intercept_)
    w, b = (np.hstack([-w, w]) / 2, np.hstack([-b, b]) / 2) if classes == 2 else (w, b)
    logits = twin(lambda x, w, b: x @ w + b, X, CLASSES % classes, w=w, b=b)
    labels, probabilities = outputs(saved, X)
    assert_close(probabilities, np.exp(logits) / np.exp(logits).sum(1, keepdims=True))
    assert list(labels) == list(logits.argmax(1))


@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize("estimator", [MLPClassifier((16,), max_iter=5, random_state=0), LogisticRegression()], ids=str)
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ([7, 30, 5], [7, 30, 5]),
        (["z", "a", "m"], ["z", "a", "m"]),
        ([0, 1], ["z", "a", "m"]),
        (["a", "b", "c"], [9, 4]),
    ],
    ids=str,
)
def test_the_saved_classifier_answers_with_the_datas_classes(estimator, old, new, zipmap, tmp_path):
    onnx.save(convert(estimator.fit(X, np.array(old)[CLASSES % len(old)]), zipmap=zipmap), tmp_path / "model.onnx")
    target = np.array(new)[np.minimum(CLASSES, len(new) - 1)].astype(str)
    write_table(tmp_path / "data.csv", target)
    onnxfit(
        "train", tmp_path / "model.onnx", tmp_path / "data.csv", out=tmp_path / "run", val="none", steps=300, lr=0.03
    )

    labels, probabilities = outputs(tmp_path / "run/last.onnx", X)
    scored = json.loads(onnxfit("eval", tmp_path / "run/last.onnx", tmp_path / "data.csv", "--json"))
    assert np.mean(np.array(labels).astype(str) == target) == pytest.approx(scored["accuracy"])
    assert scored["accuracy"] > 0.9
    if zipmap:
        assert [max(row, key=row.get) for row in probabilities] == list(labels)


def write_table(path, target, order=range(4)):
    rows = [",".join(map(str, [*row[list(order)], label])) for row, label in zip(X, target, strict=True)]
    path.write_text("\n".join([",".join([*("abcd"[at] for at in order), "label"]), *rows]))
    return path


@pytest.mark.parametrize(
    ("estimator", "target"),
    [
        (RidgeClassifier(), CLASSES == 1),
        (SGDClassifier(loss="log_loss", random_state=0), CLASSES),
        (MLPClassifier((16,), max_iter=5, random_state=0), CLASSES == 1),
    ],
    ids=["ridge", "one against the rest", "true and false"],
)
def test_the_saved_label_scores_what_the_run_reported(estimator, target, tmp_path):
    onnx.save(convert(estimator.fit(X, np.int64(target)[::-1])), tmp_path / "model.onnx")
    last, metrics = onnx_support.train(
        tmp_path / "model.onnx", write_table(tmp_path / "a.csv", target), steps=200, lr=0.5
    )
    assert (
        np.mean(np.array(outputs(last, X)[0]) == target) == pytest.approx(metrics["accuracy"])
        and metrics["accuracy"] > 0.7
    )


@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize("kind", ["one against the rest", "vote", "clipped", "neighbours"])
def test_any_classifier_has_its_own_classes_and_probabilities(kind, zipmap, tmp_path):
    members = [("a", LogisticRegression()), ("b", MLPClassifier((8,), max_iter=5, random_state=0))]
    vote = VotingClassifier(members, voting="soft", flatten_transform=False)
    names = np.array(["z", "a", "m"])[CLASSES]
    model = {
        "one against the rest": OneVsRestClassifier(LogisticRegression()),
        "vote": vote,
        "clipped": SGDClassifier(loss="modified_huber", alpha=1, random_state=0),
        "neighbours": KNeighborsClassifier(),
    }[kind].fit(X, names)
    onnx.save(to_onnx(model, X, options={id(model): {"zipmap": zipmap}}), tmp_path / "model.onnx")
    scored = onnx_support.evaluate(tmp_path / "model.onnx", write_table(tmp_path / "a.csv", names))
    assert scored["loss"] == pytest.approx(log_loss(names, model.predict_proba(X)), rel=1e-3)
    assert [row["label"] for row in predictions(tmp_path / "model.onnx", tmp_path / "a.csv")] == list(model.predict(X))


def test_a_classifier_that_learns_numbers_loses_its_labels(tmp_path):
    onnx.save(convert(MLPClassifier((16,), max_iter=5, random_state=0).fit(X, CLASSES)), tmp_path / "model.onnx")
    last, metrics = onnx_support.train(tmp_path / "model.onnx", write_table(tmp_path / "a.csv", X[:, 0]), steps=50)
    assert np.mean((outputs(last, X)[0].ravel() - X[:, 0]) ** 2) == pytest.approx(metrics["loss"], rel=1e-3)


def test_an_input_for_each_column_takes_the_column_of_its_name(tmp_path):
    pipeline = make_pipeline(*STEPS["columns"](), LogisticRegression()).fit(X, CLASSES)
    model, data = tmp_path / "model.onnx", write_table(tmp_path / "a.csv", CLASSES, order=[2, 0, 3, 1])
    onnx.save(to_onnx(pipeline, initial_types=[(name, FloatTensorType([None, 1])) for name in "abcd"]), model)
    assert onnx_support.evaluate(model, data)["accuracy"] == pytest.approx(pipeline.score(X, CLASSES))
    last, metrics = onnx_support.train(model, data, steps=50)
    labels, _ = onnx_support.checked_session(last).run(None, {name: X[:, [at]] for at, name in enumerate("abcd")})
    assert (
        np.mean(labels == CLASSES)
        == pytest.approx(metrics["accuracy"])
        == onnx_support.evaluate(last, data)["accuracy"]
    )

    data.write_text(data.read_text().replace("c,a,", "c,e,", 1))
    assert '"a"' in refused("eval", model, data).replace("`", '"')


def test_linear_regression_finds_a_new_line(tmp_path):
    model = LinearRegression().fit(X, X[:, 0])
    saved = train(tmp_path, convert(model), X, X[:, 1] + 2, lr=0.03, momentum=0.9, steps=400)
    np.testing.assert_allclose(outputs(saved, X)[0].ravel(), X[:, 1] + 2, atol=0.01)
    assert len(weights(saved)) == 2


@pytest.mark.parametrize(("model", "cause"), [(DecisionTreeClassifier(), "decision trees"), (SVC(), "support vector")])
def test_a_model_with_no_gradients_is_refused_by_name(model, cause, tmp_path):
    onnx.save(convert(model.fit(X, CLASSES)), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", x=X, target=CLASSES)
    assert cause in refused("train", tmp_path / "model.onnx", tmp_path / "data.npz", out=tmp_path / "run")
