"""A tag for each word, judged by transformers, onnxruntime and seqeval."""

import json

import datasets
import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from conftest import logged, manual, onnxfit, predictions, refused
from language_support import (
    FILLER,
    PEOPLE,
    PLACES,
    POSITIONS,
    byte_pairs,
    encoder,
    our_losses,
    scores,
    seeded,
    session_of,
    their_losses,
    written,
)
from seqeval.metrics import accuracy_score, f1_score, precision_score, recall_score

TAGS = ["B-LOC", "B-PER", "I-LOC", "O"]


def sentences(count, most=5):
    random, rows = seeded(), []
    for _ in range(count):
        words, tags = [], []
        for kind in random.choice(["PER", "LOC", "O", "O"], random.integers(2, most)):
            own = str(random.choice({"PER": PEOPLE, "LOC": PLACES, "O": FILLER}[kind])).split()
            words += own
            tags += ["O"] if kind == "O" else [f"B-{kind}", f"I-{kind}"][: len(own)]
        rows.append({"tokens": words, "ner_tags": tags})
    return rows


def conll(rows, line="{word}\t{tag}\n"):
    pairs = (zip(row["tokens"], row["ner_tags"], strict=True) for row in rows)
    return "".join(
        "".join(line.format(word=w, tag=t, at=at + 1) for at, (w, t) in enumerate(own)) + "\n" for own in pairs
    )


def first_tokens(inputs, rows):
    return [
        [inputs.word_to_tokens(at, word).start for word in range(len(row["tokens"]))] for at, row in enumerate(rows)
    ]


def tagger(folder, tags=TAGS, **settings):
    return encoder(folder, "BertForTokenClassification", id2label=dict(enumerate(tags)), **settings)


@pytest.mark.parametrize("is_byte_level", [False, True])
def test_the_first_steps_match_transformers(tmp_path, is_byte_level):
    model, tokenizer, path = tagger(tmp_path / "model", tokenizer=byte_pairs() if is_byte_level else None)
    if is_byte_level:
        tokenizer.backend_tokenizer.pre_tokenizer.add_prefix_space = True
    rows = sentences(10)
    inputs = tokenizer([row["tokens"] for row in rows], is_split_into_words=True, padding=True, return_tensors="pt")
    labels = torch.full_like(inputs.input_ids, -100)
    for at, (row, places) in enumerate(zip(rows, first_tokens(inputs, rows), strict=True)):
        labels[at, places] = torch.tensor([TAGS.index(tag) for tag in row["ner_tags"]])
    theirs = their_losses(model, lambda: model(**inputs, labels=labels).loss, 3, 0.1)
    data = written(tmp_path / "a.jsonl", rows)
    assert our_losses(path, data, tmp_path / "run", 10, 3, 0.1) == pytest.approx(theirs, rel=1e-3)
    assert our_losses(path, data, tmp_path / "two", 10, 3, 0.1, workers=2) == pytest.approx(theirs, rel=1e-3)


@pytest.mark.parametrize(("prefixes", "unknown"), [("BI", []), ("BIES", []), ("BI", ["I-A"])])
def test_scores_equal_seqevals_on_any_run_of_tags(tmp_path, prefixes, unknown):
    tags = ["O", *(f"{prefix}-{kind}" for prefix in prefixes for kind in ("A", "B-C"))]
    tags = [tag for tag in tags if tag not in unknown]
    _, tokenizer, path = tagger(tmp_path / "model", tags)
    random, rows = seeded(), sentences(300)
    for row in rows:
        row["ner_tags"] = random.choice(tags + unknown, len(row["tokens"])).tolist()
    inputs = tokenizer([row["tokens"] for row in rows], is_split_into_words=True, padding=True, return_tensors="np")
    best = session_of(path).run(None, dict(inputs))[0].argmax(-1)
    answers = [[tags[best[at, place]] for place in places] for at, places in enumerate(first_tokens(inputs, rows))]
    ours, truth = scores(path, written(tmp_path / "a.jsonl", rows)), [row["ner_tags"] for row in rows]
    theirs = dict(f1=f1_score, precision=precision_score, recall=recall_score, accuracy=accuracy_score)
    assert ours["f1"] > 0
    assert {name: ours[name] for name in theirs} == pytest.approx(
        {name: f(truth, answers) for name, f in theirs.items()}
    )


@pytest.mark.parametrize("kind", ["BertModel", "BertForMaskedLM"])
def test_a_new_tagger_finds_entities_all_through_a_long_text(tmp_path, kind):
    _, _, path = encoder(tmp_path / "model", kind)
    (tmp_path / "a.conll").write_text(conll(sentences(150, 40)))
    onnxfit("train", path, tmp_path / "a.conll", epochs=40, out=tmp_path / "run", threads=1)
    assert logged(tmp_path / "run", "eval")[-1]["metrics"]["f1"] > 0.97
    onnx.checker.check_model(tmp_path / "run/best.onnx", full_check=True)

    words = ["Zoë", "met", "Bob", "in", "New", "York"]
    expected = ["B-PER", "O", "B-PER", "O", "B-LOC", "I-LOC"]
    assert manual.tag(*manual.load(tmp_path / "run/best.onnx"), words) == expected

    text = "Zoë  met Bob in New York and left " * POSITIONS
    (tmp_path / "new.txt").write_text(f"{text}\nthe\n")
    found, nothing = predictions(tmp_path / "run/best.onnx", tmp_path / "new.txt")
    entities = [(one["label"], text[one["start"] : one["end"]]) for one in found["entities"]]
    assert entities == [("PER", "Zoë"), ("PER", "Bob"), ("LOC", "New York")] * POSITIONS
    assert [one["text"] for one in found["entities"]] == [words for _, words in entities] and nothing["entities"] == []


