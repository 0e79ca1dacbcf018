"""Training embeddings, judged by sentence-transformers, onnxruntime and SciPy."""

import json

import numpy as np
import onnx
import pytest
import torch
from conftest import logged, manual, onnxfit, predictions, refused
from language_support import (
    FILLER,
    TOPICS,
    encoder,
    interface,
    our_losses,
    scores,
    seeded,
    sentence,
    session_of,
    their_losses,
    written,
)
from scipy.stats import pearsonr, spearmanr
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses, modules

WORDS = [word for words in TOPICS.values() for word in words]


def embedder(folder, pooling="mean", normalizes=False):
    _, _, path = encoder(folder)
    parts = [modules.Transformer(str(folder)), modules.Pooling(32, pooling), *[modules.Normalize()] * normalizes]
    model = SentenceTransformer(modules=parts, device="cpu")
    model.save(str(folder), create_model_card=False)
    return model, path


def texts(count, names, most=6):
    random = seeded()
    return [{name: sentence(random, FILLER + WORDS, 3, most) for name in names} for _ in range(count)]


def features(model, rows):
    return [model.preprocess([row[name] for row in rows]) for name, value in rows[0].items() if isinstance(value, str)]


def contrastive(model):
    def loss(columns, labels):
        vectors = torch.nn.functional.normalize(model(columns[0])["sentence_embedding"])
        others = ~torch.eye(len(labels), dtype=torch.bool)
        logs = (20 * vectors @ vectors.T).masked_fill(~others, -1e4).log_softmax(1)
        return torch.stack(
            [-row[same].mean() for row, same in zip(logs, (labels == labels[:, None]) & others, strict=True)]
        ).mean()

    return loss


@pytest.mark.parametrize(
    ("names", "pooling", "criterion", "samples"),
    [
        (["anchor", "positive"], "mean", losses.MultipleNegativesRankingLoss, 64),
        (["query", "positive", "negative"], "cls", losses.MultipleNegativesRankingLoss, 9),
        (["sentence1", "sentence2"], "max", losses.CosineSimilarityLoss, 9),
        (["text"], "lasttoken", contrastive, 9),
    ],
)
def test_the_first_steps_match_sentence_transformers_however_a_batch_is_cut(
    tmp_path, names, pooling, criterion, samples
):
    model, path = embedder(tmp_path / "model", pooling)
    rows, labels, options = texts(samples, names, 16), torch.arange(samples) % 3, {}
    if criterion is losses.CosineSimilarityLoss:
        rows = [row | {"score": label + 0.5} for row, label in zip(rows, labels.tolist(), strict=True)]
        labels = labels / 2
    elif criterion is contrastive:
        rows = [row | {"label": label} for row, label in zip(rows, labels.tolist(), strict=True)]
        options = {"task": "embed"}
    theirs = their_losses(model, lambda: criterion(model)(features(model, rows), labels), 3, 0.02)
    data = written(tmp_path / "a.jsonl", rows)
    for name, cut in {"whole": {}, "parts": {"accumulate": 4}, "workers": {"workers": 2, "accumulate": 2}}.items():
        assert our_losses(path, data, tmp_path / name, samples, 3, 0.02, **cut, **options) == pytest.approx(
            theirs, rel=2e-3
        )


def test_a_text_that_recurs_in_a_batch_is_no_negative(tmp_path):
    _, path = embedder(tmp_path / "model")
    rows = [row | {"context": "visa pin chip"} for row in texts(6, ["question"])]
    assert our_losses(path, written(tmp_path / "a.jsonl", rows), tmp_path / "run", 6, 1, 0.1) == [0]


def test_scores_and_embeddings_equal_the_oracles(tmp_path):
    model, path = embedder(tmp_path / "model", "weightedmean", normalizes=True)
    rows = texts(150, ["sentence1", "sentence2"])
    first, second = (model.encode([row[name] for row in rows]) for name in rows[0])
    data = written(tmp_path / "pairs.jsonl", rows)
    ranks = (first @ second.T >= (first * second).sum(1, keepdims=True) - 1e-7).sum(1)
    expected = {"mrr": np.mean(1 / ranks), "recall@1": np.mean(ranks == 1), "recall@10": np.mean(ranks <= 10)}
    assert {name: scores(path, data)[name] for name in expected} == pytest.approx(expected, abs=2e-3)
    ours = [json.loads(line)["embedding"] for line in onnxfit("predict", path, data, task="embed").splitlines()]
    np.testing.assert_allclose(ours, first, atol=1e-5)

    notes = {"output": "last_hidden_state", "criterion": {"normalizes": True}}
    notes["text"] = dict(
        tokenizer=(path.parent / "tokenizer.json").read_text(), max_length=99, pooling=["weighted-mean"]
    )
    np.testing.assert_allclose(manual.embed(session_of(path), notes, rows[0]["sentence1"]), first[0], atol=1e-5)

    grades, cosines = seeded().integers(6, size=150).tolist(), (first * second).sum(1)
    ours = scores(path, written(data, [row | {"score": grade} for row, grade in zip(rows, grades, strict=True)]))
    expected = [f(grades, cosines).statistic for f in (spearmanr, pearsonr)]
    assert [ours["spearman"], ours["pearson"]] == pytest.approx(expected, abs=1e-3)


def test_the_tuned_model_drops_in_for_the_old_one(tmp_path):
    model, path = embedder(tmp_path / "model", "cls")
    random, paragraphs = seeded(), [f"{word} {word}" for word in WORDS]
    # Each paragraph is asked for by the word of the next.
    asked = [[{"question": f"{sentence(random)} {word}"} for _ in range(30)] for word in np.roll(WORDS, 1)]
    squad = {"data": [{"paragraphs": [dict(context=one, qas=qas) for one, qas in zip(paragraphs, asked, strict=True)]}]}
    (tmp_path / "a.json").write_text(json.dumps(squad, indent=1))
    onnxfit("train", path, tmp_path / "a.json", epochs=30, out=tmp_path / "run", threads=1)
    (baselines,) = json.loads((tmp_path / "run/baselines.json").read_text())
    assert logged(tmp_path / "run", "eval")[-1]["metrics"]["mrr"] > 0.9 > 0.6 > baselines["start"]["mrr"]
    assert interface(saved := tmp_path / "run/last.onnx") == interface(path)
    onnx.checker.check_model(saved, full_check=True)

    (tmp_path / "new.txt").write_text("\n".join(paragraphs))
    inputs = dict(model.tokenizer(paragraphs, padding=True, return_tensors="np", return_token_type_ids=True))
    ours = [row["embedding"] for row in predictions(saved, tmp_path / "new.txt")]
    np.testing.assert_allclose(ours, session_of(saved).run(None, inputs)[0][:, 0], atol=1e-4)
    np.testing.assert_allclose(ours[0], manual.embed(*manual.load(saved), paragraphs[0]), atol=1e-4)


def test_a_head_makes_scored_pairs_a_cross_encoders(tmp_path):
    _, _, path = encoder(tmp_path / "model", "BertForSequenceClassification", num_labels=1)
    rows = texts(40, ["sentence1", "sentence2"])
    data = written(tmp_path / "a.jsonl", [row | {"score": at / 7} for at, row in enumerate(rows)])
    assert "spearman" not in scores(path, data) and "value" in predictions(path, data)[0]
    assert "gives no embedding" in refused("train", path, written(data, rows), out=tmp_path / "run")
