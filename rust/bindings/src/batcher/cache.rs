//! A drop-in loader's cache: one shared load for each key, and a follower of it for each caller.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::batcher::caller::Caller;
use crate::batcher::lane::Lane;
use crate::load::outcome::Outcome;
use crate::load::sharing;
use crate::load::state::Load;
use crate::load::wake::give_up;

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
