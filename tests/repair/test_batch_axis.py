"""Models whose batch is not their first axis. Each saved one must score in onnxruntime what its run reported."""

import numpy as np
import pytest
import torch
from conftest import onnxfit, refused
from onnx_support import (
    Module,
    checked_session,
    cross_entropy,
    evaluate,
    export,
    noise,
    ports,
    train,
    write_arrays,
    write_colours,
)
from torch import nn

STEPS, FEATURES = 6, 3


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def sequences():
    x = noise(0, 240, STEPS, FEATURES)
    return x, np.int64(x[:, -2, 0] > x[:, -1, 1])


class TimeFirst(nn.Module):
    def __init__(self, kind, is_per_step=False):
        super().__init__()
        self.enter, self.head, self.is_per_step = nn.Linear(FEATURES, 8), nn.Linear(8, 2), is_per_step
        self.places = nn.Parameter(torch.randn(STEPS, 1, 8))
        self.body = nn.TransformerEncoderLayer(8, 2, 16, 0.0) if kind == "attention" else getattr(nn, kind)(8, 8)

    def forward(self, x):
        states = self.body(self.enter(x) + self.places)
        states = states[0] if isinstance(states, tuple) else states
        return self.head(states if self.is_per_step else states[-1])


# With as many samples as steps, or with no names, only what the graph does tells the axes apart.
@pytest.mark.parametrize(
    ("kind", "batch", "free"),
    [
        ("LSTM", 2, {1: "batch"}),
        ("GRU", 2, {0: "a", 1: "b"}),
        ("RNN", 1, {}),
        ("LSTM", STEPS, {}),
        ("attention", 2, {1: "n"}),
        ("attention", 1, {}),
    ],
    ids=str,
)
def test_time_may_come_before_the_batch(tmp_path, sequences, kind, batch, free):
    (x, y), module = sequences, TimeFirst(kind)
    model = export(module, {"x": torch.rand(STEPS, batch, FEATURES)}, tmp_path / "m.onnx", dynamic_axes={"x": free})
    data, time_first = write_arrays(tmp_path / "data.npz", x=x, target=y), x.transpose(1, 0, 2)
    expected = cross_entropy(module(torch.from_numpy(time_first)).detach(), y)
    assert evaluate(model, data)["loss"] == pytest.approx(expected, rel=1e-4)

    last, metrics = train(model, data, steps=300)
    assert metrics["accuracy"] > 0.9 and ports(last) == ports(model)
    (logits,) = checked_session(last).run(None, {"x": time_first})
    assert cross_entropy(logits, y) == pytest.approx(metrics["loss"], rel=1e-3)


def test_an_answer_for_each_step_keeps_time_first_under_a_new_head(tmp_path, sequences):
    x, _ = sequences
    free = {"x": {1: "batch"}, "y": {1: "batch"}}
    model = export(
        TimeFirst("GRU", True), {"x": torch.rand(STEPS, 2, FEATURES)}, tmp_path / "m.onnx", dynamic_axes=free
    )
    last, metrics = train(model, write_arrays(tmp_path / "data.npz", x=x, target=x.argmax(2)), steps=200)
    (logits,) = checked_session(last).run(None, {"x": x.transpose(1, 0, 2)})
    assert logits.shape == (STEPS, len(x), 3)
    assert (
        np.mean(x.argmax(2) == logits.argmax(2).T) == pytest.approx(metrics["accuracy"]) and metrics["accuracy"] > 0.9
    )


def test_conventional_inputs_do_not_hide_a_recurrent_layers_order(tmp_path):
    layers = dict(embed=nn.Embedding(9, 4), conv=nn.Conv2d(3, 4, 3), gru=nn.GRU(4, 8), head=nn.Linear(8, 2))
    ids = np.random.default_rng(0).integers(9, size=(12, STEPS))
    tokens = Module(lambda m, ids, mask: m.head(m.gru(m.embed(ids) * mask[..., None])[0]), **layers)
    lines = Module(lambda m, x: m.head(m.gru(m.conv(x).mean(2).permute(2, 0, 1))[0]), **layers)
    for module, arrays, axis in [
        (tokens, dict(input_ids=ids, attention_mask=np.ones_like(ids)), 1),
        (lines, dict(x=noise(0, 12, 3, 8, 14)), 0),
    ]:
        given = {name: torch.tensor(array).movedim(0, axis) for name, array in arrays.items()}
        model = export(module, given, tmp_path / "m.onnx", dynamic_axes={name: {axis: "n"} for name in given})
        target = module(*given.values()).detach().movedim(1, 0).numpy()
        assert evaluate(model, write_arrays(tmp_path / "data.npz", target=target, **arrays))["loss"] < 1e-10


