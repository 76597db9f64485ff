//! The unanswered loads that a running batch has made.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use carpool_core::list::{Arena, Index, List};
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit, intern};

use crate::cpython::lock::Lock;

static ALIVE: AtomicUsize = AtomicUsize::new(0);

/// The base of the Python class for a running batch, which is told when it `_begins_to_wait()`.
#[pyclass(frozen, subclass, module = "carpool._native")]
pub struct Waits(Lock<(Arena<Py<PyAny>>, List)>);

impl Drop for Waits {
    fn drop(&mut self) {
        ALIVE.fetch_sub(1, Relaxed);
    }
}

impl Waits {
    /// While there is none, no context can hold one, which spares each load a search of its own.
    #[inline(always)]
    pub fn any_alive() -> bool {
        ALIVE.load(Relaxed) > 0
    }

    /// Returns the index to `remove` the load by, even if telling the subclass failed.
    pub fn add(slf: &Bound<'_, Self>, load: Py<PyAny>) -> (Index, PyResult<()>) {
        let mut guard = slf.get().0.locked();
        let (loads, order) = &mut *guard;
        let (first, index) = (order.is_empty(), loads.push(order, load));
        drop(guard);
        let tell = || slf.call_method0(intern!(slf.py(), "_begins_to_wait")).map(drop);
        (index, if first { tell() } else { Ok(()) })
    }

    pub fn remove(&self, index: Index) -> Option<Py<PyAny>> {
        let (loads, order) = &mut *self.0.locked();
        loads.get(index).is_some().then(|| loads.remove(order, index))
    }

    /// Shows `visit` each load, oldest first and under the lock, until it returns something.
    pub fn find_map<T>(&self, visit: impl FnMut(&Py<PyAny>) -> Option<T>) -> Option<T> {
        let (loads, order) = &*self.0.locked();
        loads.walk(*order).find_map(visit)
    }
}

#[pymethods]
impl Waits {
    #[new]
    #[pyo3(signature = (*_args))]
    fn new(_args: &Bound<'_, PyAny>) -> Self {
        ALIVE.fetch_add(1, Relaxed);
        Self(Lock::default())
    }

    /// Whether there is any such load.
    #[getter]
    fn waiting(&self) -> bool {
        !self.0.locked().1.is_empty()
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.0.locked().0.iter().try_for_each(|(_, load)| visit.call(load))
    }

    fn __clear__(&self) {
        drop(self.0.taken());
    }
}
