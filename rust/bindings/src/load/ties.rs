//! What a load holds only until it ends.

use carpool_core::list::{Id, Index};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};
use pyo3::{PyTraverseError, PyVisit, intern};

use crate::load::waits::Waits;
use crate::timers::Timers;

pub enum Tie {
    /// A signal's callbacks, with the load among their keys, and the signal, to keep it alive.
    Signal(Py<PyDict>, Py<PyAny>),
    /// The running batch that made the load.
    Maker(Py<Waits>, Index),
    Timer(Py<Timers>, Id),
    /// The caller's context variables, for observers.
    Context(Py<PyAny>),
    /// The same, for a batch that has this load first and runs in its context.
    Origin(Py<PyAny>),
    /// The name of the batcher, for a load whose caller may well not wait for it.
    Write(Py<PyString>),
    /// An item that was put, and the function to call with it and the error if it is not stored.
    Put(Py<PyAny>, Py<PyAny>),
}

impl Tie {
    pub fn undo(self, load: &Bound<'_, PyAny>) -> PyResult<()> {
        let py = load.py();
        match self {
            Self::Signal(callbacks, _) => {
                callbacks.bind(py).call_method1(intern!(py, "pop"), (load, py.None()))?;
            }
            Self::Maker(waits, index) => drop(waits.get().remove(index)),
            Self::Timer(timers, id) => drop(Timers::stop(timers.bind(py), id)?),
            Self::Context(_) | Self::Origin(_) | Self::Write(_) | Self::Put(..) => {}
        }
        Ok(())
    }

    pub fn write_to(&self) -> Option<&Py<PyString>> {
        if let Self::Write(name) = self { Some(name) } else { None }
    }

    pub fn is_put(&self) -> bool {
        matches!(self, Self::Put(..))
    }

    pub fn maker(&self) -> Option<&Py<PyAny>> {
        if let Self::Maker(waits, _) = self { Some(waits.as_any()) } else { None }
    }

    pub fn origin(&self) -> Option<&Py<PyAny>> {
        if let Self::Origin(context) = self { Some(context) } else { None }
    }

    pub fn context(&self) -> Option<&Py<PyAny>> {
        if let Self::Context(context) = self { Some(context) } else { None }
    }

    pub fn traverse(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        match self {
            Self::Signal(callbacks, signal) => visit.call(callbacks).and(visit.call(signal)),
            Self::Maker(waits, _) => visit.call(waits),
            Self::Timer(timers, _) => visit.call(timers),
            Self::Context(context) | Self::Origin(context) => visit.call(context),
            Self::Write(name) => visit.call(name),
            Self::Put(item, lose) => visit.call(item).and(visit.call(lose)),
        }
    }
}
