//! A lane as its Python subclass sees it.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use carpool_core::list::Id;
use pyo3::exceptions::PyBaseException;
use pyo3::prelude::*;
use pyo3::types::PyList;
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
use crate::load::stream::Inbox;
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
        let (pending, serial, queue, pace, on_room, opener) = Default::default();
        let lane = Self {
            batcher,
            event_loop,
            options,
            timers,
            size,
            pending,
            serial,
            queue,
            pace,
            on_room,
            opener,
        };
        lane.make_room(lane.options.get().expected_items());
        Ok(lane)
    }

    /// `BatcherCore.load`, for threaded code, which has no loop to find its lane by.
    #[pyo3(signature = (item, signal, timeout, submits, /))]
    fn load<'py>(
        slf: &Bound<'py, Self>,
        item: Bound<'py, PyAny>,
        signal: Option<Bound<'py, PyAny>>,
        timeout: Option<Bound<'py, PyAny>>,
        submits: bool,
    ) -> PyResult<Bound<'py, Load>> {
        // One who names a signal knows what aborting it does.
        let submits = submits && signal.is_none();
        let mut caller = Caller::here(slf.py(), signal, timeout)?;
        caller.submits = submits;
        admission::one(slf, item, &caller)
    }

    /// Queues an item that nobody waits for, unless `most` loads are pending. If it is not stored,
    /// `lose(item, error)` is called, with no error for one that was cancelled.
    #[pyo3(signature = (item, lose, most, /))]
    fn put<'py>(
        slf: &Bound<'py, Self>,
        item: Bound<'py, PyAny>,
        lose: Py<PyAny>,
        most: usize,
    ) -> PyResult<bool> {
        admission::put(slf, item, lose, most)
    }

    /// Queues a stream's items from its `first` on, unless more than `most` loads would be pending.
    /// Returns their load and their weight.
    #[pyo3(signature = (items, inbox, first, most, /))]
    fn feed<'py>(
        slf: &Bound<'py, Self>,
        items: &Bound<'py, PyList>,
        inbox: Py<Inbox>,
        first: usize,
        most: usize,
    ) -> PyResult<Option<(Bound<'py, Load>, f64)>> {
        admission::feed(slf, items, inbox, first, most)
    }

    /// Has `callback()` called whenever `pending` falls; or, given None, no longer.
    #[pyo3(signature = (callback, /))]
    fn watch_room(&self, callback: Option<Py<PyAny>>) {
        let _old = std::mem::replace(&mut *self.on_room.locked(), callback);
    }

    #[getter]
    fn opener(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        self.opener.locked().as_ref().map(|each| each.clone_ref(py))
    }

    /// Tells the automatic wait that a batch begins to run. Returns the time, for `note_end`.
    #[pyo3(signature = (serial, /))]
    fn note_start(&self, py: Python<'_>, serial: u32) -> PyResult<u64> {
        self.pace.locked().left(serial);
        self.timers.get().now_ns(py)
    }

    #[pyo3(signature = (serial, started, /))]
    fn note_end(slf: &Bound<'_, Self>, serial: u32, started: u64) -> PyResult<()> {
        let this = slf.get();
        let duration = this.timers.get().now_ns(slf.py())?.saturating_sub(started);
        this.options.get().calls.locked().record(duration);
        let releases = this.pace.locked().ended(serial);
        if releases { Self::stop_waiting(slf) } else { Ok(()) }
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
            None => slf.get().depart(slf.py(), &mut slf.get().queue.locked(), None),
            Some(run) => nesting::take_awaited(slf, run.get()),
        }?;
        Some(Batch::new(slf, departure))
    }

    /// Takes every batch, due or not.
    fn take_all(slf: &Bound<'_, Self>) -> PyResult<Vec<Batch>> {
        let this = slf.get();
        let mut queue = this.queue.locked();
        queue.flush();
        let all: Vec<_> = std::iter::from_fn(|| this.depart(slf.py(), &mut queue, None)).collect();
        this.unlock(slf.py(), queue)?;
        Ok(all.into_iter().map(|each| Batch::new(slf, each)).collect())
    }

    /// Ends a load with this error, as its caller's own choice, unless it has ended.
    #[pyo3(signature = (load, error, /))]
    fn give_up(&self, load: &Bound<'_, Load>, error: &Bound<'_, PyBaseException>) -> PyResult<()> {
        give_up(load, Outcome::Failed(self.failure(error)?)).map(drop)
    }

    /// Fails those of a load's items that never left the queue. Returns the serial numbers of the
    /// batches that the others left in.
    #[pyo3(signature = (load, error, /))]
    fn shed(
        &self,
        load: &Bound<'_, Load>,
        error: &Bound<'_, PyBaseException>,
    ) -> PyResult<Vec<u32>> {
        let failure = self.failure(error)?;
        let state = load.get().state.locked();
        let (mut tickets, carriers) =
            (state.whereabouts.tickets.clone(), state.whereabouts.carriers.to_vec());
        let queue = self.queue.locked();
        tickets.retain(|ticket| queue.waiter(*ticket).is_some_and(|each| each.retries == 0));
        drop((state, queue));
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
        visit.call(&*self.on_room.locked())?;
        visit.call(&*self.opener.locked())?;
        let queue = self.queue.locked();
        queue.partition_keys().try_for_each(|key| visit.call(key))?;
        queue.items().try_for_each(|item| visit.call(&item.value).and(visit.call(&item.key)))?;
        queue.waiters().try_for_each(|(_, waiter)| visit.call(&waiter.load))
    }

    fn __clear__(&self) {
        drop((self.queue.taken(), self.on_room.taken(), self.opener.taken()));
    }
}
