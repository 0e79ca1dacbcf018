"""A program's own data, loss, metrics, graph and samplers."""

import math
import os
import pickle
import signal
import subprocess
import sys
import time
import traceback
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxfit
import onnxruntime
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from conftest import BINARY, ROOT, checked_output, cnn, logged, mlp, refused, weights
from conftest import onnxfit as command
from gpu_support import needs_gpu
from PIL import Image
from sklearn.metrics import cohen_kappa_score
from torch import nn

QUIET = dict(progress=False, threads=1)
SGD = dict(optimizer="sgd", momentum=0, lr=0.1, schedule="constant", no_shuffle=True, val="none", head="keep") | QUIET


class Rows(onnxfit.ChunkReader):
    def __init__(self, x, y, noise=0.0, bad=None, error=ValueError):
        self.x, self.y, self.noise, self.bad, self.error = x, y, noise, bad, error

    def chunk_count(self):
        return math.ceil(len(self.x) / 16)

    def read_chunk(self, index):
        return range(len(self.x))[16 * index : 16 * index + 16]

    def decode(self, record, random):
        if record == self.bad:
            raise self.error("a smudged record")
        return {"x": self.x[record] + np.float32(self.noise * random.normal()), "target": self.y[record]}


class Jittered(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.1 * torch.randn(()) + 0.1 * np.random.rand(), int(y)  # noqa: NPY002


class StopAt(onnxfit.Hook):
    name = "stop"

    def __init__(self, step):
        self.step = step

    def after_step(self, run, loss):
        if run.step == self.step:
            run.request_stop()


def assert_same_weights(one, other, **tolerance):
    one, other = weights(one), weights(other)
    assert one.keys() == other.keys()
    for name in one:
        np.testing.assert_allclose(one[name], other[name], **(tolerance or dict(rtol=0)), err_msg=name)


def test_each_form_of_arrays_trains_the_same_model_with_no_option(make_case, tmp_path):
    case = make_case(mlp, samples=300)
    x, y = case.inputs, case.targets
    samples = torch.utils.data.TensorDataset(torch.from_numpy(x), torch.from_numpy(y))
    frame = pd.DataFrame(x).add_prefix("c")
    expected = onnxfit.train(case.model, case.data, out=tmp_path / "file", progress=False)
    assert expected.metrics["accuracy"] > 0.5
    for number, data in enumerate([(x, y), Rows(x, y), samples, ({"x": x}, list(y))]):
        result = onnxfit.train(case.model, data, out=tmp_path / str(number), progress=False)
        assert_same_weights(result.last_model, expected.last_model)
        assert onnxfit.evaluate(result.last_model, data) == onnxfit.evaluate(result.last_model, case.data)
        labels = [[row["label"] for row in onnxfit.predict(result.last_model, one)] for one in (data, case.data)]
        assert labels[0] == labels[1]
    result = onnxfit.train(case.model, (frame, pd.Series(y)), out=tmp_path / "frame", progress=False)
    assert result.metrics["accuracy"] > 0.5


def test_a_frame_trains_as_its_csv_does(tmp_path):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"size": random.normal(size=1500).round(3), "town": random.choice(["Ås", "Bø"], 1500)})
    frame["label"] = np.where((frame["size"] > 0) ^ (frame["town"] == "Bø"), "yes", "no")
    frame.loc[::17, "size"] = np.nan
    frame.to_csv(tmp_path / "table.csv", index=False)
    expected = onnxfit.train(tmp_path / "table.csv", out=tmp_path / "csv", epochs=3, **QUIET)
    shuffled_index = frame.set_axis(random.permutation(1500))
    for number, data in enumerate([frame, shuffled_index, pl.from_pandas(frame), pa.Table.from_pandas(frame)]):
        result = onnxfit.train(data, out=tmp_path / str(number), epochs=3, **QUIET)
        assert_same_weights(result.last_model, expected.last_model)
        assert result.metrics == expected.metrics
    with pytest.raises(onnxfit.InputError, match="cannot be read as a table.*mixed"):
        onnxfit.train(pd.DataFrame({"mixed": [1, "a"], "label": [0, 1]}), out=tmp_path / "no", **QUIET)


