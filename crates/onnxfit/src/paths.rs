//! Checks on the paths that a command is given.

use std::path::Path;

use onnxfit_data::Location;
use onnxfit_hub::Reference;

use crate::{Error, Result};

pub(crate) fn is_model_name(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("onnx"))
}

pub(crate) fn is_on_hub(path: &Path) -> bool {
    !matches!(Reference::parse(path), Ok(None))
}

/// Only data, and a model on the hub, can be remote. Anywhere else, a URL would be taken for a path, and its
/// credentials for a file's name.
pub(crate) fn refuse_url(what: &str, path: &Path) -> Result<()> {
    match Location::from(path) {
        url if url.is_url() => Err(Error::input(format!("{what} must be on this machine, not at {url}"))),
        _ => Ok(()),
    }
}

pub(crate) fn check_order(model: &Path, data: &Path) -> Result<()> {
    let is_model = |path| is_model_name(path) || is_on_hub(path);
    if is_model(data) && !is_model(model) {
        let model = Location::from(model);
        return Err(Error::input(format!("the model comes first: swap {model} and {}", data.display())));
    }
    if is_on_hub(model) { Ok(()) } else { refuse_url("the model", model) }
}

pub(crate) fn refuse_overwriting(option: &str, output: &Path, inputs: &[&Path]) -> Result<()> {
    refuse_url(option, output)?;
    let is_output = |input: &&Path| input.canonicalize().is_ok_and(|input| output.canonicalize().ok() == Some(input));
    if inputs.iter().any(is_output) {
        return Err(Error::input(format!("{option} {} would overwrite an input", output.display())));
    }
    Ok(())
}
