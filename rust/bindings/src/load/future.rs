//! What asyncio asks of a future, for [`Load`]. A pyclass cannot extend `asyncio.Future`.
//!
//! There is no `send` or `throw` on purpose: with them asyncio would take it for a coroutine.

use std::mem::take;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::exceptions::asyncio::{CancelledError, InvalidStateError};
use pyo3::exceptions::{PyBaseException, PyStopIteration};
use pyo3::prelude::*;
use pyo3::types::PyType;
use pyo3::{PyTraverseError, PyVisit, intern};
use smallvec::SmallVec;

use crate::cpython::handling::is_handling;
use crate::cpython::loop_ref::LoopRef;
use crate::cpython::slots::{Future, Step};
use crate::cpython::{asyncio, context, trash};
use crate::load::outcome::{Failure, Outcome};
use crate::load::state::{Callback, Load};
use crate::load::ties::Tie;
use crate::load::wake::{self, give_up};

fn cancelled_error(message: Option<Py<PyAny>>) -> PyErr {
    message
        .map_or_else(|| CancelledError::new_err(()), |message| CancelledError::new_err((message,)))
}

fn not_done() -> PyErr {
    InvalidStateError::new_err("the load has no result yet")
}

/// The error that a load failed with, if it did. Unlike `exception()`, this does not count as read.
#[pyfunction]
#[pyo3(signature = (load, /))]
pub fn error_of(load: &Bound<'_, Load>) -> Option<Py<PyBaseException>> {
    match &load.get().state.locked().outcome {
        Some(Outcome::Failed(failure)) => Some(failure.error().clone_ref(load.py())),
        _ => None,
    }
}

impl Future for Load {
    #[inline]
    fn step(&self, py: Python<'_>) -> Step {
        match &self.state.locked().outcome {
            Some(Outcome::Value(value)) => Step::Return(value.clone_ref(py)),
            Some(_) => Step::Raise,
            None => {
                self.blocking.store(true, Relaxed);
                self.note_handling(py);
                Step::Suspend
            }
        }
    }

    #[cold]
    fn error(&self, py: Python<'_>) -> PyErr {
        self.note_handling(py);
        self.exception(py)
            .map_or_else(|error| error, |error| error.map_or_else(not_done, PyErr::from_value))
    }

    /// Logs an error that nobody has read.
    fn finalize(&self, py: Python<'_>) {
        if !take(&mut self.state.locked().unread) {
            return;
        }
        let Some(Outcome::Failed(failure)) = self.peek(py) else { return };
        let Some(origin) = failure.origin() else { return };
        // This may be running while another exception unwinds the stack.
        let unwinding = PyErr::take(py);
        let message = format!("a load's exception was never retrieved, in {}", origin.bind(py));
        let error = failure.restored(py).map_or_else(|error| error, PyErr::from_value);
        asyncio::report(py, self.own_loop(py), &message, error);
        unwinding.into_iter().for_each(|error| error.restore(py));
    }
}

impl Load {
    #[inline(always)]
    fn note_handling(&self, py: Python<'_>) {
        if is_handling(py) {
            self.handling.store(true, Relaxed);
        }
    }

    fn peek(&self, py: Python<'_>) -> Option<Outcome> {
        self.state.locked().outcome.as_ref().map(|outcome| outcome.clone_ref(py))
    }

    fn force(slf: &Bound<'_, Self>, outcome: Outcome) -> PyResult<()> {
        let set = give_up(slf, outcome)?;
        set.then_some(()).ok_or_else(|| InvalidStateError::new_err("the load has already ended"))
    }
}

#[pymethods]
impl Load {
    fn __await__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    fn __iter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    fn __next__(slf: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        match slf.get().step(slf.py()) {
            Step::Suspend => Ok(slf),
            // In a tuple of its own, or a tuple result would be taken for the arguments.
            Step::Return(value) => Err(PyStopIteration::new_err((value,))),
            Step::Raise => Err(slf.get().error(slf.py())),
        }
    }

    fn done(&self) -> bool {
        self.state.locked().outcome.is_some()
    }

    fn cancelled(&self) -> bool {
        matches!(self.state.locked().outcome, Some(Outcome::Cancelled(_)))
    }

    fn result(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        match &self.state.locked().outcome {
            Some(Outcome::Value(value)) => return Ok(value.clone_ref(py)),
            Some(_) => {}
            None => return Err(not_done()),
        }
        Err(self.error(py))
    }

