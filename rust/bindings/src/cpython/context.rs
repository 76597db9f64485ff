//! The parts of `contextvars` that are too slow through attribute look-ups.

use pyo3::ffi;
use pyo3::prelude::*;

/// A context variable's value, unless it is unset or `None`.
#[inline(always)]
pub fn get<'py>(variable: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    let py = variable.py();
    let mut value = std::ptr::null_mut();
    // SAFETY: the call checks the variable's type, and stores a new reference or null.
    unsafe {
        if ffi::PyContextVar_Get(variable.as_ptr(), std::ptr::null_mut(), &mut value) < 0 {
            return Err(PyErr::fetch(py));
        }
        Ok(Bound::from_owned_ptr_or_opt(py, value).filter(|value| !value.is_none()))
    }
}

/// Whether a context variable has this very value. The variable stands in for a missing one.
#[inline(always)]
pub fn has(variable: &Bound<'_, PyAny>, value: &Bound<'_, PyAny>) -> PyResult<bool> {
    let mut found = std::ptr::null_mut();
    // SAFETY: the call checks the variable's type and, given a default, stores a new reference.
    unsafe {
        if ffi::PyContextVar_Get(variable.as_ptr(), variable.as_ptr(), &mut found) < 0 {
            return Err(PyErr::fetch(variable.py()));
        }
        Ok(Bound::from_owned_ptr(variable.py(), found).is(value))
    }
}

pub fn copy_current(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    // SAFETY: the call returns a new reference, or null with an error set.
    unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyContext_CopyCurrent()) }
}

pub fn empty(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    // SAFETY: the call returns a new reference, or null with an error set.
    unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyContext_New()) }
}

/// `context.run(function, argument)`.
#[inline(always)]
pub fn run(
    context: &Bound<'_, PyAny>,
    function: &Bound<'_, PyAny>,
    argument: &Bound<'_, PyAny>,
) -> PyResult<()> {
    // SAFETY: both calls check the context's type, and set an error when they fail.
    unsafe {
        if ffi::PyContext_Enter(context.as_ptr()) < 0 {
            return Err(PyErr::fetch(context.py()));
        }
        let result = function.call1((argument,));
        if ffi::PyContext_Exit(context.as_ptr()) < 0 {
            return Err(PyErr::fetch(context.py()));
        }
        result.map(drop)
    }
}
