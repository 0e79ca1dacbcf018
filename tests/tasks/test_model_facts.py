"""What comes with a model: the names of its classes, its tokenizer's settings, and scaling that its graph does."""

import ast
import json
import shutil

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from conftest import manual, onnxfit, predictions, refused, weights
from onnx_support import (
    COLOURS,
    Module,
    checked_session,
    evaluate,
    export,
    messages,
    node,
    recorded,
    train,
    write_colours,
    write_json,
    write_model,
)
from test_text import WORDS, make_tokenizer, write_table
from test_text import export as export_encoder

NAMES = list(COLOURS)


def write_colour_classifier(path, notes=None):
    """It is always right, with its classes in the order red, green, blue."""
    nodes = [node("GlobalAveragePool", "x", "mean"), node("Flatten", "mean", "flat"), node("Gemm", "flat w b", "y")]
    weights = dict(w=4 * np.eye(3, dtype=np.float32), b=np.zeros(3, np.float32))
    return write_model(path, nodes, {"x": ["batch", 3, 16, 16]}, {"y": ["batch", 3]}, weights, notes=notes)


@pytest.fixture
def photos(tmp_path):
    return write_colours(tmp_path / "photos")


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("onnx/config.json", {"id2label": {"2": "blue", "0": "red", "1": "green"}}),
        ("config.json", {"id2label": dict(enumerate(["Red", "GREEN", "blue, azure"]))}),
        ("config.json", {"id2label": dict(enumerate(NAMES, 1))}),
        ("config.json", {"label2id": {"blue": 2, "green": 1, "red": 0}}),
        ("config.json", {"architecture": "resnet18", "label_names": NAMES}),
        (None, {"names": str(dict(enumerate(NAMES)))}),
        (None, {"names": json.dumps(dict(enumerate(NAMES)))}),
    ],
)
def test_a_models_own_names_give_the_order_of_its_classes(tmp_path, photos, file, content):
    model = write_colour_classifier(tmp_path / "hub/onnx/model.onnx", None if file else content)
    if file:
        write_json(tmp_path / "hub" / file, content)
    assert evaluate(model, photos)["accuracy"] == 1
    assert predictions(model, photos / "green/0.png")[0]["label"].lower() == "green"
    source = "config.json" if file else "its metadata"
    assert source in messages("eval", model, photos) and source in onnxfit("inspect", model)

    last, metrics = train(model, photos, steps=1, lr=1e-6)
    assert (recorded(last)["labels"], metrics["accuracy"]) == (NAMES, 1)


def test_an_option_comes_before_the_models_names_and_may_be_a_config(tmp_path, photos):
    model = write_colour_classifier(tmp_path / "model.onnx", {"names": "{0: 'blue', 1: 'red', 2: 'green'}"})
    write_json(tmp_path / "elsewhere/config.json", {"id2label": dict(enumerate(NAMES))})
    assert evaluate(model, photos)["accuracy"] == 0
    assert evaluate(model, photos, labels=tmp_path / "elsewhere/config.json")["accuracy"] == 1


def test_another_programs_config_is_left_alone_in_any_encoding(tmp_path, photos):
    model = write_colour_classifier(tmp_path / "model.onnx")
    (tmp_path / "config.json").write_bytes('{"title": "café"}'.encode("latin-1"))
    assert "does not name its 3 classes" in messages("eval", model, photos)
    (tmp_path / "config.json").write_bytes('{"id2label": {"0": "café"}}'.encode("latin-1"))
    assert "config.json: the text is not UTF-8" in refused("eval", model, photos)


