"""Fine-tuning text encoders, judged by onnxruntime and the tokenizers library."""

import csv
import json
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import tokenizers
import torch
import transformers
from conftest import logged, manual, onnxfit, predictions, refused

TOPICS = {"card": "visa pin chip", "cash": "atm coin note", "loan": "debt rate repay"}
FILLER = ["the", "a", "my", "is", "was", "please", "why", "not"]
WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", *FILLER, *" ".join(TOPICS.values()).split()]
WIDTH, POSITIONS = 24, 40


def make_tokenizer(words=WORDS):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "[UNK]"))
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer


class Wrapped(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, token_type_ids):
        return self.model(input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)[0]


def export(kind, path, free_length=True):
    torch.manual_seed(0)
    names = ["input_ids", "attention_mask", "token_type_ids"]
    if kind == "bag":
        model, names = torch.nn.Embedding(len(WORDS), WIDTH), names[:1]
    else:
        config = transformers.BertConfig(
            vocab_size=len(WORDS),
            hidden_size=WIDTH,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=32,
            max_position_embeddings=POSITIONS,
            attn_implementation="eager",
        )
        model = Wrapped(getattr(transformers, kind)(config))
    axes = {0: "batch", 1: "tokens"} if free_length else {0: "batch"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model.eval(),
            tuple(torch.ones(2, 12, dtype=torch.long) for _ in names),
            path,
            input_names=names,
            output_names=["out"],
            dynamic_axes=dict.fromkeys(names, axes),
            dynamo=False,
        )


def write_table(path, count, seed, header=("text", "category")):
    random = np.random.default_rng(seed)
    rows = []
    for topic in random.choice(list(TOPICS), count):
        words = [*random.choice(TOPICS[topic].split(), 2), *random.choice(FILLER, random.integers(0, 8))]
        rows.append((" ".join(random.permutation(words)).capitalize(), topic))
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return rows


@pytest.fixture
def folder(tmp_path):
    """Laid out as a Hugging Face repository, whose tokenizer.json pads every text to a fixed length."""
    (tmp_path / "onnx").mkdir()
    tokenizer = make_tokenizer()
    tokenizer.enable_padding(pad_id=1, length=32)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    write_table(tmp_path / "train.csv", 200, seed=0)
    return tmp_path


def probabilities(model, text, length=None):
    """onnxruntime's answer for one text, padded to `length` tokens."""
    tokenizer = make_tokenizer()
    if length:
        tokenizer.enable_padding(pad_id=1, length=length)
    tokens = tokenizer.encode(text)
    given = {"input_ids": tokens.ids, "attention_mask": tokens.attention_mask, "token_type_ids": tokens.type_ids}
    (logits,) = model.run(None, {input.name: np.array([given[input.name]]) for input in model.get_inputs()})
    return torch.from_numpy(logits[0]).softmax(0).numpy()


@pytest.mark.parametrize(
    ("kind", "free_length"),
    [
        ("BertModel", True),
        ("BertModel", False),
        ("BertForMaskedLM", True),
        ("BertForSequenceClassification", True),
        ("bag", True),
    ],
)
def test_a_table_of_texts_trains_with_no_options_and_the_saved_model_needs_nothing_else(folder, kind, free_length):
    export(kind, folder / "onnx/model.onnx", free_length)
    onnxfit("train", folder / "onnx/model.onnx", folder / "train.csv", out=folder / "run", epochs=24)
    assert logged(folder / "run", "eval")[-1]["metrics"]["accuracy"] > 0.9

    (folder / "tokenizer.json").unlink()
    saved, rows = folder / "run/last.onnx", write_table(folder / "test.csv", 40, seed=1)
    onnx.checker.check_model(saved, full_check=True)
    session = onnxruntime.InferenceSession(saved, providers=["CPUExecutionProvider"])
    expected = np.stack([probabilities(session, text, None if free_length else 12) for text, _ in rows])
    np.testing.assert_allclose(probabilities(session, rows[0][0], 12), expected[0], atol=1e-5)

    answers = predictions(saved, folder / "test.csv")
    assert [answer["label"] for answer in answers] == [list(TOPICS)[best] for best in expected.argmax(axis=1)]
    np.testing.assert_allclose([answer["score"] for answer in answers], expected.max(axis=1), rtol=1e-4)
    truth = [list(TOPICS).index(topic) for _, topic in rows]
    metrics = json.loads(onnxfit("eval", saved, folder / "test.csv", json=True))
    assert metrics["loss"] == pytest.approx(-np.log(expected[range(40), truth]).mean(), rel=1e-3, abs=1e-6)
    if free_length:
        session, notes = manual.load(saved)
        assert manual.classify(session, notes, manual.text_inputs(session, notes, rows[0][0])) == answers[0]["label"]
    (folder / "lines.txt").write_text("\n".join(text for text, _ in rows))
    assert [row["score"] for row in predictions(saved, folder / "lines.txt")] == [row["score"] for row in answers]
    assert "the lines of a .txt file" in refused("predict", saved, "my card")
    assert "vocab" not in onnxfit("inspect", saved, json=True)


