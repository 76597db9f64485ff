//! A lane: one batcher's waiting batches on one loop, or for all of its threads.
//! `lane_methods.rs` is its face to Python.
//!
//! Where locks nest, the order is: a running batch's `Waits`, a load, a lane's queue, a count.

use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};

use carpool_core::caps::Caps;
use carpool_core::list::{Id, Index};
use carpool_core::pace::Pace;
use carpool_core::queue::{Added, Departure, Origin, Queue};
use pyo3::exceptions::PyBaseException;
use pyo3::intern;
use pyo3::prelude::*;

use crate::batcher::keys::Search;
use crate::batcher::options::{Entry, Item, Options, Settings};
use crate::batcher::shared::{BatcherCore, Counters};
use crate::cpython::context;
use crate::cpython::lock::{Guard, Lock};
use crate::cpython::loop_ref::LoopRef;
use crate::load::outcome::{Failure, Outcome};
use crate::load::state::{Load, Source, Waiter, Whereabouts};
use crate::load::wake;
use crate::timers::Timers;

/// The partition key is `None` for a batcher without partitions.
pub type Waiting = Queue<Option<Py<PyAny>>, Item, Waiter>;

/// A batch that has left, with the key of its partition.
pub struct Departed {
    pub items: Vec<(Item, f64)>,
    pub waiters: Vec<(usize, Waiter)>,
    pub partition: Option<Py<PyAny>>,
}

/// The subclass runs the batches. `_native.pyi` lists what it is asked to do.
#[pyclass(frozen, subclass, module = "carpool._native")]
pub struct Lane {
    pub batcher: Py<BatcherCore>,
    pub event_loop: Option<LoopRef>,
    pub options: Py<Options>,
    pub timers: Py<Timers>,
    pub size: AtomicUsize,
    pub pending: Lock<usize>,
    /// The serial number of the next batch to leave.
    pub serial: AtomicU32,
    pub queue: Lock<Waiting>,
    pub pace: Lock<Pace>,
    /// Called whenever `pending` falls, while somebody waits for that.
    pub on_room: Lock<Option<Py<PyAny>>>,
    /// The context of the load that opened the last batch, if batches follow that.
    pub opener: Lock<Option<Py<PyAny>>>,
}

impl Lane {
    #[inline]
    pub fn settings(&self) -> &Settings {
        &self.options.get().settings
    }

