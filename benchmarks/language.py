"""MiniLM on language tasks, with no option, beside the usual recipes of transformers and sentence-transformers.

python benchmarks/language.py nli counterfactually-augmented-data/NLI/all_combined
python benchmarks/language.py scores counterfactually-augmented-data/NLI/all_combined
python benchmarks/language.py wnut emerging_entities_17
python benchmarks/language.py xquad xquad/xquad.en.json
python benchmarks/language.py emotions GoEmotions-pytorch/data/original --samples 5000

Each side trains on one thread, and its last weights are scored by the same code. Other options go to `train`.
"""

import argparse
import csv
import json
import random
import resource
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from common import BINARY, print_row
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses
from seqeval.metrics import f1_score as entity_f1
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer

Rows = list[dict[str, Any]]
OURS, THEIRS = "hf://Xenova/all-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L6-v2"
BATCH = 32
GRADES = {"contradiction": 0.0, "neutral": 0.5, "entailment": 1.0}


def cells(path: Path) -> list[list[str]]:
    with path.open(encoding="utf-8") as file:
        return list(csv.reader(file, delimiter="\t"))


def sentences(path: Path) -> Rows:
    lines = "\n".join(line.strip() for line in path.read_text("utf-8").split("\n"))
    columns = ([line.split("\t") for line in sentence.split("\n")] for sentence in lines.strip().split("\n\n"))
    return [{"tokens": [word for word, _ in words], "tags": [tag for _, tag in words]} for words in columns]


def parts(task: str, data: Path) -> tuple[Rows, Rows]:
    """The rows to train on, and those to score."""
    if task == "wnut":
        return sentences(data / "wnut17train.conll"), sentences(data / "emerging.dev.conll")
    if task == "xquad":
        paragraphs = [one for article in json.loads(data.read_text("utf-8"))["data"] for one in article["paragraphs"]]
        rows = [{"question": qa["question"], "context": one["context"]} for one in paragraphs for qa in one["qas"]]
        random.Random(0).shuffle(rows)
        return rows[300:], rows[:300]
    read: Callable[[list[list[str]]], Rows] = {
        "emotions": lambda rows: [{"text": text, "labels": [f"e{n}" for n in ids.split(",")]} for text, ids, _ in rows],
        "nli": lambda rows: [{"sentence1": a, "sentence2": b, "label": label} for a, b, label in rows[1:]],
        "scores": lambda rows: [{"sentence1": a, "sentence2": b, "score": GRADES[label]} for a, b, label in rows[1:]],
    }[task]
    return read(cells(data / "train.tsv")), read(cells(data / "dev.tsv"))


def embedding_score(rows: Rows, embed: Callable[[list[str]], Any]) -> float:
    """Spearman's correlation for scored pairs, and else the mean reciprocal rank among the distinct second texts."""
    first, second = ([row[name] for row in rows] for name in list(rows[0])[:2])
    documents = sorted(set(second))
    queries, vectors = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (embed(first), embed(documents)))
    cosines = queries @ vectors.T
    right = cosines[np.arange(len(rows)), [documents.index(text) for text in second]]
    if "score" in rows[0]:
        return float(spearmanr(right, [row["score"] for row in rows]).statistic)
    return float(np.mean(1 / (cosines >= right[:, None]).sum(axis=1)))


def label_score(rows: Rows, answers: list[Any]) -> float:
    """F1 over entities, F1 averaged over labels, or accuracy."""
    truth = [list(row.values())[-1] for row in rows]
    if "tags" in rows[0]:
        return float(entity_f1(truth, answers))
    if "labels" in rows[0]:
        flags = MultiLabelBinarizer().fit(truth + answers)
        return float(f1_score(flags.transform(truth), flags.transform(answers), average="macro"))
    return float(np.mean([own == answer for own, answer in zip(truth, answers, strict=True)]))


def written(path: Path, rows: Rows) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tags_of(words: list[str], entities: Rows) -> list[str]:
    starts = np.cumsum([0, *(len(word) + 1 for word in words[:-1])])
    found = ([one for one in entities if one["start"] <= start < one["end"]] for start in starts)
    return [
        ("B-" if own[0]["start"] == start else "I-") + own[0]["label"] if own else "O"
        for start, own in zip(starts, found, strict=True)
    ]


def ours(task: str, train: Rows, scored: Rows, options: list[str], root: Path) -> tuple[float, float]:
    (root / "data").mkdir()
    written(root / "data/train.jsonl", train)
    held = written(root / "data/val.jsonl", scored)
    subprocess.run([BINARY, "train", OURS, root / "data", "--out", root / "run", "--threads=1", *options], check=True)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)

    def predict(data: Path) -> Rows:
        command = [BINARY, "predict", str(root / "run/last.onnx"), str(data), "--threads=1"]
        return [json.loads(line) for line in subprocess.check_output(command).splitlines()]

    def embed(texts: list[str]) -> Any:
        rows = [{next(iter(train[0])): text} for text in texts]
        return np.array([row["embedding"] for row in predict(written(root / "texts.jsonl", rows))])

    if task in ("xquad", "scores"):
        return embedding_score(scored, embed), usage.ru_utime + usage.ru_stime
    rows = zip(scored, predict(held), strict=True)
    answers = [tags_of(own["tokens"], row["entities"]) if task == "wnut" else row["label"] for own, row in rows]
    return label_score(scored, answers), usage.ru_utime + usage.ru_stime


