//! From a MODEL as it is given, a path or `hf://…`, to an ONNX file on this machine.

use std::fs;
use std::path::{Path, PathBuf};

use onnxfit_hub::{Fetched, Reference, SAFETENSORS, Watcher};
use onnxfit_onnx::Model;
use onnxfit_starters::timm;

use crate::paths::refuse_url;
use crate::{Error, ErrorKind, Result};

const CONFIG: &str = "config.json";
const MAX_CONFIG_BYTES: u64 = 64 << 20;
pub(crate) const ONNX_FILE: &str = "model.onnx";

/// Reads a model, which is fetched first if it is on the hub.
pub(crate) fn load(given: &Path) -> Result<Model> {
    let fetched = resolve(given, Watcher::default())?;
    Ok(Model::load(fetched.as_ref().map_or(given.to_owned(), model_in))?)
}

pub(crate) fn model_in(fetched: &Fetched) -> PathBuf {
    fetched.folder.join(&fetched.files[0])
}

/// The files that stand for a model, unless it is to be read where it is.
pub(crate) fn resolve(given: &Path, watcher: Watcher) -> Result<Option<Fetched>> {
    if let Some(reference) = Reference::parse(given)? {
        return with_graph(onnxfit_hub::fetch_model(&reference, timm::is_resnet, watcher)?).map(Some);
    }
    refuse_url("the model", given)?;
    timm_folder(given).map(built).transpose()
}

/// The folder of a ResNet of timm that was downloaded as it is, if the path is that or its file of weights.
pub(crate) fn timm_folder(given: &Path) -> Option<&Path> {
    let folder = if given.ends_with(SAFETENSORS) { given.parent()? } else { given };
    let config =
        folder.join(SAFETENSORS).is_file().then(|| onnxfit_data::read_text(&folder.join(CONFIG), MAX_CONFIG_BYTES));
    timm::is_resnet(&config?.ok()?).then_some(folder)
}

pub(crate) fn with_graph(fetched: Fetched) -> Result<Fetched> {
    if fetched.files[0] == SAFETENSORS { built(&fetched.folder) } else { Ok(fetched) }
}

/// Writes the graph, and timm's settings beside it, into a folder of the cache that is named by their contents.
fn built(source: &Path) -> Result<Fetched> {
    let read = |name: &str| {
        let path = source.join(name);
        fs::read(&path).map_err(|cause| Error::new(ErrorKind::of_io(&cause), format!("{}: {cause}", path.display())))
    };
    let (config, weights) = (read(CONFIG)?, read(SAFETENSORS)?);
    let model = timm::resnet(&weights).map_err(|why| Error::in_file(source.join(SAFETENSORS).display(), why))?;
    let mut sum = crc32c::Crc32cWriter::new(std::io::sink());
    model.write_to(&mut sum).map_err(Error::internal)?;
    let name = format!("resnet-{:08x}{:08x}", sum.crc32c(), crc32c::crc32c_append(crc32c::crc32c(&weights), &config));
    let folder = onnxfit_hub::assets_folder().join(name);
    let is_whole = || [ONNX_FILE, CONFIG].iter().all(|name| folder.join(name).is_file());
    if !is_whole() {
        let failed = |cause: std::io::Error| {
            let message = format!("cannot write {}: {cause}; HF_ASSETS_CACHE moves it", folder.display());
            Error::new(ErrorKind::of_io(&cause), message)
        };
        fs::create_dir_all(&folder).map_err(failed)?;
        // Another process may be doing the same, so each file appears in one move.
        let partial = folder.join(format!("{}.partial", std::process::id()));
        fs::write(&partial, config).and_then(|()| fs::rename(&partial, folder.join(CONFIG))).map_err(failed)?;
        model.save(folder.join(ONNX_FILE))?;
    }
    Ok(Fetched { folder, files: vec![ONNX_FILE.into(), CONFIG.into()] })
}
