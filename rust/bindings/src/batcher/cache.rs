//! A drop-in loader's cache: one shared load for each key, and a follower of it for each caller.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};

use crate::batcher::caller::Caller;
use crate::batcher::lane::Lane;
use crate::load::outcome::Outcome;
use crate::load::sharing;
use crate::load::state::Load;
use crate::load::wake::{self, give_up};

/// `cache.get(key)`.
#[inline]
pub fn look_up<'py>(
    cache: &Bound<'py, PyAny>,
    key: &Bound<'py, PyAny>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let found = match cache.cast_exact::<PyDict>() {
        Ok(cache) => cache.get_item(key)?,
        Err(_) => Some(cache.call_method1(intern!(cache.py(), "get"), (key,))?),
    };
    Ok(found.filter(|found| !found.is_none()))
}

/// `cache[key] = shared`. If that fails, nothing is loaded.
#[inline]
pub fn keep(
    cache: &Bound<'_, PyAny>,
    key: &Bound<'_, PyAny>,
    shared: &Bound<'_, Load>,
) -> PyResult<()> {
    cache
        .set_item(key, shared)
        .or_else(|error| give_up(shared, Outcome::Cancelled(None)).and(Err(error)))
}

/// This caller's own future of a shared load, or None if that load is of no use on this loop.
#[inline(always)]
pub fn own_future<'py>(
    shared: &Bound<'py, Load>,
    running: Option<&Bound<'py, PyAny>>,
) -> PyResult<Option<Bound<'py, Load>>> {
    let py = shared.py();
    let Some(load) = sharing::follow(shared, running)? else { return Ok(None) };
    if load.is(shared) {
        return Ok(Some(load));
    }
    let caller = Caller::here(py, None, None)?;
    caller.announce(&load, shared)?;
    caller.obey(&load)?;
    // The shared load's batch may have left already, and be waiting for what the caller holds.
    if let Some(batch) = &caller.batch
        && let Some(lane) = Lane::of(shared)
        && !lane.get().holds(shared)
    {
        lane.call_method1(intern!(py, "_waits_anew"), (batch,))?;
    }
    Ok(Some(load))
}

#[inline]
pub fn is_done(future: &Bound<'_, PyAny>) -> PyResult<bool> {
    match future.cast_exact::<Load>() {
        Ok(load) => Ok(load.get().state.locked().outcome.is_some()),
        Err(_) => future.call_method0(intern!(future.py(), "done"))?.is_truthy(),
    }
}

/// A load for a cache hit, which the lane answers from `done` along with the misses beside it. A
/// running batch gets `done` itself, since the next batch may have to wait for that one.
pub fn hold<'py>(lane: &Bound<'py, Lane>, done: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let py = lane.py();
    let caller = Caller::here(py, None, None)?;
    if caller.batch.is_some() {
        return Ok(done);
    }
    let event_loop = lane.get().event_loop.as_ref().map(|each| each.clone_ref(py));
    let load = Load::single(py, event_loop, None, None)?;
    let hits = lane.getattr(intern!(py, "hits"))?.cast_into::<PyList>()?;
    if hits.is_empty() {
        lane.call_method0(intern!(py, "_first_hit"))?;
    }
    hits.append((&load, done))?;
    caller.obey(&load)?;
    Ok(load.into_any())
}

/// Ends each `(load, done)` that `hold` listed, and wakes their callers together.
#[pyfunction]
#[pyo3(signature = (lane, hits, /))]
pub fn answer_hits(lane: &Bound<'_, Lane>, hits: &Bound<'_, PyList>) -> PyResult<()> {
    let py = lane.py();
    wake::after(py, |ended| {
        hits.iter().try_for_each(|hit| {
            let (load, done): (Bound<'_, Load>, Bound<'_, PyAny>) = hit.extract()?;
            let outcome = match done.call_method0(intern!(py, "result")) {
                Ok(value) => Outcome::Value(value.unbind()),
                Err(error) => Outcome::Failed(lane.get().failure(error.into_value(py).bind(py))?),
            };
            Load::answer(&load, 0, outcome, ended).map(drop)
        })
    })
}
