//! How a load ended.

use pyo3::exceptions::{PyBaseException, PyRuntimeError, PyStopIteration};
use pyo3::prelude::*;
use pyo3::types::PyString;
use pyo3::{PyTraverseError, PyVisit, intern};

/// An exception with the traceback it had when it became an answer.
pub struct Failure {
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
        Ok(Self { error: error.unbind(), traceback, origin: None })
    }

    pub fn logged_as(self, origin: &Bound<'_, PyString>) -> Self {
        Self { origin: Some(origin.clone().unbind()), ..self }
    }

    pub fn origin(&self) -> Option<&Py<PyString>> {
        self.origin.as_ref()
    }

    pub fn caught(py: Python<'_>, error: PyErr) -> PyResult<Self> {
        Self::new(error.into_value(py).bind(py))
    }

    pub fn clone_ref(&self, py: Python<'_>) -> Self {
        Self {
            error: self.error.clone_ref(py),
            traceback: self.traceback.clone_ref(py),
            origin: self.origin.as_ref().map(|origin| origin.clone_ref(py)),
        }
    }

    pub fn error(&self) -> &Py<PyBaseException> {
        &self.error
    }

    /// The exception as it was. Callers share it, and each raise adds that caller's frames.
    pub fn restored<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        // Not an assignment, which a frozen dataclass would refuse.
        let restore = py.get_type::<PyBaseException>().getattr(intern!(py, "with_traceback"))?;
        restore.call1((&self.error, &self.traceback))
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
            Self::Failed(failure) => visit.call(&failure.error).and(visit.call(&failure.traceback)),
            Self::Cancelled(message) => visit.call(message),
        }
    }
}
