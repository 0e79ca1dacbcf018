//! The `onnxfit` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    let program = Vec::from_iter(std::env::current_exe().map(Into::into));
    onnxfit::commands::run(std::env::args_os(), &program).into()
}
