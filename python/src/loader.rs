//! The loader, over files, arrays in memory or a Python reader.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Mutex;

use onnxfit_data::sampler::Weighted;
use onnxfit_data::{
    self as data, Augment, Channels, Dataset, Encoding, ImagePipeline, InMemory, Input, Layout, LoaderOptions,
    LoaderState, Location, Normalize, ObjectTarget, OnBadSample, OpenOptions, Part, Resize, Split, Target, TargetKind,
};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};
use serde::Deserialize;

use crate::arrays::{to_dict, to_tensors};
use crate::error::{OrRaise, Raised, bad_input};
use crate::json::{from_python, to_python};
use crate::lock;
use crate::reader::PythonReader;
use crate::sampler::PythonSampler;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(crate::reader::end_readers, module)?)?;
    module.add_function(wrap_pyfunction!(masked, module)?)?;
    module.add_class::<Loader>()
}

/// A path as it is, or a URL with masks for its credentials.
#[pyfunction]
fn masked(path: PathBuf) -> OsString {
    match Location::from(&path) {
        url if url.is_url() => url.to_string().into(),
        _ => path.into(),
    }
}

#[derive(Deserialize)]
struct Order {
    batch_size: usize,
    shuffle: bool,
    seed: u64,
    drop_last: bool,
    loader_threads: Option<usize>,
    cache_size: Option<usize>,
    shuffle_chunks: Option<usize>,
    worker: (usize, usize),
    on_bad_sample: OnBadSample,
}

impl Order {
    fn options(&self) -> LoaderOptions {
        let options = LoaderOptions::new(self.batch_size).seed(self.seed).shuffle(self.shuffle);
        let options = options.drop_last(self.drop_last).worker(self.worker.0, self.worker.1);
        let options = self.loader_threads.into_iter().fold(options, LoaderOptions::threads);
        let options = self.cache_size.into_iter().fold(options, LoaderOptions::cache_size);
        self.shuffle_chunks.into_iter().fold(options, LoaderOptions::shuffle_chunks).on_bad_sample(self.on_bad_sample)
    }
}

#[derive(FromPyObject)]
enum GivenSampler<'py> {
    Weighted(Vec<f64>),
    Own(Bound<'py, PyAny>),
}

/// How files become batches.
#[derive(Deserialize)]
struct Reading {
    split: String,
    seed: u64,
    target: Option<String>,
    columns: Vec<String>,
    images: Option<PathBuf>,
    labels: Option<Vec<String>>,
    masks: bool,
    #[serde(default)]
    class_weights: BTreeMap<String, f64>,
    image_size: (usize, usize),
    resize: Option<Resize>,
    normalize: Normalize,
    mean: Option<Vec<f32>>,
    std: Option<Vec<f32>>,
    channels: Channels,
    layout: Layout,
    augment: Augmentation,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Augmentation {
    Named(onnxfit::Augmentation),
    Custom(Augment),
}

impl Reading {
    fn part(&self, data: &Dataset) -> Result<Part, data::Error> {
        let part = match self.split.as_str() {
            "all" => Some(data.train().clone()),
            "train" => Some(data.for_training(self.seed).0),
            "val" => data.for_training(self.seed).1,
            "test" => data.part(Split::Test).cloned(),
            other => return Err(data::Error::Options(format!("the split is all, train, val or test, not `{other}`"))),
        };
        part.ok_or_else(|| data::Error::Options(format!("the data has no `{}` part", self.split)))
    }

    fn pipeline(&self, has_objects: bool) -> ImagePipeline {
        let mut pipeline =
            ImagePipeline::new(self.image_size.0, self.image_size.1, self.channels).normalize(self.normalize);
        pipeline.resize = self.resize.unwrap_or(if has_objects { Resize::Letterbox } else { Resize::Crop });
        pipeline.layout = self.layout;
        pipeline.mean = self.mean.clone().unwrap_or(pipeline.mean);
        pipeline.std = self.std.clone().unwrap_or(pipeline.std);
        let augment = match &self.augment {
            Augmentation::Custom(augment) => augment.clone(),
            Augmentation::Named(onnxfit::Augmentation::None) => Augment::default(),
            Augmentation::Named(onnxfit::Augmentation::Only(transforms)) => transforms.augment(&pipeline),
            Augmentation::Named(_) if has_objects => Augment::for_objects(),
            Augmentation::Named(_) => Augment::standard(&pipeline),
        };
        pipeline.augment(augment)
    }

