//! Tests of the `onnxfit` command and library, on models and data that they make themselves.

mod bad_input;
mod effects;
mod forms;
mod given;
mod heads;
mod new_task;
mod options;
mod released;
mod sessions;
mod support;
mod tasks;
