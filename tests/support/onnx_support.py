"""Small ONNX models written node by node, as other exporters than PyTorch's write them, and data for them."""

import json
import subprocess
import warnings

import numpy as np
import onnx
import onnxruntime
import torch
from conftest import command, logged, onnxfit
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

COLOURS = {"red": (220, 30, 30), "green": (30, 220, 30), "blue": (30, 30, 220)}


def noise(seed, *shape, scale=1.0):
    return np.float32(np.random.default_rng(seed).standard_normal(shape) * scale)


def node(operator, inputs, outputs, **attributes):
    """Names are separated by spaces, and `_` is one that is left out."""
    inputs, outputs = (["" if name == "_" else name for name in names.split()] for names in (inputs, outputs))
    return helper.make_node(operator, inputs, outputs, **attributes)


def write_model(path, nodes, inputs, outputs, weights, opset=17, notes=None, producer=""):
    """An input or an output is a shape of floats, or a pair of a type and a shape."""

    def declared(values):
        typed = {name: spec if isinstance(spec, tuple) else (TensorProto.FLOAT, spec) for name, spec in values.items()}
        return [helper.make_tensor_value_info(name, *spec) for name, spec in typed.items()]

    read = {name for node in nodes for name in node.input}
    stored = [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items() if name in read]
    if opset < 9:
        inputs = inputs | {tensor.name: (tensor.data_type, list(tensor.dims)) for tensor in stored}
    graph = helper.make_graph(nodes, "graph", declared(inputs), declared(outputs), stored)
    opsets, ir_version = [helper.make_opsetid("", opset)], 3 if opset < 9 else 10
    model = helper.make_model(graph, opset_imports=opsets, ir_version=ir_version, producer_name=producer)
    helper.set_model_props(model, notes or {})
    onnx.checker.check_model(model, full_check=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


class Module(torch.nn.Module):
    """Computes `forward(self, *inputs)`, with these layers as its attributes."""

    def __init__(self, forward, **layers):
        super().__init__()
        self.compute = forward
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.compute(self, *inputs)


def export(module, examples, path, outputs=("y",), **options):
    """`examples` holds a tensor for each input's name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    names = dict(input_names=list(examples), output_names=list(outputs))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module.eval(), tuple(examples.values()), path, dynamo=False, **names, **options)
    return path


def checked_session(path):
    onnx.checker.check_model(path, full_check=True)
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def ports(path):
    """The names and the ranks of a model's inputs and outputs."""
    session = checked_session(path)
    return [(port.name, port.type, len(port.shape)) for port in session.get_inputs() + session.get_outputs()]


def recorded(path):
    return json.loads({entry.key: entry.value for entry in onnx.load(path).metadata_props}["onnxfit"])


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def write_arrays(path, **arrays):
    np.savez(path, **arrays)
    return path


def write_colours(root, colours=COLOURS, each=8, size=(24, 24)):
    """A folder of plain images for each class."""
    random = np.random.default_rng(0)
    for name, colour in colours.items():
        (root / name).mkdir(parents=True)
        for number in range(each):
            pixels = np.clip(colour + random.integers(-20, 20, (*size, 3)), 0, 255)
            Image.fromarray(np.uint8(pixels)).save(root / name / f"{number}.png")
    return root


def train(model, data, name="run", **options):
    """The last model of a run that is scored on its own data, and that score."""
    run = model.parent / name
    onnxfit("train", model, data, out=run, val=data, **options)
    return run / "last.onnx", logged(run, "eval")[-1]["metrics"]


def evaluate(model, data, **options):
    return json.loads(onnxfit("eval", model, data, json=True, **options))


def messages(*arguments, **options):
    """What a command that must succeed says on standard error."""
    done = subprocess.run(command(*arguments, **options), capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stderr


def cross_entropy(scores, targets):
    """Scores may be logits, or logarithms of probabilities."""
    return torch.nn.functional.cross_entropy(torch.from_numpy(np.array(scores)), torch.from_numpy(targets)).item()
