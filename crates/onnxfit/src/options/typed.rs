//! Options from typed values, as Python's keywords and a configuration's keys give them.

use std::any::Any;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::PathBuf;

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

use super::{EvalOptions, TrainOptions};

/// How much a name must resemble an option's to be taken for a slip.
const SIMILAR: f64 = 0.7;

/// How an option's flag takes several things in one text.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Spelling {
    Whole,
    /// As several values, between commas.
    Delimited,
    /// As one value, of words between commas.
    Words,
}

/// A number or a truth value as it is, if the option holds such a one.
fn as_it_is<T: Any>(value: &Value) -> Option<T> {
    fn cast<T: Any>(own: impl Any) -> Option<T> {
        let own: Box<dyn Any> = Box::new(own);
        own.downcast().ok().map(|own| *own)
    }
    let count = || cast(value.as_u64()?).or_else(|| cast(usize::try_from(value.as_u64()?).ok()?));
    count().or_else(|| cast(value.as_f64()?)).or_else(|| cast(value.as_bool()?))
}

/// The value of an option that holds one. A text, such as `2GiB`, is read by `parse`, as the flag's would be.
pub(super) fn one<T: Any, E: Display>(
    value: &Value,
    spelling: Spelling,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<Option<T>, String> {
    if let Some(own) = as_it_is(value) {
        return Ok(Some(own));
    }
    let text = match value {
        Value::String(text) => text.clone(),
        Value::Number(_) | Value::Bool(_) => value.to_string(),
        Value::Array(_) if spelling == Spelling::Words => {
            Vec::<String>::deserialize(value).map_err(|_| "expected a list of words")?.join(",")
        }
        // TOML's infinities and NaN become this too.
        Value::Null => return Err("expected a finite number or a text".into()),
        _ => return Err("expected one value".into()),
    };
    let own = parse(&text).map_err(|cause| cause.to_string())?;
    if text.is_empty() && (&own as &dyn Any).is::<PathBuf>() { Err("expected a path".into()) } else { Ok(Some(own)) }
}

/// The values of an option that holds several. An item of a list is whole, even if it holds a comma.
pub(super) fn list<T: Any, E: Display>(
    value: &Value,
    spelling: Spelling,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<Option<Vec<T>>, String> {
    let items = match value {
        Value::Array(items) => items.clone(),
        Value::String(text) if spelling == Spelling::Delimited => text.split(',').map(Value::from).collect(),
        _ => vec![value.clone()],
    };
    let items = items.iter().filter_map(|item| one(item, Spelling::Whole, &parse).transpose());
    Ok(Some(items.collect::<Result<Vec<_>, _>>()?).filter(|items| !items.is_empty()))
}

/// Gives each value to `set`, which says whether there is such an option. A key may have hyphens for its underscores.
fn set_all(
    values: &Map<String, Value>,
    names: &[&str],
    mut set: impl FnMut(&str, &Value) -> Result<bool, String>,
) -> Result<(), String> {
    let mut seen = BTreeSet::new();
    for (key, value) in values {
        let name = key.replace('-', "_");
        let refuse = |cause| format!("`{key}` cannot be {value}: {cause}; see --{}", key.replace('_', "-"));
        if !set(&name, value).map_err(refuse)? {
            let scored = names.iter().map(|own| (strsim::jaro(&name, own), own));
            let similar = scored.filter(|(score, _)| *score > SIMILAR).max_by(|a, b| a.0.total_cmp(&b.0));
            let hint = similar.map(|(_, own)| format!("; did you mean `{own}`?"));
            return Err(format!("there is no option `{key}`{}", hint.unwrap_or_default()));
        } else if !seen.insert(name) {
            return Err(format!("`{key}` is given twice"));
        }
    }
    Ok(())
}

/// Reads the keys and values of a configuration file from any format.
impl<'de> Deserialize<'de> for TrainOptions {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (mut values, mut options) = (Map::deserialize(deserializer)?, Self::new());
        values.retain(|key, _| !super::config::is_record(key));
        let hooks = values.remove("hooks").map(serde_json::from_value).transpose();
        options.hooks = hooks.map_err(|_| Error::custom("`hooks` must be [[hooks]] tables"))?;
        let set = |name: &str, value: &Value| Ok(options.set(name, value)? || options.common.set(name, value)?);
        set_all(&values, &[Self::NAMES, EvalOptions::NAMES].concat(), set).map_err(Error::custom)?;
        Ok(options)
    }
}

impl<'de> Deserialize<'de> for EvalOptions {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (values, mut options) = (Map::deserialize(deserializer)?, Self::new());
        set_all(&values, Self::NAMES, |name, value| options.set(name, value)).map_err(Error::custom)?;
        Ok(options)
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};
    use serde_json::json;

    use super::*;

    fn typed(values: Value) -> Result<Value, String> {
        TrainOptions::deserialize(values).map(|options| json!(options)).map_err(|error| error.to_string())
    }

    #[test]
    fn values_give_what_their_flags_do() {
        let flags = "train --task Regress --epochs 3 --lr 1 --ema 0.9 --cache-size 2GiB --memory-limit 4096 \
                     --time-limit 2m --image-size 32 --mean 0.5,1 --std 2 --columns a,b --freeze a,b --val 0.2 \
                     --augment flip,crop --resume --target 3 --device gpu:1 --no-repair batch";
        let matches = TrainOptions::augment_args(Command::new("train")).get_matches_from(flags.split_whitespace());
        let values = json!({
            "task": "Regress", "epochs": 3, "lr": 1, "ema": 0.9, "cache_size": "2GiB", "memory-limit": 4096,
            "time_limit": "2m", "image_size": 32, "mean": [0.5, 1], "std": 2, "columns": "a,b", "freeze": "a,b",
            "val": 0.2, "augment": ["flip", "crop"], "resume": true, "target": 3, "device": "gpu:1",
            "no_repair": ["batch"], "unfreeze": [],
        });
        assert_eq!(typed(values), Ok(json!(TrainOptions::from_arg_matches(&matches).unwrap())));
        assert_eq!(typed(json!({"columns": ["a,b"]})).unwrap()["columns"], json!(["a,b"]));
    }

    #[test]
    fn a_wrong_name_or_value_is_named() {
        for (values, part) in [
            (json!({"bach_size": 1}), "did you mean `batch_size`?"),
            (json!({"epochs": 1.5}), "`epochs` cannot be 1.5"),
            (json!({"epochs": -1}), "`epochs` cannot be -1"),
            (json!({"lr": [1, 2]}), "expected one value"),
            (json!({"out": ""}), "expected a path"),
            (json!({"head": "old"}), "`auto`"),
            (json!({"batch_size": 1, "batch-size": 2}), "twice"),
        ] {
            let message = typed(values).unwrap_err();
            assert!(message.contains(part), "{message}");
        }
    }
}
