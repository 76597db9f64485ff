//! Runs the callbacks of many loads from one loop callback, with no `call_soon` for each.

use std::mem::take;

use pyo3::exceptions::{PyKeyboardInterrupt, PySystemExit};
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::cpython::lock::Lock;
use crate::cpython::{asyncio, context};
use crate::load::outcome::Outcome;
use crate::load::state::{Callback, Ended, Load};

/// Has `action` end loads, and then wakes their callers, whether or not it failed.
#[inline]
pub fn after<T>(py: Python<'_>, action: impl FnOnce(&mut Ended) -> PyResult<T>) -> PyResult<T> {
    let mut ended = Ended::default();
    let result = action(&mut ended);
    schedule(py, ended.loads).and(result)
}

/// Ends a load before its answer. Returns false if it had ended already.
pub fn give_up(load: &Bound<'_, Load>, outcome: Outcome) -> PyResult<bool> {
    after(load.py(), |ended| Load::leave(load, outcome, ended))
}

/// A task cannot be woken from inside another, so on a loop this waits for the next turn.
pub fn schedule(py: Python<'_>, mut loads: Vec<Py<Load>>) -> PyResult<()> {
    let address = |load: &Py<Load>| load.get().own_loop(py).map(|each| each.as_ptr());
    let mut result = Ok(());
    while let Some(first) = loads.first() {
        let here = address(first);
        let event_loop = first.get().own_loop(py).map(Borrowed::to_owned);
        let elsewhere = loads.extract_if(.., |load| address(load) != here).collect();
        let scheduled = match event_loop {
            None => run(py, loads),
            Some(event_loop) => Bound::new(py, Wake(Lock::new(loads)))
                .and_then(|wake| asyncio::call_soon(&event_loop, &wake)),
        };
        (loads, result) = (elsewhere, scheduled.and(result));
    }
    result
}

/// Each callback stands alone. An error that should stop the program is raised after the last.
fn run(py: Python<'_>, loads: Vec<Py<Load>>) -> PyResult<()> {
    let mut stop = None;
    for load in loads {
        let load = load.into_bound(py);
        let callbacks = take(&mut load.get().state.locked().callbacks);
        for Callback { function, context } in callbacks {
            let function = function.into_bound(py);
            let called = match context {
                Some(context) => context::run(&context.into_bound(py), &function, &load),
                None => function.call1((&load,)).map(drop),
            };
            let Err(error) = called else { continue };
            let stops = error.is_instance_of::<PyKeyboardInterrupt>(py)
                || error.is_instance_of::<PySystemExit>(py);
            if stops && stop.is_none() {
                stop = Some(error);
            } else {
                let event_loop = load.get().own_loop(py);
                asyncio::report(py, event_loop, "a load's callback failed", error);
            }
        }
    }
    stop.map_or(Ok(()), Err)
}

#[pyclass(frozen, module = "carpool._native")]
struct Wake(Lock<Vec<Py<Load>>>);

#[pymethods]
impl Wake {
    fn __call__(&self, py: Python<'_>) -> PyResult<()> {
        run(py, self.0.taken())
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.0.locked().iter().try_for_each(|load| visit.call(load))
    }

    fn __clear__(&self) {
        drop(self.0.taken());
    }
}
