//! How a load ended.

use pyo3::exceptions::{PyBaseException, PyRuntimeError, PyStopIteration};
use pyo3::prelude::*;
use pyo3::types::PyString;
use pyo3::{PyTraverseError, PyVisit, intern};

/// An exception with the traceback it had when it became an answer. It is boxed so that an
/// [`Outcome`], which is usually a value, fits in two registers.
pub struct Failure(Box<Details>);

struct Details {
    error: Py<PyBaseException>,
    traceback: Py<PyAny>,
    /// The name to log it under if nobody reads it. `None` for one that its maker knows about.
    origin: Option<Py<PyString>>,
}

impl Failure {
    pub fn new(error: &Bound<'_, PyBaseException>) -> PyResult<Self> {
        let py = error.py();
        let mut error = error.clone();
        // Raised from `await`, it would be taken for the awaited value.
        if error.is_instance_of::<PyStopIteration>() {
            let wrapper = PyRuntimeError::new_err("the load failed with StopIteration");
            wrapper.set_cause(py, Some(PyErr::from_value(error.into_any())));
            error = wrapper.into_value(py).into_bound(py);
        }
        let traceback = error.getattr(intern!(py, "__traceback__"))?.unbind();
        Ok(Self(Box::new(Details { error: error.unbind(), traceback, origin: None })))
    }

    pub fn logged_as(mut self, origin: &Bound<'_, PyString>) -> Self {
        self.0.origin = Some(origin.clone().unbind());
        self
    }

    pub fn origin(&self) -> Option<&Py<PyString>> {
        self.0.origin.as_ref()
    }

    pub fn caught(py: Python<'_>, error: PyErr) -> PyResult<Self> {
        Self::new(error.into_value(py).bind(py))
    }

    pub fn clone_ref(&self, py: Python<'_>) -> Self {
        Self(Box::new(Details {
            error: self.0.error.clone_ref(py),
            traceback: self.0.traceback.clone_ref(py),
            origin: self.0.origin.as_ref().map(|origin| origin.clone_ref(py)),
        }))
    }

    pub fn error(&self) -> &Py<PyBaseException> {
        &self.0.error
    }

    /// The exception as it was. Callers share it, and each raise adds that caller's frames.
    pub fn restored<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        // Not an assignment, which a frozen dataclass would refuse.
        let restore = py.get_type::<PyBaseException>().getattr(intern!(py, "with_traceback"))?;
        restore.call1((&self.0.error, &self.0.traceback))
    }
}

pub enum Outcome {
    Value(Py<PyAny>),
    Failed(Failure),
    /// With the message given to `cancel`.
    Cancelled(Option<Py<PyAny>>),
}

impl Outcome {
    #[inline]
    pub fn clone_ref(&self, py: Python<'_>) -> Self {
        match self {
            Self::Value(value) => Self::Value(value.clone_ref(py)),
            Self::Failed(failure) => Self::Failed(failure.clone_ref(py)),
            Self::Cancelled(message) => Self::Cancelled(message.as_ref().map(|m| m.clone_ref(py))),
        }
    }

    pub fn traverse(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        match self {
            Self::Value(value) => visit.call(value),
            Self::Failed(Failure(failure)) => {
                visit.call(&failure.error).and(visit.call(&failure.traceback))
            }
            Self::Cancelled(message) => visit.call(message),
        }
    }
}
