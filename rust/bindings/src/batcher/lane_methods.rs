//! A lane as its Python subclass sees it.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use carpool_core::list::Id;
use pyo3::exceptions::PyBaseException;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::batcher::batch::Batch;
use crate::batcher::caller::Caller;
use crate::batcher::lane::Lane;
use crate::batcher::options::Options;
use crate::batcher::shared::BatcherCore;
use crate::batcher::{admission, nesting};
use crate::cpython::loop_ref::LoopRef;
use crate::load::outcome::Outcome;
use crate::load::state::Load;
use crate::load::waits::Waits;
use crate::load::wake::give_up;
use crate::timers::Timers;

#[pymethods]
impl Lane {
    #[new]
    #[pyo3(signature = (batcher, options, event_loop, timers, /, *_args))]
    fn new(
        batcher: Py<BatcherCore>,
        options: Py<Options>,
        event_loop: Option<&Bound<'_, PyAny>>,
        timers: Py<Timers>,
        _args: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let event_loop = event_loop.map(LoopRef::new).transpose()?;
        let size = AtomicUsize::new(options.get().settings.max_size.max(1));
        let (pending, serial, queue) = Default::default();
        let lane = Self { batcher, event_loop, options, timers, size, pending, serial, queue };
        lane.make_room(lane.options.get().expected_items());
        Ok(lane)
    }

    /// `BatcherCore.load`, for threaded code, which has no loop to find its lane by.
    #[pyo3(signature = (item, signal, timeout, /))]
    fn load<'py>(
        slf: &Bound<'py, Self>,
        item: Bound<'py, PyAny>,
        signal: Option<Bound<'py, PyAny>>,
        timeout: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, Load>> {
        admission::one(slf, item, &Caller::here(slf.py(), signal, timeout)?)
    }

    #[pyo3(signature = (items, signal, return_exceptions, /))]
    fn load_many<'py>(
        slf: &Bound<'py, Self>,
        items: &Bound<'py, PyAny>,
        signal: Option<Bound<'py, PyAny>>,
        return_exceptions: bool,
    ) -> PyResult<Bound<'py, Load>> {
        admission::many(slf, items, &Caller::here(slf.py(), signal, None)?, return_exceptions)
    }

    /// The loads that are still unanswered, waiting or running.
    #[getter]
    fn pending(&self) -> usize {
        *self.pending.locked()
    }

    /// Whether any item has not left yet.
    #[getter]
    fn has_waiting(&self) -> bool {
        !self.queue.locked().is_empty()
    }

    #[getter]
    fn has_due(&self) -> bool {
        self.queue.locked().has_due()
    }

    /// Sets the size of the batches to come, up to `max_size`.
    #[pyo3(signature = (size, /))]
    fn resize(&self, size: usize) {
        self.size.store(size.min(self.settings().max_size).max(1), Relaxed);
    }

    /// Makes every waiting batch due.
    fn flush(slf: &Bound<'_, Self>) -> PyResult<()> {
        Self::hurry(slf)
    }

    #[pyo3(signature = (batch, /))]
    fn _expire(slf: &Bound<'_, Self>, batch: Id) -> PyResult<()> {
        Self::expire(slf, batch)
    }

    /// `_expire`, for a caller that will `take` the batch itself.
    #[pyo3(signature = (batch, /))]
    fn _make_due(&self, batch: Id) {
        self.queue.locked().expire(batch);
    }

    /// The next due batch or, given a running batch, a due one that it has a load in.
    #[pyo3(signature = (run = None, /))]
    fn take(slf: &Bound<'_, Self>, run: Option<&Bound<'_, Waits>>) -> Option<Batch> {
        let departure = match run {
            None => slf.get().queue.locked().take(slf.get().caps()),
            Some(run) => nesting::take_awaited(slf, run.get()),
        }?;
        Some(Batch::new(slf, departure.items, departure.waiters))
    }

    /// Takes every batch, due or not.
    fn take_all(slf: &Bound<'_, Self>) -> PyResult<Vec<Batch>> {
        let this = slf.get();
        let mut queue = this.queue.locked();
        queue.flush();
        let all: Vec<_> = std::iter::from_fn(|| queue.take(this.caps())).collect();
        this.unlock(slf.py(), queue)?;
        Ok(all.into_iter().map(|each| Batch::new(slf, each.items, each.waiters)).collect())
    }

    /// Ends a load with this error, as its caller's own choice, unless it has ended.
    #[pyo3(signature = (load, error, /))]
    fn give_up(&self, load: &Bound<'_, Load>, error: &Bound<'_, PyBaseException>) -> PyResult<()> {
        give_up(load, Outcome::Failed(self.failure(error)?)).map(drop)
    }

    /// Fails those of a load's items that are still in the queue. Returns the serial numbers of the
    /// batches that the others left in.
    #[pyo3(signature = (load, error, /))]
    fn shed(
        &self,
        load: &Bound<'_, Load>,
        error: &Bound<'_, PyBaseException>,
    ) -> PyResult<Vec<u32>> {
        let failure = self.failure(error)?;
        let state = load.get().state.locked();
        let (tickets, carriers) =
            (state.whereabouts.tickets.clone(), state.whereabouts.carriers.to_vec());
        drop(state);
        let (waiters, stopped) = self.remove(load, &tickets);
        self.fail_all(load.py(), waiters, &failure).and(stopped).map(|()| carriers)
    }

    /// Whether one of this load's items has not left yet.
    #[pyo3(name = "holds", signature = (load, /))]
    fn holds_any_of(slf: &Bound<'_, Self>, load: &Bound<'_, Load>) -> bool {
        Self::serves(slf, load) && slf.get().holds(load)
    }

    /// Each item that has not left yet, once for each load that wants it.
    fn waiting(&self, py: Python<'_>) -> Vec<(Py<PyAny>, Py<Load>)> {
        let queue = self.queue.locked();
        queue
            .waiters()
            .map(|(item, each)| (item.value.clone_ref(py), each.load.clone_ref(py)))
            .collect()
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.batcher)?;
        self.event_loop.iter().try_for_each(|each| each.traverse(visit))?;
        visit.call(&self.timers)?;
        visit.call(&self.options)?;
        let queue = self.queue.locked();
        queue.partition_keys().try_for_each(|key| visit.call(key))?;
        queue.items().try_for_each(|item| visit.call(&item.value).and(visit.call(&item.key)))?;
        queue.waiters().try_for_each(|(_, waiter)| visit.call(&waiter.load))
    }

    fn __clear__(&self) {
        drop(self.queue.taken());
    }
}
