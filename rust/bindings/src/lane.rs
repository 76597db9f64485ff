//! A lane: one batcher's waiting batches on one loop, or for all of its threads.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

use carpool_core::list::{Id, Index};
use carpool_core::queue::{Added, Caps, Queue};
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit, intern};

use crate::batch::Batch;
use crate::batcher::{BatcherCore, Counters};
use crate::entry::{Entry, Item, Options};
use crate::keys::Search;
use crate::load::Load;
use crate::lock::Lock;
use crate::timers::Timers;

/// A load, and which of its items this is.
pub struct Waiter {
    pub load: Py<Load>,
    pub position: usize,
}

/// The partition key is `None` for a batcher without partitions.
type Waiting = Queue<Option<Py<PyAny>>, Item, Waiter>;

/// The subclass runs the batches. It is asked to `_pump()` whenever one may be due, to
/// `_expire_soon(id)` a batch when there are no timers, and for the `_refusal(count)` of loads
/// past `max_pending`.
#[pyclass(frozen, subclass, module = "carpool._native")]
pub struct Lane {
    batcher: Py<BatcherCore>,
    pub event_loop: Option<Py<PyAny>>,
    pub options: Options,
    /// `None` when `max_wait` is zero.
    timers: Option<Py<Timers>>,
    size: AtomicUsize,
    pending: AtomicUsize,
    queue: Mutex<Waiting>,
}

impl Lane {
    pub fn counters(&self) -> &Counters {
        &self.batcher.get().counters
    }

    /// Counts `count` more loads as pending, unless that would cross `max_pending`.
    #[inline]
    pub fn reserve(&self, count: usize) -> bool {
        let most = self.options.max_pending.unwrap_or(usize::MAX);
        let add = |pending: usize| pending.checked_add(count).filter(|&sum| sum <= most);
        let reserved = self.pending.fetch_update(Relaxed, Relaxed, add).is_ok();
        if reserved {
            self.counters().loads.fetch_add(count, Relaxed);
        }
        reserved
    }

    pub fn has_due(&self) -> bool {
        self.queue.locked().has_due()
    }

    pub fn make_room(&self, count: usize) {
        self.queue.locked().reserve(count.min(self.size.load(Relaxed)));
    }

    pub fn count_answered(&self, count: usize, failed: usize) {
        self.pending.fetch_sub(count, Relaxed);
        self.counters().failed.fetch_add(failed, Relaxed);
    }

    pub fn count_given_up(&self, count: usize) {
        self.pending.fetch_sub(count, Relaxed);
        self.counters().cancelled.fetch_add(count, Relaxed);
    }

    #[inline]
    fn caps(&self) -> Caps {
        Caps {
            size: self.size.load(Relaxed),
            weight: self.options.max_weight.unwrap_or(f64::INFINITY),
            adaptive: self.options.adaptive,
        }
    }

    /// Gives the entry a slot, or joins the slot of an equal key. Fails only if `__eq__` does.
    #[inline(always)]
    pub fn admit(&self, py: Python<'_>, entry: Entry, waiter: Waiter) -> PyResult<Added> {
        if entry.partition.is_none() {
            let mut queue = self.queue.locked();
            if let Some(partition) = queue.first_partition()
                && entry
                    .hash
                    .is_none_or(|hash| queue.slot_candidates(partition, hash).next().is_none())
            {
                return Ok(queue.add(
                    partition,
                    entry.hash,
                    (entry.item, entry.weight),
                    waiter,
                    self.caps(),
                ));
            }
        }
        self.admit_comparing(py, entry, waiter)
    }

    /// `admit`, where there may be keys to compare.
    #[inline(never)]
    fn admit_comparing(&self, py: Python<'_>, entry: Entry, waiter: Waiter) -> PyResult<Added> {
        let (mut partitions, mut keys) = (Search::default(), Search::default());
        loop {
            let mut queue = self.queue.locked();
            let partition = match &entry.partition {
                None => queue.first_partition(),
                Some((key, hash)) => {
                    let candidates = queue.partition_candidates(*hash);
                    let candidates = candidates.filter_map(|(at, key)| Some((at, key.as_ref()?)));
                    match partitions.find(key.bind(py), candidates) {
                        Ok(found) => found,
                        Err(undecided) => {
                            drop(queue);
                            partitions.compare(key.bind(py), undecided)?;
                            continue;
                        }
                    }
                }
            };
            if let (Some(partition), Some(hash)) = (partition, entry.hash) {
                let key = entry.item.key().bind(py);
                let candidates = queue.slot_candidates(partition, hash);
                match keys.find(key, candidates.map(|(at, item)| (at, item.key()))) {
                    Ok(None) => {}
                    Ok(Some(slot)) => {
                        let ticket = queue.join(slot, waiter);
                        self.counters().deduplicated.fetch_add(1, Relaxed);
                        return Ok(Added { ticket, opened: None, made_due: false });
                    }
                    Err(undecided) => {
                        drop(queue);
                        keys.compare(key, undecided)?;
                        continue;
                    }
                }
            }
            let partition = partition.unwrap_or_else(|| {
                let hash = entry.partition.as_ref().map(|&(_, hash)| hash);
                let key = entry.partition.as_ref().map(|(key, _)| key.clone_ref(py));
                queue.open_partition(hash, key)
            });
            return Ok(queue.add(
                partition,
                entry.hash,
                (entry.item, entry.weight),
                waiter,
                self.caps(),
            ));
        }
    }