@pytest.mark.parametrize("kind", ["reader", "map-style"])
def test_random_decoding_differs_by_epoch_and_resumes_exactly(make_case, tmp_path, kind):
    case = make_case(mlp)
    tensors = torch.from_numpy(case.inputs), torch.from_numpy(case.targets)
    data = Rows(case.inputs, case.targets, 0.1) if kind == "reader" else Jittered(*tensors)
    options = dict(epochs=3, batch_size=16, resume=True, **QUIET)
    whole = onnxfit.train(case.model, data, out=tmp_path / "whole", hooks=[StopAt(-1)], **options)
    for step in 8, -1:
        resumed = onnxfit.train(case.model, data, out=tmp_path / "resumed", hooks=[StopAt(step)], **options)
    assert resumed.last_model.read_bytes() == whole.last_model.read_bytes()
    frozen = onnxfit.train(case.model, data, out=tmp_path / "frozen", **SGD | dict(lr=0, epochs=2, batch_size=100))
    first, second = (row["loss"] for row in logged(frozen.folder, "train"))
    assert first != second


@pytest.mark.parametrize("changed", ["inputs", "targets"])
def test_a_resume_notices_a_readers_changed_samples(make_case, tmp_path, changed):
    case = make_case(mlp)
    options = dict(epochs=2, val="none", resume=True, out=tmp_path / "run", **QUIET)
    onnxfit.train(case.model, Rows(case.inputs, case.targets), hooks=[StopAt(1)], **options)
    values = getattr(case, changed)
    values[-1] = (values[-1] + 1) % 2 if changed == "inputs" else (values[-1] == 0)
    with pytest.raises(onnxfit.InputError, match="checksum of the reader's samples"):
        onnxfit.train(case.model, Rows(case.inputs, case.targets), hooks=[StopAt(-1)], **options)


def test_a_reader_with_randomness_of_its_own_resumes(make_case, tmp_path):
    class Restless(Rows):
        own = np.random.default_rng(0)

        def decode(self, record, random):
            return super().decode(record, self.own)

    case = make_case(mlp)
    data, options = Restless(case.inputs, case.targets, 0.1), dict(steps=3, resume=True, out=tmp_path / "run", **QUIET)
    assert [onnxfit.train(case.model, data, hooks=[StopAt(step)], **options).steps for step in (1, -1)] == [1, 3]


