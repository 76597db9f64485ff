//! What all of a batcher's lanes share. `methods.rs` is its face to Python.

use std::sync::atomic::AtomicBool;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyWeakrefReference};

use crate::cpython::context;
use crate::cpython::lock::Lock;

#[derive(Default)]
pub struct Counters {
    pub loads: usize,
    pub batches: usize,
    pub items: usize,
    pub deduplicated: usize,
    pub cancelled: usize,
    pub failed: usize,
}

/// The subclass makes the `_lane_for(loop)` that has none, and once it is closed raises from
/// `_check_open()`.
#[pyclass(frozen, subclass, generic, module = "carpool._native")]
#[derive(Default)]
pub struct BatcherCore {
    pub counters: Lock<Counters>,
    pub closed: AtomicBool,
    /// Each lane after the address of its loop, or its own if it has none. Held weakly: a lane
    /// lives on its loop's timers and tasks, so it goes when it is idle or its loop goes.
    pub lanes: Lock<Vec<(usize, Py<PyWeakrefReference>)>>,
    /// Each variable that batches still have from the batcher's maker, and then its value.
    pub inherited: Lock<Option<Py<PyTuple>>>,
}

impl BatcherCore {
    /// Has the subclass `_disinherit()` if this caller does not hold all the inherited values.
    #[inline(always)]
    pub fn check_inherited(slf: &Bound<'_, Self>) -> PyResult<()> {
        let py = slf.py();
        let inherited = slf.get().inherited.locked().as_ref().map(|all| all.bind(py).clone());
        let Some(inherited) = inherited else { return Ok(()) };
        for pair in inherited.as_slice().chunks_exact(2) {
            if !context::has(&pair[0], &pair[1])? {
                return slf.call_method0(intern!(py, "_disinherit")).map(drop);
            }
        }
        Ok(())
    }
}
