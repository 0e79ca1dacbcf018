//! A chunk reader that is a Python object: an `onnxfit._reader.Adapter`.

use std::sync::{Condvar, Mutex};
use std::time::Duration;

use onnxfit_data::{
    Chunk, ChunkReader, Error, Fingerprint, Image, NamedTensors, Result, Samples, image_column, text_column,
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::arrays::{to_tensor, to_tensors};
use crate::error::{Raised, bad_input};
use crate::lock;

/// How long the interpreter's exit waits for a reader that may never return.
const EXIT_WAIT: Duration = Duration::from_secs(10);

/// Whether readers may still be called, and how many calls are under way.
static CALLS: Mutex<(bool, usize)> = Mutex::new((true, 0));
static CALL_ENDED: Condvar = Condvar::new();

struct Call;

impl Call {
    fn begin() -> Option<Self> {
        let (is_allowed, count) = &mut *lock(&CALLS);
        is_allowed.then(|| *count += 1).map(|()| Self)
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        lock(&CALLS).1 -= 1;
        CALL_ENDED.notify_all();
    }
}

/// Calls into Python from a loader's thread, unless the interpreter is ending.
pub fn call_from_loader<T>(call: impl FnOnce(Python<'_>) -> Result<T>) -> Result<T> {
    let ended = || Error::Reader("the interpreter has ended".into());
    let _call = Call::begin().ok_or_else(ended)?;
    Python::try_attach(call).unwrap_or_else(|| Err(ended()))
}

/// Waits for the calls under way, and allows no more. A closed loader does not wait for its threads, and Python ends a
/// thread that wants the interpreter after its exit in a way that aborts the process.
#[pyfunction]
pub fn end_readers(py: Python<'_>) {
    py.detach(|| {
        let mut calls = lock(&CALLS);
        calls.0 = false;
        drop(CALL_ENDED.wait_timeout_while(calls, EXIT_WAIT, |(_, count)| *count > 0));
    });
}

pub struct PythonReader {
    adapter: Py<PyAny>,
    raised: Raised,
    lengths: Vec<Option<usize>>,
    fingerprint: Fingerprint,
}

pub struct PythonChunk {
    records: Py<PyAny>,
    count: usize,
    bytes: usize,
    /// Empty if each record weighs 1.
    weights: Vec<f64>,
}

impl Chunk for PythonChunk {
    fn records(&self) -> usize {
        self.count
    }

    fn bytes(&self) -> usize {
        self.bytes
    }
}

impl PythonReader {
    pub fn new(adapter: &Bound<'_, PyAny>, raised: Raised) -> PyResult<Self> {
        let facts: Vec<(String, String)> = adapter.call_method0("facts")?.extract()?;
        let fingerprint =
            facts.into_iter().fold(Fingerprint::default(), |facts, (name, value)| facts.with(name, value));
        let lengths = adapter.call_method0("lengths")?.extract()?;
        Ok(Self { adapter: adapter.clone().unbind(), raised, lengths, fingerprint })
    }

    /// A `ValueError` is bad data in `place`, which the loader can skip. Anything else is the reader's own fault.
    fn call<T>(&self, place: impl Fn() -> String, call: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> Result<T> {
        call_from_loader(|py| {
            call(self.adapter.bind(py)).map_err(|exception| match exception.is_instance_of::<PyValueError>(py) {
                true => Error::input(place(), self.raised.keep(exception)),
                false => Error::Reader(self.raised.keep(exception)),
            })
        })
    }
}

type Columns<T> = Vec<(String, Vec<T>)>;

/// What an adapter has decoded: its arrays, its columns of strings and its column of images.
fn batch<'py>(decoded: &Bound<'py, PyAny>) -> PyResult<NamedTensors> {
    let (arrays, texts, images): (Bound<'py, PyAny>, Columns<String>, Columns<Bound<'py, PyAny>>) =
        decoded.extract()?;
    let mut tensors = to_tensors(&arrays)?;
    tensors.extend(texts.iter().map(|(name, texts)| text_column(name, texts)));
    for (name, images) in images {
        let image = |pixels: &Bound<'py, PyAny>| {
            let pixels = to_tensor(&name, pixels)?;
            let image = pixels
                .shape()
                .first_chunk()
                .and_then(|&[height, width, channels]| Image::new(height, width, channels, pixels.bytes().into()));
            image.ok_or_else(|| bad_input(format!("`{name}` is an empty image")))
        };
        tensors.push(image_column(&name, &images.iter().map(image).collect::<PyResult<Vec<_>>>()?));
    }
    Ok(tensors)
}

impl ChunkReader for PythonReader {
    type Chunk = PythonChunk;

    fn chunk_count(&self) -> usize {
        self.lengths.len()
    }

    fn read_chunk(&self, index: usize) -> Result<PythonChunk> {
        let read = |adapter: &Bound<PyAny>| {
            let (records, count, bytes, weights) = adapter.call_method1("read", (index,))?.extract()?;
            Ok(PythonChunk { records, count, bytes, weights })
        };
        self.call(|| format!("chunk {index}"), read)
    }

    fn decode(&self, samples: &Samples<'_, PythonChunk>) -> Result<NamedTensors> {
        let picks = Vec::from_iter(samples.iter().map(|one| (&one.chunk.records, one.id.record, one.rng().bits())));
        let place = || format!("chunk {}, record {}", samples[0].id.chunk, samples[0].id.record);
        let are_plain = samples.iter().all(|one| one.is_plain());
        self.call(place, |adapter| batch(&adapter.call_method1("decode", (picks, are_plain))?))
    }

    fn reset(&self, epoch: u64) -> Result<()> {
        self.call(|| format!("epoch {epoch}"), |adapter| adapter.call_method1("reset", (epoch,)).map(drop))
    }

    fn chunk_len(&self, index: usize) -> Option<usize> {
        self.lengths[index]
    }

    fn weight(&self, chunk: &PythonChunk, record: usize) -> f64 {
        chunk.weights.get(record).copied().unwrap_or(1.0)
    }

    fn fingerprint(&self) -> Fingerprint {
        self.fingerprint.clone()
    }
}
