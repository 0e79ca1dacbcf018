"""What the tests of other tools' files share: models written as text, and a few plain steps to compare with PyTorch."""

import json
import warnings

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import torch
import torch.nn.functional as F
from conftest import onnxfit

STEPS = 3
PLAIN = {"optimizer": "sgd", "lr": 0.1, "schedule": "constant", "head": "keep", "val": "none", "no_shuffle": True}


def noise(*shape, seed=0, scale=1.0):
    return np.float32(np.random.default_rng([seed, *shape]).standard_normal(shape) * scale)


def parsed(text, opset=17, producer="", **stored):
    """A model from ONNX's text format, with these initializers."""
    sets = f'["" : {opset}, "local" : 1]' if "local." in text else f'["" : {opset}]'
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: {sets}, producer_name: "{producer}">{text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in stored.items())
    return model


def exported(module, x, path, **how):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, (torch.tensor(x),), path, input_names=["x"], **{"dynamo": False} | how)
    return path


def train(folder, model, x, target, name="run", **options):
    """The model after a few steps of plain SGD, each on all samples."""
    if isinstance(model, onnx.ModelProto):
        onnx.save(model, folder / "model.onnx")
        model = folder / "model.onnx"
    np.savez(folder / "data.npz", x=x, target=target)
    options = PLAIN | {"steps": STEPS, "batch_size": len(x)} | options
    onnxfit("train", model, folder / "data.npz", out=folder / name, **options)
    return folder / name / "last.onnx"


def twin(forward, x, target, **parameters):
    """What `forward(x, **parameters)` gives after the same steps in PyTorch."""
    x, leaves = torch.tensor(x), {name: torch.tensor(value, requires_grad=True) for name, value in parameters.items()}
    descend(lambda: forward(x, **leaves), leaves.values(), target)
    return forward(x, **leaves).detach().numpy()


def descend(logits, parameters, target):
    optimizer = torch.optim.SGD(parameters, PLAIN["lr"])
    for _ in range(STEPS):
        optimizer.zero_grad()
        F.cross_entropy(logits(), torch.tensor(target)).backward()
        optimizer.step()


def outputs(path, x):
    """onnxruntime's outputs, from a model that must pass ONNX's full check."""
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"]).run(None, {"x": x})


def assert_close(got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-4)


def repairs(path):
    """By kind: the names of what it changes."""
    found = {}
    for repair in json.loads(onnxfit("inspect", path, "--json"))["repairs"]:
        found.setdefault(repair["kind"], []).extend(repair["names"])
    return found