def test_columns_of_several_labels_are_read_in_the_models_order(tmp_path):
    stored = dict(w=9 * np.eye(3, dtype=np.float32))
    model = write_model(tmp_path / "m.onnx", [node("MatMul", "x w", "y")], {"x": ["n", 3]}, {"y": ["n", 3]}, stored)
    # Python writes numbers that JSON lacks.
    write_json(tmp_path / "config.json", {"id2label": dict(enumerate(NAMES)), "limit": [0, float("inf")]})
    x = np.random.default_rng(0).choice([-1, 1], (40, 3))
    rows = [",".join(map(str, [*row, *np.int64(row[::-1] > 0)])) for row in x]
    (tmp_path / "a.csv").write_text("\n".join(["a,b,c,Blue,green,red", *rows]))
    assert evaluate(model, tmp_path / "a.csv", target="Blue,green,red")["accuracy"] == 1
    last, _ = train(model, tmp_path / "a.csv", target="Blue,green,red", steps=1)
    assert evaluate(last, tmp_path / "a.csv", target="green,Blue,red")["accuracy"] == 1

    (tmp_path / "b.csv").write_text("\n".join(["a,b,c,cat,dog,eel", *rows]))
    assert "not the model's classes" in refused("eval", model, tmp_path / "b.csv", target="cat,dog,eel")
    last, _ = train(model, tmp_path / "b.csv", "other", target="cat,dog,eel", steps=1)
    assert recorded(last)["labels"] == ["cat", "dog", "eel"]


def test_other_classes_of_the_same_number_get_a_new_head_and_no_score(tmp_path, photos):
    model = write_colour_classifier(tmp_path / "model.onnx", {"names": "{0: 'cat', 1: 'dog', 2: 'bird'}"})
    assert "not one of the 3 classes: cat, dog, bird" in refused("eval", model, photos)
    assert "head: new" in messages("train", model, photos, out=tmp_path / "run", steps=1)
    names = checked_session(tmp_path / "run/last.onnx").get_modelmeta().custom_metadata_map["names"]
    assert ast.literal_eval(names) == dict(enumerate(sorted(NAMES)))


@pytest.mark.parametrize("names", [["LABEL_0", "LABEL_1", "LABEL_2"], ["yes", "no"]])
def test_names_that_say_nothing_about_the_outputs_are_not_used(tmp_path, photos, names):
    write_json(tmp_path / "config.json", {"id2label": dict(enumerate(names))})
    last, _ = train(write_colour_classifier(tmp_path / "model.onnx"), photos, steps=1)
    assert recorded(last)["labels"] == sorted(NAMES)


@pytest.mark.parametrize(("text", "cause"), [('{"id2label": {"0": "a",', "line 1"), ('{"id2label": {"a": 0}}', "pair")])
def test_a_broken_config_is_refused_by_name(tmp_path, photos, text, cause):
    (tmp_path / "config.json").write_text(text)
    message = refused("eval", write_colour_classifier(tmp_path / "model.onnx"), photos)
    assert "config.json" in message and cause in message


def test_a_run_does_not_resume_with_a_model_that_has_left_its_files(tmp_path, photos):
    model, run = write_colour_classifier(tmp_path / "hub/onnx/model.onnx"), tmp_path / "run"
    write_json(tmp_path / "hub/config.json", {"id2label": dict(enumerate(NAMES))})
    onnxfit("train", model, photos, out=run, steps=2)
    alone = shutil.copy(model, tmp_path / "photos.onnx")
    assert "files beside the model" in refused("train", alone, photos, out=run, steps=4, resume=True)
    moved = (tmp_path / "hub").rename(tmp_path / "moved")
    onnxfit("train", moved / "onnx/model.onnx", photos, out=run, steps=4, resume=True)


