"""Operators against the onnx package's own tests, onnxruntime and PyTorch, run as `onnxfit run` runs them."""

import itertools
import os
import random
import re
import subprocess
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import torchvision
from onnx import TensorProto, helper, numpy_helper

ROOT = Path(__file__).parents[2]
RUNNER = Path(os.environ.get("ONNXFIT_BIN", ROOT / "target/debug/onnxfit")).parent / "examples/run_cases"
LISTED = set(re.findall(r"^\| ([\w.]+) \|", (ROOT / "docs/operators.md").read_text(), re.MULTILINE))
LISTED_TYPES = {
    getattr(TensorProto, name)
    for name in "BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 FLOAT16 BFLOAT16 FLOAT DOUBLE".split()  # noqa: SIM905
}
TRAINING = "ai.onnx.preview.training"

# These expect one draw from an unseeded generator, which no runtime can know.
NUMPY_RANDOM = re.compile(r"test_bernoulli.*")
# These store the inverse transform's zeros with the rounding noise of NumPy's FFT, which is above their tolerance.
NOISY_ZEROS = re.compile(r"test_dft_inverse(_opset19)?")


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def run_all(folder, jobs):
    """Runs (model, inputs) pairs in one process. Each gives its outputs, or the text of its refusal."""
    for number, (model, inputs) in enumerate(jobs):
        case = folder / str(number)
        case.mkdir()
        (case / "model.onnx").write_bytes(model.SerializeToString())
        for index, value in enumerate(inputs):
            if isinstance(value, np.ndarray | np.generic | TensorProto):
                onnx.save_tensor(numpy_helper.from_array(as_array(value)), case / f"input_{index}.pb")
    subprocess.run([RUNNER, folder], check=True, timeout=300)
    results = []
    for number, (model, _) in enumerate(jobs):
        case = folder / str(number)
        if (case / "refused.txt").exists():
            results.append((case / "refused.txt").read_text())
        else:
            results.append(
                [as_array(onnx.load_tensor(case / f"output_{i}.pb")) for i in range(len(model.graph.output))]
            )
    return results


def assert_same(got, expected, rtol, atol):
    assert not isinstance(got, str), got
    for ours, theirs in zip(got, map(as_array, expected), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if theirs.dtype.name == "bfloat16":
            # The tolerance that onnx's own test runner gives this type.
            np.testing.assert_allclose(ours.astype("f"), theirs.astype("f"), rtol=max(rtol, 2**-6), atol=atol)
        elif theirs.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=atol)
        else:
            np.testing.assert_array_equal(ours, theirs)


def run_onnxruntime(model, inputs):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {spec.name: value for spec, value in zip(model.graph.input, inputs, strict=True)})


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


def is_listed(model):
    operators = {f"{node.domain}.{node.op_type}".lstrip(".") for node in all_nodes(model.graph)}
    types = {value.type.tensor_type.elem_type for value in [*model.graph.input, *model.graph.output]}
    return operators <= LISTED and types <= LISTED_TYPES


@pytest.fixture(scope="module")
def node_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from onnx.backend.test.case import model, node

        gradient_cases = [case for case in model.collect_testcases() if "gradient" in case.name]
        return node.collect_testcases(None) + gradient_cases


def test_listed_operators_pass_and_the_rest_are_refused(node_cases, tmp_path):
    results = run_all(tmp_path, [(case.model, case.data_sets[0][0]) for case in node_cases])
    passed, failures = [], {}
    for case, got in zip(node_cases, results, strict=True):
        _, expected = case.data_sets[0]
        try:
            if not is_listed(case.model):
                assert isinstance(got, str) and "not supported" in got, got
            elif NUMPY_RANDOM.fullmatch(case.name):
                assert isinstance(got, str) and "random numbers" in got, got
            elif NOISY_ZEROS.fullmatch(case.name):
                assert_same(got, expected, case.rtol, 1e-6)
            else:
                assert_same(got, expected, case.rtol, case.atol)
                passed.append(case.name)
        except AssertionError as error:
            failures[case.name] = str(error)
    print(f"{len(passed)} of {len(node_cases)} pass")
    assert not failures
    assert len(passed) >= 1800
    assert {"test_gradient_of_add_and_mul", "test_adam", "test_adagrad", "test_nesterov_momentum"} <= set(passed)


