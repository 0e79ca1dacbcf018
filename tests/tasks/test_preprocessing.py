"""What a model is fed, against the manual's code for onnxruntime, and against Hugging Face's own libraries."""

import json

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import timm.data
import transformers
from conftest import cnn, export, logged, manual, mlp, onnxfit, predictions, refused
from onnx_support import train, write_colours
from PIL import Image
from test_text import make_tokenizer


def write_echo(path, shape, dtype=onnx.TensorProto.FLOAT, name="x"):
    """A model whose answer is its input."""
    make = onnx.helper
    nodes = [make.make_node("Cast", [name], ["floats"], to=onnx.TensorProto.FLOAT)]
    nodes.append(make.make_node("Flatten", ["floats"], ["y"]))
    input = make.make_tensor_value_info(name, dtype, ["batch", *shape])
    output = make.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["batch", int(np.prod(shape))])
    graph = make.make_graph(nodes, "echo", [input], [output])
    onnx.save(make.make_model(graph, opset_imports=[make.make_opsetid("", 17)], ir_version=8), path)
    return path


def fed(model, data, **options):
    rows = onnxfit("predict", model, data, task="regress", **options).splitlines()
    return np.array([json.loads(row)["value"] for row in rows])


@pytest.fixture
def photo(tmp_path):
    y, x = np.mgrid[:120, :200]
    Image.fromarray(np.stack([x * 255 // 199, y * 2, x * 0 + 30], -1).astype(np.uint8)).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


SQUARE, EDGE = {"height": 64, "width": 64}, {"shortest_edge": 64}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("ViT", dict(size=SQUARE)),
        ("CLIP", dict(size={"shortest_edge": 80}, crop_size=SQUARE)),
        ("ConvNext", dict(size=EDGE)),
        ("EfficientNet", dict(size=SQUARE)),
        ("EfficientNet", dict(size=SQUARE, rescale_offset=True, rescale_factor=1 / 127.5, include_top=False)),
        ("MobileViT", dict(size={"shortest_edge": 80}, crop_size=SQUARE)),
        # The margins are even, since transformers and torchvision share out an odd one differently.
        ("PoolFormer", dict(size={"shortest_edge": 72}, crop_size={"height": 72, "width": 72})),
        ("Levit", dict(size=EDGE, crop_size=SQUARE)),
        ("ViT", dict(size=SQUARE, do_rescale=False, do_normalize=False)),
        ("ViT", dict(size={"height": 48, "width": 64})),
        ("DeiT", dict(size={"height": 80, "width": 80}, crop_size=SQUARE)),
        ("CLIP", dict(do_resize=False, crop_size=SQUARE)),
        ("CLIP", dict(size={"shortest_edge": 48}, crop_size=SQUARE)),
        ("CLIP", dict(size={"max_height": 96, "max_width": 120}, crop_size=SQUARE)),
        ("ConvNext", dict(size={"shortest_edge": 384})),
        ("Siglip", dict(size=SQUARE)),
    ],
)
def test_an_image_processors_file_gives_its_pixels(tmp_path, photo, family, settings):
    processor = getattr(transformers, f"{family}ImageProcessor")(**settings)
    processor.save_pretrained(tmp_path)
    assert_fed_like(tmp_path, photo, np.asarray(processor(Image.open(photo))["pixel_values"][0]))


def assert_fed_like(tmp_path, photo, expected):
    model = write_echo(tmp_path / "echo.onnx", expected.shape)
    assert np.abs(fed(model, photo)[0] - expected.ravel()).max() < 0.012 * np.ptp(expected)


@pytest.mark.parametrize(
    ("file", "content", "family", "settings"),
    [
        ("processor_config.json", {"image_processor": {"size": SQUARE}}, "Siglip", dict(size=SQUARE)),
        ("preprocessor_config.json", {"size": [48, 64]}, "ViT", dict(size={"height": 48, "width": 64})),
        ("preprocessor_config.json", {"size": 64}, "ViT", dict(size=SQUARE)),
        ("preprocessor_config.json", {"size": 80, "crop_size": 64}, "CLIP", dict(size=80, crop_size=64)),
        ("preprocessor_config.json", {"size": 384, "crop_pct": None}, "ConvNext", dict(size=384)),
    ],
    ids=str,
)
def test_what_a_file_leaves_out_is_its_processors_default(tmp_path, photo, file, content, family, settings):
    content.get("image_processor", content)["image_processor_type"] = f"{family}ImageProcessor"
    (tmp_path / file).write_text(json.dumps(content))
    processor = getattr(transformers, f"{family}ImageProcessor")(**settings)
    assert_fed_like(tmp_path, photo, np.asarray(processor(Image.open(photo))["pixel_values"][0]))


@pytest.mark.parametrize(("crop_mode", "crop_pct"), [("center", 0.8), ("squash", 1.0), ("squash", 0.8)])
def test_the_config_of_timm_gives_its_pixels(tmp_path, photo, crop_mode, crop_pct):
    settings = dict(input_size=[3, 48, 48], mean=[0.5] * 3, std=[0.4] * 3, interpolation="bicubic")
    settings |= dict(crop_mode=crop_mode, crop_pct=crop_pct)
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "vit_tiny", "pretrained_cfg": settings}))
    transform = timm.data.create_transform(**settings | dict(input_size=(3, 48, 48)))
    assert_fed_like(tmp_path, photo, transform(Image.open(photo)).numpy())


