//! Finds this thread's event loop, and hands it callbacks and errors.

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;
use pyo3::{ffi, intern};

use crate::cpython::context;

/// The running loop, or `None`.
#[pyfunction]
#[inline(always)]
pub fn running_loop(py: Python<'_>) -> PyResult<Option<Bound<'_, PyAny>>> {
    static GET: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    match GET.import(py, "asyncio", "get_running_loop")?.call0() {
        Err(error) if error.is_instance_of::<PyRuntimeError>(py) => Ok(None),
        found => found.map(Some),
    }
}

/// Whether this is one of asyncio's own callbacks, such as `gather` gives to each of its futures.
#[inline(always)]
pub fn is_own_callback(function: &Bound<'_, PyAny>) -> PyResult<bool> {
    static GLOBALS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let globals = GLOBALS.import(function.py(), "asyncio.tasks", "__dict__")?.as_ptr();
    let function = function.as_ptr();
    // SAFETY: the type is checked first, and the borrowed pointer is only compared.
    Ok(unsafe {
        ffi::PyFunction_Check(function) != 0 && ffi::PyFunction_GetGlobals(function) == globals
    })
}

/// Has the loop call back on its next turn, from whichever thread this is. A closed one never will.
pub fn call_soon(event_loop: &Bound<'_, PyAny>, callback: &Bound<'_, PyAny>) -> PyResult<()> {
    let py = event_loop.py();
    let method = if running_loop(py)?.is_some_and(|running| running.is(event_loop)) {
        intern!(py, "call_soon")
    } else if event_loop.call_method0(intern!(py, "is_closed"))?.is_truthy()? {
        return Ok(());
    } else {
        intern!(py, "call_soon_threadsafe")
    };
    // A context of its own, so that the callback can enter any other.
    let options = PyDict::new(py);
    options.set_item(intern!(py, "context"), context::empty(py)?)?;
    event_loop.call_method(method, (callback,), Some(&options)).map(drop)
}

/// Passes on an error that no caller can receive: to the loop's handler, or else to the log.
pub fn report<'py>(
    py: Python<'py>,
    event_loop: Option<Borrowed<'_, 'py, PyAny>>,
    message: &str,
    error: PyErr,
) {
    let report = || {
        let (details, error) = (PyDict::new(py), error.into_value(py));
        if let Some(event_loop) = event_loop {
            details.set_item("message", message)?;
            details.set_item("exception", error)?;
            return event_loop.call_method1("call_exception_handler", (details,));
        }
        details.set_item("exc_info", error)?;
        let log = py.import("logging")?.call_method1("getLogger", ("carpool",))?;
        log.call_method("error", (message,), Some(&details))
    };
    if let Err(error) = report() {
        error.write_unraisable(py, None);
    }
}
