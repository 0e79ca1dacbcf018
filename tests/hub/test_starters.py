"""`onnxfit train DATA`, with the networks that are built for tables and arrays."""

import struct
import subprocess

import numpy as np
import onnx
import onnxfit as package
import onnxruntime
import pandas as pd
import pytest
from conftest import checked_output, command, mlp, onnxfit, predictions, refused
from onnx_support import recorded
from sklearn import datasets
from sklearn.ensemble import HistGradientBoostingClassifier
from web_support import environment, serving


@pytest.fixture
def table(tmp_path):
    """Two rings in raw units, whose classes a category swaps, beside an id and a column with gaps."""
    x, y = datasets.make_circles(900, noise=0.1, factor=0.5, random_state=0)
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"id": range(900), "price": 5000 + 900 * x[:, 0], "ratio": x[:, 1] / 1000})
    frame["shop"] = random.choice(["north", "south"], 900)
    frame["age"] = np.where(random.random(900) < 0.1, np.nan, random.normal(40, 9, 900))
    frame["bought"] = np.where(y == (frame["shop"] == "north"), "yes", "no")
    frame[:600].to_csv(tmp_path / "table.csv", index=False)
    frame[600:].to_csv(tmp_path / "new.csv", index=False)
    return tmp_path / "table.csv"


