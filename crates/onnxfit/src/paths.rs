//! Checks on the paths that a command is given, and names for those that it writes.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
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

/// Refuses to replace a file unless its first bytes `are_alike` to what would be written there. A slip of the shell's
/// completion must not cost the annotations or the model that lie beside the inputs.
pub(crate) fn refuse_replacing(
    option: &str,
    output: &Path,
    what: &str,
    are_alike: impl Fn(&[u8]) -> bool,
) -> Result<()> {
    let mut head = Vec::new();
    if output.is_file() {
        File::open(output)
            .and_then(|file| file.take(1 << 20).read_to_end(&mut head))
            .map_err(|error| Error::write(output, error))?;
    }
    if head.is_empty() || are_alike(&head) {
        return Ok(());
    }
    Err(Error::input(format!(
        "{option} would overwrite {}, which is not {what}; give another name, or remove it",
        output.display()
    )))
}

/// Names for the files that are written for samples, which differ even where a file system ignores letter case.
#[derive(Default)]
pub(crate) struct OutputNames(HashSet<String>);

impl OutputNames {
    /// The input's name without its extension, with a number after it if an earlier input has taken that.
    pub fn next(&mut self, input: &str) -> String {
        let stem = Path::new(input).file_stem().unwrap_or_default().to_string_lossy();
        let stem = if cfg!(windows) { allowed_on_windows(&stem) } else { stem.into() };
        let (mut name, mut number) = (stem.clone(), self.0.len());
        while !self.0.insert(name.to_lowercase()) {
            number += 1;
            name = format!("{stem}-{number}");
        }
        name
    }
}

/// An archive or a URL may give any name. On Windows, a colon would name a hidden stream, and `aux` a device.
pub(crate) fn allowed_on_windows(name: &str) -> String {
    let name = name.replace(|c: char| c.is_control() || r#"<>:"/\|?*"#.contains(c), "_");
    let first = name.split('.').next().unwrap_or_default().trim_end().to_ascii_lowercase();
    let is_port = matches!(first.as_bytes(), [b'c', b'o', b'm', b'0'..=b'9'] | [b'l', b'p', b't', b'0'..=b'9']);
    if is_port || ["con", "prn", "aux", "nul"].contains(&first.as_str()) { format!("_{name}") } else { name }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outputs_get_names_that_any_file_system_keeps_apart() {
        let mut names = OutputNames::default();
        assert_eq!(["a/cat.jpg", "b/Cat.png", "b/dog.png"].map(|input| names.next(input)), ["cat", "Cat-2", "dog"]);
        let given = ["10:15 a?", "AUX", "com1.x", "comma"];
        assert_eq!(given.map(allowed_on_windows), ["10_15 a_", "_AUX", "_com1.x", "comma"]);
    }
}
