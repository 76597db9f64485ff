//! An event loop, held by a function that returns it.
//!
//! asyncio calls `future.get_loop()` for each future that it awaits or gathers, in a way that makes
//! a bound method every time. The loads of one loop share this function instead.

use std::ptr::null_mut;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

struct Definition(ffi::PyMethodDef);

// SAFETY: its pointers lead to constants, and CPython only reads it.
unsafe impl Sync for Definition {}

static GET_LOOP: Definition = Definition(ffi::PyMethodDef {
    ml_name: c"get_loop".as_ptr(),
    ml_meth: ffi::PyMethodDefPointer { PyCFunction: get_loop },
    ml_flags: ffi::METH_NOARGS,
    ml_doc: c"The loop that the load belongs to.".as_ptr(),
});

unsafe extern "C" fn get_loop(
    own: *mut ffi::PyObject,
    _: *mut ffi::PyObject,
) -> *mut ffi::PyObject {
    // SAFETY: this is the object that the function was made with, and holds.
    unsafe { ffi::Py_NewRef(own) }
}

pub struct LoopRef(Py<PyAny>);

impl LoopRef {
    pub fn new(event_loop: &Bound<'_, PyAny>) -> PyResult<Self> {
        let definition = (&raw const GET_LOOP.0).cast_mut();
        // SAFETY: the definition is static. The call returns a new reference, or null and an error.
        let function = unsafe {
            let made = ffi::PyCFunction_NewEx(definition, event_loop.as_ptr(), null_mut());
            Bound::from_owned_ptr_or_err(event_loop.py(), made)?
        };
        Ok(Self(function.unbind()))
    }

    #[inline(always)]
    pub fn get<'a, 'py>(&'a self, py: Python<'py>) -> Borrowed<'a, 'py, PyAny> {
        // SAFETY: a built-in function has no `tp_clear`, so it holds its object while it lives.
        unsafe { Borrowed::from_ptr(py, ffi::PyCFunction_GetSelf(self.0.as_ptr())) }
    }

    #[inline(always)]
    pub fn function(&self, py: Python<'_>) -> Py<PyAny> {
        self.0.clone_ref(py)
    }

    #[inline(always)]
    pub fn clone_ref(&self, py: Python<'_>) -> Self {
        Self(self.function(py))
    }

    pub fn traverse(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.0)
    }
}
