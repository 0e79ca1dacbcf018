"""`onnxfit train TABLE` with no model and no other option, against scikit-learn, on five folds.

python benchmarks/tables.py FOLDER

The folder holds IBM's Telco customer churn and the Palmer penguins, as CSV files at any depth.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from common import BINARY, launch, print_head, print_row
from sklearn import datasets
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

# Each file's pattern, its target, and the column that only identifies a row.
REAL = {"Telco": ("*[Tt]elco*.csv", "Churn", ["customerID"]), "Penguins": ("penguins.csv", "species", [])}


def tables(folder: Path, scratch: Path) -> Iterator[tuple[str, Path, str, list[str]]]:
    for name, (pattern, target, ids) in REAL.items():
        yield name, min(folder.rglob(pattern)), target, ids
    clusters = datasets.make_classification(3000, 20, n_informative=8, n_clusters_per_class=4, random_state=0)
    generated = {
        "Clusters": (clusters[0], np.array(["a", "b"])[clusters[1]]),
        "Friedman #1": datasets.make_friedman1(3000, noise=1.0, random_state=0),
    }
    for name, (x, y) in generated.items():
        pd.DataFrame(x).add_prefix("x").assign(y=y).to_csv(scratch / "generated.csv", index=False)
        yield name, scratch / "generated.csv", "y", []


def scores(path: Path, target: str, ids: list[str], scratch: Path, options: list[str]) -> list[float]:
    """The means over the folds for onnxfit, the linear model and gradient boosting."""
    header, *lines = path.read_text().splitlines(keepends=True)
    x = pd.read_csv(path, na_values=[" "]).drop(columns=ids)
    y = x.pop(target)
    is_real = pd.api.types.is_float_dtype(y)
    score, key = (r2_score, "value") if is_real else (accuracy_score, "label")
    linear = Ridge() if is_real else LogisticRegression(max_iter=1000)
    boosted = (HistGradientBoostingRegressor if is_real else HistGradientBoostingClassifier)(random_state=0)
    encoder = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )
    folds = []
    for train, test in (KFold if is_real else StratifiedKFold)(5, shuffle=True, random_state=0).split(x, y):
        # The rows stay as the file has them, with their gaps and ids.
        for name, rows in {"train": train, "test": test}.items():
            (scratch / f"{name}.csv").write_text(header + "".join(lines[row].rstrip("\r\n") + "\n" for row in rows))
        with tempfile.TemporaryDirectory() as run:
            launch(2, BINARY, "train", scratch / "train.csv", "--target", target, "--out", run, *options)
            output = launch(2, BINARY, "predict", f"{run}/best.onnx", scratch / "test.csv").output
        answers = [[json.loads(line)[key] for line in output.splitlines()]]
        for model in linear, boosted:
            answers.append(make_pipeline(encoder, model).fit(x.iloc[train], y.iloc[train]).predict(x.iloc[test]))
        folds.append([score(y.iloc[test], answer) for answer in answers])
    return list(np.mean(folds, axis=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `onnxfit train`.")
    parser.add_argument("folder", type=Path)
    arguments, options = parser.parse_known_args()
    print_head("Accuracy or R², %", "onnxfit", "Linear model", "Gradient boosting")
    with tempfile.TemporaryDirectory() as scratch:
        for name, path, target, ids in tables(arguments.folder, Path(scratch)):
            print_row(name, *(f"{100 * mean:.1f}" for mean in scores(path, target, ids, Path(scratch), options)))


if __name__ == "__main__":
    main()
