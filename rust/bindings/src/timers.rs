//! The timer wheel as a Python class. A subclass says how to wait: on a loop, a thread or a fake.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use carpool_core::list::Id;
use carpool_core::wheel::Wheel;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit, intern};

use crate::cpython::lock::Lock;

/// A selector rounds its wait up to a whole millisecond, so a coarser tick would turn 5 ms into 6.
const TICK_NS: u64 = 1_000;

#[derive(Default)]
struct State {
    wheel: Wheel<(Py<PyAny>, Py<PyAny>)>,
    /// The tick for which the subclass has promised to call `fire`.
    armed: Option<u64>,
    starts: u64,
}

/// Calls the subclass's `_arm()` when a timer is due sooner than it is armed for, and its
/// `_emptied()` when the last timer is stopped, unless it is already `_watching`.
#[pyclass(frozen, subclass, module = "carpool._native")]
pub struct Timers {
    now_ns: Py<PyAny>,
    state: Lock<State>,
    watching: AtomicBool,
}

/// The cast saturates: a negative time is zero, and an infinite one outlasts the process.
pub fn nanoseconds(seconds: f64) -> PyResult<u64> {
    if seconds.is_nan() {
        return Err(PyValueError::new_err("a timer's time must not be NaN"));
    }
    Ok((seconds * 1e9 + 0.5) as u64)
}

impl Timers {
    /// If the subclass fails to arm itself, no timer is left, and the next one asks it again.
    pub fn insert(
        slf: &Bound<'_, Self>,
        deadline_ns: u64,
        call: (Py<PyAny>, Py<PyAny>),
    ) -> PyResult<Id> {
        let deadline = deadline_ns.div_ceil(TICK_NS);
        let mut state = slf.get().state.locked();
        let id = state.wheel.insert(deadline, call);
        state.starts += 1;
        if state.armed.is_none_or(|armed| deadline < armed) {
            state.armed = Some(deadline);
            drop(state);
            if let Err(error) = slf.call_method0(intern!(slf.py(), "_arm")) {
                let mut state = slf.get().state.locked();
                state.armed = None;
                let _timer = state.wheel.remove(id);
                drop(state);
                return Err(error);
            }
        }
        Ok(id)
    }
}

#[pymethods]
impl Timers {
    #[new]
    #[pyo3(signature = (now_ns, /, *_args))]
    fn new(now_ns: Py<PyAny>, _args: &Bound<'_, PyAny>) -> Self {
        Self { now_ns, state: Lock::default(), watching: AtomicBool::new(false) }
    }

    pub fn now_ns(&self, py: Python<'_>) -> PyResult<u64> {
        self.now_ns.bind(py).call0()?.extract()
    }

    /// Calls `callback(argument)` after `delay` seconds. Returns the id to `stop` it by.
    #[pyo3(signature = (delay, callback, argument, /))]
    pub fn start(
        slf: &Bound<'_, Self>,
        delay: f64,
        callback: Py<PyAny>,
        argument: Py<PyAny>,
    ) -> PyResult<Id> {
        let deadline_ns = slf.get().now_ns(slf.py())?.saturating_add(nanoseconds(delay)?);
        Self::insert(slf, deadline_ns, (callback, argument))
    }

    /// `start`, for a caller that has read the clock already.
    #[pyo3(signature = (deadline, callback, argument, /))]
    fn start_at(
        slf: &Bound<'_, Self>,
        deadline: f64,
        callback: Py<PyAny>,
        argument: Py<PyAny>,
    ) -> PyResult<Id> {
        Self::insert(slf, nanoseconds(deadline)?, (callback, argument))
    }

    /// Stops a timer. Returns False if it has already fired or been stopped.
    #[pyo3(signature = (id, /))]
    pub fn stop(slf: &Bound<'_, Self>, id: Id) -> PyResult<bool> {
        let this = slf.get();
        let mut state = this.state.locked();
        let timer = state.wheel.remove(id);
        let emptied = timer.is_some() && state.wheel.is_empty();
        drop(state);
        if emptied && !this.watching.load(Relaxed) {
            this.watching.store(true, Relaxed);
            slf.call_method0(intern!(slf.py(), "_emptied"))?;
        }
        Ok(timer.is_some())
    }

    /// Fires due timers in order, `most` of them at most. A callback's error is passed on.
    #[pyo3(signature = (most = usize::MAX, /))]
    fn fire(&self, py: Python<'_>, most: usize) -> PyResult<()> {
        let now = self.now_ns(py)? / TICK_NS;
        for _ in 0..most {
            let Some((callback, argument)) = self.state.locked().wheel.pop_due(now) else { break };
            callback.bind(py).call1((argument,))?;
        }
        Ok(())
    }

    /// The time, in nanoseconds, at which the caller must next call `fire`.
    fn next_ns(&self) -> Option<u64> {
        let mut state = self.state.locked();
        state.armed = state.wheel.next_deadline();
        state.armed.map(|tick| tick.saturating_mul(TICK_NS))
    }

    /// How many timers were ever started.
    #[getter]
    fn _starts(&self) -> u64 {
        self.state.locked().starts
    }

    fn _stop_watching(&self) {
        self.watching.store(false, Relaxed);
    }

    fn __len__(&self) -> usize {
        self.state.locked().wheel.len()
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.now_ns)?;
        self.state.locked().wheel.values().try_for_each(|(callback, argument)| {
            visit.call(callback)?;
            visit.call(argument)
        })
    }

    fn __clear__(&self) {
        drop(self.state.taken());
    }
}