def test_a_table_needs_no_model_and_no_network(table, tmp_path):
    with serving() as hub:
        words, env = command("train", table, target="bought", threads=1), environment(tmp_path, HF_ENDPOINT=hub.url)
        done = subprocess.run(words, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "starter: an MLP" in done.stderr and not hub.requests, done.stderr
    assert done.stderr.count("left out") == 1
    model, (old, new) = tmp_path / "runs/table/best.onnx", map(pd.read_csv, [table, tmp_path / "new.csv"])
    onnx.checker.check_model(model, full_check=True)
    ours = np.mean([row["label"] for row in predictions(model, tmp_path / "new.csv")] == new["bought"])
    old_x, new_x = (pd.get_dummies(frame.drop(columns=["id", "bought"])) for frame in (old, new))
    assert ours >= HistGradientBoostingClassifier().fit(old_x, old["bought"]).score(new_x, new["bought"]) - 0.02


def test_a_starter_resumes_and_repeats_from_its_configuration(table, tmp_path):
    def last(name, **options):
        onnxfit("train", table, out=tmp_path / name, threads=1, **options)
        return (tmp_path / name / "last.onnx").read_bytes()

    same = dict(target="bought", schedule="constant", workers=2)
    whole = last("whole", steps=20, **same)
    assert whole != last("seeded", steps=20, seed=1, **same)
    assert whole == last("again", config=tmp_path / "whole/config.toml")
    last("parts", steps=10, **same)
    assert whole == last("parts", steps=20, workers=2, resume=True)

    # The run's own copy is what a resume reads, whatever a later release would build.
    kept = tmp_path / "parts/.start/files/model.onnx"
    kept.write_bytes((tmp_path / "seeded/.start/files/model.onnx").read_bytes())
    assert "model-checksum" in refused("train", table, out=tmp_path / "parts", resume=True, steps=30)
    kept.unlink()
    assert last("parts", steps=30, workers=2, resume=True) == last("longer", steps=30, **same)


def test_mistakes_are_named_before_a_folder_is_made(table, make_case, tmp_path):
    case, out = make_case(mlp), tmp_path / "out"
    np.savez(tmp_path / "videos.npz", x=np.zeros((9, 4, 5, 6, 7)), target=np.arange(9) % 2)
    np.savez(tmp_path / "bare.npz", x=np.zeros((9, 4)))
    for arguments, cause in [
        ([case.model], "the data is missing"),
        (["hf://me/net"], "the data is missing"),
        ([], "<DATA>"),
        ([table, "hf://me/net"], "the model comes first"),
        ([table, "--target", "sold"], "no `sold`"),
        ([tmp_path / "videos.npz"], "no starter suits `x`"),
        ([tmp_path / "bare.npz"], "target"),
    ]:
        assert cause in refused("train", *arguments, out=out) and not out.exists()
    onnxfit("train", case.model, "--steps", 1, case.data, out=out)
    assert "model.onnx, so give that" in refused("train", case.data, out=out, resume=True)


def bumps(random, count, steps):
    """Each is a bump or a dip at some step, in noise."""
    label, place = random.integers(0, 2, count), random.uniform(4, steps - 4, (count, 1))
    bump = np.exp(-(((np.arange(steps) - place) / (steps / 12)) ** 2))
    return (2 * label[:, None] - 1) * bump + random.normal(0, 0.1, bump.shape), label


def arrays(kind, random, count=400):
    signal, label = bumps(random, count, 70)
    noise, vectors = random.normal(0, 1, signal.shape), random.normal(0, 1, (count, 6))
    bars = np.zeros((count, 12, 10))
    bars[label == 0, 5, :], bars[label == 1, :, 5] = 200, 200
    bars = (bars + random.integers(0, 50, bars.shape)).astype(np.uint8)
    series = np.stack([1e4 + 50 * signal, 1e-4 * noise], -1)
    return {
        "signal": (dict(x=signal), label),
        "time-first": (dict(x=series), label),
        "time-last": (dict(x=series.swapaxes(1, 2)), label),
        "forecast": (dict(x=series), 300 + 20 * signal[:, 30:36].reshape(count, 3, 2)),
        "each-step": (dict(x=series), np.digitize(signal, [-0.5, 0.5])),
        "gray": (dict(x=bars), label),
        "channels-last": (dict(x=np.stack([bars, bars // 2, 0 * bars], -1)), label),
        "channels-first": (dict(x=np.stack([bars, bars // 2], 1) / 255), label),
        "masks": (dict(x=bars), 255 * (bars > 100).astype(np.uint8)),
        "several-inputs": (dict(x=series, extra=1000 + vectors), label + 2 * (vectors[:, 0] > 0)),
        "several-labels": (dict(x=vectors), (vectors[:, :3] > 0).astype(np.int64)),
        "several-numbers": (dict(x=vectors), 1e3 * vectors[:, :2] + [5e4, 0]),
        "counts": (dict(x=vectors), (5000 + 1000 * vectors[:, 0]).astype(np.int64)),
    }[kind]


KINDS = """signal time-first time-last forecast each-step gray channels-last channels-first masks several-inputs
several-labels several-numbers counts"""


@pytest.mark.parametrize("kind", KINDS.split())
def test_arrays_get_a_network_that_learns_them(kind, tmp_path):
    random = np.random.default_rng(0)
    (inputs, target), (new, expected) = arrays(kind, random), arrays(kind, random, 100)
    np.savez(tmp_path / "data.npz", target=target, **inputs)
    onnxfit("train", tmp_path / "data.npz", out=tmp_path / "run", steps=120, threads=1)
    onnx.checker.check_model(tmp_path / "run/last.onnx", full_check=True)
    session = onnxruntime.InferenceSession(tmp_path / "run/last.onnx")
    [output] = session.run(None, {name: array.astype(np.float32) for name, array in new.items()})
    assert any(node.op_type == "Conv" for node in onnx.load(tmp_path / "run/last.onnx").graph.node) == (
        inputs["x"].shape[1:] != (6,)
    )
    if kind in ("forecast", "several-numbers", "counts"):
        assert np.mean((output.reshape(expected.shape) - expected) ** 2) < 0.2 * expected.var(axis=0).mean()
    else:
        found = output > 0 if kind == "several-labels" else output.argmax(1 if kind == "masks" else -1)
        assert np.mean(found == (expected > 0 if kind == "masks" else expected)) > 0.85


def test_idx_files_get_a_cnn_with_batchnorm(tmp_path):
    digits = datasets.load_digits()
    images, labels = (digits.images * 15).astype(np.uint8), digits.target.astype(np.uint8)
    for name, array in {"images-idx3": images[:1500], "labels-idx1": labels[:1500]}.items():
        header = struct.pack(f">I{array.ndim}I", 0x800 + array.ndim, *array.shape)
        (tmp_path / f"train-{name}-ubyte").write_bytes(header + array.tobytes())
    onnxfit("train", tmp_path, out=tmp_path / "run", epochs=4, threads=1)
    assert any(node.op_type == "BatchNormalization" for node in onnx.load(tmp_path / "run/last.onnx").graph.node)
    logits = checked_output(tmp_path / "run/last.onnx", images[1500:, None].astype(np.float32) / 255)
    assert np.mean(logits.argmax(1) == labels[1500:]) > 0.9


def test_python_takes_data_alone(table, tmp_path):
    options = dict(steps=5, threads=1, progress=False)
    first = package.train(table, target="bought", out=tmp_path / "a", workers=2, **options)
    second = package.train(data=table, target="bought", out=tmp_path / "b", workers=2, **options)
    assert first.last_model.read_bytes() == second.last_model.read_bytes()
    x, y = datasets.load_iris(return_X_y=True)
    result = package.train({"x": x, "target": y}, out=tmp_path / "c", **options | {"steps": 100})
    assert package.evaluate(result.last_model, {"x": x, "target": y})["accuracy"] > 0.9
    for lone in [None, first.last_model, first.last_model.read_bytes()]:
        with pytest.raises(package.InputError, match="the data is missing"):
            package.train(lone)


def test_a_group_is_no_input_of_a_starter(tmp_path):
    rows = [f"{row * 7 % 20},{row * 37 % 101 / 9},{row * 11 % 47 / 3},{'ab'[row % 3 % 2]}" for row in range(200)]
    (tmp_path / "visits.csv").write_text("\n".join(["patient,dose,weight,label", *rows]))
    onnxfit("train", tmp_path / "visits.csv", group="patient", out=tmp_path / "run", steps=2)
    assert recorded(tmp_path / "run/best.onnx")["columns"] == ["dose", "weight"]


FEW, MANY = [499, 599, 799, 999, 1499, 2499], [3 * code + 100 for code in range(30)]


def write_targets(path, name, values):
    random = np.random.default_rng(0)
    picked = random.integers(len(values), size=600)
    frame = pd.DataFrame({"a": picked + random.normal(0, 0.1, 600), "b": random.normal(size=600)})
    frame.assign(**{name: np.array(values)[picked]}).to_csv(path, index=False)
    return path


@pytest.mark.parametrize(
    ("name", "values", "task"),
    [
        ("SalePrice", FEW, "regress"),
        ("weight (kg)", FEW, "regress"),
        ("status", FEW, "classify"),
        ("stage", FEW, "classify"),
        ("age_group", FEW, "classify"),
        ("price_range", [0, 1, 2, 3], "classify"),
        ("income_bracket", FEW, "classify"),
        ("PriceTier", FEW, "classify"),
        ("battery_range", MANY, "regress"),
        ("store_no", MANY, "classify"),
        ("zip", MANY, "classify"),
        ("category_id", MANY, "classify"),
        ("ZipCode", MANY, "classify"),
        ("lipid", MANY, "regress"),
        ("lines_of_code", MANY, "regress"),
    ],
)
def test_a_name_tells_codes_from_quantities(name, values, task, tmp_path):
    onnxfit("train", write_targets(tmp_path / "a.csv", name, values), out=tmp_path / "run", steps=2)
    assert recorded(tmp_path / "run/last.onnx")["task"] == task


def test_a_model_with_an_output_for_each_price_classifies(tmp_path):
    data = write_targets(tmp_path / "a.csv", "price", FEW)
    onnxfit("train", data, task="classify", out=tmp_path / "first", steps=2)
    model = onnx.load(tmp_path / "first/last.onnx")
    del model.metadata_props[:]
    onnx.save(model, tmp_path / "bare.onnx")
    for start in "first/last.onnx", "bare.onnx":
        run = tmp_path / start.replace("/", "-").removesuffix(".onnx")
        onnxfit("train", tmp_path / start, data, out=run, steps=2)
        assert recorded(run / "last.onnx")["labels"] == [str(price) for price in FEW]


def test_a_code_for_each_row_is_not_regressed(tmp_path):
    pd.DataFrame({"a": np.linspace(0, 1, 99), "sku": np.arange(99) * 37 + 5000}).to_csv(tmp_path / "a.csv", index=False)
    assert "--target names another column" in refused("train", tmp_path / "a.csv", out=tmp_path / "run")
