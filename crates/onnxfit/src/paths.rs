//! Checks on the paths that a command is given.

use std::path::Path;

use onnxfit_data::Location;

use crate::{Error, Result};

pub(crate) fn is_model_name(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("onnx"))
}

/// Only data can be remote. Anywhere else, a URL would be taken for a path, and its credentials for a file's name.
pub(crate) fn refuse_url(what: &str, path: &Path) -> Result<()> {
    match Location::from(path) {
        url if url.is_url() => Err(Error::input(format!("{what} must be on this machine, not at {url}"))),
        _ => Ok(()),
    }
}

pub(crate) fn check_order(model: &Path, data: &Path) -> Result<()> {
    if is_model_name(data) && !is_model_name(model) {
        let model = Location::from(model);
        return Err(Error::input(format!("the model comes first: swap {model} and {}", data.display())));
    }
    refuse_url("the model", model)
}

pub(crate) fn refuse_overwriting(option: &str, output: &Path, inputs: &[&Path]) -> Result<()> {
    refuse_url(option, output)?;
    let is_output = |input: &&Path| input.canonicalize().is_ok_and(|input| output.canonicalize().ok() == Some(input));
    if inputs.iter().any(is_output) {
        return Err(Error::input(format!("{option} {} would overwrite an input", output.display())));
    }
    Ok(())
}
