"""What the tests of `onnxfit train` share: the command, small PyTorch models, and seeded data for them."""

import json
import os
import re
import signal
import subprocess
import types
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

ROOT = Path(__file__).parents[1]
BINARY = Path(os.environ.get("ONNXFIT_BIN", ROOT / "target/debug/onnxfit")).absolute()
CLASSES = 5

# The functions that the manual gives for running a trained model in onnxruntime.
manual = types.ModuleType("manual")
exec("".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/deploying.md").read_text(), re.DOTALL)), vars(manual))

# A shell makes its background jobs ignore Ctrl-C, and the tests that send it would then never end.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Only the data beside the checkout, MPI, hardware and another system excuse a test. A missing oracle does not.
EXCUSES = re.compile(r"\.\./shared|\b(MPI|mpirun)|GPU|VK_DRIVER_FILES|this CPU|as Linux does|/proc")


def failed_if_not_excused(report):
    if report.skipped and not hasattr(report, "wasxfail") and not EXCUSES.search(reason := report.longrepr[2]):
        report.outcome, report.longrepr = "failed", f"{reason}, and that is no reason to skip a test"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return failed_if_not_excused((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return failed_if_not_excused((yield))


def command(*arguments, **options):
    """`lr=0.1` is `--lr 0.1`, and `resume=True` is `--resume`."""
    words = [BINARY, *arguments]
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        words += [flag] if value is True else [flag, value]
    return [str(word) for word in words]


def onnxfit(*arguments, cwd=None, **options):
    """The standard output of a command that must succeed."""
    done = subprocess.run(command(*arguments, **options), cwd=cwd, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def refused(*arguments, **options):
    """The messages of a command that must end as bad input does."""
    done = subprocess.run(command(*arguments, **options), capture_output=True, text=True, timeout=120)
    assert done.returncode == 2, done.stderr
    return done.stderr


def predictions(model, data):
    return [json.loads(line) for line in onnxfit("predict", model, data).splitlines()]


def logged(run, kind):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if row["kind"] == kind]


def weights(path):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


def checked_output(path, inputs):
    """onnxruntime's first output, from a model that must pass the ONNX checker."""
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(None, {session.get_inputs()[0].name: inputs})[0]


def mlp(outputs, width=37):
    layers = [nn.Linear(23, width), nn.ReLU(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, outputs)]
    return nn.Sequential(*layers), (23,)


def cnn(outputs, width=6):
    # A bias before BatchNorm has only rounding noise for a gradient, which Adam would blow up to whole steps.
    first = [nn.Conv2d(3, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2)]
    second = [nn.Conv2d(width, 2 * width, 3, stride=2, bias=False), nn.BatchNorm2d(2 * width, momentum=0.3), nn.ReLU()]
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(12 * width, outputs)), (3, 14, 11)


def export(module, sample_shape, path):
    """Keeps PyTorch's names and BatchNorm layers, and merges no equal weights."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module,
            (torch.zeros(2, *sample_shape),),
            path,
            input_names=["x"],
            output_names=["y"],
            dynamic_axes={"x": {0: "batch"}, "y": {0: "batch"}},
            dynamo=False,
            do_constant_folding=False,
            keep_initializers_as_inputs=True,
        )
    model = onnx.load(path)
    del model.graph.input[1:]
    onnx.save(model, path)


@dataclass
class Case:
    """A model and its data, in memory and as files."""

    module: nn.Module
    inputs: np.ndarray
    targets: np.ndarray
    model: Path
    data: Path

    def train(self, name="run", **options):
        run = self.model.parent / name
        onnxfit("train", self.model, self.data, out=run, **options)
        return run


@pytest.fixture
def make_case(tmp_path):
    """Targets are a noisy linear function of the inputs, or the place of its largest value."""

    def make(network, samples=100, outputs=CLASSES, classes=CLASSES, regress=False, **shape):
        torch.manual_seed(0)
        module, sample_shape = network(outputs, **shape)
        random = np.random.default_rng(0)
        inputs = random.standard_normal((samples, *sample_shape), dtype=np.float32)
        flat = inputs.reshape(samples, -1)
        values = flat @ random.normal(0, flat.shape[1] ** -0.5, (flat.shape[1], outputs if regress else classes))
        values += random.normal(0, 0.1, values.shape)
        targets = values.astype(np.float32) if regress else values.argmax(axis=1)
        case = Case(module, inputs, targets, tmp_path / "model.onnx", tmp_path / "data.npz")
        export(module, sample_shape, case.model)
        np.savez(case.data, x=inputs, target=targets)
        return case

    return make
