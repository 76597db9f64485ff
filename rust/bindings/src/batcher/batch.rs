//! A batch that has left its lane, until its callers are answered.

use std::collections::BTreeMap;
use std::mem::take;
use std::sync::atomic::Ordering::Relaxed;

use carpool_core::caps::Fill;
use pyo3::exceptions::{PyBaseException, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyList, PySet};
use pyo3::{PyTraverseError, PyVisit};

use crate::batcher::admission;
use crate::batcher::lane::{Departed, Lane};
use crate::batcher::options::Item;
use crate::batcher::results::{addresses, is_permuted};
use crate::cpython::lock::Lock;
use crate::load::outcome::{Failure, Outcome};
use crate::load::state::{Load, Waiter};
use crate::load::ties::Tie;
use crate::load::wake;
use crate::timers::nanoseconds;

/// The first of `resolve`, `fail`, `cancel` and `halve` takes the callers; later calls find none.
#[pyclass(frozen, module = "carpool._native")]
pub struct Batch {
    lane: Py<Lane>,
    #[pyo3(get)]
    partition: Option<Py<PyAny>>,
    /// The halves of a batch share its serial number.
    #[pyo3(get)]
    serial: u32,
    /// Whether this is a half or was held back, so that its items were sent and counted once already.
    resent: bool,
    cargo: Lock<Cargo>,
}

#[derive(Default)]
struct Cargo {
    items: Vec<(Item, f64)>,
    /// Each waiter after the position of its item, in the order of `items`.
    waiters: Vec<(usize, Waiter)>,
    /// The waiters before this index are known to have given up.
    first_wanted: usize,
    /// Once it is sent, its items stay as they are, or its results would not line up.
    sent: bool,
}

impl Batch {
    pub fn new(lane: &Bound<'_, Lane>, Departed { items, waiters, partition }: Departed) -> Self {
        let serial = lane.get().serial.fetch_add(1, Relaxed);
        lane.get().options.get().note_batch(items.len());
        for same in waiters.chunk_by(|(_, one), (_, other)| one.load.is(&other.load)) {
            let carriers = &mut same[0].1.load.get().state.locked().whereabouts.carriers;
            if carriers.last() != Some(&serial) {
                carriers.push(serial);
            }
        }
        let cargo = Lock::new(Cargo { items, waiters, ..Cargo::default() });
        Self { lane: lane.clone().unbind(), partition, serial, resent: false, cargo }
    }

    fn part(&self, py: Python<'_>, items: Vec<(Item, f64)>, waiters: Vec<(usize, Waiter)>) -> Self {
        Self {
            lane: self.lane.clone_ref(py),
            partition: self.partition.as_ref().map(|key| key.clone_ref(py)),
            serial: self.serial,
            resent: true,
            cargo: Lock::new(Cargo { items, waiters, ..Cargo::default() }),
        }
    }

    /// Takes each waiter, with its item.
    fn take_callers(&self, py: Python<'_>) -> Vec<((Item, f64), Waiter)> {
        let Cargo { items, waiters, .. } = self.cargo.taken();
        let item = |at: usize| (items[at].0.clone_ref(py), items[at].1);
        waiters.into_iter().map(|(at, waiter)| (item(at), waiter)).collect()
    }

    /// Takes the waiters that were put, and leaves the loads.
    fn take_puts(&self) -> Vec<Waiter> {
        let all = self.take_waiters().into_iter();
        let (puts, loads): (Vec<_>, _) =
            all.partition(|(_, each)| each.load.get().state.locked().is_put());
        let mut cargo = self.cargo.locked();
        (cargo.waiters, cargo.first_wanted) = (loads, 0);
        puts.into_iter().map(|(_, waiter)| waiter).collect()
    }

    fn take_waiters(&self) -> Vec<(usize, Waiter)> {
        take(&mut self.cargo.locked().waiters)
    }