    /// The loader, and the names of its classes.
    fn open(&self, path: &Location, options: LoaderOptions) -> Result<(data::Loader, Vec<String>), data::Error> {
        let open = self.target.iter().fold(OpenOptions::new().columns(&self.columns), OpenOptions::target);
        let open = open.knows_all_classes(true).label_sets(self.labels.clone().unwrap_or_default(), None);
        let data = path.open(&self.images.iter().fold(open, OpenOptions::images))?;
        let description = data.description();
        if let Input::Text { column } = &description.input {
            return Err(data::Error::input(path, format!("`{column}` holds text, which needs a chunk reader")));
        }
        let kind = description.target.as_ref().map(|target| target.kind);
        let found = || description.target.iter().flat_map(|target| target.labels()).collect();
        let labels: Vec<String> = self.labels.clone().unwrap_or_else(found);
        let (target, labels) = match kind {
            None => (Target::None, Vec::new()),
            Some(TargetKind::Objects) if self.masks => {
                (Target::Objects(ObjectTarget::new(labels.clone()).masks(1)), labels)
            }
            Some(TargetKind::Objects) => (Target::Objects(ObjectTarget::new(labels.clone())), labels),
            Some(TargetKind::Classes) => (Target::Classes(labels.clone()), labels),
            Some(TargetKind::PerPosition) => (Target::Indices(i32::MAX as usize), Vec::new()),
            Some(_) => (Target::Real, Vec::new()),
        };
        if let Some(name) =
            self.class_weights.keys().find(|name| !matches!(&target, Target::Classes(own) if own.contains(name)))
        {
            return Err(data::Error::Options(format!("the sampler weighs `{name}`, but a sample has no such class")));
        }
        let weights = labels.iter().map(|name| self.class_weights.get(name).copied().unwrap_or(1.0)).collect();
        let encoding =
            Encoding::new(target).class_weights(weights).images(self.pipeline(kind == Some(TargetKind::Objects)));
        Ok((data::Loader::new(self.part(&data)?.reader(&encoding)?, options)?, labels))
    }
}

#[pyclass(frozen, module = "onnxfit._native")]
pub struct Loader {
    /// Gone once it is closed, or a run has taken it.
    inner: Mutex<Option<data::Loader>>,
    pub raised: Raised,
    #[pyo3(get)]
    labels: Vec<String>,
}

impl Loader {
    pub fn take(&self, py: Python<'_>) -> PyResult<data::Loader> {
        py.detach(|| lock(&self.inner).take()).ok_or_else(|| bad_input("the loader is closed"))
    }

    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut data::Loader) -> data::Result<T> + Send,
    ) -> PyResult<T> {
        let result = py.detach(|| lock(&self.inner).as_mut().map(work));
        result.ok_or_else(|| bad_input("the loader is closed"))?.map_err(|error| self.raised.exception_for(&error))
    }
}

/// Lets go of the interpreter meanwhile, since the loader's threads may be waiting for it.
impl Drop for Loader {
    fn drop(&mut self) {
        Python::try_attach(|py| self.close(py));
    }
}

#[pymethods]
impl Loader {
    /// `source` is a path, a frame's copy, a dict of arrays or an adapter. The samplers are those of examples and of chunks.
    #[new]
    fn new(
        py: Python<'_>,
        source: &Bound<'_, PyAny>,
        settings: &Bound<'_, PyAny>,
        samplers: [Option<GivenSampler<'_>>; 2],
    ) -> PyResult<Self> {
        let (mut options, raised) = (from_python::<Order>(settings)?.options(), Raised::default());
        options = match &samplers[0] {
            Some(GivenSampler::Weighted(_)) => options.example_sampler(Weighted::examples()),
            Some(GivenSampler::Own(adapter)) => options.example_sampler(PythonSampler::new(adapter, &raised)?),
            None => options,
        };
        options = match &samplers[1] {
            Some(GivenSampler::Weighted(weights)) => options.chunk_sampler(Weighted::chunks(weights.clone())),
            Some(GivenSampler::Own(adapter)) => options.chunk_sampler(PythonSampler::new(adapter, &raised)?),
            None => options,
        };
        let (loader, labels) = if source.is_instance_of::<PyString>() || source.is_instance_of::<PyTuple>() {
            let path = Location::from(crate::given::data(source, &raised)?);
            let reading = from_python::<Reading>(settings)?;
            py.detach(|| reading.open(&path, options)).or_raise()?
        } else if source.is_instance_of::<PyDict>() {
            let tensors = to_tensors(source)?;
            (py.detach(|| data::Loader::new(InMemory::new(tensors)?, options)).or_raise()?, Vec::new())
        } else {
            let reader = PythonReader::new(source, raised.clone())?;
            (py.detach(|| data::Loader::new(reader, options)).or_raise()?, Vec::new())
        };
        Ok(Self { inner: Mutex::new(Some(loader)), raised, labels })
    }

    fn next_batch<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyDict>>> {
        self.with(py, data::Loader::next_batch)?.map(|batch| to_dict(py, batch.into_tensors())).transpose()
    }

    /// The epoch, the samples of it that were handed out, the skipped samples, and the batches in an epoch.
    fn counts(&self, py: Python<'_>) -> PyResult<(u64, u64, u64, Option<u64>)> {
        self.with(py, |loader| Ok((loader.epoch(), loader.position(), loader.skipped(), loader.batches_per_epoch())))
    }

    fn start_epoch(&self, py: Python<'_>, epoch: u64) -> PyResult<()> {
        self.with(py, |loader| {
            loader.start_epoch(epoch);
            Ok(())
        })
    }

    fn state<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, self.with(py, |loader| Ok(loader.state()))?)
    }

    fn load_state(&self, state: &Bound<'_, PyAny>) -> PyResult<()> {
        let parsed: LoaderState = from_python(state)?;
        self.with(state.py(), |loader| loader.load_state(&parsed))
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(lock(&self.inner).take()));
    }
}
