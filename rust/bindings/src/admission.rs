//! From the caller to a slot, with no Python bytecode on the way.

use std::sync::atomic::Ordering::Relaxed;

use carpool_core::queue::Added;
use pyo3::exceptions::PyException;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::caller::Caller;
use crate::entry::Entry;
use crate::lane::{Lane, Waiter};
use crate::load::Load;
use crate::outcome::{Failure, Outcome};
use crate::wake::Woken;

#[inline]
pub fn one<'py>(
    lane: &Bound<'py, Lane>,
    item: Bound<'py, PyAny>,
    caller: &Caller<'py>,
) -> PyResult<Bound<'py, Load>> {
    if let Some(reason) = caller.aborted()? {
        return refuse(lane, 1, Refusal::Aborted(reason));
    }
    let entry = match lane.get().options.entry(item) {
        Ok(entry) => entry,
        Err(error) => return refuse(lane, 1, Refusal::Invalid(own_error(lane.py(), error)?)),
    };
    let load = Load::one(lane)?;
    if !lane.get().reserve(1) {
        return refuse(lane, 1, Refusal::Full);
    }
    caller.announce(&load, &load)?;
    if let Some(added) = place(lane, &load, 0, Ok(entry))? {
        load.get().keep_tickets(&[added.ticket]);
        if let Some(batch) = added.opened {
            Lane::set_deadline(lane, batch)?;
        }
        if added.made_due {
            Lane::pump(lane)?;
        }
    }
    caller.wait(&load, &load)?;
    Ok(load)
}

/// User code sees every item before the first is queued, so that an error there queues none.
pub fn many<'py>(
    lane: &Bound<'py, Lane>,
    items: &Bound<'py, PyAny>,
    caller: &Caller<'py>,
    return_exceptions: bool,
) -> PyResult<Bound<'py, Load>> {
    let (py, options) = (lane.py(), &lane.get().options);
    // One item past `max_pending` is enough to refuse them, however many more there are.
    let most = options.max_pending.map_or(usize::MAX, |most| most.saturating_add(1));
    let mut entries =
        Vec::with_capacity(items.cast::<PyList>().map_or(0, |all| all.len().min(most)));
    let mut invalid = None;
    for item in items.try_iter()?.take(most) {
        entries.push(match options.entry(item?) {
            Ok(entry) => Ok(entry),
            Err(error) => {
                let failure = own_error(py, error)?;
                invalid.get_or_insert_with(|| failure.clone_ref(py));
                Err(failure)
            }
        });
    }
    let count = entries.len();
    if let Some(reason) = caller.aborted()? {
        return refuse(lane, count, Refusal::Aborted(reason));
    }
    if let Some(failure) = invalid.filter(|_| !return_exceptions) {
        return refuse(lane, count, Refusal::Invalid(failure));
    }
    if count == 0 {
        return Load::ended(lane, Outcome::Value(PyList::empty(py).into_any().unbind()), false);
    }
    let load = Load::many(lane, count, return_exceptions)?;
    if !lane.get().reserve(count) {
        return refuse(lane, count, Refusal::Full);
    }
    caller.announce(&load, &load)?;
    place_all(lane, &load, entries)?;
    caller.wait(&load, &load)?;
    Ok(load)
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
        let Some(added) = place(lane, load, position, entry)? else { return Ok(()) };
        tickets.push(added.ticket);
        opened.extend(added.opened);
        if added.made_due { Lane::pump(lane) } else { Ok(()) }
    });
    if placed.is_err() {
        Load::give_up(load, Outcome::Cancelled(None))?;
    }
    if !load.get().keep_tickets(&tickets) {
        lane.get().withdraw(load, &tickets)?;
    }
    opened.into_iter().try_for_each(|batch| Lane::set_deadline(lane, batch))?;
    placed
}

/// Queues one of a load's items, or answers it with its own error.
#[inline(always)]
fn place(
    lane: &Bound<'_, Lane>,
    load: &Bound<'_, Load>,
    position: usize,
    entry: Result<Entry, Failure>,
) -> PyResult<Option<Added>> {
    let py = lane.py();
    let waiter = Waiter { load: load.clone().unbind(), position };
    let failure = match entry.map(|entry| lane.get().admit(py, entry, waiter)) {
        Ok(Ok(added)) => return Ok(Some(added)),
        Ok(Err(error)) => own_error(py, error)
            .or_else(|stop| Load::give_up(load, Outcome::Cancelled(None)).and(Err(stop)))?,
        Err(failure) => failure,
    };
    // The caller has not seen the load yet, so there is nobody to wake.
    let wanted = Load::answer(load, position, &Outcome::Failed(failure), &mut Woken::default())?;
    lane.get().count_answered(wanted.into(), wanted.into());
    Ok(None)
}

/// An `Exception` from `key`, `weight`, `partition`, `__hash__` or `__eq__` is that load's own.
/// Anything else, such as `KeyboardInterrupt`, is raised.
fn own_error(py: Python<'_>, error: PyErr) -> PyResult<Failure> {
    if error.is_instance_of::<PyException>(py) { Failure::caught(py, error) } else { Err(error) }
}

enum Refusal {
    Aborted(Failure),
    Invalid(Failure),
    Full,
}

/// A load that ends before it queues.
#[cold]
fn refuse<'py>(lane: &Bound<'py, Lane>, count: usize, why: Refusal) -> PyResult<Bound<'py, Load>> {
    let counters = lane.get().counters();
    let (failure, counter, log) = match why {
        Refusal::Aborted(reason) => (reason, &counters.cancelled, false),
        Refusal::Invalid(failure) => (failure, &counters.failed, true),
        Refusal::Full => {
            let error = lane.call_method1(intern!(lane.py(), "_refusal"), (count,))?;
            (Failure::new(error.cast()?)?, &counters.failed, true)
        }
    };
    counters.loads.fetch_add(count, Relaxed);
    counter.fetch_add(count, Relaxed);
    Load::ended(lane, Outcome::Failed(failure), log)
}