MEAN, STD = np.float32([0.485, 0.456, 0.406]).reshape(3, 1, 1), np.float32([0.229, 0.224, 0.225]).reshape(3, 1, 1)
CAFFE = np.float32([103.939, 116.779, 123.68]).reshape(3, 1, 1)
DIAGONAL = np.float32(np.eye(3) / 255).reshape(3, 3, 1, 1)
# The nodes from `x` to `scaled`, their constants, and what they make of a colour from 0 to 1 if they get their due.
SCALINGS = {
    "divided": ([node("Div", "x a", "scaled")], dict(a=255), lambda rgb: rgb),
    "keras": (
        [node("Mul", "x a", "m"), node("Add", "m b", "scaled")],
        dict(a=1 / 127.5, b=-1),
        lambda rgb: 2 * rgb - 1,
    ),
    "standardised": (
        [node("Sub", "x a", "m"), node("Div", "m b", "scaled")],
        dict(a=MEAN, b=STD),
        lambda rgb: (rgb - MEAN.ravel()) / STD.ravel(),
    ),
    "standardised bytes": (
        [node("Sub", "x a", "m"), node("Reciprocal", "b", "r"), node("Mul", "r m", "scaled")],
        dict(a=255 * MEAN, b=255 * STD),
        lambda rgb: (rgb - MEAN.ravel()) / STD.ravel(),
    ),
    "batchnorm": (
        [node("BatchNormalization", "x one zero a b", "scaled")],
        dict(one=np.ones(3), zero=np.zeros(3), a=MEAN.ravel(), b=STD.ravel() ** 2),
        lambda rgb: (rgb - MEAN.ravel()) / STD.ravel(),
    ),
    "convolution": ([node("Conv", "x a", "scaled")], dict(a=DIAGONAL), lambda rgb: rgb),
    "caffe": ([node("Sub", "x a", "scaled")], dict(a=CAFFE), lambda rgb: 255 * rgb[::-1] - CAFFE.ravel()),
}


@pytest.mark.parametrize(
    ("spelling", "has_file"), [(name, False) for name in SCALINGS] + [("standardised", True), ("batchnorm", True)]
)
def test_scaling_that_the_graph_does_is_done_once(tmp_path, spelling, has_file):
    front, constants, expected = SCALINGS[spelling]
    if has_file:
        write_json(tmp_path / "preprocessor_config.json", dict(image_mean=[0.485, 0.456, 0.406], image_std=0.226))
    nodes = [*front, node("GlobalAveragePool", "scaled", "mean"), node("Flatten", "mean", "y")]
    constants = {name: np.float32(value) for name, value in constants.items()}
    model = write_model(tmp_path / "model.onnx", nodes, {"x": ["batch", 3, 8, 8]}, {"y": ["batch", 3]}, constants)
    photo = write_colours(tmp_path / "photos", {"orange": (200, 120, 40)}, size=(64, 64)) / "orange/0.png"
    value = json.loads(onnxfit("predict", model, photo, task="regress"))["value"]
    wanted = expected(np.array([200, 120, 40]) / 255)
    np.testing.assert_allclose(value, wanted, atol=0.02 * np.ptp(wanted))


class Decoder(torch.nn.Module):
    """It finds a text's last token by the pad id, as transformers' classifiers do."""

    def __init__(self, pad_id):
        super().__init__()
        torch.manual_seed(0)
        self.pad_id, self.table, self.head = pad_id, torch.nn.Embedding(len(WORDS), 8), torch.nn.Linear(8, 3)

    def forward(self, input_ids):
        is_token = (input_ids != self.pad_id).float()[..., None]
        places = torch.arange(input_ids.shape[1])[:, None] / 4
        return self.head((self.table(input_ids) * is_token * (1 + places)).sum(1))


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("tokenizer_config.json", dict(pad_token="why")),
        ("tokenizer_config.json", dict(pad_token={"__type": "AddedToken", "content": "why"}, model_max_length=1e30)),
        ("tokenizer_config.json", dict(pad_token="why", padding_side="left")),
        ("tokenizer_config.json", dict(pad_token="why", truncation_side="left", model_max_length=5)),
        ("special_tokens_map.json", dict(pad_token={"content": "why"})),
    ],
    ids=str,
)
def test_a_tokenizers_settings_give_the_tokens_of_transformers(tmp_path, file, settings):
    make_tokenizer().save(str(tmp_path / "tokenizer.json"))
    write_json(tmp_path / file, settings)
    length = 12 if settings.get("padding_side") else None
    module, free = Decoder(WORDS.index("why")), {0: "batch"} | ({} if length else {1: "tokens"})
    example = {"input_ids": torch.ones(2, 12, dtype=torch.long)}
    model = export(module, example, tmp_path / "model.onnx", dynamic_axes={"input_ids": free})
    texts = ["visa", "the atm was not my coin please", "debt rate"]
    (tmp_path / "texts.csv").write_text("\n".join(["text", *texts]))

    reference = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(tmp_path / "tokenizer.json"), **settings | dict(pad_token="why")
    )
    cut = length or (5 if settings.get("truncation_side") else 100)
    ids = reference(texts, padding="max_length" if length else True, truncation=True, max_length=cut)["input_ids"]
    expected = module(torch.tensor(ids)).detach().numpy()
    rows = onnxfit("predict", model, tmp_path / "texts.csv", task="regress").splitlines()
    np.testing.assert_allclose([json.loads(row)["value"] for row in rows], expected, atol=1e-4)

    write_table(tmp_path / "train.csv", 30, seed=0)
    last, _ = train(model, tmp_path / "train.csv", steps=1)
    stored = tokenizers.Tokenizer.from_str(recorded(last)["text"]["tokenizer"])
    assert stored.padding["pad_token"] == "why"
    if not length:
        fed = manual.text_inputs(*manual.load(last), texts[1])["input_ids"]
        assert fed.tolist() == reference(texts[1:2], truncation=True, max_length=cut)["input_ids"]


