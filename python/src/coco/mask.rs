//! Run-length encoded masks, each as its height, its width and its compressed counts.

use onnxfit::Tensor;
use onnxfit_coco::{MaskError, Rle, Size, box_iou};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::arrays::{to_array, to_tensor};
use crate::error::{OrRaise, bad_input};

pub(super) type Packed = (u32, u32, PyBackedBytes);
type Repacked = (u32, u32, Vec<u8>);

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(encode_masks, module)?)?;
    module.add_function(wrap_pyfunction!(decode_masks, module)?)?;
    module.add_function(wrap_pyfunction!(measure_masks, module)?)?;
    module.add_function(wrap_pyfunction!(merge_masks, module)?)?;
    module.add_function(wrap_pyfunction!(fill_polygon, module)?)?;
    module.add_function(wrap_pyfunction!(compress_counts, module)?)?;
    module.add_function(wrap_pyfunction!(mask_ious, module)?)?;
    module.add_function(wrap_pyfunction!(box_ious, module)?)
}

fn unpacked(masks: &[Packed]) -> Result<Vec<Rle>, MaskError> {
    masks.iter().map(|(height, width, counts)| Rle::from_text(Size::new(*height, *width), counts)).collect()
}

fn packed(mask: Rle) -> Repacked {
    (mask.size().height, mask.size().width, mask.to_text().into_bytes())
}

/// `pixels` is `uint8`, of shape `[masks, width, height]`.
#[pyfunction]
fn encode_masks(pixels: &Bound<'_, PyAny>) -> PyResult<Vec<Repacked>> {
    let tensor = to_tensor("the masks", pixels)?;
    let &[count, width, height] = tensor.shape() else { return Err(bad_input("masks have two or three axes")) };
    let size = Size::new(height.try_into().unwrap_or(u32::MAX), width.try_into().unwrap_or(u32::MAX));
    let encode = |at: usize| Rle::encode(size, &tensor.bytes()[at * width * height..][..width * height]).map(packed);
    pixels.py().detach(|| (0..count).map(encode).collect::<Result<_, _>>()).or_raise()
}

/// The inverse of [`encode_masks`], for one or more masks of one size.
#[pyfunction]
fn decode_masks(py: Python<'_>, masks: Vec<Packed>) -> PyResult<Bound<'_, PyAny>> {
    let &(height, width, _) = masks.first().ok_or_else(|| bad_input("there are no masks to decode"))?;
    let decode = || unpacked(&masks).map(|masks| Vec::from_iter(masks.iter().map(Rle::decode)).concat());
    let pixels = Tensor::new([masks.len(), width as usize, height as usize], py.detach(decode).or_raise()?);
    to_array(py, pixels.map_err(|_| bad_input("masks of different sizes cannot be decoded together"))?)
}

/// Each mask's area and box.
#[pyfunction]
fn measure_masks(masks: Vec<Packed>) -> PyResult<Vec<(u32, [f64; 4])>> {
    Ok(unpacked(&masks).or_raise()?.iter().map(|mask| (mask.area(), mask.bbox())).collect())
}

#[pyfunction]
fn merge_masks(masks: Vec<Packed>, intersect: bool) -> PyResult<Repacked> {
    let merge = if intersect { Rle::intersection } else { Rle::union };
    unpacked(&masks).and_then(|masks| merge(&masks)).map(packed).or_raise()
}

#[pyfunction]
fn fill_polygon(ring: Vec<f64>, height: u32, width: u32) -> PyResult<Repacked> {
    Rle::from_polygons(Size::new(height, width), &[ring]).map(packed).or_raise()
}

#[pyfunction]
fn compress_counts(counts: Vec<u32>, height: u32, width: u32) -> PyResult<Repacked> {
    Rle::from_counts(Size::new(height, width), &counts).map(packed).or_raise()
}

fn table<T>(found: &[T], truths: &[T], crowds: &[bool], iou: impl Fn(&T, &T, bool) -> f64) -> Tensor {
    Tensor::from_fn([found.len(), truths.len()], |at| {
        iou(&found[at / truths.len()], &truths[at % truths.len()], crowds.get(at % truths.len()) == Some(&true))
    })
}

/// As in pycocotools, masks of different sizes overlap by -1.
#[pyfunction]
fn mask_ious(py: Python<'_>, found: Vec<Packed>, truths: Vec<Packed>, crowds: Vec<bool>) -> PyResult<Bound<'_, PyAny>> {
    let iou = |mask: &Rle, truth: &Rle, crowd| mask.iou(truth, crowd).unwrap_or(-1.0);
    let ious = py.detach(|| Ok::<_, MaskError>(table(&unpacked(&found)?, &unpacked(&truths)?, &crowds, iou)));
    to_array(py, ious.or_raise()?)
}

#[pyfunction]
fn box_ious(
    py: Python<'_>,
    found: Vec<[f64; 4]>,
    truths: Vec<[f64; 4]>,
    crowds: Vec<bool>,
) -> PyResult<Bound<'_, PyAny>> {
    to_array(py, table(&found, &truths, &crowds, |&bbox, &truth, crowd| box_iou(bbox, truth, crowd)))
}