def fit(model: torch.nn.Module, rows: Rows, loss: Callable[[Rows], Any], epochs: int, rate: float, warm: float) -> None:
    """What transformers' Trainer does: AdamW with a rate that falls in a line, and gradients clipped at 1."""
    steps = epochs * -(-len(rows) // BATCH)
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0.0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(step / (warm * steps) if warm else 1, (steps - step) / (steps - warm * steps))
    )
    model.train()
    for _ in range(epochs):
        for batch in torch.randperm(len(rows)).split(BATCH):  # type: ignore[no-untyped-call]
            loss([rows[at] for at in batch]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    model.eval()


def their_embeddings(train: Rows, scored: Rows, epochs: int) -> float:
    model = SentenceTransformer(THEIRS, device="cpu")
    criterion = (losses.CosineSimilarityLoss if "score" in train[0] else losses.MultipleNegativesRankingLoss)(model)

    def loss(rows: Rows) -> Any:
        features = [model.preprocess([row[name] for row in rows]) for name in list(rows[0])[:2]]
        return criterion(features, torch.tensor([row.get("score", 0.0) for row in rows]))

    if epochs:
        fit(model, train, loss, epochs, 2e-5, 0.1)
    return embedding_score(scored, model.encode)


def their_labels(task: str, train: Rows, scored: Rows) -> float:
    target = list(train[0])[-1]
    names = sorted({name for row in train for name in np.atleast_1d(row[target]).tolist()})
    kind: Any = getattr(transformers, f"AutoModelFor{'Token' if task == 'wnut' else 'Sequence'}Classification")
    model, tokenizer = (
        kind.from_pretrained(THEIRS, num_labels=len(names)),
        transformers.AutoTokenizer.from_pretrained(THEIRS),
    )

    def encoded(rows: Rows) -> tuple[Any, Any]:
        texts = [[row[name] for row in rows] for name in list(rows[0])[:-1]]
        inputs = tokenizer(
            *texts, is_split_into_words=task == "wnut", padding=True, truncation=True, return_tensors="pt"
        )
        if task == "emotions":
            return inputs, torch.tensor([[float(name in row[target]) for name in names] for row in rows])
        if task == "nli":
            return inputs, torch.tensor([names.index(row[target]) for row in rows])
        labels = torch.full_like(inputs.input_ids, -100)
        for at, row in enumerate(rows):
            for word, tag in enumerate(row[target]):
                if span := inputs.word_to_tokens(at, word):
                    labels[at, span.start] = names.index(tag)
        return inputs, labels

    def loss(rows: Rows) -> Any:
        inputs, labels = encoded(rows)
        return model(**inputs, labels=labels).loss

    def answers(rows: Rows) -> list[Any]:
        inputs, _ = encoded(rows)
        logits = model(**inputs).logits
        if task == "emotions":
            return [[name for name, logit in zip(names, own, strict=True) if logit > 0] for own in logits]
        if task == "nli":
            return [names[best] for best in logits.argmax(-1)]
        spans = [[inputs.word_to_tokens(at, word) for word in range(len(row[target]))] for at, row in enumerate(rows)]
        best = logits.argmax(-1)
        return [[names[best[at, span.start]] if span else "O" for span in own] for at, own in enumerate(spans)]

    fit(model, train, loss, 3, 5e-5, 0.0)
    with torch.no_grad():
        return label_score(
            scored, [one for at in range(0, len(scored), BATCH) for one in answers(scored[at : at + BATCH])]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["nli", "scores", "wnut", "xquad", "emotions"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--samples", type=int, help="train on the first so many")
    parser.add_argument("--side", choices=["ours", "theirs"])
    arguments, options = parser.parse_known_args()
    task, (train, scored) = arguments.task, parts(arguments.task, arguments.data)
    train, embeds = train[: arguments.samples], task in ("xquad", "scores")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if arguments.side != "theirs":
        with tempfile.TemporaryDirectory() as root:
            score, seconds = ours(task, train, scored, options, Path(root))
        print_row(task, "onnxfit", f"{score:.3f}", f"{seconds:.0f}")
    if arguments.side != "ours":
        if embeds:
            print_row(task, "untouched", f"{their_embeddings(train, scored, 0):.3f}", "")
        start = time.process_time()
        score = their_embeddings(train, scored, 1) if embeds else their_labels(task, train, scored)
        print_row(task, "theirs", f"{score:.3f}", f"{time.process_time() - start:.0f}")


if __name__ == "__main__":
    main()
