"""Texts in folders, lists and records, and the forms of text that are refused by name."""

import json

import datasets
import pandas as pd
import pytest
from conftest import logged, onnxfit, predictions, refused
from language_support import PEOPLE, PLACES, TOPICS, decoder, encoder, scores, seeded, sentence, written
from onnx_support import messages, recorded


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return decoder(tmp_path_factory.mktemp("llama"), "Llama")[2]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return encoder(tmp_path_factory.mktemp("bert"))[2]


def texts(count):
    random = seeded()
    return iter([sentence(random, least=4, most=8) for _ in range(count)])


def in_each_format(folder, rows):
    """As JSON Lines, and as `datasets` and pandas write them."""
    datasets.Dataset.from_list(rows).to_parquet(folder / "a.parquet")
    pd.DataFrame(rows).to_csv(folder / "a.csv", index=False)
    return [written(folder / "a.jsonl", rows), folder / "a.parquet", folder / "a.csv"]


def test_squads_first_answer_is_generated(tmp_path, llama, bert):
    text = texts(200)
    rows = [dict(context=next(text), question=next(text), answer=next(text)) for _ in range(24)]
    wanted = scores(llama, written(tmp_path / "plain.jsonl", rows))
    for row in rows:
        row["answers"] = dict(text=[row.pop("answer"), next(text)], answer_start=[3, 3])
    rows.append(rows[0] | dict(answers=dict(text=[], answer_start=[])))
    lines, parquet, csv = in_each_format(tmp_path, rows)
    pd.read_parquet(parquet).to_csv(tmp_path / "numpy.csv", index=False)
    for data in lines, parquet, csv, tmp_path / "numpy.csv":
        assert scores(llama, data) == pytest.approx(wanted), data
    assert scores(llama, parquet, target="answers.text") == pytest.approx(wanted)
    assert "lists texts" in refused("train", bert, parquet, target="answers.text", out=tmp_path / "run")
    assert "mrr" in scores(bert, parquet)


def test_lists_of_labels_stay_labels_for_a_decoder(tmp_path, llama):
    rows = [dict(text=text, answers=["a", "b", "c"][at % 2 : at % 3 + 1]) for at, text in enumerate(texts(40))]
    onnxfit("train", llama, written(tmp_path / "a.jsonl", rows), target="answers", steps=1, out=tmp_path / "run")
    assert recorded(tmp_path / "run/last.onnx")["labels"] == ["a", "b", "c"]


def in_folders(root, folders, count):
    random = seeded()
    for folder, topic in folders.items():
        (root / folder).mkdir(parents=True)
        for number in range(count):
            (root / folder / f"{number}.txt").write_text(sentence(random, TOPICS[topic], least=4, most=9) + "\n")
    return root


def test_texts_in_a_folder_for_each_class_are_classified(tmp_path, llama, bert):
    folders = {
        f"imdb/{part}/{name}": own for part in ("train", "test") for name, own in dict(pos="card", neg="cash").items()
    }
    data = in_folders(tmp_path / "set", folders | {"imdb/train/unsup": "loan"}, 24)
    (data / "imdb/train/urls_pos.txt").write_text("a\nb\n")
    for name, model in dict(llama=llama, bert=bert).items():
        output = dict(output="last_hidden_state") if name == "bert" else {}
        log = messages("train", model, data, epochs=10, threads=1, out=tmp_path / name, **output)
        assert "43 samples to train on and 5 to validate on" in log and "urls_pos.txt" in log
        assert json.loads((tmp_path / name / "test-scores.json").read_text())["accuracy"] > 0.9
    rows = predictions(tmp_path / "bert/last.onnx", data / "imdb/test")
    assert len(rows) == 48 and sum(row["label"] == row["input"].split("/")[-2] for row in rows) > 43
    (data / "imdb/train/pos/3.txt").write_bytes("zoë".encode("latin-1"))
    assert "pos/3.txt: the text is not UTF-8" in refused("train", bert, data, out=tmp_path / "bad")


def test_a_decoder_is_told_whether_other_folders_are_classes(tmp_path, llama):
    data = in_folders(tmp_path / "set", dict(austen="card", dickens="cash"), 4)
    assert "austen, dickens may be classes" in refused("train", llama, data, out=tmp_path / "run")
    for task in "classify", "generate":
        onnxfit("train", llama, data, task=task, steps=1, out=tmp_path / task)
        assert recorded(tmp_path / task / "last.onnx")["task"] == task
    in_folders(data, {"austen/letters": "loan"}, 2)
    assert "perplexity" in scores(llama, data)
    few = in_folders(tmp_path / "few", dict(pos="card", neg="cash"), 1)
    assert "are named as classes" in refused("train", llama, few, out=tmp_path / "run")


def test_conversational_prompts_and_completions_are_read_in_any_format(tmp_path, llama):
    text = texts(20)
    turn = lambda role: [{"content": next(text), "role": role}]  # noqa: E731
    rows = [dict(prompt=turn("system") + turn("user"), completion=turn("assistant")) for _ in range(6)]
    wanted = scores(llama, written(tmp_path / "b.jsonl", [dict(messages=sum(row.values(), [])) for row in rows]))
    assert [scores(llama, data) for data in in_each_format(tmp_path, rows)] == [pytest.approx(wanted)] * 3


