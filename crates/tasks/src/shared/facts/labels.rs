//! The names of a model's classes, in the order of its outputs.

use std::collections::BTreeMap;
use std::path::Path;

use crate::registry;
use crate::shared::{class_list, ultralytics};
use onnxfit_data::composed;
use onnxfit_onnx::Model;
use serde_json::Value;

use super::File;
use crate::Edition;
use crate::Result;

/// More than any model has, and few enough to fill the gaps between.
const MAX_CLASSES: usize = 1 << 20;

/// The names, and where they are from. Mere numbers, as in `LABEL_0`, are no names.
pub(crate) fn of_model(model: &Model, edition: Edition) -> Result<Option<(Vec<String>, String)>> {
    let is_named = |(names, _): &(Vec<String>, String)| {
        let mut names = names.iter().enumerate();
        names.any(|(class, name)| name.trim_start_matches("LABEL_") != class.to_string())
    };
    let in_metadata = Some((ultralytics::labels(model), "its metadata".to_owned())).filter(is_named);
    if edition == Edition::First {
        return Ok(in_metadata.filter(|_| registry::family(model).is_some()));
    }
    let mut found = in_metadata.or_else(|| Some((class_list::labels(model), "its graph".to_owned())).filter(is_named));
    for key in ["id2label", "label_names", "label2id"] {
        if found.is_none()
            && let Some(file) = File::config(model, key)?
        {
            found = listed(&file)?.map(|names| (names, file.name())).filter(is_named);
        }
    }
    Ok(found.map(|(names, source)| (names.iter().map(|name| composed(name).into()).collect(), source)))
}

/// The names in a file that is given as `--labels`, if it is a `config.json`.
pub fn in_config(path: &Path) -> Result<Option<Vec<String>>> {
    // A file that is not UTF-8 is left to the reader of plain lists, which knows `--encoding`.
    let text = onnxfit_data::read_text(path, super::MAX_BYTES).unwrap_or_default();
    if !text.trim_start().starts_with('{') {
        return Ok(None);
    }
    let file = File::parse(&text, path.to_owned())?;
    let bare = || {
        by_number(
            &file,
            "its keys",
            file.value.as_object().into_iter().flatten().map(|(id, name)| (id.parse().ok(), name.as_str())),
        )
    };
    let names = listed(&file)?.map_or_else(bare, Ok)?;
    Ok(Some(names.iter().map(|name| composed(name).into()).collect()))
}

/// transformers writes `id2label` and its inverse, and timm `label_names`.
fn listed(file: &File) -> Result<Option<Vec<String>>> {
    let names = [&file.value["id2label"], &file.value["label_names"], &file.value["pretrained_cfg"]["label_names"]];
    Ok(Some(match (names.into_iter().find(|names| !names.is_null()), &file.value["label2id"]) {
        (Some(Value::Object(names)), _) => {
            by_number(file, "`id2label`", names.iter().map(|(id, name)| (id.parse().ok(), name.as_str())))?
        }
        (Some(Value::Array(names)), _) => {
            by_number(file, "the labels", names.iter().enumerate().map(|(id, name)| (Some(id), name.as_str())))?
        }
        (_, Value::Object(ids)) => {
            let number =
                |id: &Value| id.as_u64().and_then(|id| id.try_into().ok()).or_else(|| id.as_str()?.parse().ok());
            by_number(file, "`label2id`", ids.iter().map(|(name, id)| (number(id), Some(name.as_str()))))?
        }
        _ => return Ok(None),
    }))
}

/// A class that is left out is named by its number.
fn by_number<'a>(
    file: &File,
    what: &str,
    pairs: impl Iterator<Item = (Option<usize>, Option<&'a str>)>,
) -> Result<Vec<String>> {
    let names = pairs.map(|(id, name)| id.filter(|&id| id < MAX_CLASSES).zip(name)).collect::<Option<BTreeMap<_, _>>>();
    let names = names.ok_or_else(|| {
        file.refuse(format_args!("{what} must pair numbers below {MAX_CLASSES} with the names of classes"))
    })?;
    let count = names.last_key_value().map_or(0, |(last, _)| last + 1);
    Ok((0..count).map(|class| names.get(&class).map_or(class.to_string(), |name| (*name).to_owned())).collect())
}
