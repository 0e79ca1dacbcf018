//! Tensors as NumPy arrays. An array is copied on its way in, and a tensor is lent on its way out.

#![allow(unsafe_code)]

use onnxfit::{DType, Tensor};
use onnxfit_data::NamedTensors;
use pyo3::buffer::PyUntypedBuffer;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple};

use crate::error::bad_input;

const HELPERS: &str = "onnxfit._arrays";

/// Keeps a tensor's memory alive for the array that views it.
#[pyclass(frozen, module = "onnxfit._native")]
struct Memory {
    tensor: Tensor,
    address: usize,
}

#[pymethods]
impl Memory {
    #[getter(__array_interface__)]
    fn array_interface<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let dtype = self.tensor.dtype();
        let kind = if dtype == DType::BF16 { "u" } else { &dtype.name()[..1] };
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("shape", PyTuple::new(py, self.tensor.shape())?)?;
        interface.set_item("typestr", format!("<{kind}{}", dtype.size()))?;
        interface.set_item("data", (self.address, false))?;
        Ok(interface)
    }
}

pub fn dtype_named(name: &str) -> Option<DType> {
    DType::ALL.iter().copied().find(|dtype| dtype.name() == name)
}

/// A writable array that shares memory with no other tensor.
pub fn to_array(py: Python<'_>, mut tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    static VIEW: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    static VIEW_BFLOAT16: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let view = match tensor.dtype() {
        DType::BF16 => VIEW_BFLOAT16.import(py, HELPERS, "as_bfloat16")?,
        _ => VIEW.import(py, "numpy", "asarray")?,
    };
    let address = tensor.as_mut_ptr().expose_provenance();
    view.call1((Memory { tensor, address },))
}

/// A copy of anything that NumPy can make an array of. Errors call it `name`.
pub fn to_tensor(name: &str, array: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    static PARTS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let parts = PARTS.import(array.py(), HELPERS, "parts")?.call1((name, array))?;
    let (dtype, shape, bytes): (String, Vec<usize>, Bound<PyAny>) = parts.extract()?;
    let dtype = dtype_named(&dtype).ok_or_else(|| bad_input(format!("`{name}` holds {dtype}, not numbers")))?;
    let buffer = PyUntypedBuffer::get(&bytes)?;
    assert!(buffer.is_c_contiguous());
    let bytes = match buffer.len_bytes() {
        0 => &[],
        // SAFETY: the buffer is contiguous, and lives until the copy below is made. No Python code runs meanwhile.
        len => unsafe { std::slice::from_raw_parts(buffer.buf_ptr().cast::<u8>(), len) },
    };
    Tensor::from_bytes(dtype, shape, bytes).map_err(bad_input)
}

pub fn to_dict(py: Python<'_>, tensors: impl IntoIterator<Item = (String, Tensor)>) -> PyResult<Bound<'_, PyDict>> {
    let arrays = PyDict::new(py);
    tensors.into_iter().try_for_each(|(name, tensor)| arrays.set_item(name, to_array(py, tensor)?))?;
    Ok(arrays)
}

/// The arrays of a mapping, in its order.
pub fn to_tensors(arrays: &Bound<'_, PyAny>) -> PyResult<NamedTensors> {
    let convert = |item: PyResult<Bound<PyAny>>| {
        let (name, array): (String, Bound<PyAny>) = item?.extract()?;
        let tensor = to_tensor(&name, &array)?;
        Ok((name, tensor))
    };
    arrays.call_method0("items")?.try_iter()?.map(convert).collect()
}

pub fn borrowed(tensors: &NamedTensors) -> Vec<(&str, &Tensor)> {
    tensors.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect()
}
