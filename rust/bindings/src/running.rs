//! Finds this thread's running event loop.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

/// The running loop, or Python's `None`.
#[pyfunction]
#[inline]
pub fn running_loop(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    static GET: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    #[cfg(not(Py_3_12))]
    if let Some(event_loop) = from_thread_state(py) {
        return Ok(event_loop);
    }
    GET.import(py, "asyncio", "_get_running_loop")?.call0()
}

/// On 3.11, `_get_running_loop` also asks the kernel for the process id, which costs a sixth of a
/// whole load. This reads what it would read.
#[cfg(not(Py_3_12))]
#[inline]
fn from_thread_state(py: Python<'_>) -> Option<Bound<'_, PyAny>> {
    use std::ffi::CStr;

    use pyo3::{ffi, intern};

    /// The start of `PyRunningLoopHolder`, in `_asynciomodule.c`.
    #[repr(C)]
    struct Holder {
        head: ffi::PyObject,
        event_loop: *mut ffi::PyObject,
    }

    let key = intern!(py, "__asyncio_running_event_loop__");
    // SAFETY: the thread is attached, and each pointer is checked before it is read. The holder is
    // read only if its type is the one with that layout, and it always holds a loop or `None`.
    unsafe {
        let state = ffi::PyThreadState_GetDict();
        let holder = ffi::PyDict_GetItem(std::ptr::NonNull::new(state)?.as_ptr(), key.as_ptr());
        if holder.is_null()
            || CStr::from_ptr((*ffi::Py_TYPE(holder)).tp_name) != c"_RunningLoopHolder"
        {
            return None;
        }
        Bound::from_borrowed_ptr_or_opt(py, (*holder.cast::<Holder>()).event_loop)
    }
}
