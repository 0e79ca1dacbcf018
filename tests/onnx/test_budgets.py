"""What is computed ahead of a run has a budget: a small file cannot ask for minutes of work or gigabytes of memory."""

import resource
import subprocess

import numpy as np
import onnx
import pytest
from conftest import command
from exporter_support import assert_close, noise, outputs, parsed, train, twin

ROWS, TARGET, HEAD = noise(8, 4), np.arange(8) % 2, noise(4, 2)


def model(body, **stored):
    """A dense layer on `x + s`, where `body` computes the number `s`."""
    text = f"g (float[N, 4] x) => (float[N, 2] y) {{ {body} a = Add(x, s) y = MatMul(a, head) }}"
    return parsed(text, head=HEAD, **stored)


def chain(step, length):
    steps = " ".join(f"k{i + 1} = {step.format(f'k{i}')}" for i in range(length))
    return f"k0 = Cast <to = 1> (raw) {steps} s = ReduceMean <keepdims = 0> (k{length})"


def loop(body, start, level=""):
    ports = f"(int64 i{level}, bool go{level}, float[] old{level}) => (bool on{level}, float[] new{level})"
    return f'Loop(count, "", {start}) <body = body {ports} {{ on{level} = Identity(go{level}) {body} }}>'


LARGE = np.zeros(1 << 22, "u1")
COSTLY = {
    "chain": lambda: model(chain("Concat <axis = 0> ({}, one)", 400), raw=LARGE, one=np.float32([1])),
    "chain for a shape": lambda: model(
        chain("Sin({})", 400).replace(" s =", " mean =") + " size = Cast <to = 7> (mean) sizes = Add(size, four)"
        " s = ConstantOfShape(sizes)",
        raw=LARGE,
        four=np.int64([4]),
    ),
    "wide window": lambda: model(
        "k = Cast <to = 1> (raw) p = AveragePool <kernel_shape = [300, 300]> (k) s = ReduceMean <keepdims = 0> (p)",
        raw=np.zeros((1, 1, 700, 700), "u1"),
    ),
    "loop on a constant": lambda: model(
        f"k = Cast <to = 1> (raw) last = {loop('new = Cos(old)', 'k')} s = ReduceMean <keepdims = 0> (last)",
        raw=LARGE,
        count=np.int64(5000),
    ),
    "loop in a loop": lambda: model(
        f"s = {loop('new = ' + loop('new2 = Sin(old2)', 'old', '2'), 'x')}", count=np.int64(9000)
    ),
    "endless loop": lambda: model(f"s = {loop('new = Sin(old)', 'x')}", count=np.int64(1 << 40)),
}


@pytest.mark.parametrize("kind", COSTLY)
def test_too_much_work_ahead_is_refused_in_little_memory(kind, tmp_path):
    onnx.save(COSTLY[kind](), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", x=ROWS, target=TARGET)
    words = command("train", tmp_path / "model.onnx", tmp_path / "data.npz", out=tmp_path / "run", threads=1)
    done = subprocess.run(
        words,
        capture_output=True,
        text=True,
        timeout=120,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30)),
    )
    assert done.returncode == 2, done.stderr
    assert "past the limit" in done.stderr


def test_a_chain_within_the_budget_is_folded_rightly(tmp_path):
    raw, shift = np.arange(1 << 16).astype("u1"), np.arange(256.0)
    for _ in range(50):
        shift = np.sin(shift + 1)
    steps = "k0 = Cast <to = 1> (raw)"
    steps += "".join(f" t{i} = Add(k{i}, one) k{i + 1} = Sin(t{i})" for i in range(50))
    folded = model(f"{steps} s = ReduceMean <keepdims = 0> (k50)", raw=raw, one=np.float32(1))
    saved = train(tmp_path, folded, ROWS, TARGET)
    assert_close(outputs(saved, ROWS)[0], twin(lambda x, w: (x + shift.mean()) @ w, ROWS, TARGET, w=HEAD))
