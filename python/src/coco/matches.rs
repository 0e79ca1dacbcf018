//! Who matched whom, as pycocotools keeps it in `ious` and `evalImgs`, and scores from that.

use onnxfit::Tensor;
use onnxfit_coco::{Annotation, Category, Evaluation, Id, Pair, RangeMatches};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};

use super::{Job, curves, id_object, params};
use crate::arrays::{to_array, to_dict, to_tensor};
use crate::error::OrRaise;

/// An id, and what stands for it in a matrix of matches, where 0 means that there is none.
type Named<'py> = (Bound<'py, PyAny>, f64);

fn named(id: Bound<'_, PyAny>) -> Named<'_> {
    let number = id.extract().ok().filter(|&number: &f64| number != 0.0).unwrap_or(-1.0);
    (id, number)
}

/// An image's id, the index of a category, their overlaps, and their entry for each area range.
type Found<'py> = (Bound<'py, PyAny>, usize, Bound<'py, PyAny>, Vec<Bound<'py, PyDict>>);

/// The matches of each image and category that holds something.
#[pyfunction]
pub fn matches<'py>(py: Python<'py>, job: Job<'py>) -> PyResult<Vec<Found<'py>>> {
    let (pairs, evaluator) = job.run(|evaluator, results| Ok((evaluator.document_pairs(results)?, evaluator)))?;
    let (dataset, thresholds) = (evaluator.dataset(), evaluator.params().iou_thresholds.len());
    let object = |&at: &usize| {
        let Annotation { id, .. } = &dataset.annotations()[at];
        id_object(py, id.as_ref().unwrap_or(&Id::Integer(at as i64 + 1))).map(named)
    };
    let detection = |&at: &usize| match &job.result_ids {
        Some(ids) => Ok(named(ids[at].clone())),
        None => id_object(py, &Id::Integer(at as i64 + 1)).map(named),
    };
    let found = |pair: Pair| {
        py.check_signals()?;
        let objects = pair.annotations.iter().map(object).collect::<PyResult<Vec<_>>>()?;
        let detections = pair.detections.iter().map(detection).collect::<PyResult<Vec<_>>>()?;
        let entries =
            pair.ranges.iter().map(|range| entry(py, range, [&objects, &detections], &pair.scores, thresholds));
        let ious = match pair.ious.len() {
            0 => PyList::empty(py).into_any(),
            _ => to_array(py, Tensor::from_fn([detections.len(), objects.len()], |at| pair.ious[at]))?,
        };
        Ok((id_object(py, &dataset.images()[pair.image].id)?, pair.category, ious, entries.collect::<PyResult<_>>()?))
    };
    pairs.into_iter().map(found).collect()
}

fn entry<'py>(
    py: Python<'py>,
    range: &RangeMatches,
    [objects, detections]: [&[Named<'py>]; 2],
    scores: &[f64],
    thresholds: usize,
) -> PyResult<Bound<'py, PyDict>> {
    // Ignored objects are listed last.
    let mut order = Vec::from_iter(0..objects.len());
    order.sort_by_key(|&object| range.ignored_annotations[object]);
    let mut taken_by = vec![0.0; thresholds * objects.len()];
    for (cell, object) in range.matched.iter().enumerate() {
        if let Some(object) = object {
            taken_by[cell / detections.len() * objects.len() + object] = detections[cell % detections.len()].1;
        }
    }
    let (count, by_detection) = (objects.len(), [thresholds, detections.len()]);
    let found = Tensor::from_fn(by_detection, |cell| range.matched[cell].map_or(0.0, |object| objects[object].1));
    let taken = Tensor::from_fn([thresholds, count], |cell| taken_by[cell / count * count + order[cell % count]]);
    let ignored_objects = Tensor::from_fn([count], |at| i64::from(range.ignored_annotations[order[at]]));
    let ignored_detections = Tensor::from_fn(by_detection, |cell| range.ignored_detections[cell]);

    let entry = PyDict::new(py);
    entry.set_item(intern!(py, "dtIds"), Vec::from_iter(detections.iter().map(|(id, _)| id)))?;
    entry.set_item(intern!(py, "gtIds"), Vec::from_iter(order.iter().map(|&object| &objects[object].0)))?;
    entry.set_item(intern!(py, "dtMatches"), to_array(py, found)?)?;
    entry.set_item(intern!(py, "gtMatches"), to_array(py, taken)?)?;
    entry.set_item(intern!(py, "dtScores"), scores)?;
    entry.set_item(intern!(py, "gtIgnore"), to_array(py, ignored_objects)?)?;
    entry.set_item(intern!(py, "dtIgnore"), to_array(py, ignored_detections)?)?;
    Ok(entry)
}

/// The arrays of `COCOeval.eval`, from the entries of each category's images, one for each area range.
#[pyfunction]
pub fn accumulate<'py>(
    settings: &Bound<'py, PyAny>,
    entries: Vec<Vec<Vec<Bound<'py, PyAny>>>>,
) -> PyResult<Bound<'py, PyDict>> {
    let (py, params, mut pairs) = (settings.py(), params(settings)?, Vec::new());
    for (category, images) in entries.iter().enumerate() {
        for ranges in images.iter().filter(|ranges| !ranges.is_empty()) {
            py.check_signals()?;
            let mut pair = Pair::default();
            (pair.category, pair.scores) = (category, numbers(&ranges[0], "dtScores")?);
            pair.ranges = ranges.iter().map(range_matches).collect::<PyResult<_>>()?;
            pairs.push(pair);
        }
    }
    let categories = (0..entries.len() as i64).map(|index| Category::new(index, "")).collect();
    let arrays = py.detach(|| Evaluation::from_pairs(params, categories, &pairs).map(|scores| curves(&scores)));
    to_dict(py, arrays.or_raise()?)
}

fn numbers(entry: &Bound<'_, PyAny>, key: &str) -> PyResult<Vec<f64>> {
    Ok(to_tensor(key, &entry.get_item(key)?)?.to_vec())
}

fn range_matches(entry: &Bound<'_, PyAny>) -> PyResult<RangeMatches> {
    let truths = |key: &str| numbers(entry, key).map(|numbers| numbers.into_iter().map(|number| number != 0.0));
    let mut range = RangeMatches::default();
    range.matched = truths("dtMatches")?.map(|is_matched| is_matched.then_some(0)).collect();
    (range.ignored_annotations, range.ignored_detections) =
        (truths("gtIgnore")?.collect(), truths("dtIgnore")?.collect());
    Ok(range)
}
