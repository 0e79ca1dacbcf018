//! Scoring one image at a time.

use std::sync::Mutex;

use onnxfit_coco::{Detection, Evaluator, Geometry, Matches, Segmentation, Size};
use pyo3::prelude::*;

use super::mask::Packed;
use super::{Document, id_of, params};
use crate::error::{OrRaise, ResultsError, bad_input};
use crate::json::to_python;
use crate::lock;

/// A detection's category id, its score, and whichever of a box, a mask and keypoints it has.
type Row<'py> = (Bound<'py, PyAny>, f64, Option<[f64; 4]>, Option<Packed>, Vec<f64>);

#[pyclass(frozen, module = "onnxfit._native")]
pub struct Streaming {
    evaluator: Evaluator,
    matches: Mutex<Matches>,
}

#[pymethods]
impl Streaming {
    #[new]
    fn new(truth: &Document, settings: &Bound<'_, PyAny>) -> PyResult<Self> {
        let params = params(settings)?;
        let evaluator = settings.py().detach(|| Evaluator::new(truth.dataset()?, params)).or_raise()?;
        Ok(Self { matches: Mutex::new(evaluator.start()), evaluator })
    }

    fn add(&self, image_id: &Bound<'_, PyAny>, rows: Vec<Row<'_>>) -> PyResult<()> {
        let dataset = self.evaluator.dataset();
        let unknown = |what: &str, id: &Bound<PyAny>| ResultsError::new_err(format!("the truth has no {what} {id:?}"));
        let image = dataset.find_image(&id_of(image_id)?).ok_or_else(|| unknown("image", image_id))?;
        let mut detections = Vec::with_capacity(rows.len());
        for (category_id, score, bbox, mask, keypoints) in &rows {
            let category =
                dataset.find_category(&id_of(category_id)?).ok_or_else(|| unknown("category", category_id))?;
            let mut geometry = Geometry::default().with_keypoints(&keypoints[..]);
            geometry.bbox = *bbox;
            geometry.segmentation = mask
                .as_ref()
                .map(|(height, width, counts)| Segmentation::Compressed(Size::new(*height, *width), counts[..].into()));
            detections.push(Detection::new(image, category, *score, geometry));
        }
        image_id.py().detach(|| self.evaluator.add(&mut lock(&self.matches), image, &detections)).or_raise()
    }

    fn records(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        py.detach(|| serde_json::to_vec(&*lock(&self.matches))).map_err(bad_input)
    }

    fn merge(&self, py: Python<'_>, records: &[u8]) -> PyResult<()> {
        let other = py.detach(|| serde_json::from_slice(records)).map_err(bad_input)?;
        py.detach(|| lock(&self.matches).merge(other)).or_raise()
    }

    /// What `onnxfit coco --json` prints.
    fn finish<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let report = py.detach(|| self.evaluator.finish(&lock(&self.matches)).map(|scores| scores.to_json()));
        to_python(py, report.or_raise()?)
    }
}