    /// Unless the batch is sent, takes these waiters out, with the items that only they wanted.
    fn unload(&self, leaves: impl Fn(&Waiter) -> bool) -> Vec<Waiter> {
        let mut cargo = self.cargo.locked();
        let all_stay = || !cargo.waiters.iter().any(|(_, each)| leaves(each));
        if cargo.sent || (!cargo.waiters.is_empty() && all_stay()) {
            return Vec::new();
        }
        let Cargo { items, waiters, .. } = take(&mut *cargo);
        let mut items: Vec<_> = items.into_iter().map(Some).collect();
        let mut left = Vec::new();
        for (at, waiter) in waiters {
            if leaves(&waiter) {
                left.push(waiter);
                continue;
            }
            cargo.items.extend(items[at].take());
            let at = cargo.items.len() - 1;
            cargo.waiters.push((at, waiter));
        }
        drop(cargo);
        left
    }

    /// One of the things that each caller's load is tied to, also for the callers that follow one.
    fn tied(&self, py: Python<'_>, pick: fn(&Tie) -> Option<&Py<PyAny>>) -> Vec<Py<PyAny>> {
        let (mut loads, mut found) = (self.loads(py), Vec::new());
        let mut next = 0;
        while let Some(load) = loads.get(next).map(|load| load.clone_ref(py)) {
            let state = load.get().state.locked();
            found.extend(state.ties.iter().filter_map(pick).map(|each| each.clone_ref(py)));
            loads.extend(state.followers.iter().map(|each| each.load.clone_ref(py)));
            next += 1;
        }
        found
    }

    fn loads(&self, py: Python<'_>) -> Vec<Py<Load>> {
        let cargo = self.cargo.locked();
        let runs = cargo.waiters.chunk_by(|(_, one), (_, other)| one.load.is(&other.load));
        runs.map(|same| same[0].1.load.clone_ref(py)).collect()
    }
}

#[pymethods]
impl Batch {
    fn __len__(&self) -> usize {
        self.cargo.locked().items.len()
    }

    /// A new list of the items.
    fn items(&self, py: Python<'_>) -> Vec<Py<PyAny>> {
        self.cargo.locked().items.iter().map(|(item, _)| item.value.clone_ref(py)).collect()
    }

    fn keys(&self, py: Python<'_>) -> Vec<Py<PyAny>> {
        self.cargo.locked().items.iter().map(|(item, _)| item.key().clone_ref(py)).collect()
    }

    #[getter]
    fn weight(&self) -> f64 {
        let fill: Fill = self.cargo.locked().items.iter().map(|&(_, weight)| weight).collect();
        fill.weight(self.lane.get().settings().padded)
    }

    /// Whether any caller still waits for it.
    #[getter]
    fn wanted(&self) -> bool {
        let Cargo { waiters, first_wanted, .. } = &mut *self.cargo.locked();
        let rest = waiters.iter().skip(*first_wanted);
        *first_wanted += rest.take_while(|(_, each)| each.load.get().gave_up()).count();
        *first_wanted < waiters.len()
    }

    #[getter]
    fn sent(&self) -> bool {
        self.cargo.locked().sent
    }

    /// The seconds since its oldest load was made, of those that kept their time.
    fn queue_time(&self, py: Python<'_>) -> PyResult<f64> {
        let now = self.lane.get().timers.get().now_ns(py)?;
        let cargo = self.cargo.locked();
        let oldest = cargo.waiters.iter().filter_map(|(_, each)| each.load.get().since).min();
        Ok(oldest.map_or(0.0, |since| now.saturating_sub(since) as f64 / 1e9))
    }

    /// The contexts that its callers had, of those that kept one.
    fn contexts(&self, py: Python<'_>) -> Vec<Py<PyAny>> {
        self.tied(py, Tie::context)
    }