@pytest.mark.parametrize(
    "size", [{"shortest_edge": 9}, {"height": 20, "width": 18}, {"max_height": 30, "max_width": 20}]
)
def test_the_manual_follows_a_processor_that_a_crop_cannot_express(tmp_path, photo, size):
    processor = transformers.CLIPImageProcessor(size=size, crop_size={"height": 14, "width": 11})
    processor.save_pretrained(tmp_path)
    export(*cnn(3), tmp_path / "model.onnx")
    last, _ = train(tmp_path / "model.onnx", write_colours(tmp_path / "photos"), steps=1)
    ours, expected = (
        manual.image_inputs(*manual.load(last), photo)[0]["x"],
        processor(Image.open(photo))["pixel_values"],
    )
    np.testing.assert_allclose(ours[0], np.asarray(expected[0]), atol=0.05)


def test_a_processors_file_with_no_mean_leaves_the_guess(tmp_path, photo):
    model = write_echo(tmp_path / "echo.onnx", (3, 8, 8))
    (tmp_path / "preprocessor_config.json").write_text('{"size": 8}')
    np.testing.assert_array_equal(fed(model, photo), fed(model, photo, normalize="imagenet"))


@pytest.mark.parametrize(
    "options",
    [
        dict(resize="crop", mean="0.1,0.2,0.3", std="0.5"),
        dict(resize="stretch", channels="bgr", normalize="symmetric"),
        dict(resize="letterbox", layout="nhwc", normalize="none"),
        dict(channels="gray", normalize="unit"),
    ],
    ids=str,
)
def test_the_image_options_do_what_the_manual_says(tmp_path, photo, options):
    channels, is_last = 1 if options.get("channels") == "gray" else 3, options.get("layout") == "nhwc"
    model = write_echo(tmp_path / "echo.onnx", (24, 30, channels) if is_last else (channels, 24, 30))
    mean, std = {"symmetric": (0.5, 0.5), "none": (0, 1 / 255), "unit": (0, 1)}.get(
        options.get("normalize"), ([0.1, 0.2, 0.3], 0.5)
    )
    usual = dict(height=24, width=30, resize="crop", crop_fraction=1, filter="bilinear", channels="rgb", layout="nchw")
    notes = {"image": usual | options | dict(mean=mean, std=std)}
    expected = manual.image_inputs(manual.onnxruntime.InferenceSession(model), notes, photo)[0]["x"]
    assert np.abs(fed(model, photo, **options)[0] - expected.ravel()).max() < 2.1 / 255 / std


