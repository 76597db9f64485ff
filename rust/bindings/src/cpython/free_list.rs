//! Keeps the memory of freed objects for the next ones, as CPython does for its tuples and lists.
//!
//! The collector runs after a number of allocations, and reuse is not one. So a steady stream of
//! short-lived loads does not have it search, again and again, through those that are waiting.
//! Without a GIL the list would need a mutex, which costs more than it saves.

use std::ffi::c_void;

use pyo3::prelude::*;
use pyo3::{PyClass, ffi};

use crate::cpython::lock::Lock;

/// Enough for a few large batches, and about a megabyte of loads.
const MOST: usize = 4096;

struct Block(*mut ffi::PyObject);

// SAFETY: a block is plain memory that nothing else refers to.
unsafe impl Send for Block {}

pub struct FreeList(Lock<Vec<Block>>);

impl FreeList {
    pub const fn new() -> Self {
        Self(Lock::new(Vec::new()))
    }
}

/// A class that cannot be subclassed, so that all of its instances have one size.
pub trait Recycled: PyClass {
    fn free_list() -> &'static FreeList;
}

pub fn install<T: Recycled>(py: Python<'_>) {
    if cfg!(Py_GIL_DISABLED) {
        return;
    }
    // SAFETY: the module is still being made, so the type has no instances and no other user.
    unsafe {
        let kind = py.get_type::<T>().as_type_ptr();
        assert!(ffi::PyType_IS_GC(kind) != 0);
        assert!(ffi::PyType_HasFeature(kind, ffi::Py_TPFLAGS_BASETYPE) == 0);
        (*kind).tp_alloc = Some(allocate::<T>);
        (*kind).tp_free = Some(free::<T>);
    }
}

unsafe extern "C" fn allocate<T: Recycled>(
    kind: *mut ffi::PyTypeObject,
    items: ffi::Py_ssize_t,
) -> *mut ffi::PyObject {
    let block = T::free_list().0.locked().pop();
    // SAFETY: a block was an instance of this type, and is untracked. It need not be zeroed:
    // PyO3 writes every field before anything else can run.
    unsafe {
        let Some(Block(object)) = block else { return ffi::PyType_GenericAlloc(kind, items) };
        ffi::PyObject_Init(object, kind);
        ffi::PyObject_GC_Track(object.cast());
        object
    }
}

unsafe extern "C" fn free<T: Recycled>(memory: *mut c_void) {
    let mut blocks = T::free_list().0.locked();
    // SAFETY: CPython passes an untracked instance whose contents are gone. Freeing runs no Python.
    unsafe {
        // The mark of having been finalized cannot be cleared, and the next object would have it.
        if blocks.len() < MOST && ffi::PyObject_GC_IsFinalized(memory.cast()) == 0 {
            blocks.push(Block(memory.cast()));
        } else {
            ffi::PyObject_GC_Del(memory);
        }
    }
}
