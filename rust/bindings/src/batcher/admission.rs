//! From the caller to a slot, with no Python bytecode on the way.

use std::sync::atomic::Ordering::SeqCst;

use carpool_core::list::Index;
use carpool_core::queue::Added;
use pyo3::exceptions::PyException;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyString};

use crate::batcher::caller::{Caller, is_observed};
use crate::batcher::lane::Lane;
use crate::batcher::options::{Entry, Item};
use crate::batcher::shared::BatcherCore;
use crate::cpython::context;
use crate::cpython::loop_ref::LoopRef;
use crate::load::outcome::{Failure, Outcome};
use crate::load::state::{Load, State, Waiter};
use crate::load::stream::Inbox;
use crate::load::ties::Tie;
use crate::load::wake::give_up;
use crate::timers::{Timers, nanoseconds};

#[inline]
pub fn one<'py>(
    lane: &Bound<'py, Lane>,
    item: Bound<'py, PyAny>,
    caller: &Caller<'py>,
) -> PyResult<Bound<'py, Load>> {
    if let Some(reason) = caller.aborted()? {
        return refuse(lane, 1, Refusal::Aborted(reason));
    }
    let entry = match lane.get().settings().entry(item) {
        Ok(entry) => entry,
        Err(error) => return refuse(lane, 1, Refusal::Invalid(own_error(lane, error)?)),
    };
    let (event_loop, since) = loop_and_time(lane)?;
    let load = Load::single(lane.py(), event_loop, since, Some(Lane::source(lane)))?;
    if !lane.get().reserve(1, lane.get().settings().max_pending.unwrap_or(usize::MAX)) {
        return refuse(lane, 1, Refusal::Full);
    }
    enqueue(lane, load, caller, |load| place_one(lane, load, entry))
}

/// An error from `key` and its kin is raised: this caller is still here to be told.
pub fn put<'py>(
    lane: &Bound<'py, Lane>,
    item: Bound<'py, PyAny>,
    lose: Py<PyAny>,
    most: usize,
) -> PyResult<bool> {
    let caller = Caller::putting(lane.py())?;
    let entry = Entry { is_write: true, ..lane.get().settings().entry(item.clone())? };
    let (event_loop, since) = loop_and_time(lane)?;
    let load = Load::single(lane.py(), event_loop, since, Some(Lane::source(lane)))?;
    Load::tie(&load, Tie::Put(item.unbind(), lose))?;
    if !lane.get().reserve(1, most) {
        return Ok(false);
    }
    enqueue(lane, load, &caller, |load| place_one(lane, load, entry)).map(|_| true)
}

/// An error from `key` and its kin is that item's result.
pub fn feed<'py>(
    lane: &Bound<'py, Lane>,
    items: &Bound<'py, PyList>,
    inbox: Py<Inbox>,
    first: usize,
    most: usize,
) -> PyResult<Option<(Bound<'py, Load>, f64)>> {
    let caller = Caller::here(lane.py(), None, None)?;
    let entries = entries(lane, items, usize::MAX)?;
    let count = entries.len();
    if let Some(reason) = caller.aborted()? {
        return refuse(lane, count, Refusal::Aborted(reason)).map(|load| Some((load, 0.0)));
    }
    let weight = entries.iter().flatten().map(|entry| entry.weight).sum();
    let load = create(lane, State::streamed(Lane::source(lane), count, inbox, first))?;
    if !lane.get().reserve(count, most) {
        return Ok(None);
    }
    enqueue(lane, load, &caller, |load| place_all(lane, load, entries))
        .map(|load| Some((load, weight)))
}

/// Queues items that are to be retried. Their loads are still pending, and keep their ties.
pub fn again(
    lane: &Bound<'_, Lane>,
    callers: Vec<((Item, f64), Waiter)>,
    partition: Option<&Py<PyAny>>,
) -> PyResult<()> {
    let (py, this) = (lane.py(), lane.get());
    let (mut opened, mut result) = (Vec::new(), Ok(()));
    for (item, waiter) in callers.into_iter().filter(|(_, each)| !each.load.get().gave_up()) {
        let load = waiter.load.bind(py).clone();
        let is_write = !this.settings().results || load.get().state.locked().is_put();
        let entry = match this.settings().entry_again(py, item, partition) {
            Ok(entry) => Ok(Entry { is_write, ..entry }),
            Err(error) => Err(this.failure(error.into_value(py).bind(py))?),
        };
        let placed = place(lane, waiter, entry).and_then(|added| {
            let Some(added) = added else { return Ok(()) };
            opened.extend(added.opened);
            keep_tickets(lane, &load, &[added.ticket])
        });
        result = placed.and(result);
    }
    for batch in opened {
        result = Lane::set_deadline(lane, batch).and(result);
    }
    let closed = this.batcher.get().closed.load(SeqCst);
    if closed { Lane::hurry(lane) } else { Lane::pump(lane) }.and(result)
}

