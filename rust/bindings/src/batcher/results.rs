//! The two looks that are taken at every bulk call's lists, too slow in Python.

use pyo3::prelude::*;
use pyo3::types::PyList;

/// Whether `list` starts with the objects at these addresses, in another order.
pub fn is_permuted(before: impl Iterator<Item = usize> + Clone, list: &[usize]) -> bool {
    if before.clone().zip(list).all(|(one, &other)| one == other) {
        return false;
    }
    let mut before: Vec<_> = before.collect();
    let mut after = list[..before.len().min(list.len())].to_vec();
    before.sort_unstable();
    after.sort_unstable();
    before == after
}

pub fn addresses(list: &Bound<'_, PyList>) -> Vec<usize> {
    list.iter().map(|each| each.as_ptr().addr()).collect()
}

/// Whether `after` has the items of `before`, in another order.
#[pyfunction]
#[pyo3(signature = (before, after, /))]
pub fn reordered(before: &Bound<'_, PyList>, after: &Bound<'_, PyList>) -> bool {
    is_permuted(addresses(before).into_iter(), &addresses(after))
}

/// The first entry of each type.
#[pyfunction]
#[pyo3(signature = (entries, /))]
pub fn samples<'py>(entries: &Bound<'py, PyList>) -> Vec<Bound<'py, PyAny>> {
    let (mut found, mut last) = (Vec::new(), std::ptr::null_mut());
    let mut kinds = std::collections::BTreeSet::new();
    for entry in entries {
        let kind = entry.get_type_ptr();
        if std::mem::replace(&mut last, kind) != kind && kinds.insert(kind) {
            found.push(entry);
        }
    }
    found
}
