//! Ways around CPython's slow path for awaiting a future that is not its own.
//!
//! None changes what happens: where one does not apply, `future.rs` does the same work.

use std::ffi::CStr;

use pyo3::prelude::*;
use pyo3::{ffi, intern};

use crate::future::Step;
use crate::load::Load;

/// Lets `await` take a load's value directly, with no `StopIteration` to carry it. PyO3 has no
/// way to fill this slot.
pub fn install_send(py: Python<'_>) {
    // SAFETY: `Load` is a heap type, so it owns the table of async slots that this writes to, and
    // the module is still being made, so no other thread can be reading it.
    unsafe {
        let slots = (*py.get_type::<Load>().as_type_ptr()).tp_as_async;
        (*slots).am_send = Some(send);
        (*slots).am_await = Some(ffi::PyObject_SelfIter);
    }
}

unsafe extern "C" fn send(
    load: *mut ffi::PyObject,
    _argument: *mut ffi::PyObject,
    result: *mut *mut ffi::PyObject,
) -> ffi::PySendResult {
    // SAFETY: CPython calls a slot attached, with a live instance of the type, which has no
    // subclasses. `result` takes a new reference, or null with an error set.
    unsafe {
        let py = Python::assume_attached();
        let this = Borrowed::from_ptr(py, load).cast_unchecked::<Load>();
        let (object, status) = match this.get().step(py) {
            Step::Return(value) => (value.into_ptr(), ffi::PySendResult::PYGEN_RETURN),
            Step::Suspend => (this.to_owned().into_ptr(), ffi::PySendResult::PYGEN_NEXT),
            Step::Raise => {
                // PyO3 must know that the thread is attached before it drops references.
                Python::attach(|py| this.get().error(py).restore(py));
                (std::ptr::null_mut(), ffi::PySendResult::PYGEN_ERROR)
            }
        };
        *result = object;
        status
    }
}

/// Whether this is the callback by which a native `asyncio.Task` resumes.
///
/// All it wants of its argument is to learn that it did not fail; the coroutine then reads the
/// value from what it awaits. It learns that far sooner from a [`finished_future`].
#[inline]
pub fn is_task_wakeup(callback: &Bound<'_, PyAny>) -> bool {
    let callback = callback.as_ptr();
    // SAFETY: the type is checked before the cast, and every built-in function has a name.
    unsafe {
        ffi::PyCFunction_CheckExact(callback) != 0
            && CStr::from_ptr((*(*callback.cast::<ffi::PyCFunctionObject>()).m_ml).ml_name)
                == c"task_wakeup"
    }
}

/// Whether this is a Python function with that code object.
#[inline]
pub fn has_code(function: &Bound<'_, PyAny>, code: &Py<PyAny>) -> bool {
    let function = function.as_ptr();
    // SAFETY: the type is checked first, and the borrowed pointer is only compared.
    unsafe {
        ffi::PyFunction_Check(function) != 0 && ffi::PyFunction_GetCode(function) == code.as_ptr()
    }
}

pub fn finished_future<'py>(event_loop: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let py = event_loop.py();
    let future = event_loop.call_method0(intern!(py, "create_future"))?;
    future.call_method1(intern!(py, "set_result"), (py.None(),))?;
    Ok(future)
}