POOLINGS = {
    "cls_token": lambda tokens: tokens[0],
    "max_tokens": lambda tokens: tokens.max(0),
    "mean_sqrt_len_tokens": lambda tokens: tokens.sum(0) / len(tokens) ** 0.5,
    "weightedmean_tokens": lambda tokens: np.average(tokens, 0, np.arange(len(tokens)) + 1),
    "lasttoken": lambda tokens: tokens[-1],
}


@pytest.mark.parametrize("mode", POOLINGS)
def test_an_encoder_is_pooled_as_sentence_transformers_says(tmp_path, mode):
    make_tokenizer().save(str(tmp_path / "tokenizer.json"))
    write_json(tmp_path / "1_Pooling/config.json", {"pooling_mode_mean_tokens": False, f"pooling_mode_{mode}": True})
    write_json(tmp_path / "tokenizer_config.json", {"model_max_length": 32})
    write_json(tmp_path / "sentence_bert_config.json", {"max_seq_length": 20})
    export_encoder("BertModel", tmp_path / "model.onnx")
    write_table(tmp_path / "train.csv", 30, seed=0)
    last, _ = train(tmp_path / "model.onnx", tmp_path / "train.csv", steps=3, freeze="*")
    session, notes = manual.load(last)
    assert notes["text"]["max_length"] == 20

    inputs = manual.text_inputs(session, notes, "why is my visa pin")
    (tokens,) = checked_session(tmp_path / "model.onnx").run(None, inputs)[0]
    expected = weights(last)["head.weight"] @ POOLINGS[mode](tokens) + weights(last)["head.bias"]
    padded = {name: np.pad(values, [(0, 0), (0, 3)]) for name, values in inputs.items()}
    np.testing.assert_allclose(checked_session(last).run(None, padded)[0][0], expected, atol=1e-4)


def test_a_tagger_answers_for_no_padding(tmp_path):
    make_tokenizer().save(str(tmp_path / "tokenizer.json"))
    layers = dict(embed=torch.nn.Embedding(len(WORDS), 8), head=torch.nn.Linear(8, 3))
    tagger = Module(lambda m, ids, mask: m.head(m.embed(ids) * mask[..., None]), **layers)
    examples = {name: torch.ones(2, 5, dtype=torch.long) for name in ("input_ids", "attention_mask")}
    free = {name: {0: "batch", 1: "tokens"} for name in examples}
    model = export(tagger, examples, tmp_path / "model.onnx", dynamic_axes=free)
    (tmp_path / "texts.csv").write_text("text\nvisa\nthe atm was not my coin please\n")
    together, alone = (onnxfit("predict", model, tmp_path / "texts.csv", batch_size=size) for size in (2, 1))
    batched, single = ([json.loads(row)["label"] for row in rows.splitlines()] for rows in (together, alone))
    assert batched == single and len(batched[1]) == len(batched[0]) + 6
