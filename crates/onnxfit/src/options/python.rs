//! Writes the options as Python's typed keywords. `UPDATE_HELP=1` renews the file.

use std::fs;
use std::path::Path;

use super::ENTRIES;

const START: &str = r#""""The options as typed keywords. This file is generated from `crates/onnxfit/src/options/mod.rs`."""

# ruff: noqa: E501
from collections.abc import Sequence
from typing import TypedDict

from ._data import Data
from ._loader import Loader
from ._models import Path
from ._optimizers import Optimizer
from ._own import Loss
"#;

fn python_type(name: &str, rust: &str) -> &'static str {
    match (name, rust) {
        ("labels", _) => "Path | Sequence[str]",
        ("loss", _) => "Path | Loss",
        ("val", _) => "Data | Loader | float | Sequence[Data | Loader]",
        ("optimizer", _) => "str | Optimizer",
        ("image_size", _) => "int | str | tuple[int, int]",
        ("cache_size" | "memory_limit", _) => "int | str",
        ("time_limit" | "worker_timeout", _) => "float | str",
        (_, "usize" | "u64") => "int",
        (_, "f64") => "float",
        (_, "bool") => "bool",
        (_, "PathBuf" | "Location") => "Path",
        (_, "Vec<f64>") => "float | Sequence[float]",
        _ if name == "augment" || rust.starts_with("Vec") => "Sequence[str]",
        _ => "str",
    }
}

#[test]
fn pythons_keywords_are_those_of_the_table_and_its_help() {
    let classes = [
        ("EvalOptions(TypedDict, total=False)", "The keywords of `evaluate`, `predict`, `Predictor` and `inspect`"),
        ("TrainOptions(EvalOptions, total=False)", "The keywords of `train`"),
    ];
    let mut text = START.to_owned();
    for ((class, help), entries) in classes.into_iter().zip(ENTRIES) {
        text += &format!("\n\nclass {class}:\n    \"\"\"{help}. `None` leaves the choice to the default.\"\"\"\n\n");
        for [name, rust, help] in entries {
            let ty = python_type(name, &rust.replace(' ', ""));
            text += &format!("    {name}: {ty} | None\n    \"\"\"{}.\"\"\"\n", help.trim());
        }
    }
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../python/onnxfit/_options.py");
    if std::env::var_os("UPDATE_HELP").is_some() {
        fs::write(&path, &text).unwrap();
    }
    assert_eq!(fs::read_to_string(path).unwrap(), text);
}
