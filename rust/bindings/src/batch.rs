//! A batch that has left its lane, until its callers are answered.

use std::sync::Mutex;

use pyo3::exceptions::{PyBaseException, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use pyo3::{PyTraverseError, PyVisit};

use crate::entry::Item;
use crate::lane::{Lane, Waiter};
use crate::load::Load;
use crate::lock::Lock;
use crate::outcome::{Failure, Outcome};
use crate::wake::Woken;

/// The first of `resolve`, `fail`, `cancel` and `halve` takes the callers; later calls find none.
#[pyclass(frozen, module = "carpool._native")]
pub struct Batch {
    lane: Py<Lane>,
    #[pyo3(get)]
    items: Py<PyTuple>,
    #[pyo3(get)]
    keys: Py<PyTuple>,
    weights: Vec<f64>,
    /// Each waiter after the position of its item, in the order of `items`.
    waiters: Mutex<Vec<(usize, Waiter)>>,
}

impl Batch {
    pub fn new(
        lane: &Bound<'_, Lane>,
        slots: Vec<(Item, f64)>,
        waiters: Vec<(usize, Waiter)>,
    ) -> PyResult<Self> {
        let py = lane.py();
        let weights = slots.iter().map(|&(_, weight)| weight).collect();
        let keyed = slots.first().is_some_and(|(item, _)| item.key.is_some());
        let keys = keyed
            .then(|| PyTuple::new(py, slots.iter().map(|(item, _)| item.key())))
            .transpose()?;
        let items = PyTuple::new(py, slots.into_iter().map(|(item, _)| item.value))?;
        Ok(Self {
            lane: lane.clone().unbind(),
            keys: keys.unwrap_or_else(|| items.clone()).unbind(),
            items: items.unbind(),
            weights,
            waiters: Mutex::new(waiters),
        })
    }

    fn part(
        &self,
        py: Python<'_>,
        start: usize,
        end: usize,
        waiters: Vec<(usize, Waiter)>,
    ) -> Self {
        Self {
            lane: self.lane.clone_ref(py),
            items: self.items.bind(py).get_slice(start, end).unbind(),
            keys: self.keys.bind(py).get_slice(start, end).unbind(),
            weights: self.weights[start..end].to_vec(),
            waiters: Mutex::new(waiters.into_iter().map(|(at, each)| (at - start, each)).collect()),
        }
    }

    /// Answers every caller, whatever happens to one of them, and wakes them together.
    fn deliver(
        &self,
        py: Python<'_>,
        outcome_at: impl Fn(usize) -> PyResult<Outcome>,
    ) -> PyResult<()> {
        let lane = self.lane.get();
        let (mut woken, mut answered, mut failed, mut trouble) = (Woken::default(), 0, 0, Ok(()));
        for (at, Waiter { load, position }) in self.waiters.taken() {
            let load = load.into_bound(py);
            let outcome =
                outcome_at(at).or_else(|error| Failure::caught(py, error).map(Outcome::Failed));
            let wanted = outcome.and_then(|outcome| {
                let error = matches!(outcome, Outcome::Failed(_));
                Ok((Load::answer(&load, position, &outcome, &mut woken)?, error))
            });
            match wanted {
                Ok((wanted, error)) => {
                    answered += usize::from(wanted);
                    failed += usize::from(wanted && error);
                }
                Err(error) => trouble = Err(error),
            }
        }
        lane.count_answered(answered, failed);
        woken.schedule(py, lane.event_loop.as_ref()).and(trouble)
    }
}

#[pymethods]
impl Batch {
    fn __len__(&self) -> usize {
        self.weights.len()
    }

    #[getter]
    fn weight(&self) -> f64 {
        self.weights.iter().sum()
    }

    /// The loads that this batch has still to answer.
    fn loads(&self, py: Python<'_>) -> Vec<Py<Load>> {
        self.waiters.locked().iter().map(|(_, waiter)| waiter.load.clone_ref(py)).collect()
    }

    /// Gives each caller the entry at its item's position. An exception there fails it.
    #[pyo3(signature = (results, /))]
    fn resolve(&self, results: &Bound<'_, PyList>) -> PyResult<()> {
        self.deliver(results.py(), |at| Outcome::of(results.get_item(at)?))
    }

    #[pyo3(signature = (error, /))]
    fn fail(&self, error: &Bound<'_, PyBaseException>) -> PyResult<()> {
        let failure = Failure::new(error)?;
        self.deliver(error.py(), |_| Ok(Outcome::Failed(failure.clone_ref(error.py()))))
    }

    pub fn cancel(&self, py: Python<'_>) -> PyResult<()> {
        let mut woken = Woken::default();
        for (_, Waiter { load, position }) in self.waiters.taken() {
            let load = load.into_bound(py);
            // A `load_many` that has failed already is still owed this item.
            if !Load::leave(&load, Outcome::Cancelled(None), &mut woken)?
                && Load::answer(&load, position, &Outcome::Cancelled(None), &mut woken)?
            {
                self.lane.get().count_given_up(1);
            }
        }
        woken.schedule(py, self.lane.get().event_loop.as_ref())
    }

    /// Hands the callers over to two batches, of the first and the second half of the items.
    fn halve(&self, py: Python<'_>) -> PyResult<(Self, Self)> {
        let (middle, end) = (self.weights.len() / 2, self.weights.len());
        if middle == 0 {
            return Err(PyValueError::new_err("a batch of one item has no halves"));
        }
        let mut first = self.waiters.taken();
        let second = first.split_off(first.partition_point(|&(at, _)| at < middle));
        Ok((self.part(py, 0, middle, first), self.part(py, middle, end, second)))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.lane)?;
        visit.call(&self.items)?;
        visit.call(&self.keys)?;
        self.waiters.locked().iter().try_for_each(|(_, waiter)| visit.call(&waiter.load))
    }

    fn __clear__(&self) {
        drop(self.waiters.taken());
    }
}