def test_three_channels_of_a_bare_image_are_no_batch_for_three_classes(tmp_path):
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))
    model = export(Module(lambda m, x: m.a(x[None])[0], a=module), {"x": torch.rand(3, 8, 8)}, tmp_path / "m.onnx")
    last, metrics = train(model, write_colours(tmp_path / "photos"), steps=100)
    assert metrics["accuracy"] == 1 and ports(last) == ports(model)


class Bare(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(FEATURES, 8), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.lstm(x)[0][-1])


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Sequential(nn.Linear(18, 8), nn.ReLU(), nn.Linear(8, 2)), [18]),
        (lambda: nn.Sequential(nn.Conv2d(3, 4, 2), nn.Flatten(0), nn.Linear(8, 2)), [3, 3, 2]),
        (Bare, [STEPS, FEATURES]),
    ],
)
def test_a_model_with_no_batch_axis_takes_each_sample_in_turn(tmp_path, sequences, make, shape):
    x, y = sequences[0].reshape(-1, *shape), sequences[1]
    model = export(make(), {"x": torch.rand(shape)}, tmp_path / "m.onnx")
    last, metrics = train(model, write_arrays(tmp_path / "data.npz", x=x, target=y), steps=200)
    assert metrics["accuracy"] > 0.9 and ports(last) == ports(model)
    session = checked_session(last)
    logits = [session.run(None, {"x": sample})[0] for sample in x]
    assert cross_entropy(logits, y) == pytest.approx(metrics["loss"], rel=1e-3)


class Streaming(nn.Module):
    """Like a detector of voices: a chunk, a state with the batch in its second axis, and a sampling rate."""

    def __init__(self):
        super().__init__()
        self.enter, self.cell, self.head = nn.Linear(18, 8), nn.LSTMCell(8, 8), nn.Linear(8, 1)

    def forward(self, chunk, state, rate):
        hidden, cell = self.cell(self.enter(chunk * (16000 / rate)), (state[0], state[1]))
        return self.head(hidden).sigmoid(), torch.stack([hidden, cell])


@pytest.fixture
def streaming(tmp_path):
    examples = {"chunk": torch.rand(3, 18), "state": torch.zeros(2, 3, 8), "rate": torch.tensor(16000)}
    free = {"chunk": {0: "n"}, "state": {1: "n"}, "voice": {0: "n"}, "next": {1: "n"}}
    return export(Streaming(), examples, tmp_path / "m.onnx", ["voice", "next"], dynamic_axes=free)


@pytest.mark.parametrize("has_state", [False, True])
def test_a_carried_state_and_a_scalar_stay_inputs(tmp_path, sequences, streaming, has_state):
    chunks, y = sequences[0].reshape(-1, 18), sequences[1]
    states = noise(1, len(y), 2, 8) * has_state
    arrays = dict(chunk=chunks, rate=8000, target=y) | (dict(state=states) if has_state else {})
    last, metrics = train(streaming, write_arrays(tmp_path / "data.npz", **arrays), steps=200)
    assert metrics["accuracy"] > 0.9 and ports(last) == ports(streaming)
    inputs = {"chunk": chunks, "state": states.transpose(1, 0, 2), "rate": np.array(8000)}
    voice, state = checked_session(last).run(None, inputs)
    assert state.shape == (2, len(y), 8)
    assert cross_entropy(np.log(np.hstack([1 - voice, voice]) + 1e-12), y) == pytest.approx(metrics["loss"], rel=1e-2)
    assert len(onnxfit("predict", last, tmp_path / "data.npz").splitlines()) == len(y)


def test_a_scalar_that_is_missing_or_varies_is_refused(tmp_path, sequences, streaming):
    chunks, y = sequences[0].reshape(-1, 18), sequences[1]
    assert "`rate`" in refused("eval", streaming, write_arrays(tmp_path / "a.npz", chunk=chunks, target=y))
    varied = write_arrays(tmp_path / "b.npz", chunk=chunks, rate=8000 + 8000 * y, target=y)
    assert "one value for all samples" in refused("eval", streaming, varied)
