//! `sys.exception()`, cheap enough to ask for every load.

use pyo3::ffi;
use pyo3::prelude::*;

/// Whether this code runs inside an `except` block, whose exception any new one would be chained to.
#[inline(always)]
pub fn is_handling(_: Python<'_>) -> bool {
    // SAFETY: the call returns a new reference or null, and never fails. The block that handles the
    // exception still holds it, so releasing that reference frees nothing.
    unsafe {
        let handled = ffi::PyErr_GetHandledException();
        ffi::Py_XDECREF(handled);
        !handled.is_null()
    }
}
