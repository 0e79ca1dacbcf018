"""Classes and scores for pairs of texts, judged by transformers."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import logged, onnxfit, predictions, refused
from language_support import TOPICS, encoder, our_losses, seeded, sentence, session_of, their_losses, written
from onnx_support import messages
from tokenizers import Tokenizer


def pairs(count, names=("sentence1", "sentence2", "label")):
    """The label says which topic the second text has. The first has another."""
    random, topics = seeded(), list(TOPICS.values())
    labels = random.integers(3, size=count).tolist()
    texts = ((sentence(random, topics[random.integers(3)]), sentence(random, topics[label]), label) for label in labels)
    return [dict(zip(names, row, strict=True)) for row in texts]


@pytest.mark.parametrize("outputs", [1, 3])
def test_the_first_steps_match_transformers_on_pairs_that_are_cut(tmp_path, outputs):
    model, tokenizer, path = encoder(tmp_path / "model", "BertForSequenceClassification", num_labels=outputs)
    rows = pairs(12)
    for row in rows if outputs == 1 else []:
        row["label"] += 0.25
    first, second, labels = ([row[name] for row in rows] for name in rows[0])
    inputs = tokenizer(first, second, padding=True, truncation=True, max_length=16, return_tensors="pt")
    assert inputs.token_type_ids.any() and max(map(len, tokenizer(first, second).input_ids)) > 16
    theirs = their_losses(model, lambda: model(**inputs, labels=torch.tensor(labels)).loss, 3, 0.05)
    ours = our_losses(path, written(tmp_path / "a.jsonl", rows), tmp_path / "run", 12, 3, 0.05, max_length=16)
    assert ours == pytest.approx(theirs, rel=1e-3)


def test_a_saved_model_reads_pairs_and_no_lone_text(tmp_path):
    _, tokenizer, path = encoder(tmp_path / "model")
    rows = pairs(300, ("left", "right", "label"))
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv", index=False)
    assert "--text A,B" in refused("train", path, tmp_path / "a.csv", out=tmp_path / "run")
    onnxfit("train", path, tmp_path / "a.csv", text="left,right", epochs=12, out=tmp_path / "run", threads=1)
    assert logged(tmp_path / "run", "eval")[-1]["metrics"]["accuracy"] > 0.9

    pd.DataFrame(rows[:8])[["right", "left"]].to_csv(tmp_path / "new.csv", index=False)
    inputs = tokenizer([row["left"] for row in rows[:8]], [row["right"] for row in rows[:8]], padding=True)
    logits = session_of(tmp_path / "run/last.onnx").run(None, {name: np.array(x) for name, x in inputs.items()})[0]
    ours = predictions(tmp_path / "run/last.onnx", tmp_path / "new.csv")
    assert [row["score"] for row in ours] == pytest.approx(torch.tensor(logits).softmax(1).max(1).values, abs=1e-4)
    (tmp_path / "lines.txt").write_text("visa pin\natm coin\n")
    assert "reads pairs of texts" in refused("predict", tmp_path / "run/last.onnx", tmp_path / "lines.txt")


@pytest.mark.parametrize(
    ("names", "inputs", "target"),
    [
        (("hypothesis", "premise", "gold_label"), ["premise", "hypothesis"], "gold_label"),
        (("question1", "question2", "is_duplicate"), ["question1", "question2"], "is_duplicate"),
        (("Sentence A", "Sentence B", "grade"), ["Sentence A", "Sentence B"], "grade"),
        (("query", "passage", "split"), ["query", "passage"], None),
        (("query", "passage", "relevant"), ["query", "passage"], "relevant"),
        (("question", "answer", "label"), ["question", "answer"], "label"),
    ],
)
def test_pairs_are_known_by_their_names(tmp_path, names, inputs, target):
    pd.DataFrame(pairs(60, names)).to_csv(tmp_path / "a.csv", index=False)
    found = json.loads(onnxfit("inspect", tmp_path / "a.csv", json=True))
    assert (found["input"]["columns"], found["target"] and found["target"]["name"]) == (inputs, target)


def test_rows_are_not_taken_for_matches_beside_what_may_label_them(tmp_path):
    rows = pairs(60, ("question", "passage", "verdict"))
    assert "--target verdict learns it" in refused("inspect", written(tmp_path / "a.jsonl", rows))
    lists = [{"query": row["question"], "pos": [row["passage"]], "neg": [row["passage"], "a b"]} for row in rows]
    lists = [row | {"label": at % 2} for at, row in enumerate(lists)]
    assert "`pos` lists several texts" in refused("inspect", written(tmp_path / "b.jsonl", lists))


def test_a_prompt_with_a_class_for_an_answer_is_classified(tmp_path):
    rows = [{"prompt": row["sentence2"], "answer": "abc"[row["label"]]} for row in pairs(60)]
    onnxfit("train", encoder(tmp_path)[2], written(tmp_path / "a.jsonl", rows), steps=1, out=tmp_path / "run")
    assert "accuracy" in logged(tmp_path / "run", "eval")[-1]["metrics"]


def test_the_texts_that_are_cut_are_counted(tmp_path):
    path, random = encoder(tmp_path / "model")[2], seeded()
    rows = [dict(text=sentence(random, least=2, most=12), label=at % 2) for at in range(20)]
    tokenizer, data = Tokenizer.from_file(str(path.parent / "tokenizer.json")), written(tmp_path / "a.jsonl", rows)
    count = sum(len(tokenizer.encode(row["text"])) > 8 for row in rows)
    logs = [messages("train", path, data, max_length=8, val="none", steps=1, out=tmp_path / "run")]
    logs += [messages(command, tmp_path / "run/last.onnx", data) for command in ("eval", "predict")]
    assert all(f"the texts of {count} of the 20 samples are cut to 8 tokens" in log for log in logs)