    /// The context of its first load, if that kept one.
    fn origin(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        let first = self.cargo.locked().waiters.first().map(|(_, each)| each.load.clone_ref(py))?;
        let state = first.get().state.locked();
        state.ties.iter().find_map(Tie::origin).map(|each| each.clone_ref(py))
    }

    /// The running batches that are among its callers.
    fn makers<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PySet>> {
        PySet::new(py, self.tied(py, Tie::maker))
    }

    /// Unless it is sent, drops the items that nobody wants any more. Returns how many are left.
    fn trim(&self) -> usize {
        self.unload(|each| each.load.get().gave_up());
        self.__len__()
    }

    /// Unless it was ever sent, fails the loads that have waited for `max_queue_time`.
    #[pyo3(signature = (error, /))]
    fn shed(&self, error: &Bound<'_, PyBaseException>) -> PyResult<()> {
        let (py, lane) = (error.py(), self.lane.get());
        let Some(seconds) = lane.settings().max_queue_time.filter(|_| !self.resent) else {
            return Ok(());
        };
        let failure = lane.failure(error)?;
        let latest = lane.timers.get().now_ns(py)?.checked_sub(nanoseconds(seconds)?);
        lane.fail_all(
            py,
            self.unload(|each| each.retries == 0 && each.load.get().since <= latest),
            &failure,
        )
    }

    /// Trims it for the last time, and returns the items for the bulk call.
    fn send(&self, py: Python<'_>) -> Vec<Py<PyAny>> {
        self.unload(|each| each.load.get().gave_up());
        let mut cargo = self.cargo.locked();
        if !std::mem::replace(&mut cargo.sent, true) && !self.resent && !cargo.items.is_empty() {
            let mut counters = self.lane.get().counters();
            counters.batches += 1;
            counters.items += cargo.items.len();
        }
        drop(cargo);
        self.items(py)
    }

    /// Gives each caller the entry at its item's position. For an exception there, each gets what
    /// `for_callers` makes of it: an error to fail with, or a result of its own.
    #[pyo3(signature = (results, for_callers, /))]
    fn resolve(&self, results: &Bound<'_, PyList>, for_callers: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, lane) = (results.py(), self.lane.get());
        let entry = |at| {
            let entry = results.get_item(at)?;
            if !entry.is_instance_of::<PyBaseException>() {
                return Ok(Outcome::Value(entry.unbind()));
            }
            let own = for_callers.call1((entry,))?;
            match own.cast() {
                Ok(error) => lane.failure(error).map(Outcome::Failed),
                Err(_) => Ok(Outcome::Value(own.unbind())),
            }
        };
        let outcome = |at| {
            let failed = |error| Failure::caught(py, error).map(Outcome::Failed);
            entry(at).or_else(failed).unwrap_or(Outcome::Cancelled(None))
        };
        lane.deliver(py, self.take_waiters().into_iter().map(|(at, waiter)| (waiter, outcome(at))))
    }

    /// Whether the bulk call changed the order of this list, which it got from `send`.
    #[pyo3(signature = (given, /))]
    fn reordered(&self, given: &Bound<'_, PyList>) -> bool {
        let given = addresses(given);
        is_permuted(
            self.cargo.locked().items.iter().map(|(item, _)| item.value.as_ptr().addr()),
            &given,
        )
    }

    /// Answers the items that were put: they are stored, or else lost to this error.
    #[pyo3(signature = (error, /))]
    fn answer_puts(
        &self,
        py: Python<'_>,
        error: Option<&Bound<'_, PyBaseException>>,
    ) -> PyResult<()> {
        let lane = self.lane.get();
        match error.map(|error| lane.failure(error)).transpose()? {
            Some(failure) => lane.fail_all(py, self.take_puts(), &failure),
            None => lane.deliver(
                py,
                self.take_puts().into_iter().map(|each| (each, Outcome::Value(py.None()))),
            ),
        }
    }

