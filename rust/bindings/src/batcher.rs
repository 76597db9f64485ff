//! The base class of both batchers: `load()`, `load_many()`, and the lane that serves each loop.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};

use pyo3::prelude::*;
use pyo3::types::PyWeakrefReference;
use pyo3::{PyTraverseError, PyVisit, intern};

use crate::admission;
use crate::caller::Caller;
use crate::lane::Lane;
use crate::load::Load;
use crate::lock::Lock;
use crate::running::running_loop;

#[derive(Default)]
pub struct Counters {
    pub loads: AtomicUsize,
    pub batches: AtomicUsize,
    pub items: AtomicUsize,
    pub deduplicated: AtomicUsize,
    pub cancelled: AtomicUsize,
    pub failed: AtomicUsize,
}

/// The subclass makes the `_lane_for(loop)` that has none, and once it is closed raises from
/// `_check_open()`.
#[pyclass(frozen, subclass, generic, module = "carpool._native")]
#[derive(Default)]
pub struct BatcherCore {
    pub counters: Counters,
    closed: AtomicBool,
    /// Each lane after the address of its loop, or `None` if it serves every thread. Held weakly:
    /// a lane lives on its loop's timers and tasks, so it goes when it is idle or its loop goes.
    lanes: Mutex<Vec<(Option<usize>, Py<PyWeakrefReference>)>>,
}

impl BatcherCore {
    #[inline]
    fn lane<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, Lane>> {
        let py = slf.py();
        if slf.get().closed.load(Relaxed) {
            slf.call_method0(intern!(py, "_check_open"))?;
        }
        let event_loop = running_loop(py)?;
        let here = event_loop.as_ptr().addr();
        let lanes = slf.get().lanes.locked();
        let known = lanes.iter().find(|(address, _)| address.is_none_or(|address| address == here));
        // A lane keeps its loop alive, so while it lives no other loop has that address.
        let known = known.and_then(|(_, lane)| lane.bind(py).upgrade());
        drop(lanes);
        let lane = match known {
            Some(lane) => lane,
            None => slf.call_method1(intern!(py, "_lane_for"), (event_loop,))?,
        };
        Ok(lane.cast_into()?)
    }

    /// A load that got in while the batcher closes must not wait for its deadline.
    #[inline]
    fn hurry_if_closed(&self, lane: &Bound<'_, Lane>) -> PyResult<()> {
        if self.closed.load(SeqCst) { Lane::flush(lane) } else { Ok(()) }
    }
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
    /// that of the enclosing pipeline execution or scope.
    #[pyo3(signature = (item, *, signal = None))]
    fn load<'py>(
        slf: &Bound<'py, Self>,
        item: Bound<'py, PyAny>,
        signal: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, Load>> {
        let lane = Self::lane(slf)?;
        let load = admission::one(&lane, item, &Caller::here(slf.py(), signal)?)?;
        slf.get().hurry_if_closed(&lane)?;
        Ok(load)
    }

    /// Queue all of `items` now, and return one future of their results, in the same order.
    ///
    /// The first error fails it, as with `asyncio.gather`, and the other items are still sent.
    /// With `return_exceptions`, errors take their items' places in the list.
    #[pyo3(signature = (items, *, signal = None, return_exceptions = false))]
    fn load_many<'py>(
        slf: &Bound<'py, Self>,
        items: &Bound<'py, PyAny>,
        signal: Option<Bound<'py, PyAny>>,
        return_exceptions: bool,
    ) -> PyResult<Bound<'py, Load>> {
        let lane = Self::lane(slf)?;
        let caller = Caller::here(slf.py(), signal)?;
        let load = admission::many(&lane, items, &caller, return_exceptions)?;
        slf.get().hurry_if_closed(&lane)?;
        Ok(load)
    }

    /// A load that is nobody's own, for a cache to keep. Callers `follow` it.
    #[pyo3(signature = (item, /))]
    fn _lead<'py>(slf: &Bound<'py, Self>, item: Bound<'py, PyAny>) -> PyResult<Bound<'py, Load>> {
        let lane = Self::lane(slf)?;
        let load = admission::one(&lane, item, &Caller::default())?;
        slf.get().hurry_if_closed(&lane)?;
        Ok(load)
    }

    /// Sends this lane the loads of its loop, in place of any lane that had them. Returns it.
    #[pyo3(signature = (lane, /))]
    fn _adopt<'py>(&self, lane: Bound<'py, Lane>) -> PyResult<Bound<'py, Lane>> {
        let address = lane.get().event_loop.as_ref().map(|each| each.as_ptr().addr());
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

    fn _close(&self) {
        self.closed.store(true, SeqCst);
    }

    /// Loads, batches, items, deduplicated, cancelled and failed.
    fn _counts(&self) -> (usize, usize, usize, usize, usize, usize) {
        let Counters { loads, batches, items, deduplicated, cancelled, failed } = &self.counters;
        [loads, batches, items, deduplicated, cancelled, failed]
            .map(|count| count.load(Relaxed))
            .into()
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.lanes.locked().iter().try_for_each(|(_, lane)| visit.call(lane))
    }

    fn __clear__(&self) {
        drop(self.lanes.taken());
    }
}