def test_every_form_gives_the_same_scores(tmp_path):
    _, _, path = tagger(tmp_path / "model")
    rows = sentences(60)
    frame = pd.DataFrame(rows)
    texts = {
        "a.conll": conll(rows),
        "train.txt": "-DOCSTART- -X- -X- O\n\n" + conll(rows, "{word} NN B-NP {tag}\n"),
        "b.tsv": "\ufeff" + conll(rows).replace("\n\n", "\n\t\n").replace("\n", "\r\n").rstrip(),
        "c.iob2": "# sent_id = 1\n" + conll(rows, "{at}\t{word}\t{tag}\tO\n"),
        "d.bio": conll(rows, "{tag}\t{word}\n"),
        "header.tsv": "word\ttag\n" + conll(rows),
        "ids.conll": "".join(f"# sent_id={at}\n{conll([row])}" for at, row in enumerate(rows)),
        "sources.tsv": "".join("#\turl\t[date]\n" + conll([row], "{at}\t{word}\t{tag}\n") for row in rows),
        "lists.csv": frame.to_csv(index=False),
        "spaces.csv": frame.map(" ".join).set_axis(["text", "labels"], axis=1).to_csv(index=False),
    }
    for name, text in texts.items():
        (tmp_path / name).write_bytes(text.encode())
    # The file numbers its tags in another order than the model does.
    tag = datasets.ClassLabel(names=TAGS[::-1])
    features = datasets.Features(tokens=datasets.List(datasets.Value("string")), ner_tags=datasets.List(tag))
    numbered = [row | {"ner_tags": tag.str2int(row["ner_tags"])} for row in rows]
    datasets.Dataset.from_list(numbered, features).to_parquet(tmp_path / "e.parquet")
    expected = scores(path, written(tmp_path / "f.jsonl", rows))
    for name in [*texts, "e.parquet"]:
        assert scores(path, tmp_path / name) == pytest.approx(expected), name
    bare = written(tmp_path / "g.jsonl", numbered)
    assert "has numbers for tags" in refused("eval", path, bare)
    (tmp_path / "names.txt").write_text("\n".join(tag.names))
    assert scores(path, bare, labels=tmp_path / "names.txt") == pytest.approx(expected)


def test_a_word_on_each_line_is_never_classified_alone(tmp_path):
    rows = sentences(60)
    (tmp_path / "a.csv").write_text("word,tag\n" + conll(rows, "{word},{tag}\n"))
    assert "each row holds one word" in refused("inspect", tmp_path / "a.csv")
    (tmp_path / "b.txt").write_text(conll(rows).replace("B-PER", "O").replace("B-", "").replace("I-", ""))
    assert json.loads(onnxfit("inspect", tmp_path / "b.txt", json=True))["samples"] == 60


def test_a_folder_has_its_parts_by_their_names(tmp_path):
    for name, count in {"eng.train": 30, "eng.testa": 20, "eng.testb": 10}.items():
        (tmp_path / name).write_text(conll(sentences(count)))
    (tmp_path / "README.txt").write_text("About this data\n" * 200)
    assert json.loads(onnxfit("inspect", tmp_path, json=True))["splits"] == dict(train=30, validation=20, test=10)


def test_bad_tags_are_named_with_their_place(tmp_path):
    _, _, path = tagger(tmp_path / "model")
    rows = sentences(20)
    (tmp_path / "a.conll").write_text("ann\tB-PER\nleft\n\n" + conll(rows))
    assert "a.conll, line 2: it has 1 cells" in refused("eval", path, tmp_path / "a.conll")
    (tmp_path / "a.conll").write_text("ann\tB-PER\n\n\nleft\tB-ORG\n\n" + conll(rows))
    assert 'a.conll, row 4: `tags`: the tag "B-ORG"' in refused("eval", path, tmp_path / "a.conll")
    rows[6] = {"tokens": ["ann", "left"], "ner_tags": ["O"]}
    assert "row 7: `ner_tags`: there are 1 tags for 2 words" in refused(
        "eval", path, written(tmp_path / "b.jsonl", rows)
    )


def test_a_tagger_that_came_with_its_names_gives_entities(tmp_path):
    _, tokenizer, path = tagger(tmp_path / "model", ["O", "I-X"])
    words = [word for row in sentences(4) for word in row["tokens"]]
    inputs = tokenizer([words], is_split_into_words=True, return_tensors="np")
    best = session_of(path).run(None, dict(inputs))[0][0, first_tokens(inputs, [{"tokens": words}])[0]].argmax(-1)
    (row,) = predictions(path, written(tmp_path / "a.jsonl", [{"tokens": words}]))
    assert " ".join(one["text"] for one in row["entities"]).split() == np.array(words)[best == 1].tolist() != []
