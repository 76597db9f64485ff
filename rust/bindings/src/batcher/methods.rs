//! The batchers' base class as Python sees it: `load()`, and the lane that serves each loop.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyWeakrefReference};
use pyo3::{PyTraverseError, PyVisit, intern};

use crate::batcher::caller::Caller;
use crate::batcher::lane::Lane;
use crate::batcher::options::is_identity;
use crate::batcher::shared::{BatcherCore, Counters};
use crate::batcher::{admission, cache};
use crate::cpython::asyncio::running_loop;
use crate::load::state::Load;

#[inline(always)]
fn lane_for<'py>(
    batcher: &Bound<'py, BatcherCore>,
    event_loop: Option<&Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, Lane>> {
    let py = batcher.py();
    if batcher.get().closed.load(Relaxed) {
        batcher.call_method0(intern!(py, "_check_open"))?;
    }
    let here = event_loop.map(|each| each.as_ptr().addr());
    let lanes = batcher.get().lanes.locked();
    let known = lanes.iter().find(|&&(address, _)| Some(address) == here);
    // A lane keeps its loop alive, so while it lives no other loop has that address.
    let known = known.and_then(|(_, lane)| lane.bind(py).upgrade());
    drop(lanes);
    let lane = match known {
        Some(lane) => lane,
        None => batcher.call_method1(intern!(py, "_lane_for"), (event_loop,))?,
    };
    Ok(lane.cast_into()?)
}

/// This caller's own future of `cache[key_of(item)]`, which is loaded from `item` unless it is there.
/// For a cached future that is not a load, the batcher gives its `_own_future`, or None.
#[pyfunction]
#[pyo3(signature = (batcher, item, key_of, cache, /))]
pub fn load_cached<'py>(
    batcher: &Bound<'py, BatcherCore>,
    item: Bound<'py, PyAny>,
    key_of: &Bound<'py, PyAny>,
    cache: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = batcher.py();
    let key = &if is_identity(key_of)? { item.clone() } else { key_of.call1((&item,))? };
    let running = running_loop(py)?;
    if let Some(cached) = cache::look_up(cache, key)? {
        let own = match cached.cast_exact::<Load>() {
            Ok(shared) => cache::own_future(shared, running.as_ref())?.map(Bound::into_any),
            Err(_) => batcher.call_method1(intern!(py, "_own_future"), (&cached,))?.extract()?,
        };
        if let Some(own) = own {
            let may_wait = running.is_some() && !batcher.get().closed.load(Relaxed);
            if may_wait && cache::is_done(&own)? {
                return cache::hold(&lane_for(batcher, running.as_ref())?, own);
            }
            return Ok(own);
        }
    }
    let shared = admission::one(&lane_for(batcher, running.as_ref())?, item, &Caller::default())?;
    cache::keep(cache, key, &shared)?;
    Ok(cache::own_future(&shared, running.as_ref())?.unwrap_or(shared).into_any())
}

#[pymethods]
impl BatcherCore {
    #[new]
    #[pyo3(signature = (*_args, **_options))]
    fn new(_args: &Bound<'_, PyAny>, _options: Option<&Bound<'_, PyAny>>) -> Self {
        Self::default()
    }

    /// Queue `item` now, and return this caller's own future of its result.
    ///
    /// Cancelling the future gives the load up, and so does aborting `signal`, which defaults to
    /// that of the enclosing pipeline execution or scope. With no answer within `timeout`, the
    /// load gives up with `TimeoutRejectedError`.
    #[pyo3(signature = (item, *, signal = None, timeout = None))]
    fn load<'py>(
        slf: &Bound<'py, Self>,
        item: Bound<'py, PyAny>,
        signal: Option<Bound<'py, PyAny>>,
        timeout: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, Load>> {
        let lane = lane_for(slf, running_loop(slf.py())?.as_ref())?;
        admission::one(&lane, item, &Caller::here(slf.py(), signal, timeout)?)
    }

    /// Queue all of `items` now, and return one future of their results, in the same order.
    ///
    /// The first error fails it, as with `asyncio.gather`, and the other items are still sent.
    /// With `return_exceptions`, errors take their items' places in the list.
    #[pyo3(signature = (items, *, signal = None, timeout = None, return_exceptions = false))]
    fn load_many<'py>(
        slf: &Bound<'py, Self>,
        items: &Bound<'py, PyAny>,
        signal: Option<Bound<'py, PyAny>>,
        timeout: Option<Bound<'py, PyAny>>,
        return_exceptions: bool,
    ) -> PyResult<Bound<'py, Load>> {
        let lane = lane_for(slf, running_loop(slf.py())?.as_ref())?;
        admission::many(&lane, items, &Caller::here(slf.py(), signal, timeout)?, return_exceptions)
    }

    /// Sends this lane the loads of its loop, in place of any lane that had them. Returns it.
    #[pyo3(signature = (lane, /))]
    fn _adopt<'py>(&self, lane: Bound<'py, Lane>) -> PyResult<Bound<'py, Lane>> {
        let event_loop = lane.get().event_loop.as_ref();
        let address = event_loop.map_or(lane.as_ptr(), |each| each.get(lane.py()).as_ptr()).addr();
        let reference = PyWeakrefReference::new(&lane)?.unbind();
        let mut alive = Vec::new();
        let mut lanes = self.lanes.locked();
        let gone: Vec<_> = lanes
            .extract_if(.., |(other, reference)| {
                alive.push(reference.bind(lane.py()).upgrade());
                *other == address || matches!(alive.last(), Some(None))
            })
            .collect();
        lanes.push((address, reference));
        drop(lanes);
        drop(gone);
        Ok(lane)
    }

    fn _lanes<'py>(&self, py: Python<'py>) -> Vec<Bound<'py, PyAny>> {
        self.lanes.locked().iter().filter_map(|(_, lane)| lane.bind(py).upgrade()).collect()
    }

    /// The lane that `load` would use.
    fn _lane_here<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, Lane>> {
        lane_for(slf, running_loop(slf.py())?.as_ref())
    }

    #[pyo3(signature = (pairs, /))]
    fn _inherit(&self, pairs: Bound<'_, PyTuple>) {
        let pairs = (!pairs.is_empty()).then(|| pairs.unbind());
        let _old = std::mem::replace(&mut *self.inherited.locked(), pairs);
    }

    #[setter(_closed)]
    fn set_closed(&self, closed: bool) {
        self.closed.store(closed, SeqCst);
    }

    #[getter]
    fn _closed(&self) -> bool {
        self.closed.load(SeqCst)
    }

    /// Loads, batches, items, deduplicated, cancelled and failed.
    fn _counts(&self) -> (usize, usize, usize, usize, usize, usize) {
        let Counters { loads, batches, items, deduplicated, cancelled, failed } =
            *self.counters.locked();
        (loads, batches, items, deduplicated, cancelled, failed)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&*self.inherited.locked())?;
        self.lanes.locked().iter().try_for_each(|(_, lane)| visit.call(lane))
    }

    fn __clear__(&self) {
        drop((self.lanes.taken(), self.inherited.taken()));
    }
}