def damaged(case, rng):
    """The case with one attribute, input or connection changed at random."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    inputs = [as_array(value) for value in case.data_sets[0][0]]
    node = rng.choice(model.graph.node)
    number = rng.choice([0, 1, -1, 2, -2, 3, 5, 2**40, 2**63 - 1, -(2**63)])
    kind = rng.randrange(6)
    if kind == 0 and node.attribute:
        attribute = rng.choice(node.attribute)
        attribute.i, attribute.f = number, number
        attribute.ints[:] = [rng.choice([old, number]) for old in attribute.ints][: rng.choice([1, 9, 9])]
    elif kind == 1 and node.attribute:
        del node.attribute[rng.randrange(len(node.attribute))]
    elif kind == 2 and node.input:
        node.input[rng.randrange(len(node.input))] = rng.choice(["", *node.input])
    elif inputs:
        index = rng.randrange(len(inputs))
        old = inputs[index]
        if kind == 3 and old.size:
            inputs[index] = old.copy()
            inputs[index].flat[rng.randrange(old.size)] = np.array(number).astype(old.dtype)
        else:
            shape = [rng.choice([size, size, 0, 1, size + 1]) for size in old.shape]
            inputs[index] = np.ones(rng.choice([shape, shape, shape[1:], [*shape, 1], []]), old.dtype)
    return model, inputs


@pytest.mark.filterwarnings("ignore:overflow")
def test_malformed_nodes_never_panic(node_cases, tmp_path):
    by_operator = {}
    for case in node_cases:
        if len(case.model.graph.node) == 1 and is_listed(case.model):
            by_operator.setdefault(case.model.graph.node[0].op_type, []).append(case)
    rng = random.Random(0)
    results = run_all(tmp_path, [damaged(rng.choice(cases), rng) for cases in by_operator.values() for _ in range(15)])
    assert sum(isinstance(result, str) for result in results) > len(results) / 4


def fill(message, depth):
    """Sets every field of a message, and of those within it."""
    for field in message.DESCRIPTOR.fields:
        if field.name in ("data_location", "sparse_initializer"):
            continue
        slot = getattr(message, field.name)
        is_repeated = hasattr(slot, "extend")
        if field.message_type:
            if depth > 0:
                fill(slot.add() if is_repeated else slot, depth - 1)
            continue
        value = {field.TYPE_STRING: field.name, field.TYPE_BYTES: b"bytes", field.TYPE_ENUM: 1}.get(field.type, 99)
        slot.append(value) if is_repeated else setattr(message, field.name, value)


def test_no_field_is_lost(tmp_path):
    def connect(graph):
        for value in graph.output:
            value.name = "output"
        for node in graph.node:
            node.input[:] = []
            for attribute in node.attribute:
                for inner in [attribute.g, *attribute.graphs]:
                    connect(inner)

    model = onnx.ModelProto()
    fill(model, 6)
    connect(model.graph)
    run_all(tmp_path, [(model, [])])
    assert onnx.load(tmp_path / "0/saved.onnx", load_external_data=False) == model


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def model_of(nodes, inputs, outputs, opset):
    """A model whose inputs are named by their positions. An input of None is left out."""
    specs = [
        helper.make_tensor_value_info(f"in{index}", helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        for index, value in enumerate(inputs)
        if value is not None
    ]
    graph = helper.make_graph(nodes, "test", specs, [onnx.ValueInfoProto(name=name) for name in outputs])
    opsets = [
        helper.make_opsetid(*pair) for pair in [("", opset), ("com.microsoft", 1), ("ai.onnx.ml", 4), (TRAINING, 1)]
    ]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), [x for x in inputs if x is not None]


def node_of(operator, inputs, outputs, attributes):
    domain, _, name = operator.rpartition(".")
    names = ["" if value is None else f"in{index}" for index, value in enumerate(inputs)]
    return helper.make_node(name, names, outputs, domain=domain, **attributes)


def onnxruntime_cases():
    """What the node tests leave out, as (operator, inputs, number of outputs, attributes)."""
    x, image, kernel = normal(2, 5, 8), normal(2, 3, 7, 6), normal(4, 3, 3, 3)
    scale, bias, lengths = normal(8), normal(8) * 0.5 + 1, np.array([5, 3], np.int32)
    mask = (np.arange(5) < lengths[:, None]).astype(np.int32)
    fused = "com.microsoft."
    for name, parameters in [("Relu", None), ("LeakyRelu", [0.3]), ("Clip", [0.0, 2.0]), ("HardSigmoid", [0.1, 0.4])]:
        yield fused + "FusedConv", [image, kernel, normal(4)], 1, dict(activation=name, activation_params=parameters)
    yield fused + "FusedGemm", [x[0], normal(3, 8)], 1, dict(transB=1, activation="LeakyRelu", activation_alpha=0.2)
    yield fused + "FusedConv", [image, kernel, normal(4), normal(2, 4, 5, 4)], 1, dict(activation="Tanh")
    yield fused + "FusedConv", [image, kernel], 1, dict(activation="HardSwish")
    for name, settings in [("Selu", dict(activation_alpha=1.1, activation_gamma=0.7)), ("Softsign", {})]:
        yield fused + "FusedGemm", [x[0], normal(8, 3)], 1, dict(activation=name, **settings)
    yield fused + "FusedMatMul", [x, x], 1, dict(transB=1, alpha=0.5)
    yield fused + "FusedMatMul", [x, normal(5, 2, 3)], 1, dict(transA=1, transBatchA=1)
    for name, inputs in [("Gelu", [x]), ("QuickGelu", [x]), ("BiasGelu", [x, bias]), ("FastGelu", [x, bias])]:
        yield fused + name, inputs, 1, {}
    yield "SimplifiedLayerNormalization", [x, scale], 1, dict(axis=-1, epsilon=1e-3)
    yield fused + "SkipLayerNormalization", [x, x * x, scale, bias, -bias], 1, dict(epsilon=1e-3)
    yield fused + "SkipSimplifiedLayerNormalization", [x, x * x, scale, bias], 1, dict(epsilon=1e-3)
    tables = [normal(9, 8), normal(6, 8), normal(2, 8)]
    yield fused + "EmbedLayerNormalization", [mask * 7, 1 - mask, *tables, scale, bias, mask], 2, {}
    for keys, causal in itertools.product([None, lengths, mask], [0, 1]):
        attributes = dict(num_heads=2, unidirectional=causal)
        yield fused + "Attention", [x, normal(8, 24), normal(24), keys], 1, attributes
        yield fused + "MultiHeadAttention", [x, x * x, -x, normal(24), keys], 1, attributes
    packed, cache = [x, normal(8, 24), normal(24)], normal(2, 2, 2, 3, 4)
    yield fused + "Attention", [*packed, np.int32([5, 4, 1, 2])], 1, dict(num_heads=2, do_rotary=0)
    for causal, queries in itertools.product([0, 1], [1, 3]):
        attributes, query = dict(num_heads=2, unidirectional=causal), x[:, :queries].copy()
        yield fused + "Attention", [query, *packed[1:], None, cache], 2, attributes
        yield fused + "MultiHeadAttention", [query, x * x, -x], 1, attributes
        yield fused + "MultiHeadAttention", [query, x * x, -x, normal(24)], 3, attributes
        yield fused + "MultiHeadAttention", [query, *cache, normal(24)], 1, attributes
        yield fused + "MultiHeadAttention", [query, query, -query, None, None, None, *cache], 3, attributes

    for (name, gates, states), direction in itertools.product(
        [("RNN", 1, 1), ("GRU", 3, 1), ("LSTM", 4, 2)], ["reverse", "bidirectional"]
    ):
        sides = 2 if direction == "bidirectional" else 1
        weights = [normal(sides, gates * 3, 8), normal(sides, gates * 3, 3), normal(sides, gates * 6)]
        inputs = [normal(5, 2, 8), *weights, lengths, *[normal(sides, 2, 3)] * states]
        yield name, [*inputs[:4], np.int32([0, 2]), *inputs[5:]], 1 + states, dict(hidden_size=3, direction=direction)
        extras = {"GRU": [{}, dict(linear_before_reset=1)], "LSTM": [dict(clip=0.5), dict(input_forget=1)]}
        for extra in extras.get(name, [dict(activations=["Relu"] * sides)]):
            yield name, inputs, 1 + states, dict(hidden_size=3, direction=direction, **extra)
    for mode, coordinates, factor in itertools.product(
        ["nearest", "linear", "cubic"],
        ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"],
        [0.6, 2, 3.3],
    ):
        scales = np.array([1, 1, factor, 1.5], np.float32)
        yield "Resize", [image, None, scales], 1, dict(mode=mode, coordinate_transformation_mode=coordinates)
    for padding in ["SAME_UPPER", "SAME_LOWER", "VALID"]:
        sliding = dict(auto_pad=padding, strides=[2, 2])
        yield "Conv", [image, kernel], 1, sliding
        yield "ConvTranspose", [image, normal(3, 2, 3, 3)], 1, sliding
        yield "MaxPool", [image], 2, dict(kernel_shape=[3, 3], **sliding)
    boxes = np.array([[0.5, 1, 9, 11], [-4, -3, 2, 20], [3, 3, 3.1, 3.1]], np.float32)
    for mode, ratio, coordinates in itertools.product(["avg", "max"], [0, 2], ["half_pixel", "output_half_pixel"]):
        attributes = dict(mode=mode, output_height=2, output_width=3, spatial_scale=0.5, sampling_ratio=ratio)
        yield (
            "RoiAlign",
            [image - 2, boxes, np.array([1, 0, 1])],
            1,
            dict(coordinate_transformation_mode=coordinates, **attributes),
        )


def decoder_cases():
    rotary, attention = "com.microsoft.RotaryEmbedding", "com.microsoft.GroupQueryAttention"
    tables, places = [np.cos(normal(12, 8)), np.sin(normal(12, 8))], np.array([[0, 1, 2, 5, 4], [3, 3, 7, 11, 0]])
    for positions, interleaved in itertools.product([places, np.array([3])], [0, 1]):
        for x in [normal(2, 5, 48), normal(2, 3, 5, 16)]:
            yield rotary, [x, positions, *tables], 1, dict(interleaved=interleaved, scale=0.5)
        partial = dict(interleaved=interleaved, num_heads=2, rotary_embedding_dim=16)
        yield rotary, [normal(2, 5, 48), positions, *tables], 1, partial

    def grouped(steps, cached, lengths, width=16):
        batch, new = len(lengths), normal(len(lengths), steps, 2 * width)
        past = normal(batch, 2, cached, width)
        return [
            normal(batch, steps, 4 * width),
            new,
            -new * new,
            past,
            past + 1,
            np.int32(lengths) - 1,
            np.array(max(lengths), np.int32),
        ]

    # A first prompt, with and without room to spare; a later one; one token, for samples of unequal lengths.
    calls = [(5, 0, [5, 5]), (5, 8, [5, 5]), (3, 4, [7]), (3, 9, [7]), (1, 6, [7, 4]), (1, 9, [3, 8])]
    settings = [{}, dict(local_window_size=2), dict(softcap=1.5, scale=0.4), dict(smooth_softmax=1)]
    heads = dict(num_heads=4, kv_num_heads=2)
    for call in calls:
        inputs, (steps, _, lengths) = grouped(*call), call
        for extra in settings:
            yield attention, inputs, 3, heads | extra
        yield (
            attention,
            [np.concatenate(inputs[:3], axis=2), None, None, *inputs[3:], *tables],
            3,
            heads | dict(do_rotary=1),
        )
        yield attention, [*grouped(*call, 32), *tables], 3, heads | dict(do_rotary=1, rotary_interleaved=1)
        positions = places[: len(lengths), :steps].copy() if steps < 5 else np.tile(np.arange(5), (2, 1))
        yield attention, [*inputs, *tables, positions], 3, heads | dict(do_rotary=1)
        bias = normal(len(lengths), 1, steps, max(lengths))
        yield attention, [*inputs, None, None, None, bias, normal(4)], 3, heads


def pipeline_cases():
    ml, x, codes = "ai.onnx.ml.", normal(5, 4), np.array([[3, 7], [-1, 5]])
    gaps = np.where(x > 0.5, np.nan, x.round())
    yield ml + "Scaler", [x], 1, dict(offset=normal(4), scale=x[0])
    yield ml + "Scaler", [codes], 1, dict(offset=[1.5], scale=[2.0])
    for norm in ["MAX", "L1", "L2"]:
        yield ml + "Normalizer", [np.vstack([x, 0 * x[:1], -abs(x[:1])])], 1, dict(norm=norm)
    yield ml + "Imputer", [gaps], 1, dict(imputed_value_floats=x[0], replaced_value_float=np.nan)
    yield ml + "Imputer", [x.round()], 1, dict(imputed_value_floats=[9.0], replaced_value_float=1.0)
    yield ml + "Imputer", [codes], 1, dict(imputed_value_int64s=[1, 2], replaced_value_int64=-1)
    yield ml + "Binarizer", [x], 1, dict(threshold=0.25)
    for data, places in [(x, [2, 0]), (x, 1), (x[0], [[1], [3]]), (normal(2, 3, 4), [3])]:
        yield ml + "ArrayFeatureExtractor", [data, np.array(places)], 1, {}
    for categories in [codes, np.float32(codes)]:
        yield ml + "OneHotEncoder", [categories], 1, dict(cats_int64s=[7, 3, 4])
    yield ml + "LabelEncoder", [codes], 1, dict(keys_int64s=[7, 3], values_floats=[0.5, 2.0], default_float=-3.0)
    yield ml + "LabelEncoder", [gaps], 1, dict(keys_floats=[0.0, np.nan, -1.0], values_int64s=[4, 5, 6])
    yield ml + "FeatureVectorizer", [x, -x, x[:, :1].copy()], 1, dict(inputdimensions=[4, 2, 3])
    linear = dict(coefficients=normal(12), intercepts=normal(3))
    yield ml + "LinearRegressor", [x], 1, dict(targets=3, **linear)
    for transform in ["NONE", "SOFTMAX", "LOGISTIC"]:
        yield ml + "LinearClassifier", [x], 2, dict(classlabels_ints=[5, 2, 9], post_transform=transform, **linear)


def old_cases():
    image = normal(2, 3, 7, 6)
    yield "ImageScaler", [image], 1, dict(scale=0.5, bias=[-1.0, 0.0, 2.0])
    for name in ["Affine", "ScaledTanh", "ParametricSoftplus"]:
        yield name, [image], 1, dict(alpha=1.5, beta=-0.7)
    yield "Scale", [image], 1, dict(scale=3.0)
    yield "Crop", [image], 1, dict(border=[1, 2, 0, 3])
    yield "Crop", [image], 1, dict(border=[2, 1, 0, 0], scale=[4, 3])
    yield "DynamicSlice", [image, np.array([1, -4]), np.array([5, 9]), np.array([2, 3])], 1, {}
    each = normal(4, 3, 7, 6)
    yield "BatchNormalization", [image, *each[:3], abs(each[3])], 1, dict(spatial=0)
    yield "Relu", [image], 1, {"__note": "of some tool"}


@pytest.mark.parametrize(
    ("cases", "opset"), [(onnxruntime_cases, 21), (decoder_cases, 21), (pipeline_cases, 21), (old_cases, 8)]
)
def test_operators_match_onnxruntime(cases, opset, tmp_path):
    jobs = []
    for operator, inputs, count, attributes in cases():
        outputs = [f"out{index}" for index in range(count)]
        jobs.append(model_of([node_of(operator, inputs, outputs, attributes)], inputs, outputs, opset))
    failures = {}
    for (model, inputs), got in zip(jobs, run_all(tmp_path, jobs), strict=True):
        try:
            assert_same(got, run_onnxruntime(model, inputs), 1e-4, 1e-4)
        except AssertionError as error:
            failures[helper.printable_node(model.graph.node[0])] = str(error)
    assert not failures


def lstm_twin(x, w, r, b):
    def reordered(tensor):
        return tensor.unflatten(0, (4, -1))[[0, 2, 3, 1]].flatten(0, 1)

    weights = [reordered(tensor) for side in range(2) for tensor in (w[side], r[side], *b[side].chunk(2))]
    zeros = x.new_zeros(2, x.shape[1], r.shape[2])
    y, _, _ = torch.lstm(x, (zeros, zeros), weights, True, 1, 0.0, False, True, False)
    return y.unflatten(2, (2, -1)).transpose(1, 2)


def gradient_cases():
    """(operator, inputs, attributes, the same function in PyTorch). It takes the float64 inputs, which are varied."""

    def varied(*shape):
        return normal(*shape, dtype=np.float64)

    x, image, labels = varied(3, 5), varied(2, 4, 5, 6), np.array([4, 1, 0])
    steep = np.array([-800.0, -1, 0.3, 800])
    for name, twin in [
        ("Elu", F.elu),
        ("Selu", F.selu),
        ("Mish", F.mish),
        ("HardSwish", F.hardswish),
        ("Gelu", F.gelu),
    ]:
        yield name, [steep], {}, twin
    yield "ReduceL2", [np.array([[0.0, 0], [3, 4]]), np.array([1])], {}, lambda x: x.norm(dim=1, keepdim=True)
    yield "ReduceLogSumExp", [x * 500, np.array([1])], {}, lambda x: x.logsumexp(1, keepdim=True)
    yield "LogCumSumExp", [x], dict(axis=1), lambda x: x.logcumsumexp(1)
    yield "CumProd", [np.round(x), np.array(1)], {}, lambda x: x.cumprod(1)
    yield "Det", [varied(2, 4, 4)], {}, torch.det
    yield "TopK", [x, np.array([2])], {}, lambda x: x.topk(2).values
    yield "Compress", [x, labels > 0], dict(axis=0), lambda x: x[:2]
    yield "GatherND", [x, np.array([[1, 2], [-1, 0], [1, 2]])], {}, lambda x: x[[1, -1, 1], [2, 0, 2]]
    yield (
        "Pad",
        [image, np.array([0, 0, 2, 1, 0, 0, 0, 3])],
        dict(mode="reflect"),
        lambda x: F.pad(x, (1, 3, 2, 0), "reflect"),
    )
    yield "LRN", [image], dict(size=3, alpha=0.5), lambda x: F.local_response_norm(x, 3, 0.5)
    yield (
        "SoftmaxCrossEntropyLoss",
        [x, labels],
        dict(ignore_index=1),
        lambda x: F.cross_entropy(x, torch.tensor(labels), ignore_index=1),
    )
    yield (
        "GroupNormalization",
        [image, varied(4), varied(4) + 1],
        dict(num_groups=2),
        lambda x, w, b: F.group_norm(x, 2, w, b),
    )
    yield (
        "ConvTranspose",
        [image, varied(4, 3, 3, 2)],
        dict(strides=[2, 2], group=2),
        lambda x, w: F.conv_transpose2d(x, w, stride=2, groups=2),
    )
    yield "Conv", [varied(1, 2, 4, 4, 4), varied(3, 2, 2, 3, 1)], {}, F.conv3d
    yield (
        "LSTM",
        [varied(4, 2, 5), varied(2, 12, 5), varied(2, 12, 3), varied(2, 24)],
        dict(direction="bidirectional"),
        lstm_twin,
    )
    yield (
        "Attention",
        [image, image[:, :2] * 2, -image[:, 2:]],
        dict(is_causal=1),
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True),
    )
    for equation, inputs in [
        ("bii,...ij,jk->k...b", [varied(2, 3, 3), varied(4, 3, 5), varied(5, 2)]),
        ("ba,ca", [x, x + 1]),
    ]:
        yield (
            "Einsum",
            inputs,
            dict(equation=equation),
            lambda *terms, equation=equation: torch.einsum(equation, *terms),
        )
    for mode in ["linear", "cubic"]:
        resize = dict(size=(8, 4), mode="bi" + mode)
        yield (
            "Resize",
            [image, None, None, np.array([2, 4, 8, 4])],
            dict(mode=mode),
            lambda x, resize=resize: F.interpolate(x, **resize),
        )
        for padding, aligned in itertools.product(["zeros", "border", "reflection"], [False, True]):
            settings = ("bi" + mode, padding, aligned)
            attributes = dict(mode=mode, padding_mode=padding, align_corners=int(aligned))
            yield (
                "GridSample",
                [image, varied(2, 3, 4, 2)],
                attributes,
                lambda x, grid, settings=settings: F.grid_sample(x, grid, *settings),
            )
    yield (
        "DeformConv",
        [image, varied(6, 2, 2, 2), varied(2, 16, 4, 5)],
        dict(group=2, offset_group=2),
        lambda x, w, offsets: torchvision.ops.deform_conv2d(x, offsets, w),
    )
    boxes = np.array([[0.5, 1, 4, 4.5], [-1, 2, 7, 3]], np.float32)
    yield (
        "RoiAlign",
        [image, boxes, np.array([1, 0])],
        dict(output_height=2, output_width=2),
        lambda x: torchvision.ops.roi_align(x, torch.tensor(np.c_[[1, 0], boxes]), 2, aligned=True),
    )


def test_gradients_match_pytorch(tmp_path):
    jobs, expected = [], []
    for operator, inputs, attributes, twin in gradient_cases():
        varied = {
            f"in{i}": torch.tensor(x, requires_grad=True)
            for i, x in enumerate(inputs)
            if x is not None and x.dtype == np.float64
        }
        y = twin(*varied.values())
        weights = normal(*y.shape, dtype=np.float64)
        expected.append([y.detach(), *torch.autograd.grad(y, list(varied.values()), torch.tensor(weights))])
        gradients = [f"d{name}" for name in varied]
        nodes = [
            node_of(operator, inputs, ["y"], attributes),
            helper.make_node("Mul", ["y", f"in{len(inputs)}"], ["loss"]),
            helper.make_node("Gradient", list(varied), gradients, domain=TRAINING, xs=list(varied), y="loss"),
        ]
        jobs.append(model_of(nodes, [*inputs, weights], ["y", *gradients], opset=29))
    failures = {}
    for (model, _), got, wanted in zip(jobs, run_all(tmp_path, jobs), expected, strict=True):
        try:
            assert_same(got, [tensor.numpy() for tensor in wanted], 1e-5, 1e-5)
        except AssertionError as error:
            failures[helper.printable_node(model.graph.node[0])] = str(error)
    assert not failures
