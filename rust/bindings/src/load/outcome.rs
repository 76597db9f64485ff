//! How a load ended.

use pyo3::exceptions::{PyBaseException, PyRuntimeError, PyStopIteration};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyString;
use pyo3::{PyTraverseError, PyVisit, intern};

/// An exception with the traceback and context it had when it became an answer. It is boxed so that an
/// [`Outcome`], which is usually a value, fits in two registers.
pub struct Failure(Box<Details>);

struct Details {
    error: Py<PyBaseException>,
    traceback: Py<PyAny>,
    context: Py<PyAny>,
    /// Whether a caller may be given a copy. A signal's reason is known by its identity.
    copyable: bool,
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
        let context = error.getattr(intern!(py, "__context__"))?.unbind();
        let error = error.unbind();
        Ok(Self(Box::new(Details { error, traceback, context, copyable: false, origin: None })))
    }

    pub fn copyable(mut self) -> Self {
        self.0.copyable = true;
        self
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
            context: self.0.context.clone_ref(py),
            copyable: self.0.copyable,
            origin: self.0.origin.as_ref().map(|origin| origin.clone_ref(py)),
        }))
    }

    pub fn error(&self) -> &Py<PyBaseException> {
        &self.0.error
    }

    /// The exception as it was. Callers share it, and each raise adds that caller's frames.
    pub fn restored<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        // Not assignments, which a frozen dataclass would refuse.
        let base = py.get_type::<PyBaseException>();
        let context = base.getattr(intern!(py, "__context__"))?;
        context.call_method1(intern!(py, "__set__"), (&self.0.error, &self.0.context))?;
        base.call_method1(intern!(py, "with_traceback"), (&self.0.error, &self.0.traceback))
    }

    /// A caller who is `handling` an exception gets a copy. Python chains that exception to the one
    /// that is raised, where the other callers would find it.
    pub fn for_caller<'py>(&self, py: Python<'py>, handling: bool) -> PyResult<Bound<'py, PyAny>> {
        static COPY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let error = self.restored(py)?;
        if handling && self.0.copyable {
            return COPY.import(py, "carpool.batching._errors", "copy_of")?.call1((error,));
        }
        Ok(error)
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
                [failure.error.as_any(), &failure.traceback, &failure.context]
                    .into_iter()
                    .try_for_each(|each| visit.call(each))
            }
            Self::Cancelled(message) => visit.call(message),
        }
    }
}
