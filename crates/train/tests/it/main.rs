//! The runner, driven by learners that are not graphs.

#[path = "../../examples/softmax/model.rs"]
mod model;
#[path = "../../examples/softmax/shapes.rs"]
mod shapes;

mod counter;
mod evaluation;
mod evaluator;
mod folder;
mod hooks;
#[cfg(unix)]
mod process;
mod resume;
mod support;
mod workers;