def test_a_reader_may_pad_each_batch_to_its_own_length(tmp_path):
    class Words(onnxfit.ChunkReader):
        def chunk_count(self):
            return 1

        def read_chunk(self, index):
            return range(80)

        def decode(self, record, random):
            return {"ids": np.full(1 + record // 4, 1 + record % 2), "target": record % 2}

        def collate(self, samples):
            longest = max(len(sample["ids"]) for sample in samples)
            padded = [np.pad(sample["ids"], (0, longest - len(sample["ids"]))) for sample in samples]
            return {"ids": np.stack(padded), "target": np.array([sample["target"] for sample in samples])}

    b = onnxfit.Builder()
    rows = b.op("Gather", b.weight("table", np.eye(3, dtype=np.float32)), b.input("ids", np.int64, [None, None]))
    pooled = b.op("ReduceMax", rows, b.constant([1]), keepdims=0)
    b.output(b.matmul(pooled, b.weight("head", np.full((3, 2), 0.01, np.float32))))
    result = onnxfit.train(b.to_bytes(), Words(), out=tmp_path / "run", batch_size=8, epochs=10, lr=0.1, **QUIET)
    assert result.metrics["accuracy"] == 1


def test_a_readers_bad_record_fails_or_is_skipped(make_case, tmp_path):
    case = make_case(mlp)
    data = Rows(case.inputs, case.targets, bad=37)
    with pytest.raises(ValueError, match="a smudged record"):
        onnxfit.train(case.model, data, out=tmp_path / "fails", epochs=1, **QUIET)
    seen = []
    counter = types.SimpleNamespace(after_run=lambda run, reason: seen.append(run.samples))
    onnxfit.train(case.model, data, out=tmp_path / "skips", epochs=1, on_bad_sample="skip", hooks=[counter], **SGD)
    assert seen == [99]


class Smudge(Exception):
    pass


class FailsInWorkers(Rows):
    def __setstate__(self, state):
        vars(self).update(state, bad=40, error=Smudge)


def test_an_exception_in_a_worker_arrives_with_its_traceback(make_case, tmp_path):
    case = make_case(mlp)
    with pytest.raises(Smudge, match="a smudged record") as caught:
        onnxfit.train(case.model, FailsInWorkers(case.inputs, case.targets), out=tmp_path / "run", workers=2, **QUIET)
    assert "raise self.error(" in "".join(traceback.format_exception(caught.value))


class Focal(nn.Module):
    def forward(self, output, target):
        terms = nn.functional.cross_entropy(output, target, reduction="none")
        return ((1 - torch.exp(-terms)) ** 2 * terms).mean()


def focal(b, output, target):
    terms = b.op("SoftmaxCrossEntropyLoss", output, target, reduction="none")
    doubt = b.sub(b.constant(1.0), b.op("Exp", b.op("Neg", terms)))
    return b.mul(b.mul(doubt, doubt), terms)


def cubed(b, output, target):
    return b.op("Pow", b.op("Abs", b.sub(output, target)), b.constant(3.0))


@pytest.mark.parametrize(
    ("loss", "options"), [(focal, {}), (focal, dict(accumulate=3)), (focal, dict(workers=2)), ("file", {}), (cubed, {})]
)
def test_a_loss_of_ones_own_gives_pytorchs_gradients(make_case, tmp_path, loss, options):
    case = make_case(mlp, samples=40, regress=loss is cubed)
    x, y = torch.from_numpy(case.inputs), torch.from_numpy(case.targets)
    oracle = (lambda output, target: ((output - target).abs() ** 3).mean()) if loss is cubed else Focal()
    if loss == "file":
        loss, example = tmp_path / "focal.onnx", (torch.zeros(2, 5), y[:2])
        torch.onnx.export(oracle, example, loss, input_names=["output", "target"], dynamo=False)
    result = onnxfit.train(
        case.model, case.data, loss=loss, out=tmp_path / "run", batch_size=20, epochs=1, **SGD | options
    )
    optimizer = torch.optim.SGD(case.module.parameters(), 0.1)
    for rows in slice(0, 20), slice(20, 40):
        optimizer.zero_grad()
        oracle(case.module(x[rows]), y[rows]).backward()
        optimizer.step()
    for name, expected in case.module.state_dict().items():
        np.testing.assert_allclose(weights(result.last_model)[name], expected, atol=2e-6)
    own, usual = (onnxfit.evaluate(result.last_model, case.data, loss=one) for one in (loss, None))
    assert own.pop("loss") == pytest.approx(oracle(case.module(x), y).item(), rel=1e-5)
    assert own.items() < usual.items() and len(onnxfit.predict(result.last_model, case.data)) == 40


def test_a_loss_that_does_not_fit_or_has_changed_is_refused(make_case, tmp_path):
    case, options = make_case(mlp), dict(out=tmp_path / "run", resume=True, **QUIET)
    assert "a loss has the inputs `output` and `target`" in refused("train", case.model, case.data, loss=case.model)
    with pytest.raises(onnxfit.InputError, match="the loss cannot be computed where `output` is"):
        onnxfit.train(case.model, case.data, loss=cubed, **options)
    onnxfit.train(case.model, case.data, loss=focal, epochs=1, **options)
    for other in None, lambda b, output, target: b.cross_entropy(output, target):
        with pytest.raises(onnxfit.InputError, match="loss-checksum"):
            onnxfit.train(case.model, case.data, loss=other, epochs=2, **options)
    onnxfit.train(case.model, case.data, loss=focal, epochs=2, **options)


def kappa(output, target):
    return cohen_kappa_score(output.argmax(axis=1), target)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_metric_of_ones_own_picks_the_best_model(make_case, tmp_path, workers):
    case = make_case(mlp, samples=150)
    # The worst agreement is asked for, which no built-in metric would pick.
    options = dict(metrics={"kappa": onnxfit.Metric(kappa, "lower")}, best_by="kappa", epochs=4, workers=workers)
    val = Rows(case.inputs, case.targets)
    result = onnxfit.train(case.model, case.data, out=tmp_path / "run", **options | SGD | dict(val=val))
    scores = [row["metrics"]["kappa"] for row in logged(result.folder, "eval")]
    assert result.best_metrics["kappa"] == min(scores) < max(scores)
    assert min(scores) == pytest.approx(kappa(checked_output(result.best_model, case.inputs), case.targets))


def test_a_metrics_exception_arrives_as_it_is(make_case, tmp_path):
    case, metrics = make_case(mlp), {"broken": onnxfit.Metric(lambda output, target: 1 // 0, "higher")}
    with pytest.raises(ZeroDivisionError):
        onnxfit.train(case.model, case.data, out=tmp_path / "run", metrics=metrics, epochs=1, **QUIET)
    with pytest.raises(ZeroDivisionError):
        onnxfit.evaluate(case.model, case.data, metrics=metrics)


def built(case):
    b = onnxfit.Builder(case.model)
    b.set_loss(b.cross_entropy("y", b.input("target", np.int64, [None])))
    return b


@pytest.mark.parametrize(
    "options", [{}, dict(accumulate=3), dict(workers=2), pytest.param(dict(device="gpu"), marks=needs_gpu)]
)
def test_a_built_graph_learns_as_pytorch_does(make_case, tmp_path, options):
    case = make_case(mlp, samples=50)
    data = onnxfit.Loader({"x": case.inputs.astype(np.float64), "target": case.targets}, 20, shuffle=False)
    given = dict(optimizer=onnxfit.SGD(0.1, momentum=0.9), epochs=1, val=data, **QUIET)
    result = onnxfit.train(built(case), data, out=tmp_path / "run", **given | options)
    x, y = torch.from_numpy(case.inputs), torch.from_numpy(case.targets)
    optimizer = torch.optim.SGD(case.module.parameters(), 0.1, momentum=0.9)
    for rows in torch.arange(50).split(20):
        optimizer.zero_grad()
        nn.functional.cross_entropy(case.module(x[rows]), y[rows]).backward()
        optimizer.step()
    np.testing.assert_allclose(checked_output(result.best_model, case.inputs), case.module(x).detach(), atol=1e-5)
    assert result.metrics["loss"] == pytest.approx(nn.functional.cross_entropy(case.module(x), y).item(), rel=1e-5)
    assert (result.folder / "report.html").exists()


@pytest.mark.parametrize(("reduction", "keepdims"), [("ReduceMean", 1), ("ReduceSum", 0)])
def test_a_built_graph_is_saved_as_it_was_scored_however_its_batches_are_cut(tmp_path, reduction, keepdims):
    def graph(with_dropout=False):
        b, ones = onnxfit.Builder(), np.ones(3, np.float32)
        x, target = (b.input(name, np.float32, [None, 3]) for name in ("x", "target"))
        norm = [b.weight(name, ones) for name in ("scale", "bias", "mean", "variance")]
        b.output(b.op("BatchNormalization", x, *norm, training_mode=1))
        y = b.mul(x, b.weight("w", ones))
        y = b.op("Dropout", y) if with_dropout else y
        scaled = b.mul(b.outputs[0], b.constant(0.0))
        b.set_loss(b.op(reduction, b.op("Abs", b.add(b.sub(y, target), scaled)), keepdims=keepdims))
        return b

    x = np.random.default_rng(0).standard_normal((40, 3), np.float32)
    options = dict(optimizer=onnxfit.SGD(0.01), batch_size=40, steps=1, val=(x, 2 * x), resume=True, **QUIET)
    alone, shared = (onnxfit.train(graph(), (x, 2 * x), out=tmp_path / str(n), workers=n, **options) for n in (1, 2))
    own = weights(shared.last_model)
    np.testing.assert_allclose(own["mean"], 0.9 + 0.1 * x.mean(axis=0), atol=1e-6)
    assert shared.metrics == pytest.approx(alone.metrics) and alone.metrics["loss"] > 0.5
    expected = (x[:1] - own["mean"]) / np.sqrt(own["variance"] + 1e-5) + 1
    np.testing.assert_allclose(checked_output(shared.last_model, x[:1]), expected, atol=1e-5)
    with pytest.raises(onnxfit.InputError, match="the graph, its loss or the kind of optimizer has changed"):
        onnxfit.train(graph(True), (x, 2 * x), out=alone.folder, **options | dict(steps=2))


def test_neither_a_missing_label_nor_a_scale_is_guessed(make_case, tmp_path):
    case = make_case(cnn, samples=20)
    with pytest.raises(onnxfit.InputError, match="missing"):
        onnxfit.train(case.model, (case.inputs, ["a", "b", None, "a"] * 5), out=tmp_path / "none", **QUIET)
    for number in range(8):
        (tmp_path / f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (11, 14), (30 * number, 0, 0)).save(tmp_path / f"photos/{number % 2}/{number}.png")
    of_arrays, of_files = (
        onnxfit.train(case.model, data, out=tmp_path / f"of-{data.stem}", steps=1, **QUIET).last_model
        for data in (case.data, tmp_path / "photos")
    )
    with pytest.raises(onnxfit.InputError, match="was trained on arrays"):
        onnxfit.predict(of_arrays, tmp_path / "photos")
    assert len(onnxfit.predict(of_arrays, tmp_path / "photos", normalize="unit")) == 8
    with pytest.raises(onnxfit.InputError, match="holds bytes"):
        onnxfit.predict(of_files, torch.zeros(1, 3, 14, 11, dtype=torch.uint8))


def test_a_built_graph_takes_names_for_targets(make_case, tmp_path):
    case = make_case(mlp, samples=50)
    names = np.array([f"class {number}" for number in range(case.targets.max() + 1)])[case.targets]
    assert onnxfit.Loader((case.inputs, names)).labels == sorted(set(names))
    losses = []
    for number, y in enumerate([case.targets, names, names.tolist(), pd.Series(names)]):
        options = dict(optimizer=onnxfit.SGD(0.1), epochs=2, batch_size=50, val=(case.inputs[:2], y[:2]), **QUIET)
        losses.append(
            onnxfit.train(built(case), (case.inputs, y), out=tmp_path / str(number), **options).metrics["loss"]
        )
    assert losses == pytest.approx(losses[:1] * 4, rel=1e-4)


def test_a_built_graph_learns_under_hogwild(make_case, tmp_path):
    case = make_case(cnn, samples=200)
    data, options = {"x": case.inputs, "target": case.targets}, dict(workers=2, parallel="hogwild", epochs=12, **QUIET)
    result = onnxfit.train(built(case), data, optimizer=onnxfit.Adam(0.01), out=tmp_path / "run", **options)
    assert np.mean(checked_output(result.last_model, case.inputs).argmax(axis=1) == case.targets) > 0.7


@pytest.mark.parametrize(
    "program",
    [[sys.executable, ROOT / "examples/five_parts.py"], [BINARY.parent / "examples/five_parts"]],
    ids=["py", "rs"],
)
def test_the_example_of_all_five_parts_resumes_after_a_kill(tmp_path, program):
    def finish(folder):
        done = subprocess.run([*program, folder], capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        assert logged(folder, "eval")[-1]["metrics"]["worst_error"] < 0.2
        return [(folder / name).read_bytes() for name in ("best.onnx", "last.onnx")]

    killed = tmp_path / "killed"
    process = subprocess.Popen([*program, killed], stderr=subprocess.DEVNULL, start_new_session=True)
    while not list(killed.glob("checkpoints/*/manifest.json")) and process.poll() is None:
        time.sleep(0.002)
    os.killpg(process.pid, signal.SIGKILL)
    assert process.wait() == -signal.SIGKILL
    assert finish(killed) == finish(tmp_path / "whole")


def test_a_session_goes_on_from_its_saved_state_to_the_same_bytes(tmp_path):
    b = onnxfit.Builder()
    kept = b.op("Dropout", b.input_with_default("x", np.ones(50, np.float32)), b.constant(0.5), b.constant(True))
    b.output(y := b.mul(kept, b.weight("w", np.arange(50, dtype=np.float32))))
    b.set_loss(b.mul(y, y))
    first = onnxfit.Session(b, onnxfit.Adam(0.1))
    first.run(), first.run()
    np.savez(tmp_path / "state.npz", **first.optimizer_state())
    second = onnxfit.Session(pickle.loads(pickle.dumps(first.to_builder())), onnxfit.Adam(0.1))
    second.load_optimizer_state(np.load(tmp_path / "state.npz"))
    first.run(), second.run()
    assert first.read_weights()["w"].tobytes() == second.read_weights()["w"].tobytes()
    with pytest.raises(onnxfit.InputError, match="is absent in this optimizer's state"):
        onnxfit.Session(b, onnxfit.SGD(0.1)).load_optimizer_state(first.optimizer_state())


def test_the_builder_gives_the_types_that_onnx_infers(make_case):
    case = make_case(cnn)
    b, graph = onnxfit.Builder(case.model), onnx.shape_inference.infer_shapes(onnx.load(case.model)).graph
    assert len(graph.value_info) > 5
    for value in [*graph.input, *graph.value_info, *graph.output]:
        assert b.shape(value.name) == tuple(dim.dim_value or None for dim in value.type.tensor_type.shape.dim)
        assert b.dtype(value.name) == np.float32
    assert b.dtype(chosen := b.op("ArgMax", "y", axis=1)) == np.int64 and b.shape(chosen) == (None, 1)
    with pytest.raises(onnxfit.InputError, match="no value `z`"):
        b.shape("z")


class Thirds(onnxfit.Sampler):
    def order(self, weights, random):
        return random.permutation(np.arange(0, len(weights), 3))

    def draws(self, count):
        return math.ceil(count / 3)


class OddRows(Rows):
    def weight(self, record):
        return record % 2


def drawn(loader, name="x"):
    return np.concatenate([batch[name] for batch in loader]).ravel()


def test_samplers_draw_what_they_should_and_resume(tmp_path):
    x = np.arange(900.0)
    for data, options, is_right in [
        ({"x": x}, dict(sampler=Thirds()), lambda got: sorted(got) == list(x[::3])),
        ({"x": x}, dict(sampler=onnxfit.WeightedSampler(1 + 8 * (x < 90))), lambda got: 400 < sum(got < 90) < 500),
        (OddRows(x, x), dict(sampler=onnxfit.WeightedSampler()), lambda got: len(got) == 900 and all(got % 2)),
        (Rows(x, x), dict(chunk_sampler=onnxfit.WeightedSampler([1] + [0] * 56)), lambda got: got.max() == 15),
    ]:
        loader, resumed = (onnxfit.Loader(data, 10, **options) for _ in range(2))
        assert is_right(drawn(loader))
        next(iter(loader))
        resumed.load_state_dict(loader.state_dict())
        np.testing.assert_array_equal(drawn(resumed), drawn(loader))
    pd.DataFrame({"a": x, "label": np.where(x < 90, "rare", "usual")}).to_csv(tmp_path / "a.csv", index=False)
    assert (
        400
        < sum(drawn(onnxfit.Loader(tmp_path / "a.csv", sampler=onnxfit.WeightedSampler({"rare": 9})), "features") < 90)
        < 500
    )
    with pytest.raises(onnxfit.InputError, match="weighs `rear`"):
        onnxfit.Loader(tmp_path / "a.csv", sampler=onnxfit.WeightedSampler({"rear": 9}))


def test_a_predictor_gives_predicts_rows_on_any_thread(make_case):
    case = make_case(cnn, samples=24)
    predictor, inputs = onnxfit.Predictor(case.model), [case.inputs[:count] for count in range(1, 7)] * 4
    with ThreadPoolExecutor(4) as threads:
        rows = list(threads.map(lambda x: predictor.predict(x, top_k=2), inputs))
    assert rows == [onnxfit.predict(case.model, x, top_k=2) for x in inputs[:6]] * 4
    with pytest.raises(onnxfit.InputError):
        predictor.predict(np.zeros((1, 7), np.float32))
    assert predictor.predict(case.data) == onnxfit.predict(case.model, case.data)


def test_embeddings_are_what_the_last_layer_reads(make_case):
    case = make_case(cnn, samples=70)
    model = onnx.load(case.model)
    model.graph.output.add().name = model.graph.node[-1].input[0]
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": case.inputs})[1]
    rows = onnxfit.predict(case.model, case.data, embeddings=True)
    np.testing.assert_allclose([row["embedding"] for row in rows], expected, atol=1e-5)
    assert '"embedding":[' in command("predict", case.model, case.data, embeddings=True)


def test_a_pool_maps_in_order_on_other_processes():
    with onnxfit.Pool(2) as pool:
        assert list(pool.map(math.isqrt, range(20))) == [math.isqrt(number) for number in range(20)]
        with pytest.raises(ValueError, match="nonnegative"):
            list(pool.map(math.isqrt, [1, -1, 1]))
        assert os.getpid() not in pool.map(eval, ["__import__('os').getpid()"] * 3)


def test_a_notebook_shows_progress(make_case, tmp_path, monkeypatch):
    case, shown = make_case(mlp), []
    handle = types.SimpleNamespace(update=lambda bundle, raw: shown.append(bundle["text/plain"]))
    monkeypatch.setitem(
        sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: types.SimpleNamespace(kernel=1))
    )
    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(display=lambda *_, **__: handle))
    onnxfit.train(case.model, case.data, out=tmp_path / "run", steps=6)
    assert shown[-1].startswith("step 6 of 6, loss ") and "accuracy" in shown[-1]


def test_mypy_catches_a_wrong_option(tmp_path):
    calls = ["epochs=3, lr=0.1, freeze=['a*'], val=0.2, time_limit='2m'", "epoch=3", "lr='fast'"]
    (tmp_path / "user.py").write_text("import onnxfit\n" + "".join(f"onnxfit.train('a', {call})\n" for call in calls))
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nmypy_path = {ROOT / 'python'}\nfollow_imports = silent\n"
        "[mypy-onnx.*,ml_dtypes.*,pyarrow.*]\nfollow_imports = skip\n"
    )
    said = subprocess.run(
        [sys.executable, "-m", "mypy", "user.py"], cwd=tmp_path, capture_output=True, text=True
    ).stdout
    errors = [line for line in said.splitlines() if ": error:" in line]
    assert [line.split(":")[1] for line in errors] == ["3", "4"], said
    assert 'did you mean "epochs"' in errors[0]