def test_a_trained_encoder_starts_from_class_means_and_long_texts_are_cut(folder):
    export("BertModel", folder / "onnx/model.onnx")
    onnxfit("train", folder / "onnx/model.onnx", folder / "train.csv", out=folder / "first", epochs=8)
    rows = write_table(folder / "other.csv", 120, seed=2, header=("message", "topic"))
    with open(folder / "other.csv", "a", newline="") as file:
        csv.writer(file).writerow([f"{rows[0][0]} " * 5000, rows[0][1]])
    options = {"text": "message", "target": "topic", "head": "new", "lr": 0, "steps": 1, "val": folder / "other.csv"}
    onnxfit("train", folder / "first/last.onnx", folder / "other.csv", out=folder / "second", **options)
    assert logged(folder / "second", "eval")[-1]["metrics"]["accuracy"] > 0.9


def test_a_run_resumes_and_validates_by_the_training_tables_columns(folder):
    export("BertModel", folder / "onnx/model.onnx")
    with open(folder / "val.csv", "w", newline="") as file:
        rows = write_table(folder / "train.csv", 200, seed=0, header=("review", "topic"))
        csv.writer(file).writerows([("review", "topic", "guess"), *((*row, "card") for row in rows[:40])])
    arguments = [
        "train",
        folder / "onnx/model.onnx",
        folder / "train.csv",
        "--val",
        folder / "val.csv",
        "--schedule",
        "constant",
    ]
    onnxfit(*arguments, out=folder / "whole", epochs=8)
    onnxfit(*arguments, out=folder / "parts", epochs=3)
    onnxfit(*arguments, out=folder / "parts", epochs=8, resume=True)
    assert (folder / "parts/last.onnx").read_bytes() == (folder / "whole/last.onnx").read_bytes()
    assert logged(folder / "parts", "eval")[-1]["metrics"]["accuracy"] > 0.9


def test_numbers_can_be_learnt_from_text(folder):
    export("bag", folder / "onnx/model.onnx")
    rows = write_table(folder / "train.csv", 200, seed=0)
    with open(folder / "train.csv", "w", newline="") as file:
        priced = [(text, 100.5 * list(TOPICS).index(topic) + index / 100) for index, (text, topic) in enumerate(rows)]
        csv.writer(file).writerows([("text", "price"), *priced])
    onnxfit("train", folder / "onnx/model.onnx", folder / "train.csv", out=folder / "run", epochs=30)
    assert logged(folder / "run", "eval")[-1]["metrics"]["r2"] > 0.6


@pytest.mark.parametrize(
    ("tokenizer", "options", "message"),
    [
        (None, {}, "name it with --tokenizer"),
        ('{"model": 3}', {}, "tokenizer.json: it is not a tokenizer.json"),
        (make_tokenizer([*WORDS, "more"]).to_str(), {}, f"but the model knows only {len(WORDS)}"),
        (make_tokenizer().to_str(), {"max_length": 2}, "--max-length must be 3 to"),
        (make_tokenizer().to_str(), {"max_length": POSITIONS + 8}, f"cannot take texts of {POSITIONS + 8} tokens"),
    ],
    ids=["missing", "damaged", "another model's", "too short", "too long"],
)
def test_a_tokenizer_that_does_not_fit_is_refused_before_the_run(folder, tokenizer, options, message):
    export("BertModel", folder / "onnx/model.onnx")
    (folder / "tokenizer.json").unlink()
    if tokenizer:
        (folder / "tokenizer.json").write_text(tokenizer)
    assert message in refused("train", folder / "onnx/model.onnx", folder / "train.csv", out=folder / "run", **options)
    assert not (folder / "run").exists()


def test_texts_in_arrays(folder):
    export("bag", folder / "onnx/model.onnx")
    texts, topics = zip(*write_table(folder / "train.csv", 200, seed=0), strict=True)
    np.savez(folder / "texts.npz", text=texts, target=topics)
    onnxfit("train", folder / "onnx/model.onnx", folder / "texts.npz", out=folder / "run", epochs=8)
    assert json.loads(onnxfit("eval", folder / "run/last.onnx", folder / "texts.npz", json=True))["accuracy"] > 0.9