@pytest.mark.parametrize("direction", ["left", "right"])
def test_a_tokenizer_cuts_and_pads_on_its_own_side(tmp_path, direction):
    tokenizer = make_tokenizer()
    tokenizer.enable_truncation(6, direction=direction)
    tokenizer.enable_padding(direction=direction, pad_id=1, length=6)
    tokenizer.save(str(tmp_path / "other.json"))
    texts = ["why", "please, " * 200 + "not my visa pin", '"the" coin']
    (tmp_path / "lines.txt").write_text("\n".join(texts))
    model = write_echo(tmp_path / "echo.onnx", (6,), onnx.TensorProto.INT64, "input_ids")
    ours = fed(model, tmp_path / "lines.txt", text="text", tokenizer=tmp_path / "other.json")
    assert ours.tolist() == [tokenizer.encode(text).ids for text in texts]


def test_a_class_label_serves_by_name_and_by_number(make_case, tmp_path):
    case, names = make_case(mlp), ["e", "d", "c", "b", "a"]
    notes = {"huggingface": json.dumps({"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}})}
    data = tmp_path / "a.parquet"
    pq.write_table(pa.table({"x": case.inputs.tolist(), "label": case.targets}, metadata=notes), data)
    (tmp_path / "sorted.txt").write_text("\n".join(sorted(names)))
    (tmp_path / "own.txt").write_text("\n".join("vwxyz"))

    def loss(model, data, **options):
        return json.loads(onnxfit("eval", model, data, json=True, **options))["loss"]

    assert loss(case.model, data) == loss(case.model, data, labels=tmp_path / "own.txt") == loss(case.model, case.data)
    numbered = case.train(steps=2) / "last.onnx"
    assert loss(numbered, data) == loss(numbered, case.data)
    np.savez(case.data, x=case.inputs, target=4 - case.targets)
    assert loss(case.model, data, labels=tmp_path / "sorted.txt") == loss(case.model, case.data)
    onnxfit("train", case.model, data, task="regress", steps=1, out=tmp_path / "regress")


def test_a_table_that_lists_images_trains_a_classifier_that_runs_in_onnxruntime(make_case, tmp_path):
    model, random, rows = make_case(cnn).model, np.random.default_rng(0), ["file,colour,size"]
    (tmp_path / "set/images").mkdir(parents=True)
    for index in range(30):
        pixels = random.integers(0, 80, (20, 20, 3)) + 170 * (np.arange(3) == index % 3)
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"set/images/{index}.png")
        rows.append(f"{index}.png,{['red', 'green', 'blue'][index % 3]},{index % 2}")
    (tmp_path / "set/labels.csv").write_text("\n".join(rows))
    choices = dict(target="colour", images=tmp_path / "set/images", val=tmp_path / "set/labels.csv")
    onnxfit("train", model, tmp_path / "set", out=tmp_path / "run", epochs=15, **choices)
    assert logged(tmp_path / "run", "eval")[-1]["metrics"]["accuracy"] == 1
    assert json.loads(onnxfit("eval", tmp_path / "run/last.onnx", tmp_path / "set", json=True))["accuracy"] == 1

    session, notes = manual.load(tmp_path / "run/last.onnx")
    for index, label in enumerate(["red", "green", "blue"]):
        path = tmp_path / f"set/images/{index}.png"
        assert manual.classify(session, notes, manual.image_inputs(session, notes, path)[0]) == label
        assert predictions(tmp_path / "run/last.onnx", path)[0]["label"] == label
    assert "images:  14x11 by stretch, rgb, nchw, mean [0.485" in onnxfit("inspect", tmp_path / "run/last.onnx")
    (tmp_path / "texts.csv").write_text("text,label\nhello,a\nbye,b\n")
    assert "no input takes token ids" in refused("train", model, tmp_path / "texts.csv", out=tmp_path / "other")
