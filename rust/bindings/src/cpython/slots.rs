//! Slots of a type that PyO3 has no way to fill.

use std::ffi::{CStr, c_char};

use pyo3::prelude::*;
use pyo3::pyclass::boolean_struct::True;
use pyo3::{PyClass, ffi, intern};

pub enum Step {
    Suspend,
    Return(Py<PyAny>),
    Raise,
}

/// A class with `__await__` that is its own iterator.
pub trait Future: PyClass<Frozen = True> + Sync {
    /// One step of `await`. It must not drop a reference.
    fn step(&self, py: Python<'_>) -> Step;

    /// What to raise, after [`Step::Raise`].
    fn error(&self, py: Python<'_>) -> PyErr;

    /// Called when the collector finds the object in a cycle, before it clears any of the cycle.
    fn finalize(&self, py: Python<'_>);
}

/// With `am_send`, `await` takes a value directly, and needs no `StopIteration` to carry it.
pub fn install<T: Future>(py: Python<'_>) {
    // SAFETY: `T` is a heap type, so it owns the table of async slots that this writes to, and the
    // module is still being made, so no other thread can be reading either.
    unsafe {
        let kind = py.get_type::<T>().as_type_ptr();
        (*kind).tp_finalize = Some(finalize::<T>);
        (*kind).tp_getattr = Some(attribute);
        (*(*kind).tp_as_async).am_send = Some(send::<T>);
        (*(*kind).tp_as_async).am_await = Some(ffi::PyObject_SelfIter);
    }
}

unsafe extern "C" fn send<T: Future>(
    future: *mut ffi::PyObject,
    _argument: *mut ffi::PyObject,
    result: *mut *mut ffi::PyObject,
) -> ffi::PySendResult {
    // SAFETY: CPython calls a slot attached, with a live instance of the type. `result` takes a
    // new reference, or null with an error set.
    unsafe {
        let py = Python::assume_attached();
        let this = Borrowed::from_ptr(py, future).cast_unchecked::<T>();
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

/// A task that wakes asks for `result` by a C string. Without this slot, that is decoded, hashed and
/// searched for in each base class every time.
unsafe extern "C" fn attribute(
    future: *mut ffi::PyObject,
    name: *mut c_char,
) -> *mut ffi::PyObject {
    // SAFETY: CPython calls a slot attached, with a live object and a string that ends in NUL. Each
    // call here returns a new reference, or null with an error set.
    unsafe {
        let py = Python::assume_attached();
        if CStr::from_ptr(name) == c"result" {
            return ffi::PyObject_GenericGetAttr(future, intern!(py, "result").as_ptr());
        }
        Bound::from_owned_ptr_or_opt(py, ffi::PyUnicode_FromString(name))
            .map_or(std::ptr::null_mut(), |name| {
                ffi::PyObject_GenericGetAttr(future, name.as_ptr())
            })
    }
}

unsafe extern "C" fn finalize<T: Future>(future: *mut ffi::PyObject) {
    // While the interpreter exits it cannot be attached to, and there is no log left to write.
    Python::try_attach(|py| {
        // SAFETY: CPython calls a slot with a live instance of the type.
        let this = unsafe { Borrowed::from_ptr(py, future).cast_unchecked::<T>() };
        this.get().finalize(py);
    });
}
