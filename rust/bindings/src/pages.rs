//! A migration's rows, a page at a time: making them, comparing them, and sorting their patches.

use pyo3::prelude::*;
use pyo3::types::{
    PyBool, PyByteArray, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple,
};

use crate::sizes::common_size;

/// Users control how deep a value is, so what lies below this is compared in Python.
const DEEPEST: usize = 32;

/// A driver's tuple as a dict with the keys of `template`, which gives the place of each.
///
/// A value that can be edited in place goes through `copy`, so the tuple stays as it was read.
#[pyfunction]
#[pyo3(signature = (template, copy, row, /))]
pub fn as_dict<'py>(
    template: &Bound<'py, PyDict>,
    copy: &Bound<'py, PyAny>,
    row: &Bound<'py, PyTuple>,
) -> PyResult<Bound<'py, PyDict>> {
    // Copying a dict that has the keys is quicker than growing a new one.
    let dict = template.copy()?;
    for (name, place) in template.iter() {
        let value = row.get_borrowed_item(place.extract()?)?;
        let is_editable = value.is_instance_of::<PyList>()
            || value.is_instance_of::<PyDict>()
            || value.is_exact_instance_of::<PyByteArray>();
        if is_editable {
            dict.set_item(name, copy.call1((value,))?)?;
        } else {
            dict.set_item(name, value)?;
        }
    }
    Ok(dict)
}

/// Whether two values have the same type and content. `otherwise` decides for the rarer types.
#[pyfunction]
#[pyo3(signature = (otherwise, one, other, /))]
pub fn same_values<'py>(
    otherwise: &Bound<'py, PyAny>,
    one: &Bound<'py, PyAny>,
    other: &Bound<'py, PyAny>,
) -> PyResult<bool> {
    same(otherwise, one, other, DEEPEST)
}

fn same<'py>(
    otherwise: &Bound<'py, PyAny>,
    one: &Bound<'py, PyAny>,
    other: &Bound<'py, PyAny>,
    depth: usize,
) -> PyResult<bool> {
    if one.is(other) {
        return Ok(true);
    }
    if one.get_type_ptr() != other.get_type_ptr() {
        return Ok(false);
    }
    if one.is_exact_instance_of::<PyInt>()
        || one.is_exact_instance_of::<PyString>()
        || one.is_exact_instance_of::<PyBytes>()
        || one.is_exact_instance_of::<PyBool>()
    {
        return one.eq(other);
    }
    if let (Ok(one), Ok(other)) = (one.cast_exact::<PyFloat>(), other.cast_exact::<PyFloat>()) {
        let (one, other) = (one.value(), other.value());
        return Ok(one.to_bits() == other.to_bits() || (one.is_nan() && other.is_nan()));
    }
    let items = |value: &Bound<'py, PyAny>| match value.cast_exact::<PyTuple>() {
        Ok(tuple) => Some(tuple.clone()),
        Err(_) => match value.cast_exact::<PyDict>() {
            Ok(dict) => Some(dict.items().to_tuple()),
            Err(_) => value.cast_exact::<PyList>().ok().map(|list| list.to_tuple()),
        },
    };
    let (Some(ones), Some(others), true) = (items(one), items(other), depth > 0) else {
        return otherwise.call1((one, other))?.is_truthy();
    };
    if ones.len() != others.len() {
        return Ok(false);
    }
    for (one, other) in ones.as_slice().iter().zip(others.as_slice()) {
        if !same(otherwise, one, other, depth - 1)? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Put a copy of `result` in `writes`, and return its size, if it is a dict of common values.
#[pyfunction]
#[pyo3(signature = (writes, place, result, /))]
pub fn keep_patch(
    writes: &Bound<'_, PyDict>,
    place: &Bound<'_, PyAny>,
    result: &Bound<'_, PyAny>,
) -> PyResult<Option<usize>> {
    let Ok(patch) = result.cast_exact::<PyDict>() else { return Ok(None) };
    let patch = patch.copy()?;
    let size: Option<usize> = patch.iter().map(|(_, value)| common_size(&value)).sum();
    if size.is_some() && !patch.is_empty() {
        writes.set_item(place, patch)?;
    }
    Ok(size)
}

/// The patches' values, as a list for each name, if all are dicts with just the first one's names.
#[pyfunction]
#[pyo3(signature = (patches, /))]
pub fn patch_columns<'py>(patches: &Bound<'py, PyList>) -> PyResult<Option<Bound<'py, PyDict>>> {
    let py = patches.py();
    let Ok(first) = patches.get_item(0)?.cast_into_exact::<PyDict>() else { return Ok(None) };
    let mut columns: Vec<_> =
        first.keys().iter().map(|name| (name, Vec::with_capacity(patches.len()))).collect();
    for patch in patches.iter() {
        let Ok(patch) = patch.cast_exact::<PyDict>() else { return Ok(None) };
        if patch.len() != columns.len() {
            return Ok(None);
        }
        for (name, values) in &mut columns {
            let Some(value) = patch.get_item(&*name)? else { return Ok(None) };
            values.push(value);
        }
    }
    let by_name = PyDict::new(py);
    for (name, values) in columns {
        by_name.set_item(name, PyList::new(py, values)?)?;
    }
    Ok(Some(by_name))
}
