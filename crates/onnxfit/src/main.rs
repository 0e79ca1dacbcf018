//! The `onnxfit` command.

use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: onnxfit::commands::Allocator = onnxfit::commands::Allocator;

fn main() -> ExitCode {
    let program = Vec::from_iter(std::env::current_exe().map(Into::into));
    onnxfit::commands::run(std::env::args_os(), &program).into()
}
