//! The command's arguments, whose credentials go neither into the parser's errors nor onto a worker's command line.

use std::env;
use std::ffi::{OsStr, OsString};

use onnxfit::runner::Launcher;
use onnxfit_data::Location;

/// The argument with masks for the credentials of its URL, which may follow `--option=`.
pub fn masked(argument: &OsStr) -> OsString {
    let Some(text) = argument.to_str() else { return argument.into() };
    let value_at = text.find('=').filter(|_| text.starts_with("--")).map_or(0, |sign| sign + 1);
    let (option, value) = text.split_at(value_at);
    format!("{option}{}", Location::from(value)).into()
}

/// The message with masks in each argument that it quotes. A URL with spaces could not be found by its form alone.
pub fn masked_in(message: String, arguments: &[OsString]) -> String {
    arguments
        .iter()
        .fold(message, |text, given| text.replace(&*given.to_string_lossy(), &masked(given).to_string_lossy()))
}

/// Every user of a machine can read a process's arguments, but only its owner can read its environment.
fn variable(index: usize) -> String {
    format!("ONNXFIT_ARGUMENT_{index}")
}

/// Starts `program`, which may have arguments of its own, with all of `arguments` but the command's name.
pub fn launcher(program: &[OsString], arguments: &[OsString]) -> Launcher {
    let Some((program, own)) = program.split_first() else { return Launcher::default() };
    let shown = arguments.iter().skip(1).map(|argument| masked(argument));
    let launcher = Launcher::new(program, own.iter().cloned().chain(shown));
    let hidden = arguments.iter().enumerate().filter(|(_, argument)| masked(argument) != **argument);
    hidden.fold(launcher, |launcher, (index, argument)| launcher.env(variable(index), argument))
}

/// In a worker, puts back what [`launcher`] has masked.
pub fn restored(arguments: impl IntoIterator<Item = OsString>) -> Vec<OsString> {
    let whole = |(index, shown)| env::var_os(variable(index)).filter(|whole| masked(whole) == shown).unwrap_or(shown);
    arguments.into_iter().enumerate().map(whole).collect()
}
