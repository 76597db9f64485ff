//! Runs the callbacks of many loads from one loop callback, with no `call_soon` for each.

use std::mem::take;
use std::sync::Mutex;

use pyo3::exceptions::{PyKeyboardInterrupt, PySystemExit};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use pyo3::{PyTraverseError, PyVisit, intern};

use crate::context;
use crate::gathering::{self, Streak};
use crate::load::{Callback, Load};
use crate::lock::Lock;
use crate::outcome::Outcome;
use crate::running::running_loop;
use crate::shortcuts::{finished_future, is_task_wakeup};

/// For this many loads, making a finished future costs more than it saves.
const FEW: usize = 8;

/// Passes on an error that no caller can receive.
pub fn report(py: Python<'_>, event_loop: Option<&Py<PyAny>>, message: &str, error: PyErr) {
    let Some(event_loop) = event_loop else { return error.write_unraisable(py, None) };
    let details = PyDict::new(py);
    let reported = details
        .set_item("message", message)
        .and_then(|()| details.set_item("exception", error.into_value(py)))
        .and_then(|()| event_loop.call_method1(py, "call_exception_handler", (details,)));
    if let Err(error) = reported {
        error.write_unraisable(py, None);
    }
}

/// Loads of one loop that have ended and have callbacks to run.
#[derive(Default)]
pub struct Woken(Vec<Py<Load>>);

impl Woken {
    #[inline]
    pub fn push(&mut self, load: Py<Load>) {
        self.0.push(load);
    }

    /// A task cannot be woken from inside another, so on a loop this waits for the next turn.
    pub fn schedule(self, py: Python<'_>, event_loop: Option<&Py<PyAny>>) -> PyResult<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let Some(event_loop) = event_loop else { return self.run(py) };
        let event_loop = event_loop.bind(py);
        let call_soon = if running_loop(py)?.is(event_loop) {
            intern!(py, "call_soon")
        } else if event_loop.call_method0(intern!(py, "is_closed"))?.is_truthy()? {
            return Ok(());
        } else {
            intern!(py, "call_soon_threadsafe")
        };
        // A context of its own, since each callback must be able to enter its caller's.
        let options = PyDict::new(py);
        options.set_item(intern!(py, "context"), context::empty(py)?)?;
        event_loop.call_method(call_soon, (Wake(Mutex::new(self)),), Some(&options)).map(drop)
    }

    /// Each callback stands alone. An error that should stop the loop is raised after the last.
    fn run(self, py: Python<'_>) -> PyResult<()> {
        let mut stop = None;
        let mut check = |called: PyResult<()>, load: &Bound<'_, Load>| {
            let Err(error) = called else { return };
            let stops = error.is_instance_of::<PyKeyboardInterrupt>(py)
                || error.is_instance_of::<PySystemExit>(py);
            if stops && stop.is_none() {
                stop = Some(error);
            } else {
                report(py, load.get().event_loop.as_ref(), "a load's callback failed", error);
            }
        };
        let event_loop = self.0.get(FEW).and_then(|load| load.get().event_loop.as_ref());
        let finished = event_loop.and_then(|each| finished_future(each.bind(py)).ok());
        let mut streak: Option<Streak<'_>> = None;
        for load in self.0 {
            let load = load.into_bound(py);
            let mut state = load.get().state.locked();
            let has_value = matches!(state.outcome, Some(Outcome::Value(_)));
            let callbacks = take(&mut state.callbacks);
            drop(state);
            callbacks.for_each(|Callback { function, context }| {
                let function = function.into_bound(py);
                if let Some(streak) = &mut streak
                    && has_value
                    && streak.callback.is(&function)
                {
                    streak.last = load.clone();
                    streak.before_last += 1;
                    return;
                }
                if let Some(ended) = streak.take() {
                    check(ended.tell(), &ended.last);
                }
                if has_value && context.is_none() && gathering::is_callback(&function) {
                    streak =
                        Some(Streak { callback: function, last: load.clone(), before_last: 0 });
                    return;
                }
                let finished = finished.as_ref().filter(|_| has_value && is_task_wakeup(&function));
                let argument = finished.unwrap_or(&load);
                let called = match context {
                    Some(context) => context::run(&context.into_bound(py), &function, argument),
                    None => function.call1((argument,)).map(drop),
                };
                check(called, &load);
            });
        }
        if let Some(ended) = streak {
            check(ended.tell(), &ended.last);
        }
        stop.map_or(Ok(()), Err)
    }
}

#[pyclass(frozen, module = "carpool._native")]
struct Wake(Mutex<Woken>);

#[pymethods]
impl Wake {
    fn __call__(&self, py: Python<'_>) -> PyResult<()> {
        self.0.taken().run(py)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.0.locked().0.iter().try_for_each(|load| visit.call(load))
    }

    fn __clear__(&self) {
        drop(self.0.taken());
    }
}