    /// Starts a new batch's one deadline, unless it has filled up or emptied already.
    pub fn set_deadline(slf: &Bound<'_, Self>, batch: Id) -> PyResult<()> {
        let (py, this) = (slf.py(), slf.get());
        if !this.queue.locked().is_open(batch) {
            return Ok(());
        }
        let Some(timers) = &this.timers else {
            return slf.call_method1(intern!(py, "_expire_soon"), (batch,)).map(drop);
        };
        let expire = slf.getattr(intern!(py, "_expire"))?.unbind();
        let argument = batch.into_pyobject(py)?.into_any().unbind();
        let timer = Timers::start(timers.bind(py), this.options.max_wait, expire, argument)?;
        let mut queue = this.queue.locked();
        queue.set_timer(batch, timer);
        this.unlock(py, queue)
    }

    /// Tells the subclass that a batch may be due.
    pub fn pump(slf: &Bound<'_, Self>) -> PyResult<()> {
        slf.get().unlock(slf.py(), slf.get().queue.locked())?;
        slf.call_method0(intern!(slf.py(), "_pump")).map(drop)
    }

    /// Frees whichever of these tickets the load still holds.
    pub fn withdraw(&self, load: &Bound<'_, Load>, tickets: &[Index]) -> PyResult<()> {
        let mut queue = self.queue.locked();
        let mut freed = Vec::new();
        for &ticket in tickets {
            if holds(&queue, ticket, load) {
                freed.push(queue.withdraw(ticket));
            }
        }
        self.unlock(load.py(), queue)
    }

    /// Unlocks the queue, and stops the timers that it no longer needs.
    fn unlock(&self, py: Python<'_>, mut queue: MutexGuard<'_, Waiting>) -> PyResult<()> {
        let spent = queue.spent_timers();
        drop(queue);
        let Some(timers) = &self.timers else { return Ok(()) };
        spent.into_iter().try_for_each(|timer| Timers::stop(timers.bind(py), timer).map(drop))
    }
}

fn holds(queue: &Waiting, ticket: Index, load: &Bound<'_, Load>) -> bool {
    queue.waiter(ticket).is_some_and(|waiter| waiter.load.is(load))
}

#[pymethods]
impl Lane {
    #[new]
    #[pyo3(signature = (batcher, options, event_loop, timers, /))]
    fn new(
        batcher: Py<BatcherCore>,
        options: Options,
        event_loop: Option<Py<PyAny>>,
        timers: Option<Py<Timers>>,
    ) -> Self {
        let size = AtomicUsize::new(options.max_size.max(1));
        let (pending, queue) = Default::default();
        Self { batcher, event_loop, options, timers, size, pending, queue }
    }

    /// The loads that are still unanswered, waiting or running.
    #[getter]
    fn pending(&self) -> usize {
        self.pending.load(Relaxed)
    }

    /// Sets the size of the batches to come, up to `max_size`.
    #[pyo3(signature = (size, /))]
    fn resize(&self, size: usize) {
        self.size.store(size.min(self.options.max_size).max(1), Relaxed);
    }

    /// Makes every waiting batch due.
    pub fn flush(slf: &Bound<'_, Self>) -> PyResult<()> {
        slf.get().queue.locked().flush();
        Self::pump(slf)
    }

    #[pyo3(signature = (batch, /))]
    fn _expire(slf: &Bound<'_, Self>, batch: Id) -> PyResult<()> {
        let due = slf.get().queue.locked().expire(batch);
        if due { Self::pump(slf) } else { Ok(()) }
    }

    /// The next due batch or, given a load, a due batch that holds one of its items.
    #[pyo3(signature = (load = None, /))]
    fn take(slf: &Bound<'_, Self>, load: Option<&Bound<'_, Load>>) -> PyResult<Option<Batch>> {
        let (this, caps) = (slf.get(), slf.get().caps());
        let tickets = load.map(|load| (load, load.get().tickets()));
        let mut queue = this.queue.locked();
        let departure = match tickets {
            None => queue.take(caps),
            Some((load, tickets)) => tickets.into_iter().find_map(|ticket| {
                holds(&queue, ticket, load).then(|| queue.take_for(ticket, caps)).flatten()
            }),
        };
        drop(queue);
        let Some(departure) = departure else { return Ok(None) };
        this.counters().batches.fetch_add(1, Relaxed);
        this.counters().items.fetch_add(departure.items.len(), Relaxed);
        Batch::new(slf, departure.items, departure.waiters).map(Some)
    }

    /// Cancels every load that has an item waiting.
    fn drop_waiting(slf: &Bound<'_, Self>) -> PyResult<()> {
        let this = slf.get();
        let mut queue = this.queue.locked();
        queue.flush();
        let dropped: Vec<_> = std::iter::from_fn(|| queue.take(this.caps())).collect();
        this.unlock(slf.py(), queue)?;
        dropped
            .into_iter()
            .try_for_each(|each| Batch::new(slf, each.items, each.waiters)?.cancel(slf.py()))
    }

    /// Whether one of this load's items has not left yet.
    #[pyo3(signature = (load, /))]
    pub fn holds(&self, load: &Bound<'_, Load>) -> bool {
        let tickets = load.get().tickets();
        let queue = self.queue.locked();
        tickets.into_iter().any(|ticket| holds(&queue, ticket, load))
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
        visit.call(&self.event_loop)?;
        visit.call(&self.timers)?;
        self.options.traverse(visit)?;
        let queue = self.queue.locked();
        queue.partition_keys().try_for_each(|key| visit.call(key))?;
        queue.items().try_for_each(|item| visit.call(&item.value).and(visit.call(&item.key)))?;
        queue.waiters().try_for_each(|(_, waiter)| visit.call(&waiter.load))
    }

    fn __clear__(&self) {
        drop(self.queue.taken());
    }
}
