//! COCO evaluation, in the terms of pycocotools.

mod mask;
mod matches;
mod streaming;

use std::num::NonZero;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use onnxfit::Tensor;
use onnxfit_coco::{self as coco, AreaRange, Dataset, Evaluation, Evaluator, Id, Params, Warning};
use onnxfit_data::Location;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyType};
use serde::Deserialize;

use crate::arrays::to_dict;
use crate::error::{OrRaise, bad_input};
use crate::json::{Keys, from_python, to_text};

/// All that scoring reads of the dicts of a data set or of results.
const KEYS: [&str; 19] = [
    "image_id",
    "category_id",
    "bbox",
    "score",
    "segmentation",
    "size",
    "counts",
    "id",
    "area",
    "iscrowd",
    "keypoints",
    "num_keypoints",
    "height",
    "width",
    "name",
    "images",
    "categories",
    "annotations",
    "file_name",
];

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Document>()?;
    module.add_class::<streaming::Streaming>()?;
    module.add_function(wrap_pyfunction!(score, module)?)?;
    module.add_function(wrap_pyfunction!(matches::matches, module)?)?;
    module.add_function(wrap_pyfunction!(matches::accumulate, module)?)?;
    mask::register(module)
}

/// The text of a truth or of results, which never changes.
#[pyclass(frozen, module = "onnxfit._native")]
pub struct Document {
    text: coco::Document,
    dataset: OnceLock<Arc<Dataset>>,
}

impl Document {
    fn holding(name: impl Into<String>, bytes: Vec<u8>) -> Self {
        Self { text: coco::Document::new(name, bytes), dataset: OnceLock::new() }
    }

    fn dataset(&self) -> coco::Result<Arc<Dataset>> {
        if let Some(dataset) = self.dataset.get() {
            return Ok(dataset.clone());
        }
        let dataset = Dataset::parse(&self.text)?;
        Ok(self.dataset.get_or_init(|| dataset.into()).clone())
    }
}

#[pymethods]
impl Document {
    #[new]
    fn new(name: &str, text: &[u8]) -> Self {
        Self::holding(name, text.to_vec())
    }

    #[staticmethod]
    fn read(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        match py.detach(|| std::fs::read(&path)) {
            Ok(bytes) => Ok(Self::holding(path.display().to_string(), bytes)),
            Err(error) => Err(std::io::Error::new(error.kind(), format!("{}: {error}", Location::from(path))).into()),
        }
    }

    #[staticmethod]
    fn of(name: &str, value: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self::holding(name, to_text(value, Keys::Only(&KEYS))?))
    }

    #[getter]
    fn name(&self) -> &str {
        self.text.name()
    }

    fn text<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, self.text.bytes())
    }

    /// The ids of a truth's images, and those of its categories.
    fn ids<'py>(&self, py: Python<'py>) -> PyResult<[Vec<Bound<'py, PyAny>>; 2]> {
        let dataset = py.detach(|| self.dataset()).or_raise()?;
        let images = dataset.images().iter().map(|image| id_object(py, &image.id)).collect::<PyResult<_>>()?;
        let categories = dataset.categories().iter().map(|category| id_object(py, &category.id));
        Ok([images, categories.collect::<PyResult<_>>()?])
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, (String, Bound<'py, PyBytes>)) {
        (py.get_type::<Self>(), (self.name().to_owned(), self.text(py)))
    }

    #[pyo3(signature = (_memo, /))]
    fn __deepcopy__(this: Py<Self>, _memo: &Bound<'_, PyAny>) -> Py<Self> {
        this
    }
}

fn id_object<'py>(py: Python<'py>, id: &Id) -> PyResult<Bound<'py, PyAny>> {
    match id {
        Id::Integer(number) => Ok(number.into_pyobject(py)?.into_any()),
        other => py.import("json")?.call_method1("loads", (other.to_string(),)),
    }
}

