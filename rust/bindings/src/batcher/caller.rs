//! Who makes a load: the signal it obeys, its deadline, and the running batch it is made from.
//!
//! This reads private attributes of `Signal` and of the ambient context, which are laid out so
//! that none of their bytecode has to run.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::exceptions::{PyRuntimeError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;

use crate::cpython::context;
use crate::load::outcome::Failure;
use crate::load::state::Load;
use crate::load::ties::Tie;
use crate::load::waits::Waits;

struct Wiring {
    signal_type: Py<PyType>,
    ambient: Py<PyAny>,
    running: Py<PyAny>,
    to_seconds: Py<PyAny>,
}

static WIRING: PyOnceLock<Wiring> = PyOnceLock::new();
static OBSERVED: AtomicBool = AtomicBool::new(false);

/// Hands over `Signal`, the context variables of the innermost scope and of the running batch,
/// and the function that reads a duration.
#[pyfunction]
#[pyo3(signature = (signal_type, ambient, running, to_seconds, /))]
pub fn wire(
    py: Python<'_>,
    signal_type: Py<PyType>,
    ambient: Py<PyAny>,
    running: Py<PyAny>,
    to_seconds: Py<PyAny>,
) {
    WIRING.get_or_init(py, || Wiring { signal_type, ambient, running, to_seconds });
}

/// Says whether loads are to keep their time and their caller's context, for observers.
#[pyfunction]
#[pyo3(signature = (observed, /))]
pub fn observe(observed: bool) {
    OBSERVED.store(observed, Relaxed);
}

#[inline(always)]
pub fn is_observed() -> bool {
    OBSERVED.load(Relaxed)
}

fn obeyed(ambient: Bound<'_, PyAny>) -> PyResult<Option<Bound<'_, PyAny>>> {
    let py = ambient.py();
    let signal = match ambient.getattr(intern!(py, "_obeyed"))? {
        unknown if unknown.is_none() => ambient.call_method0(intern!(py, "_resolve"))?,
        signal => signal,
    };
    Ok(Some(signal).filter(|signal| !signal.is_none()))
}

/// The default is nobody: the maker of a load that a cache keeps.
#[derive(Default)]
pub struct Caller<'py> {
    signal: Option<Bound<'py, PyAny>>,
    context: Option<Bound<'py, PyAny>>,
    pub batch: Option<Bound<'py, PyAny>>,
    pub timeout: Option<f64>,
    /// Whether this caller may well never look at the load.
    pub submits: bool,
}

impl<'py> Caller<'py> {
    #[inline(always)]
    pub fn here(
        py: Python<'py>,
        signal: Option<Bound<'py, PyAny>>,
        timeout: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Self> {
        let wiring =
            WIRING.get(py).ok_or_else(|| PyRuntimeError::new_err("wire() was not called"))?;
        if let Some(signal) = &signal
            && !signal.is_instance(wiring.signal_type.bind(py))?
        {
            let kind = signal.get_type().name()?;
            return Err(PyTypeError::new_err(format!(
                "signal must be a carpool.Signal, not {kind}"
            )));
        }
        let signal = match signal {
            Some(signal) => Some(signal),
            None => context::get(wiring.ambient.bind(py))?.map_or(Ok(None), obeyed)?,
        };
        let seconds = |each| wiring.to_seconds.bind(py).call1((each, "timeout"))?.extract();
        Ok(Self {
            signal,
            context: is_observed().then(|| context::copy_current(py)).transpose()?,
            batch: if Waits::any_alive() { context::get(wiring.running.bind(py))? } else { None },
            timeout: timeout.map(seconds).transpose()?,
            submits: false,
        })
    }

    /// One who waits for nothing and obeys nobody, but whom observers still see.
    pub fn putting(py: Python<'py>) -> PyResult<Self> {
        let context = is_observed().then(|| context::copy_current(py)).transpose()?;
        Ok(Self { context, ..Self::default() })
    }

    #[inline(always)]
    pub fn has_signal(&self) -> bool {
        self.signal.is_some()
    }

    #[inline(always)]
    pub fn aborted(&self) -> PyResult<Option<Failure>> {
        let Some(signal) = &self.signal else { return Ok(None) };
        let py = signal.py();
        if signal.getattr(intern!(py, "_reason"))?.is_none() {
            return Ok(None);
        }
        // Raising it gives the traceback that the reason had when the signal aborted.
        let Err(raised) = signal.call_method0(intern!(py, "raise_if_aborted")) else {
            return Ok(None);
        };
        if !raised.value(py).is(signal.getattr(intern!(py, "_reason"))?) {
            return Err(raised);
        }
        Failure::caught(py, raised).map(Some)
    }

    /// Notes who waits for `queued`, through `load`. This comes before the item is admitted,
    /// since another thread may start its batch at once and ask.
    #[inline(always)]
    pub fn announce(&self, load: &Bound<'py, Load>, queued: &Bound<'py, Load>) -> PyResult<()> {
        if let Some(context) = &self.context {
            Load::tie(load, Tie::Context(context.clone().unbind()))?;
        }
        let Some(batch) = &self.batch else { return Ok(()) };
        let batch = batch.cast::<Waits>()?;
        let (index, told) = Waits::add(batch, queued.clone().into_any().unbind());
        Load::tie(load, Tie::Maker(batch.clone().unbind(), index)).and(told)
    }

    /// Has the signal give `load` up.
    #[inline(always)]
    pub fn obey(&self, load: &Bound<'py, Load>) -> PyResult<()> {
        let Some(signal) = &self.signal else { return Ok(()) };
        let py = load.py();
        let callbacks = signal.getattr(intern!(py, "_callbacks"))?;
        let abort = load.getattr(intern!(py, "_abort"))?;
        callbacks.set_item(load, &abort)?;
        Load::tie(load, Tie::Signal(callbacks.cast_into()?.unbind(), signal.clone().unbind()))?;
        // An abort on another thread either finds the entry, or is seen here.
        let reason = signal.getattr(intern!(py, "_reason"))?;
        if reason.is_none() { Ok(()) } else { abort.call1((reason,)).map(drop) }
    }
}