    #[inline]
    pub fn counters(&self) -> Guard<'_, Counters> {
        self.batcher.get().counters.locked()
    }

    /// This lane, as what a load waits for.
    #[inline]
    pub fn source(slf: &Bound<'_, Self>) -> Source {
        Source::Queue(slf.clone().into_any().unbind(), withdraw)
    }

    /// The lane that still owes this load an answer.
    pub fn of<'py>(load: &Bound<'py, Load>) -> Option<Bound<'py, Self>> {
        match &load.get().state.locked().source {
            Some(Source::Queue(lane, _)) => lane.bind(load.py()).cast().ok().cloned(),
            _ => None,
        }
    }

    pub fn serves(slf: &Bound<'_, Self>, load: &Bound<'_, Load>) -> bool {
        matches!(&load.get().state.locked().source, Some(Source::Queue(lane, _)) if lane.is(slf))
    }

    /// An error of this batcher's, which is logged if nobody reads it.
    pub fn failure(&self, error: &Bound<'_, PyBaseException>) -> PyResult<Failure> {
        Ok(Failure::new(error)?.copyable().logged_as(self.settings().name.bind(error.py())))
    }

    /// Counts `count` more loads as pending, unless that would cross `most`.
    #[inline]
    pub fn reserve(&self, count: usize, most: usize) -> bool {
        let mut pending = self.pending.locked();
        let Some(sum) = pending.checked_add(count).filter(|&sum| sum <= most) else { return false };
        *pending = sum;
        drop(pending);
        self.counters().loads += count;
        true
    }

    pub fn make_room(&self, count: usize) {
        self.queue.locked().reserve(count.min(self.size.load(Relaxed)));
    }

    /// Gives each waiter its outcome, whatever happens to another, and wakes them together.
    #[inline]
    pub fn deliver(
        &self,
        py: Python<'_>,
        answers: impl Iterator<Item = (Waiter, Outcome)>,
    ) -> PyResult<()> {
        wake::after(py, |ended| {
            ended.loads.reserve(answers.size_hint().0);
            let (mut answered, mut failed, mut result) = (0, 0, Ok(()));
            for (waiter, outcome) in answers {
                let (position, load) = (waiter.position(), waiter.load);
                let is_error = matches!(outcome, Outcome::Failed(_));
                let wanted = Load::answer(&load.into_bound(py), position, outcome, ended);
                let wanted = wanted.unwrap_or_else(|error| {
                    result = Err(error);
                    true
                });
                answered += usize::from(wanted);
                failed += usize::from(wanted && is_error);
            }
            self.counters().failed += failed;
            self.release(py, answered).and(result)
        })
    }

    pub fn fail_all(
        &self,
        py: Python<'_>,
        waiters: impl IntoIterator<Item = Waiter>,
        failure: &Failure,
    ) -> PyResult<()> {
        let failed = |waiter| (waiter, Outcome::Failed(failure.clone_ref(py)));
        self.deliver(py, waiters.into_iter().map(failed))
    }

    pub fn count_given_up(&self, py: Python<'_>, count: usize) -> PyResult<()> {
        self.counters().cancelled += count;
        self.release(py, count)
    }

    fn release(&self, py: Python<'_>, count: usize) -> PyResult<()> {
        *self.pending.locked() -= count;
        let on_room = self.on_room.locked().as_ref().map(|each| each.clone_ref(py));
        on_room.map_or(Ok(()), |on_room| on_room.call0(py).map(drop))
    }

    #[inline]
    pub fn caps(&self) -> Caps {
        Caps {
            size: self.size.load(Relaxed),
            weight: self.settings().max_weight.unwrap_or(f64::INFINITY),
            adaptive: self.settings().adaptive,
            padded: self.settings().padded,
        }
    }

    /// Gives the entry a slot, or joins the slot of an equal key. Fails only if `__eq__` does,
    /// and then hands the waiter back.
    #[inline(always)]
    pub fn admit(
        &self,
        py: Python<'_>,
        entry: Entry,
        waiter: Waiter,
    ) -> Result<Added, Box<(Waiter, PyErr)>> {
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
    fn admit_comparing(
        &self,
        py: Python<'_>,
        entry: Entry,
        waiter: Waiter,
    ) -> Result<Added, Box<(Waiter, PyErr)>> {
        let (mut partitions, mut keys, mut items) = <(Search, Search, Search)>::default();
        let mut compared = Ok(());
        loop {
            if let Err(error) = compared {
                return Err(Box::new((waiter, error)));
            }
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
                            compared = partitions.compare(key.bind(py), undecided);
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
                        let (own, other) = (entry.item.value.bind(py), &queue.item(slot).value);
                        let found = if entry.is_write && entry.item.key.is_some() {
                            items.find(own, std::iter::once((slot, other)))
                        } else {
                            Ok(Some(slot))
                        };
                        match found {
                            Ok(Some(_)) => {
                                self.counters().deduplicated += usize::from(waiter.retries == 0);
                                let ticket = queue.join(slot, waiter);
                                return Ok(Added { ticket, opened: None, made_due: false });
                            }
                            // A third write that joined the first would be undone by this one.
                            Ok(None) => queue.supersede(slot),
                            Err(undecided) => {
                                drop(queue);
                                compared = items.compare_items(own, undecided);
                                continue;
                            }
                        }
                    }
                    Err(undecided) => {
                        drop(queue);
                        compared = keys.compare(key, undecided);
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

    /// Takes the next due batch or, given a ticket, its batch if that is due.
    pub fn depart(
        &self,
        py: Python<'_>,
        queue: &mut Waiting,
        ticket: Option<Index>,
    ) -> Option<Departed> {
        let Departure { items, waiters, partition } = match ticket {
            None => queue.take(self.caps()),
            Some(ticket) => queue.take_for(ticket, self.caps()),
        }?;
        let partition = match partition {
            Origin::Emptied(key) => key,
            Origin::Remains(at) => queue.partition_key(at).as_ref().map(|key| key.clone_ref(py)),
        };
        Some(Departed { items, waiters, partition })
    }

    /// Starts a new batch's one deadline. If that fails the batch is due, or it would never leave.
    pub fn set_deadline(slf: &Bound<'_, Self>, batch: Id) -> PyResult<()> {
        Self::start_timer(slf, batch).or_else(|error| Self::expire(slf, batch).and(Err(error)))
    }

    fn start_timer(slf: &Bound<'_, Self>, batch: Id) -> PyResult<()> {
        let (py, this) = (slf.py(), slf.get());
        if !this.queue.locked().is_open(batch) {
            return Ok(());
        }
        if this.settings().follows_opener {
            let opener = context::copy_current(py)?.unbind();
            let _old = this.opener.locked().replace(opener);
        }
        let max_wait = this.settings().max_wait.unwrap_or_else(|| this.automatic_wait());
        if max_wait == 0.0 {
            return slf.call_method1(intern!(py, "_expire_soon"), (batch,)).map(drop);
        }
        let expire = slf.getattr(intern!(py, "_expire"))?.unbind();
        let argument = batch.into_pyobject(py)?.into_any().unbind();
        let timer = Timers::start(this.timers.bind(py), max_wait, expire, argument)?;
        let mut queue = this.queue.locked();
        queue.set_timer(batch, timer);
        this.unlock(py, queue)
    }

    /// Waiting for company must never be why a load is shed.
    fn automatic_wait(&self) -> f64 {
        let wait = self.pace.locked().wait(&self.options.get().calls.locked()) as f64 / 1e9;
        self.settings().max_queue_time.map_or(wait, |most| wait.min(most / 2.0))
    }

    /// Has the open batches leave as they would with no `max_wait`. On a loop that is a turn later,
    /// so that callers who were just answered can still join them.
    pub fn stop_waiting(slf: &Bound<'_, Self>) -> PyResult<()> {
        let open: Vec<_> = slf.get().queue.locked().open_batches().collect();
        let expire = intern!(slf.py(), "_expire_soon");
        open.into_iter().try_for_each(|batch| slf.call_method1(expire, (batch,)).map(drop))
    }

    pub fn expire(slf: &Bound<'_, Self>, batch: Id) -> PyResult<()> {
        let due = slf.get().queue.locked().expire(batch);
        if due { Self::pump(slf) } else { Ok(()) }
    }

    /// Makes every waiting batch due.
    pub fn hurry(slf: &Bound<'_, Self>) -> PyResult<()> {
        slf.get().queue.locked().flush();
        Self::pump(slf)
    }

    /// Tells the subclass that a batch may be due.
    pub fn pump(slf: &Bound<'_, Self>) -> PyResult<()> {
        let stopped = slf.get().unlock(slf.py(), slf.get().queue.locked());
        slf.call_method0(intern!(slf.py(), "_pump")).and(stopped)
    }

    /// Whether one of this load's items has not left yet.
    pub fn holds(&self, load: &Bound<'_, Load>) -> bool {
        let tickets = &mut load.get().state.locked().whereabouts.tickets;
        let queue = self.queue.locked();
        // Forgetting the stale ones keeps it cheap to ask about a long `load_many` again.
        while tickets.last().is_some_and(|&ticket| !is_held(&queue, ticket, load)) {
            tickets.pop();
        }
        !tickets.is_empty()
    }

    /// Frees whichever of these tickets the load still holds, and returns their waiters.
    pub fn remove(&self, load: &Bound<'_, Load>, tickets: &[Index]) -> (Vec<Waiter>, PyResult<()>) {
        let mut queue = self.queue.locked();
        let mut freed = Vec::new();
        for &ticket in tickets {
            if is_held(&queue, ticket, load) {
                freed.push(queue.withdraw(ticket));
            }
        }
        let stopped = self.unlock(load.py(), queue);
        (freed.into_iter().map(|(waiter, ..)| waiter).collect(), stopped)
    }

    /// Unlocks the queue, and stops the timers that it no longer needs.
    pub fn unlock(&self, py: Python<'_>, mut queue: Guard<'_, Waiting>) -> PyResult<()> {
        let spent = queue.spent_timers();
        drop(queue);
        spent.into_iter().try_for_each(|timer| Timers::stop(self.timers.bind(py), timer).map(drop))
    }
}

/// Tickets are reused, so one may be another load's by now.
pub fn is_held(queue: &Waiting, ticket: Index, load: &Bound<'_, Load>) -> bool {
    queue.waiter(ticket).is_some_and(|waiter| waiter.load.is(load))
}

fn withdraw(
    lane: &Bound<'_, PyAny>,
    load: &Bound<'_, Load>,
    owed: usize,
    Whereabouts { tickets, carriers }: Whereabouts,
) -> PyResult<()> {
    let this = lane.cast::<Lane>()?.get();
    let removed = this.remove(load, &tickets).1;
    this.count_given_up(lane.py(), owed).and(removed)?;
    if this.settings().cancel_abandoned {
        for serial in carriers {
            lane.call_method1(intern!(lane.py(), "_lost_caller"), (serial,))?;
        }
    }
    Ok(())
}
