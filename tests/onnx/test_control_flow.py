"""Models whose shapes and branches depend on the data, against onnxruntime and PyTorch."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from conftest import onnxfit, weights

# NonMaxSuppression and NonZero between layers, as in a two-stage detector, and a loop that decides on a weight.
PICKER = """
picker (float[N, 4] x) => (float[K, 4] y) {
    zero = Constant <value_ints = [0]> ()
    two = Constant <value_int = 2> ()
    most = Constant <value_ints = [20]> ()
    overlap = Constant <value_floats = [0.2]> ()
    limit = Constant <value_float = 200.0> ()
    boxes = MatMul(x, first)
    scores = ReduceMax <axes = [1]> (boxes)
    scores_by_class = Transpose(scores)
    image_boxes = Unsqueeze(boxes, zero)
    image_scores = Unsqueeze(scores_by_class, zero)
    selected = NonMaxSuppression(image_boxes, image_scores, most, overlap)
    kept = Gather <axis = 1> (selected, two)
    proposals = Gather(boxes, kept)
    refined = MatMul(proposals, second)
    sums = ReduceMean <axes = [1], keepdims = 0> (refined)
    positive = Relu(sums)
    places = NonZero(positive)
    rows = Squeeze(places, zero)
    found = Gather(refined, rows)
    goes = Constant <value = bool {1}> ()
    y = Loop("", goes, found) <body = body (int64 i, bool going, float[K, 4] old) => (bool more, float[K, 4] new) {
        step = MatMul(old, third)
        size = Abs(step)
        new = Add(old, size)
        total = ReduceSum <keepdims = 0> (new)
        more = Less(total, limit)
    }>
}
"""

# A loop and a branch between two layers, and a mask that goes through NonZero.
TAMED = """
tamed (float[N, 4] x) => (float[N, 4] y) {
    one = Constant <value_float = 1.0> ()
    half = Constant <value_float = 0.5> ()
    zero = Constant <value_float = 0.0> ()
    goes = Constant <value = bool {1}> ()
    wild = MatMul(x, first)
    tame = Loop("", goes, wild) <body = body (int64 i, bool going, float[N, 4] old) => (bool more, float[N, 4] new) {
        new = Mul(old, half)
        peak = ReduceMax <keepdims = 0> (new)
        more = Greater(peak, one)
    }>
    total = ReduceSum <keepdims = 0> (tame)
    is_negative = Less(total, zero)
    signed = If(is_negative) <
        then_branch = flip () => (float[N, 4] flipped) { flipped = Neg(tame) },
        else_branch = keep () => (float[N, 4] kept) { kept = Identity(tame) }
    >
    hidden = MatMul(signed, second)
    is_positive = Greater(hidden, zero)
    by_axis = NonZero(is_positive)
    places = Transpose(by_axis)
    marks = GatherND(is_positive, places)
    shape = Shape(hidden)
    blank = ConstantOfShape <value = bool[1] {0}> (shape)
    marked = ScatterND(blank, places, marks)
    mask = Cast <to = 1> (marked)
    masked = Mul(hidden, mask)
    y = MatMul(masked, third)
}
"""


def tamed_twin(x, first, second, third):
    tame = x @ first / 2
    while tame.max() > 1:
        tame = tame / 2
    return ((-tame if tame.sum() < 0 else tame) @ second).relu() @ third


def save(graph, path):
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}')
    for name in ("first", "second", "third"):
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.standard_normal((4, 4), "f"), name))
    onnx.save(model, path)
    return path


def test_run_gives_the_outputs_of_onnxruntime(tmp_path):
    path = save(PICKER, tmp_path / "model.onnx")
    for count in (7, 40):
        x = np.random.default_rng(count).standard_normal((count, 4), "f")
        np.savez(tmp_path / "in.npz", x=x)
        onnxfit("run", path, inputs=tmp_path / "in.npz", outputs=tmp_path / "out.npz")
        [expected] = onnxruntime.InferenceSession(path).run(None, {"x": x})
        assert 0 < len(expected) < count
        np.testing.assert_allclose(np.load(tmp_path / "out.npz")["y"], expected, rtol=1e-4, atol=1e-4)


# With `first` frozen no gradient crosses the loop, so one plan serves. Otherwise each batch is planned anew.
@pytest.mark.parametrize("options", [{"freeze": "first"}, {}])
def test_gradients_through_loops_and_branches_are_pytorchs(tmp_path, options):
    path, data = save(TAMED, tmp_path / "model.onnx"), tmp_path / "data.npz"
    x, target = np.random.default_rng(1).standard_normal((12, 4), "f"), np.arange(12) % 4
    np.savez(data, x=x, target=target)
    plain = dict(optimizer="sgd", lr=0.1, schedule="constant", head="keep", val="none", no_shuffle=True)
    onnxfit("train", path, data, out=tmp_path / "run", epochs=1, batch_size=3, **options, **plain)

    twin = {name: torch.tensor(values, requires_grad=True) for name, values in weights(path).items()}
    optimizer = torch.optim.SGD([weight for name, weight in twin.items() if name != options.get("freeze")], plain["lr"])
    for inputs, labels in zip(torch.tensor(x).split(3), torch.tensor(target).split(3), strict=True):
        optimizer.zero_grad()
        F.cross_entropy(tamed_twin(inputs, **twin), labels).backward()
        optimizer.step()
    for name, values in weights(tmp_path / "run/last.onnx").items():
        np.testing.assert_allclose(values, twin[name].detach(), rtol=1e-4, atol=1e-5)


# The mean loss of the samples whose target is not negative, as a mask picks them.
MASKED = """
masked (float[N, 4] x, float[N, 4] target) => (float loss) {
    zero = Constant <value_float = 0.0> ()
    y = MatMul(x, first)
    error = Sub(y, target)
    is_known = GreaterOrEqual(target, zero)
    by_axis = NonZero(is_known)
    places = Transpose(by_axis)
    known = GatherND(error, places)
    squares = Mul(known, known)
    loss = ReduceMean <keepdims = 0> (squares)
}
"""


def test_a_models_own_loss_may_pick_its_terms(tmp_path):
    path, data = save(MASKED, tmp_path / "model.onnx"), tmp_path / "data.npz"
    x, target = torch.tensor(np.random.default_rng(2).standard_normal((2, 12, 4), "f"))
    np.savez(data, x=x, target=target)
    plain = dict(optimizer="sgd", lr=0.1, schedule="constant", no_shuffle=True, epochs=1, batch_size=4)
    onnxfit("train", path, data, out=tmp_path / "run", loss_output="loss", val=data, **plain)

    weight = torch.tensor(weights(path)["first"], requires_grad=True)
    optimizer = torch.optim.SGD([weight], plain["lr"])
    for inputs, wanted in zip(x.split(4), target.split(4), strict=True):
        optimizer.zero_grad()
        (inputs @ weight - wanted)[wanted >= 0].square().mean().backward()
        optimizer.step()
    np.testing.assert_allclose(weights(tmp_path / "run/last.onnx")["first"], weight.detach(), rtol=1e-4, atol=1e-5)