def test_the_first_of_each_list_of_documents_is_embedded(tmp_path, bert):
    text = texts(100)
    rows = [dict(query=next(text), pos=[next(text), next(text)], neg=[next(text), next(text)]) for _ in range(20)]
    firsts = [dict(query=row["query"], pos=row["pos"][0], neg=row["neg"][0]) for row in rows]
    wanted = scores(bert, written(tmp_path / "b.jsonl", firsts))
    assert [scores(bert, data) for data in in_each_format(tmp_path, rows)[:2]] == [wanted] * 2


@pytest.mark.parametrize("form", ["preferences", "chats", "languages", "translation"])
def test_the_advice_of_a_refusal_trains(tmp_path, llama, bert, form):
    text = texts(100)
    row = {
        "preferences": lambda: dict(prompt=next(text), chosen=next(text), rejected=next(text)),
        "chats": lambda: (
            dict(prompt=next(text))
            | {name: [dict(role="assistant", content=next(text))] for name in ("chosen", "rejected")}
        ),
        "languages": lambda: dict(English=next(text), fr=next(text)),
        "translation": lambda: dict(translation=dict(de=next(text), en=next(text))),
    }[form]
    for number, data in enumerate(in_each_format(tmp_path, [row() for _ in range(12)])[:2]):
        cause = refused("train", llama, data, out=tmp_path / "run")
        assert ("preference pairs" if form in ("preferences", "chats") else "translations") in cause
        for kind, model in {"a decoder": llama, "an encoder": bert}.items():
            advice = cause.split(f"on {kind}, ")[1].split()[:4]
            onnxfit("train", model, data, *advice, steps=1, out=tmp_path / f"{kind}{number}")


def with_entities(count):
    """Each text with its spans, and as words with their tags."""
    random, rows = seeded(), []
    for _ in range(count):
        person, place = str(random.choice(PEOPLE)), str(random.choice(PLACES))
        text = f" zoë  met {person}, in {place}."
        spans = [(text.rindex(place), len(text) - 1, "LOC"), (10, 10 + len(person), "PER")]
        tags = ["O", "O", "B-PER", "O", "O", *["B-LOC", "I-LOC"][: len(place.split())], "O"]
        rows.append((text, spans, dict(tokens=["zoë", "met", person, ",", "in", *place.split(), "."], tags=tags)))
    return [*rows, ("the a saw", [], dict(tokens=["the", "a", "saw"], tags=["O"] * 3))]


def test_spans_of_characters_train_as_their_words_tags_do(tmp_path, bert):
    rows = with_entities(12)

    def losses(data):
        onnxfit("train", bert, data, steps=3, val="none", no_shuffle=True, threads=1, out=data.with_suffix(".run"))
        return [row["loss"] for row in logged(data.with_suffix(".run"), "train")]

    wanted = losses(written(tmp_path / "words.jsonl", [words for _, _, words in rows]))
    records = [[dict(zip(("start", "end", "label"), span, strict=True)) for span in spans] for _, spans, _ in rows]
    forms = in_each_format(tmp_path, [dict(text=row[0], entities=own) for row, own in zip(rows, records, strict=True)])
    triples = [dict(text=text, label=spans) for text, spans, _ in rows]
    pd.DataFrame(triples).to_csv(tmp_path / "spacy.csv", index=False)
    for number, data in enumerate([*forms, tmp_path / "spacy.csv", written(tmp_path / "doccano.jsonl", triples)]):
        assert losses(data.rename(data.with_stem(str(number)))) == wanted, data
    assert "entities" in predictions(tmp_path / "0.run/last.onnx", tmp_path / "0.jsonl")[0]


def test_spans_that_cannot_be_tags_are_named(tmp_path, bert):
    rows = [dict(text=text, spans=spans) for text, spans, _ in with_entities(12)]
    inclusive = [row | dict(spans=[(start, end - 1, kind) for start, end, kind in row["spans"]]) for row in rows]
    assert "start or end within a word" in refused("inspect", written(tmp_path / "a.jsonl", inclusive))
    faults = {"overlaps another": [(0, 5, "A"), (4, 9, "B")], "is no span of the text's 9": [(4, 10, "A")]}
    faults['is "saw", but those characters are "the"'] = [dict(start=0, end=3, label="A", text="saw")]
    for number, (cause, spans) in enumerate(faults.items()):
        data = written(tmp_path / "a.jsonl", [*rows[:-1], rows[-1] | dict(spans=spans)])
        message = refused("train", bert, data, val="none", out=tmp_path / str(number))
        assert "row 13: `spans`: " in message and cause in message


def test_messages_say_what_a_column_is(tmp_path):
    rows = [dict(kind="ab"[at % 2], body=text, mood="xy"[at % 2]) for at, text in enumerate(texts(30))]
    data = written(tmp_path / "a.jsonl", rows)
    assert "since no later column can be" in messages("inspect", data, text="body,mood")
    (column,) = json.loads(onnxfit("inspect", data, target="kind", json=True))["left_out"]
    assert column == dict(name="mood", reason="the input is a text")
