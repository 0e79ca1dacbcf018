//! The native part of the Python package. It is private: `python/onnxfit` gives it its names, defaults and documents.

mod arrays;
mod coco;
mod error;
mod given;
mod hook;
mod json;
mod learner;
mod loader;
mod predictor;
mod reader;
mod sampler;
mod session;
mod tasks;

use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;

#[global_allocator]
static ALLOCATOR: onnxfit::commands::Allocator = onnxfit::commands::Allocator;

/// Take the lock only while detached from the interpreter: its holder may be waiting to attach.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    coco::register(module)?;
    loader::register(module)?;
    module.add_class::<predictor::Predictor>()?;
    session::register(module)?;
    tasks::register(module)
}