fn id_of(id: &Bound<'_, PyAny>) -> PyResult<Id> {
    if let Ok(number) = id.extract::<i64>() {
        return Ok(number.into());
    } else if let Ok(text) = id.extract::<String>() {
        return Ok(text.as_str().into());
    }
    let number: f64 = id.extract().map_err(|_| bad_input(format!("an id is a number or a text, not {id}")))?;
    let is_small_and_whole = number.fract() == 0.0 && number.abs() < 1e15;
    Ok(if is_small_and_whole { Id::Integer(number as i64) } else { Id::Numeral(id.to_string().into()) })
}

#[derive(Deserialize)]
struct Settings {
    iou_type: String,
    iou_thresholds: Vec<f64>,
    recall_thresholds: Vec<f64>,
    area_ranges: Vec<(String, f64, f64)>,
    max_dets: Vec<usize>,
    class_agnostic: bool,
    sigmas: Option<Vec<f64>>,
    threads: Option<NonZero<usize>>,
}

fn params(settings: &Bound<'_, PyAny>) -> PyResult<Params> {
    let settings: Settings = from_python(settings)?;
    let mut params = Params::new(settings.iou_type.parse::<coco::IouType>().or_raise()?);
    params.area_ranges =
        settings.area_ranges.into_iter().map(|(name, min, max)| AreaRange::new(name, min, max)).collect();
    (params.iou_thresholds, params.recall_thresholds) = (settings.iou_thresholds, settings.recall_thresholds);
    (params.max_dets, params.class_agnostic) = (settings.max_dets, settings.class_agnostic);
    (params.sigmas, params.threads) = (settings.sigmas.unwrap_or(params.sigmas), settings.threads);
    Ok(params)
}

/// What is to be scored: an `onnxfit.coco._job.Job`.
#[derive(FromPyObject)]
pub struct Job<'py> {
    truth: Bound<'py, Document>,
    results: Bound<'py, Document>,
    settings: Bound<'py, PyAny>,
    image_ids: Vec<Bound<'py, PyAny>>,
    category_ids: Vec<Bound<'py, PyAny>>,
    /// The ids of results that came from a data set. Their own areas then count.
    result_ids: Option<Vec<Bound<'py, PyAny>>>,
    checks_images: bool,
}

impl Job<'_> {
    fn run<T: Send>(&self, work: impl FnOnce(Evaluator, &coco::Document) -> coco::Result<T> + Send) -> PyResult<T> {
        let mut params = params(&self.settings)?;
        params.images = Some(self.image_ids.iter().map(id_of).collect::<PyResult<_>>()?);
        params.categories = Some(self.category_ids.iter().map(id_of).collect::<PyResult<_>>()?);
        params.uses_stated_areas = self.result_ids.is_some();
        params.drop_unknown_images = !self.checks_images;
        let (truth, results) = (self.truth.get(), self.results.get());
        self.truth.py().detach(|| work(Evaluator::new(truth.dataset()?, params)?, &results.text)).or_raise()
    }
}

fn curves(evaluation: &Evaluation) -> Vec<(String, Tensor)> {
    let shape = evaluation.shape();
    let [thresholds, _, categories, ranges, limits] = shape;
    let arrays = [
        ("precision", Tensor::new(shape, evaluation.precision())),
        ("recall", Tensor::new([thresholds, categories, ranges, limits], evaluation.recall())),
        ("scores", Tensor::new(shape, evaluation.scores())),
    ];
    arrays.into_iter().map(|(name, array)| (name.to_owned(), array.expect("it has the stated shape"))).collect()
}

/// The arrays of `COCOeval.eval`, and the faults that were worked around.
#[pyfunction]
fn score<'py>(py: Python<'py>, job: Job<'py>) -> PyResult<(Bound<'py, PyDict>, Vec<String>)> {
    let (arrays, warnings) = job.run(|evaluator, results| {
        let evaluation = evaluator.score_document(results)?;
        // Results for other images and categories are left out by choice.
        let is_fault = |(kind, _): &(Warning, u64)| !matches!(kind, Warning::UnknownImage | Warning::UnknownCategory);
        let faults =
            evaluation.warnings().iter().zip(evaluation.warnings().messages()).filter(|(kind, _)| is_fault(kind));
        Ok((curves(&evaluation), faults.map(|(_, message)| message).collect()))
    })?;
    Ok((to_dict(py, arrays)?, warnings))
}
