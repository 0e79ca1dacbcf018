"""Any mix of exporter, opset, batch axis, head and mode trains, and is saved so that onnxruntime gives its score."""

import os
import random
import subprocess
from dataclasses import dataclass

import numpy as np
import pytest
from conftest import command, logged
from onnx.numpy_helper import from_array
from onnx_support import checked_session, cross_entropy, node, noise, ports, write_arrays, write_model

STEPS, FEATURES, WIDTH, OLD_CLASSES, SAMPLES = 5, 3, 16, 4, 96


@dataclass
class Mix:
    exporter: str
    opset: int
    batch: str
    body: str
    mode: str
    head: str
    classes: int

    @classmethod
    def drawn(cls, seed):
        choose = random.Random(seed).choice
        return cls(
            exporter=choose(["pytorch", "tf2onnx", "constants"]),
            opset=choose([7, 8, 9, 11, 12, 13, 15, 17, 18, 21]),
            batch=choose(["free", "one", "four", "time first", "time first, one", "none"]),
            body=choose(["dense", "conv", "lstm"]),
            mode=choose(["inference", "dropout", "batchnorm"]),
            head=choose(["logits", "softmax", "log softmax", "spelt softmax", "features"]),
            classes=choose([OLD_CLASSES, 3]),
        )

    @property
    def size(self):
        return {"free": "n", "time first": "n", "four": 4}.get(self.batch, 1)


class Graph:
    """Adds nodes one after another, in the forms of one opset and one exporter."""

    def __init__(self, mix):
        self.mix, self.nodes, self.stored, self.value = mix, [], {}, "x"

    def constant(self, value):
        name = f"c{len(self.stored)}"
        self.stored[name] = np.asarray(value)
        return name

    def weight(self, *shape, around=0):
        return self.constant(np.float32(around + noise(len(self.stored), *shape, scale=0.3)))

    def add(self, operator, *others, outputs="{}", **attributes):
        inputs, self.value = " ".join([self.value, *others]), f"v{len(self.nodes)}"
        self.nodes.append(node(operator, inputs, outputs.format(self.value), **attributes))
        return self.value

    def along(self, operator, axis):
        if self.mix.opset < 13:
            return self.add(operator, axes=[axis])
        return self.add(operator, self.constant(np.int64([axis])))

    def dense(self, inputs, outputs):
        if self.mix.exporter == "tf2onnx":
            self.add("MatMul", self.weight(inputs, outputs))
        else:
            self.add("Gemm", self.weight(outputs, inputs), self.weight(outputs), transB=1)

    def body(self):
        """From [batch, time, features] to [batch, WIDTH]."""
        rows = -1 if self.mix.size == "n" else self.mix.size
        if self.mix.body == "lstm":
            self.add("Transpose", perm=[1, 0, 2])
            gates = self.weight(1, 4 * WIDTH, FEATURES), self.weight(1, 4 * WIDTH, WIDTH)
            self.add("LSTM", *gates, outputs="_ {}", hidden_size=WIDTH)
            return self.along("Squeeze", 0)
        if self.mix.body == "conv":
            self.add("Transpose", perm=[0, 2, 1])
            self.add("Conv", self.weight(WIDTH, FEATURES, STEPS))
        self.add("Reshape", self.constant(np.int64([rows, WIDTH if self.mix.body == "conv" else STEPS * FEATURES])))
        if self.mix.body == "dense":
            self.dense(STEPS * FEATURES, WIDTH)

    def training_layer(self):
        opset = self.mix.opset
        if self.mix.mode == "dropout" and opset >= 12:
            self.add("Dropout", self.constant(np.float32(0.2)), self.constant(True))
        elif self.mix.mode == "dropout":
            self.add("Dropout", ratio=0.2)
        elif self.mix.mode == "batchnorm":
            given = self.weight(WIDTH, around=1), self.weight(WIDTH), self.weight(WIDTH), self.weight(WIDTH, around=2)
            mode = dict(training_mode=1, outputs="{} mean var") if opset >= 14 else {}
            self.add("BatchNormalization", *given, **mode)

    def head(self):
        if self.mix.head != "features":
            self.dense(WIDTH, OLD_CLASSES)
        if self.mix.head == "spelt softmax":
            powers, _ = self.add("Exp"), self.along("ReduceSum", 1)
            self.add("Reciprocal")
            self.add("Mul", powers)
        elif self.mix.head.endswith("softmax"):
            self.add("Softmax" if self.mix.head == "softmax" else "LogSoftmax", axis=1)

    def write(self, path):
        mix = self.mix
        given, answer = [mix.size, STEPS, FEATURES], [mix.size, WIDTH if mix.head == "features" else OLD_CLASSES]
        if mix.batch == "none":
            given, answer = given[1:], answer[1:]
            self.along("Unsqueeze", 0)
        elif mix.batch.startswith("time first"):
            given = [STEPS, mix.size, FEATURES]
            self.add("Transpose", perm=[1, 0, 2])
        self.body()
        self.training_layer()
        self.add("Relu")
        self.head()
        if mix.batch == "none":
            self.along("Squeeze", 0)
        if mix.exporter == "constants" and mix.opset >= 9:
            constants = [node("Constant", "", name, value=from_array(value)) for name, value in self.stored.items()]
            self.nodes, self.stored = constants + self.nodes, {}
        outputs = {self.value: answer}
        return write_model(path, self.nodes, {"x": given}, outputs, self.stored, mix.opset, producer=mix.exporter)


def answers(path, mix, x):
    """Fed as the program that ran the old file feeds it."""
    session = checked_session(path)
    if mix.batch == "none":
        return np.array([session.run(None, {"x": sample})[0] for sample in x])
    batches = np.split(x, 2 if mix.size == "n" else len(x) // mix.size)
    order = (1, 0, 2) if mix.batch.startswith("time first") else (0, 1, 2)
    return np.concatenate([session.run(None, {"x": batch.transpose(order)})[0] for batch in batches])


@pytest.mark.parametrize("seed", range(int(os.environ.get("ONNXFIT_SEEDS", 60))))
def test_the_saved_model_gives_the_reported_score(tmp_path, seed):
    mix, x, run = Mix.drawn(seed), noise(seed, SAMPLES, STEPS, FEATURES), tmp_path / "run"
    y = np.hstack([x[:, -1], x[:, -2]])[:, : mix.classes].argmax(1)
    model, data = Graph(mix).write(tmp_path / "model.onnx"), write_arrays(tmp_path / "data.npz", x=x, target=y)
    done = subprocess.run(command("train", model, data, out=run, val=data, steps=150), capture_output=True, text=True)
    assert done.returncode == 0, f"{mix}: {done.stderr}"

    metrics, scores = logged(run, "eval")[-1]["metrics"], answers(run / "last.onnx", mix, x)
    logs = np.log(scores + 1e-30) if mix.head in ("softmax", "spelt softmax") else scores
    assert scores.shape == (SAMPLES, mix.classes), mix
    assert cross_entropy(logs, y) == pytest.approx(metrics["loss"], rel=1e-3, abs=1e-5), mix
    assert np.mean(scores.argmax(1) == y) == pytest.approx(metrics["accuracy"]) and metrics["accuracy"] > 0.8, mix
    assert mix.head == "features" or ports(run / "last.onnx") == ports(model), mix
