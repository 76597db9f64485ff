//! How many bytes the values of rows count for. `_model/values.py` has the rule.

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt, PyString, PyTuple};

const SCALAR_BYTES: usize = 8;
/// Text that is not ASCII keeps its UTF-8 form once that is asked for, so long text is not asked.
const SHORT_TEXT: usize = 256;

/// The sum of `size_of` over `values`. It is not called for the commonest, or for tuples of them.
#[pyfunction]
#[pyo3(signature = (values, size_of, /))]
pub fn total_size(values: &Bound<'_, PyAny>, size_of: &Bound<'_, PyAny>) -> PyResult<usize> {
    let size = |value: &Bound<'_, PyAny>| match common_size(value) {
        Some(size) => Ok(size),
        None => size_of.call1((value,))?.extract(),
    };
    let mut total = 0;
    for value in values.try_iter()? {
        let value = value?;
        total += match value.cast_exact::<PyTuple>() {
            Ok(row) => row.as_slice().iter().map(size).sum::<PyResult<usize>>()?,
            Err(_) => size(&value)?,
        };
    }
    Ok(total)
}

pub fn common_size(value: &Bound<'_, PyAny>) -> Option<usize> {
    if let Ok(text) = value.cast_exact::<PyString>() {
        return if text.len().ok()? < SHORT_TEXT { text.to_str().ok().map(str::len) } else { None };
    }
    let is_scalar = value.is_exact_instance_of::<PyInt>()
        || value.is_none()
        || value.is_exact_instance_of::<PyFloat>()
        || value.is_exact_instance_of::<PyBool>();
    is_scalar.then_some(SCALAR_BYTES)
}
