//! Where the results of a `map` wait for their reader, with no future for each.

use std::collections::VecDeque;

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::cpython::handling::is_handling;
use crate::cpython::lock::Lock;
use crate::load::outcome::Outcome;

#[derive(Default)]
struct Arrivals {
    /// In order, there is a gap for each result that is still to come.
    outcomes: VecDeque<Option<Outcome>>,
    taken: usize,
    /// Whether the reader found nothing, and so is to be woken.
    awaited: bool,
}

#[pyclass(frozen, module = "carpool._native")]
pub struct Inbox {
    ordered: bool,
    return_exceptions: bool,
    wake: Py<PyAny>,
    arrivals: Lock<Arrivals>,
}

impl Inbox {
    #[inline]
    pub fn receive(&self, py: Python<'_>, position: usize, outcome: Outcome) -> PyResult<()> {
        let mut arrivals = self.arrivals.locked();
        let end = arrivals.outcomes.len();
        let at = position.checked_sub(arrivals.taken).filter(|_| self.ordered).unwrap_or(end);
        if at >= end {
            arrivals.outcomes.resize_with(at + 1, || None);
        }
        let _replaced = arrivals.outcomes[at].replace(outcome);
        let wakes = at == 0 && std::mem::take(&mut arrivals.awaited);
        drop(arrivals);
        if wakes { self.wake.call0(py).map(drop) } else { Ok(()) }
    }
}

#[pymethods]
impl Inbox {
    #[new]
    #[pyo3(signature = (ordered, return_exceptions, wake, /))]
    fn new(ordered: bool, return_exceptions: bool, wake: Py<PyAny>) -> Self {
        Self { ordered, return_exceptions, wake, arrivals: Lock::default() }
    }

    /// Up to `most` results. If there are none, the next one calls `wake`. Without
    /// `return_exceptions` they end before an error, and an error that comes first is raised.
    #[pyo3(signature = (most, /))]
    fn take(&self, py: Python<'_>, most: usize) -> PyResult<Vec<Py<PyAny>>> {
        let mut arrivals = self.arrivals.locked();
        let mut results = Vec::with_capacity(most.min(arrivals.outcomes.len()));
        while results.len() < most {
            match arrivals.outcomes.front() {
                Some(Some(Outcome::Value(_))) => {}
                Some(Some(_)) if results.is_empty() => {}
                _ => break,
            }
            arrivals.taken += 1;
            match arrivals.outcomes.pop_front().flatten() {
                Some(Outcome::Value(value)) => results.push(value),
                Some(Outcome::Failed(failure)) => {
                    drop(arrivals);
                    if self.return_exceptions {
                        return Ok(vec![failure.error().clone_ref(py).into_any()]);
                    }
                    return Err(PyErr::from_value(failure.for_caller(py, is_handling(py))?));
                }
                _ => {}
            }
        }
        arrivals.awaited = results.is_empty();
        Ok(results)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.wake)?;
        self.arrivals.locked().outcomes.iter().flatten().try_for_each(|each| each.traverse(visit))
    }

    fn __clear__(&self) {
        drop(self.arrivals.taken());
    }
}