    fn exception<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let mut state = self.state.locked();
        state.unread = false;
        let outcome = match &state.outcome {
            Some(Outcome::Value(_)) => return Ok(None),
            other => other.as_ref().map(|outcome| outcome.clone_ref(py)),
        };
        drop(state);
        match outcome {
            Some(Outcome::Failed(failure)) => {
                failure.for_caller(py, self.handling.load(Relaxed)).map(Some)
            }
            Some(Outcome::Cancelled(message)) => Err(cancelled_error(message)),
            _ => Err(not_done()),
        }
    }

    #[pyo3(signature = (msg = None))]
    fn cancel(slf: &Bound<'_, Self>, msg: Option<Py<PyAny>>) -> PyResult<bool> {
        slf.get().state.locked().unread = false;
        give_up(slf, Outcome::Cancelled(msg))
    }

    #[pyo3(signature = (result, /))]
    fn set_result(slf: &Bound<'_, Self>, result: Py<PyAny>) -> PyResult<()> {
        Self::force(slf, Outcome::Value(result))
    }

    #[pyo3(signature = (exception, /))]
    fn set_exception(slf: &Bound<'_, Self>, exception: Bound<'_, PyAny>) -> PyResult<()> {
        let error =
            if exception.is_instance_of::<PyType>() { exception.call0()? } else { exception };
        let failure = Failure::new(error.cast()?)?.logged_as(intern!(slf.py(), "set_exception()"));
        Self::force(slf, Outcome::Failed(failure))
    }

    /// A signal's callback, on any thread. A read that nobody waits for is no loss, so only a write's
    /// is logged.
    #[pyo3(signature = (reason, /))]
    pub fn _abort(slf: &Bound<'_, Self>, reason: &Bound<'_, PyBaseException>) -> PyResult<()> {
        let (py, mut failure) = (slf.py(), Failure::new(reason)?);
        let state = slf.get().state.locked();
        let origin = state.ties.iter().find_map(Tie::write_to).map(|name| name.clone_ref(py));
        drop(state);
        if let Some(origin) = origin {
            failure = failure.logged_as(origin.bind(py));
        }
        give_up(slf, Outcome::Failed(failure)).map(drop)
    }

    #[getter(get_loop)]
    fn loop_getter(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        match &self.event_loop {
            Some(event_loop) => Ok(event_loop.function(py)),
            None => LoopRef::new(py.None().bind(py)).map(|none| none.function(py)),
        }
    }

    #[pyo3(signature = (function, /, *, context = None))]
    fn add_done_callback(
        slf: &Bound<'_, Self>,
        function: Py<PyAny>,
        context: Option<Py<PyAny>>,
    ) -> PyResult<()> {
        let (py, this) = (slf.py(), slf.get());
        // asyncio's callbacks only settle other futures, and read no variable of the caller's.
        let context = match context {
            None if this.event_loop.is_some() && !asyncio::is_own_callback(function.bind(py))? => {
                Some(context::copy_current(py)?.unbind())
            }
            given => given,
        };
        let mut state = this.state.locked();
        state.callbacks.push(Callback { function, context });
        if state.outcome.is_none() {
            return Ok(());
        }
        drop(state);
        wake::schedule(py, vec![slf.clone().unbind()])
    }

    #[pyo3(signature = (function, /))]
    fn remove_done_callback(&self, function: &Bound<'_, PyAny>) -> PyResult<usize> {
        let py = function.py();
        let added: Vec<_> =
            self.state.locked().callbacks.iter().map(|each| each.function.clone_ref(py)).collect();
        let mut equal = Vec::new();
        for each in added {
            if each.is(function) || function.eq(&each)? {
                equal.push(each);
            }
        }
        let mut state = self.state.locked();
        let (removed, kept): (SmallVec<_>, _) = take(&mut state.callbacks)
            .into_iter()
            .partition(|callback| equal.iter().any(|each| each.is(&callback.function)));
        state.callbacks = kept;
        drop(state);
        Ok(removed.len())
    }

    #[getter]
    fn _asyncio_future_blocking(&self) -> bool {
        self.blocking.load(Relaxed)
    }

    #[setter(_asyncio_future_blocking)]
    fn set_blocking(&self, blocking: bool) {
        self.blocking.store(blocking, Relaxed);
    }

    #[getter]
    fn _cancel_message(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        match self.peek(py) {
            Some(Outcome::Cancelled(message)) => message,
            _ => None,
        }
    }

    fn _make_cancelled_error(&self, py: Python<'_>) -> Py<PyBaseException> {
        cancelled_error(self._cancel_message(py)).into_value(py)
    }

    /// `asyncio.shield` reads this when it logs an error.
    #[getter]
    fn _source_traceback(&self) {}

    fn __repr__(&self, py: Python<'_>) -> &'static str {
        match self.peek(py) {
            None => "<Load pending>",
            Some(Outcome::Value(_)) => "<Load finished>",
            Some(Outcome::Failed(_)) => "<Load failed>",
            Some(Outcome::Cancelled(_)) => "<Load cancelled>",
        }
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.event_loop.iter().try_for_each(|each| each.traverse(visit))?;
        self.state.locked().traverse(visit)
    }

    fn __clear__(&self) {
        drop(self.state.taken());
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        if self.state.locked().unread {
            Python::try_attach(|py| self.finalize(py));
        }
        // A result, an item or a callback may hold another load, and so on without end. A load
        // that has ended and has called back holds nothing but its outcome.
        let mut state = self.state.locked();
        if state.outcome.is_some() && state.callbacks.is_empty() {
            let outcome = state.outcome.take();
            drop(state);
            trash::discard(outcome);
        } else {
            drop(state);
            trash::discard(self.state.taken());
        }
    }
}