    /// For each caller: its item's position, its retries, and when it loaded, in seconds. None for
    /// one that has left.
    fn callers(&self) -> Vec<Option<(usize, u32, f64)>> {
        let caller = |(at, each): &(usize, Waiter)| {
            let load = each.load.get();
            (!load.gave_up()).then(|| (*at, each.retries, load.since.unwrap_or(0) as f64 / 1e9))
        };
        self.cargo.locked().waiters.iter().map(caller).collect()
    }

    /// Moves each of `callers()` that has a number here to that one of the batches it returns.
    #[pyo3(signature = (numbers, /))]
    fn hold_back(&self, py: Python<'_>, numbers: Vec<Option<u32>>) -> Vec<Self> {
        let mut held: BTreeMap<u32, Cargo> = BTreeMap::new();
        let mut cargo = self.cargo.locked();
        let numbers = numbers.into_iter().chain(std::iter::repeat(None));
        cargo.first_wanted = 0;
        for ((at, mut waiter), number) in take(&mut cargo.waiters).into_iter().zip(numbers) {
            let Some(number) = number else {
                cargo.waiters.push((at, waiter));
                continue;
            };
            let Cargo { items, waiters, .. } = held.entry(number).or_default();
            waiter.retries = waiter.retries.saturating_add(1);
            waiters.push((items.len(), waiter));
            items.push((cargo.items[at].0.clone_ref(py), cargo.items[at].1));
        }
        drop(cargo);
        held.into_values().map(|each| self.part(py, each.items, each.waiters)).collect()
    }

    /// Queues the callers of a batch that was held back.
    fn requeue(&self, py: Python<'_>) -> PyResult<()> {
        admission::again(self.lane.bind(py), self.take_callers(py), self.partition.as_ref())
    }

    /// With `quietly`, the error is not logged for each caller who never reads it.
    #[pyo3(signature = (error, /, *, quietly = false))]
    fn fail(&self, error: &Bound<'_, PyBaseException>, quietly: bool) -> PyResult<()> {
        let failure = if quietly { Failure::new(error) } else { self.lane.get().failure(error) };
        let (py, failure) = (error.py(), failure?);
        let waiters = self.take_waiters().into_iter().map(|(_, waiter)| waiter);
        self.lane.get().fail_all(py, waiters, &failure)
    }

    fn cancel(&self, py: Python<'_>) -> PyResult<()> {
        wake::after(py, |ended| {
            for (_, waiter) in self.take_waiters() {
                let (position, load) = (waiter.position(), waiter.load.into_bound(py));
                // A `load_many` that has failed already is still owed this item.
                if !Load::leave(&load, Outcome::Cancelled(None), ended)?
                    && Load::answer(&load, position, Outcome::Cancelled(None), ended)?
                {
                    self.lane.get().count_given_up(py, 1)?;
                }
            }
            Ok(())
        })
    }

    /// Hands the callers over to two batches, of the first and the second half of the items.
    fn halve(&self, py: Python<'_>) -> PyResult<(Self, Self)> {
        if self.__len__() < 2 {
            return Err(PyValueError::new_err("a batch of one item has no halves"));
        }
        let Cargo { mut items, mut waiters, .. } = self.cargo.taken();
        let middle = items.len() / 2;
        let later_items = items.split_off(middle);
        let mut later = waiters.split_off(waiters.partition_point(|&(at, _)| at < middle));
        later.iter_mut().for_each(|(at, _)| *at -= middle);
        Ok((self.part(py, items, waiters), self.part(py, later_items, later)))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.lane)?;
        visit.call(&self.partition)?;
        let Cargo { items, waiters, .. } = &*self.cargo.locked();
        items
            .iter()
            .try_for_each(|(item, _)| visit.call(&item.value).and(visit.call(&item.key)))?;
        waiters.iter().try_for_each(|(_, waiter)| visit.call(&waiter.load))
    }

    fn __clear__(&self) {
        drop(self.cargo.taken());
    }
}
