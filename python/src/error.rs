//! Errors on their way to Python, and Python's exceptions on their way through Rust.

use std::fmt::Display;
use std::sync::{Arc, Mutex};

use onnxfit_data::redact;
use pyo3::prelude::*;

use crate::lock;

pyo3::import_exception!(onnxfit._errors, Error);
pyo3::import_exception!(onnxfit._errors, InputError);
pyo3::import_exception!(onnxfit._errors, ResultsError);

/// How many exceptions of callbacks are kept. Skipped samples raise some that nobody asks for.
const KEPT: usize = 64;

pub fn bad_input(message: impl Display) -> PyErr {
    InputError::new_err(redact(&message.to_string()).into_owned())
}

/// An error that has a typed exception.
pub trait Failure: Display {
    fn exception(&self) -> PyErr;
}

macro_rules! failures {
    ($($error:ty),*) => {
        $(impl Failure for $error {
            fn exception(&self) -> PyErr {
                if self.is_bad_input() { bad_input(self) } else { Error::new_err(self.to_string()) }
            }
        })*
    };
}
failures!(onnxfit::Error, onnxfit_data::Error, onnxfit::runner::Error);

impl Failure for onnxfit_coco::Error {
    fn exception(&self) -> PyErr {
        match self {
            Self::UnknownImages { .. } => ResultsError::new_err(self.to_string()),
            _ if self.is_bad_input() => bad_input(self),
            _ => Error::new_err(redact(&self.to_string()).into_owned()),
        }
    }
}

impl Failure for onnxfit_coco::MaskError {
    fn exception(&self) -> PyErr {
        bad_input(self)
    }
}

pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T, E: Failure> OrRaise<T> for Result<T, E> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|error| error.exception())
    }
}

/// The exceptions that callbacks have raised. Rust's errors carry only their text, by which they are found again.
#[derive(Clone, Default)]
pub struct Raised(Arc<Mutex<Vec<(String, PyErr)>>>);

impl Raised {
    /// Keeps an exception, and gives its text.
    pub fn keep(&self, exception: PyErr) -> String {
        let text = redact(&exception.to_string()).into_owned();
        // Only the text reaches the main worker, which finds the exception again by it.
        Python::try_attach(|py| {
            let arguments = (exception.clone_ref(py).into_value(py), &text);
            py.import("onnxfit._worker").and_then(|worker| worker.call_method1("record", arguments)).map(drop)
        });
        let mut kept = lock(&self.0);
        let oldest = (kept.len() == KEPT).then(|| kept.remove(0));
        kept.push((text.clone(), exception));
        // Dropping an exception can run Python code, which must not find the lock taken.
        drop((kept, oldest));
        text
    }

    /// Calls into Python from any thread, as part of a run.
    pub fn call<T>(&self, call: impl FnOnce(Python<'_>) -> PyResult<T>) -> onnxfit::runner::Result<T> {
        let result = Python::try_attach(|py| call(py).map_err(|exception| self.keep(exception)));
        result.unwrap_or_else(|| Err("the interpreter has ended".into())).map_err(onnxfit::runner::Error::other)
    }

    /// The exception behind `error`, with its traceback, if a callback caused it.
    pub fn cause_of(&self, error: &impl Failure) -> Option<PyErr> {
        let (message, mut kept) = (error.to_string(), lock(&self.0));
        let found = kept.iter().position(|(text, _)| message.contains(text))?;
        Some(kept.remove(found).1)
    }

    pub fn exception_for(&self, error: &impl Failure) -> PyErr {
        self.cause_of(error).unwrap_or_else(|| error.exception())
    }
}