fn entries(
    lane: &Bound<'_, Lane>,
    items: &Bound<'_, PyAny>,
    most: usize,
) -> PyResult<Vec<Result<Entry, Failure>>> {
    let mut entries =
        Vec::with_capacity(items.cast::<PyList>().map_or(0, |all| all.len().min(most)));
    for item in items.try_iter()?.take(most) {
        entries.push(match lane.get().settings().entry(item?) {
            Ok(entry) => Ok(entry),
            Err(error) => Err(own_error(lane, error)?),
        });
    }
    Ok(entries)
}

/// User code sees every item before the first is queued, so that an error there queues none.
pub fn many<'py>(
    lane: &Bound<'py, Lane>,
    items: &Bound<'py, PyAny>,
    caller: &Caller<'py>,
    return_exceptions: bool,
) -> PyResult<Bound<'py, Load>> {
    let (py, settings) = (lane.py(), lane.get().settings());
    let most = settings.max_pending.unwrap_or(usize::MAX);
    // One item past `max_pending` is enough to refuse them, however many more there are.
    let entries = entries(lane, items, most.saturating_add(1))?;
    let count = entries.len();
    if let Some(reason) = caller.aborted()? {
        return refuse(lane, count, Refusal::Aborted(reason));
    }
    if !return_exceptions && let Some(failure) = entries.iter().find_map(|each| each.as_ref().err())
    {
        return refuse(lane, count, Refusal::Invalid(failure.clone_ref(py)));
    }
    if count == 0 {
        return create(lane, State::ended(Outcome::Value(PyList::empty(py).into_any().unbind())));
    }
    let load = create(lane, State::many(Lane::source(lane), count, return_exceptions))?;
    if !lane.get().reserve(count, most) {
        return refuse(lane, count, Refusal::Full);
    }
    enqueue(lane, load, caller, |load| place_all(lane, load, entries))
}

fn create<'py>(lane: &Bound<'py, Lane>, state: State) -> PyResult<Bound<'py, Load>> {
    let (event_loop, since) = loop_and_time(lane)?;
    Load::create(lane.py(), event_loop, since, state)
}

/// A new load's loop, and the time if anything needs to know it.
#[inline(always)]
fn loop_and_time(lane: &Bound<'_, Lane>) -> PyResult<(Option<LoopRef>, Option<u64>)> {
    let (py, this) = (lane.py(), lane.get());
    let timed = this.settings().timed || is_observed();
    let since = timed.then(|| this.timers.get().now_ns(py)).transpose()?;
    Ok((this.event_loop.as_ref().map(|each| each.clone_ref(py)), since))
}

/// A caller who gets an exception, such as `KeyboardInterrupt`, has no load: so that is given up.
#[inline(always)]
fn enqueue<'py>(
    lane: &Bound<'py, Lane>,
    load: Bound<'py, Load>,
    caller: &Caller<'py>,
    place: impl FnOnce(&Bound<'py, Load>) -> PyResult<()>,
) -> PyResult<Bound<'py, Load>> {
    let queued = BatcherCore::check_inherited(lane.get().batcher.bind(lane.py()))
        .and_then(|()| caller.announce(&load, &load))
        .and_then(|()| place(&load))
        .and_then(|()| start_waiting(lane, &load, caller));
    match queued {
        Ok(()) => Ok(load),
        Err(error) => give_up(&load, Outcome::Cancelled(None)).and(Err(error)),
    }
}

#[inline(always)]
fn start_waiting<'py>(
    lane: &Bound<'py, Lane>,
    load: &Bound<'py, Load>,
    caller: &Caller<'py>,
) -> PyResult<()> {
    let (py, this) = (lane.py(), lane.get());
    if caller.has_signal() && (caller.submits || !this.settings().results) {
        Load::tie(load, Tie::Write(this.settings().name.clone_ref(py)))?;
    }
    if this.settings().keeps_origins {
        Load::tie(load, Tie::Origin(context::copy_current(py)?.unbind()))?;
    }
    caller.obey(load)?;
    if let Some(seconds) = caller.timeout {
        let now = this.timers.get().now_ns(py)?;
        start_timer(lane, load, intern!(py, "_timed_out"), now, seconds)?;
    }
    if let (Some(seconds), Some(since)) = (this.settings().max_queue_time, load.get().since) {
        start_timer(lane, load, intern!(py, "_overdue"), since, seconds)?;
    }
    if caller.batch.is_some() {
        // The batch that made this load may be the one that the open batches wait for.
        let was_waiting = this.pace.locked().stop_waiting();
        if was_waiting {
            Lane::stop_waiting(lane)?;
        }
        // Its batch may be able to leave only in the place of the batch that waits for it.
        if this.settings().queues {
            lane.call_method0(intern!(py, "_queued_by_a_batch"))?;
        }
    }
    // A load that got in while the batcher closes must not wait for its deadline.
    if this.batcher.get().closed.load(SeqCst) { Lane::hurry(lane) } else { Ok(()) }
}

