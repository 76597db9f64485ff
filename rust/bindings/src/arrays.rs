//! A page's values as the text of one parameter.

use std::fmt::Write;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyString};

/// PostgreSQL's text for an array of 64-bit integers, or of text, with None for NULL.
///
/// None if there is any other value.
#[pyfunction]
#[pyo3(signature = (values, integers, /))]
pub fn postgres_array(values: &Bound<'_, PyAny>, integers: bool) -> PyResult<Option<String>> {
    let mut array = String::from("{");
    for value in values.try_iter()? {
        let value = value?;
        if array.len() > 1 {
            array.push(',');
        }
        if value.is_none() {
            array.push_str("NULL");
        } else if integers && value.is_exact_instance_of::<PyInt>() {
            let Ok(number) = value.extract::<i64>() else { return Ok(None) };
            let _ = write!(array, "{number}");
        } else if let (false, Ok(text)) = (integers, value.cast_exact::<PyString>()) {
            push_quoted(&mut array, text.to_str()?);
        } else {
            return Ok(None);
        }
    }
    array.push('}');
    Ok(Some(array))
}

fn push_quoted(array: &mut String, text: &str) {
    array.push('"');
    let mut start = 0;
    for (at, _) in text.match_indices(['"', '\\']) {
        array.push_str(&text[start..at]);
        array.push('\\');
        start = at;
    }
    array.push_str(&text[start..]);
    array.push('"');
}

/// A JSON array of one list's items, or of an array for each place in several lists.
///
/// An item is None, text or a 64-bit integer.
#[pyfunction]
#[pyo3(signature = (lists, /))]
pub fn json_array(lists: Vec<Vec<Bound<'_, PyAny>>>) -> PyResult<String> {
    let count = lists.first().map_or(0, Vec::len);
    if lists.iter().any(|items| items.len() != count) {
        return Err(PyValueError::new_err("the lists differ in length"));
    }
    let (open, close) = if lists.len() == 1 { ("", "") } else { ("[", "]") };
    let mut array = String::from("[");
    for place in 0..count {
        array.push_str(if place == 0 { "" } else { "," });
        for (at, items) in lists.iter().enumerate() {
            array.push_str(if at == 0 { open } else { "," });
            let item = &items[place];
            if item.is_none() {
                array.push_str("null");
            } else if let Ok(text) = item.cast::<PyString>() {
                push_json(&mut array, text.to_str()?);
            } else {
                let _ = write!(array, "{}", item.extract::<i64>()?);
            }
        }
        array.push_str(close);
    }
    array.push(']');
    Ok(array)
}

fn push_json(array: &mut String, text: &str) {
    array.push('"');
    let mut start = 0;
    for (at, byte) in text.bytes().enumerate() {
        let letter = match byte {
            b'"' | b'\\' => byte,
            b'\n' => b'n',
            b'\r' => b'r',
            b'\t' => b't',
            ..b' ' => b'u',
            _ => continue,
        };
        array.push_str(&text[start..at]);
        array.extend(['\\', letter.into()]);
        if letter == b'u' {
            let _ = write!(array, "{byte:04x}");
        }
        start = at + 1;
    }
    array.push_str(&text[start..]);
    array.push('"');
}
