//! Choosing a repository's files, and fetching them.

mod client;
mod snapshot;
mod transfer;

use std::collections::BTreeSet;
use std::path::Path;
use std::{env, fs};

use onnxfit_error::{Error, ErrorKind, Result};

use crate::reference::is_name;
use crate::{Fetched, Reference, SAFETENSORS, Watcher, is_plain_path};
use snapshot::Snapshot;

const USUAL_MODELS: [&str; 2] = ["model.onnx", "onnx/model.onnx"];
const CONFIG: &str = "config.json";
const MODULES: &str = "modules.json";
/// What onnxfit reads beside a model, or one folder up.
const COMPANIONS: [&str; 11] = [
    CONFIG,
    "generation_config.json",
    "chat_template.jinja",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "sentence_bert_config.json",
    MODULES,
    "1_Pooling/config.json",
];
const SHOWN_CHOICES: usize = 20;

/// An environment variable, unless it is blank.
fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

/// Exactly these files. If the cache has them all, the hub is not asked.
pub fn fetch_files(reference: &Reference, files: &[&str], watcher: Watcher) -> Result<Fetched> {
    if let Some(cached) = Snapshot::new(reference, watcher).cached(files) {
        return Ok(cached);
    }
    Snapshot::new(reference, watcher).gather(files, |snapshot| files.iter().try_for_each(|file| snapshot.need(file)))
}

/// An ONNX file with its external data and the files that are read beside it. A repository with no such file gives
/// [`SAFETENSORS`] instead, if the caller `can_build` a graph from the text of its `config.json`.
pub fn fetch_model(reference: &Reference, can_build: fn(&str) -> bool, watcher: Watcher) -> Result<Fetched> {
    let wanted = Vec::from_iter(reference.file.as_deref());
    Snapshot::new(reference, watcher).gather(&wanted, |snapshot| {
        let model = choose(snapshot, reference, can_build)?;
        snapshot.need(&model)?;
        if model == SAFETENSORS {
            return snapshot.need(CONFIG);
        }
        let folder = parent(&model);
        let path = snapshot.path(&model);
        let bytes = fs::read(&path).map_err(|cause| unreadable(&path, cause))?;
        // What is missing is reported when the model is read, with the tensor's name.
        data_files(&bytes).iter().try_for_each(|file| snapshot.get(&format!("{folder}{file}")).map(drop))?;
        for folder in BTreeSet::from([folder, parent(folder)]) {
            COMPANIONS.iter().try_for_each(|file| snapshot.get(&format!("{folder}{file}")).map(drop))?;
            if let Some(pooling) = snapshot.text(&format!("{folder}{MODULES}"))?.as_deref().and_then(pooling_folder) {
                snapshot.get(&format!("{folder}{pooling}/{CONFIG}"))?;
            }
        }
        Ok(())
    })
}

fn unreadable(path: &Path, cause: std::io::Error) -> Error {
    Error::new(ErrorKind::of_io(&cause), format_args!("cannot read {}: {cause}", path.display()))
}

/// With its last slash, or empty for the root.
fn parent(path: &str) -> &str {
    &path[..path.trim_end_matches('/').rfind('/').map_or(0, |slash| slash + 1)]
}

fn is_onnx(file: &str) -> bool {
    file.to_lowercase().ends_with(".onnx") && is_plain_path(file)
}

fn choose(snapshot: &mut Snapshot, reference: &Reference, can_build: fn(&str) -> bool) -> Result<String> {
    let named = reference.file.as_deref();
    for file in named.map_or(USUAL_MODELS.to_vec(), |named| Vec::from_iter(is_onnx(named).then_some(named))) {
        if snapshot.get(file)? {
            return Ok(file.into());
        }
    }
    if named.is_none_or(|named| named == SAFETENSORS) && snapshot.text(CONFIG)?.as_deref().is_some_and(can_build) {
        return Ok(SAFETENSORS.into());
    }
    let listed = snapshot.listing().map(|files| Vec::from_iter(files.into_iter().filter(|file| is_onnx(file))));
    let repository = Reference { file: None, ..reference.clone() };
    let advice = match listed.as_deref() {
        Some([only]) if named.is_none() => return Ok(only.clone()),
        Some([]) => "it has no ONNX file at all, so export the model, or name a repository that has one".to_owned(),
        Some(files) => {
            let more = if files.len() > SHOWN_CHOICES { ", ..." } else { "" };
            format!("give {repository}/FILE with one of {}{more}", files[..files.len().min(SHOWN_CHOICES)].join(", "))
        }
        None => format!("check its name, and give an ONNX file as {repository}/FILE"),
    };
    let lacked = named.map_or(USUAL_MODELS.join(" or "), |named| format!("ONNX file {named}"));
    Err(Error::input(format!("{repository} has no {lacked}; {advice}")))
}

/// The files of a model's external tensors. Each is named by an entry with the key `location`, and finding those by
/// their encoding covers subgraphs and functions too, with no need to decode the weights.
fn data_files(model: &[u8]) -> BTreeSet<String> {
    const KEY: &[u8] = b"\x0a\x08location\x12";
    let value = |at: usize| {
        let (len, rest) = match &model[at + KEY.len()..] {
            [low @ ..0x80, rest @ ..] => (usize::from(*low), rest),
            [low, high @ ..0x80, rest @ ..] => (usize::from(low & 0x7f) | (usize::from(*high) << 7), rest),
            _ => return None,
        };
        let file = std::str::from_utf8(rest.get(..len)?).ok()?.trim_start_matches("./");
        is_plain_path(file).then(|| file.to_owned())
    };
    memchr::memmem::find_iter(model, KEY).filter_map(value).collect()
}

/// Where a `modules.json` of sentence-transformers has the settings of its pooling.
fn pooling_folder(modules: &str) -> Option<String> {
    let modules: Vec<serde_json::Value> = serde_json::from_str(modules).ok()?;
    let pooling = modules.iter().find(|module| module["type"].as_str().is_some_and(|ty| ty.ends_with(".Pooling")))?;
    pooling["path"].as_str()?.rsplit('/').next().filter(|name| is_name(name)).map(str::to_owned)
}