/// Calls the lane's `method` with `(load, seconds)` that long after `start`, unless the load ends.
fn start_timer(
    lane: &Bound<'_, Lane>,
    load: &Bound<'_, Load>,
    method: &Bound<'_, PyString>,
    start: u64,
    seconds: f64,
) -> PyResult<()> {
    let timers = lane.get().timers.bind(lane.py());
    let argument = (load, seconds).into_pyobject(lane.py())?.into_any().unbind();
    let deadline = start.saturating_add(nanoseconds(seconds)?);
    let id = Timers::insert(timers, deadline, (lane.getattr(method)?.unbind(), argument))?;
    Load::tie(load, Tie::Timer(timers.clone().unbind(), id))
}

#[inline(always)]
fn place_one(lane: &Bound<'_, Lane>, load: &Bound<'_, Load>, entry: Entry) -> PyResult<()> {
    let Some(added) = place(lane, Waiter::new(load, 0), Ok(entry))? else { return Ok(()) };
    keep_tickets(lane, load, &[added.ticket])?;
    let timed = added.opened.map_or(Ok(()), |batch| Lane::set_deadline(lane, batch));
    if added.made_due { Lane::pump(lane).and(timed) } else { timed }
}

/// Queues the entries as if they were loaded one after another: each batch leaves as it fills.
fn place_all(
    lane: &Bound<'_, Lane>,
    load: &Bound<'_, Load>,
    entries: Vec<Result<Entry, Failure>>,
) -> PyResult<()> {
    let (mut tickets, mut opened) = (Vec::with_capacity(entries.len()), Vec::new());
    lane.get().make_room(entries.len());
    let placed = entries.into_iter().enumerate().try_for_each(|(position, entry)| {
        let Some(added) = place(lane, Waiter::new(load, position), entry)? else { return Ok(()) };
        tickets.push(added.ticket);
        opened.extend(added.opened);
        if added.made_due { Lane::pump(lane) } else { Ok(()) }
    });
    let mut result = keep_tickets(lane, load, &tickets).and(placed);
    for batch in opened {
        result = Lane::set_deadline(lane, batch).and(result);
    }
    result
}

/// Notes where the load waits, unless it has given up meanwhile: then it leaves those places.
#[inline(always)]
fn keep_tickets(lane: &Bound<'_, Lane>, load: &Bound<'_, Load>, tickets: &[Index]) -> PyResult<()> {
    let mut state = load.get().state.locked();
    if load.get().gave_up() {
        drop(state);
        return lane.get().remove(load, tickets).1;
    }
    match tickets {
        &[ticket] => state.whereabouts.tickets.push(ticket),
        _ => state.whereabouts.tickets.extend(tickets.iter().rev().copied()),
    }
    Ok(())
}

/// Queues one of a load's items, or answers it with its own error.
#[inline(always)]
fn place(
    lane: &Bound<'_, Lane>,
    waiter: Waiter,
    entry: Result<Entry, Failure>,
) -> PyResult<Option<Added>> {
    let py = lane.py();
    let (waiter, failure) = match entry {
        Ok(entry) => match lane.get().admit(py, entry, waiter) {
            Ok(added) => return Ok(Some(added)),
            Err(refused) => (refused.0, own_error(lane, refused.1)?),
        },
        Err(failure) => (waiter, failure),
    };
    lane.get().fail_all(py, [waiter], &failure).map(|()| None)
}

/// An `Exception` from `key`, `weight`, `partition`, `__hash__` or `__eq__` is that load's own.
/// Anything else, such as `KeyboardInterrupt`, is raised.
#[cold]
fn own_error(lane: &Bound<'_, Lane>, error: PyErr) -> PyResult<Failure> {
    let py = lane.py();
    if !error.is_instance_of::<PyException>(py) {
        return Err(error);
    }
    lane.get().failure(error.into_value(py).bind(py))
}

enum Refusal {
    Aborted(Failure),
    Invalid(Failure),
    Full,
}

/// A load that ends before it queues.
#[cold]
fn refuse<'py>(lane: &Bound<'py, Lane>, count: usize, why: Refusal) -> PyResult<Bound<'py, Load>> {
    let aborted = matches!(why, Refusal::Aborted(_));
    let failure = match why {
        Refusal::Aborted(failure) | Refusal::Invalid(failure) => failure,
        Refusal::Full => {
            let error = lane.call_method1(intern!(lane.py(), "_refusal"), (count,))?;
            lane.get().failure(error.cast()?)?
        }
    };
    let mut counters = lane.get().counters();
    counters.loads += count;
    if aborted {
        counters.cancelled += count;
    } else {
        counters.failed += count;
    }
    drop(counters);
    create(lane, State::ended(Outcome::Failed(failure)))
}
