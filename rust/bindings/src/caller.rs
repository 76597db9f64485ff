//! Who makes a load: the signal it obeys, and the running batch it is made from, if any.
//!
//! This reads private attributes of `Signal` and of the ambient context, which are laid out so
//! that none of their bytecode has to run.

use pyo3::exceptions::{PyRuntimeError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;

use crate::context;
use crate::lane::Lane;
use crate::load::Load;
use crate::outcome::Failure;

struct Wiring {
    signal_type: Py<PyType>,
    ambient: Py<PyAny>,
    running: Py<PyAny>,
}

static WIRING: PyOnceLock<Wiring> = PyOnceLock::new();

/// Hands over `Signal`, and the context variables of the innermost scope and of the running batch.
#[pyfunction]
#[pyo3(signature = (signal_type, ambient, running, /))]
pub fn wire(py: Python<'_>, signal_type: Py<PyType>, ambient: Py<PyAny>, running: Py<PyAny>) {
    WIRING.get_or_init(py, || Wiring { signal_type, ambient, running });
}

fn obeyed(ambient: Bound<'_, PyAny>) -> PyResult<Option<Bound<'_, PyAny>>> {
    let py = ambient.py();
    let signal = match ambient.getattr(intern!(py, "_obeyed"))? {
        unknown if unknown.is_none() => ambient.call_method0(intern!(py, "_resolve"))?,
        signal => signal,
    };
    Ok(Some(signal).filter(|signal| !signal.is_none()))
}

#[derive(Default)]
pub struct Caller<'py> {
    signal: Option<Bound<'py, PyAny>>,
    batch: Option<Bound<'py, PyAny>>,
}

impl<'py> Caller<'py> {
    #[inline]
    pub fn here(py: Python<'py>, signal: Option<Bound<'py, PyAny>>) -> PyResult<Self> {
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
        Ok(Self { signal, batch: context::get(wiring.running.bind(py))? })
    }

    #[inline]
    pub fn aborted(&self) -> PyResult<Option<Failure>> {
        let Some(signal) = &self.signal else { return Ok(None) };
        let py = signal.py();
        if signal.getattr(intern!(py, "_reason"))?.is_none() {
            return Ok(None);
        }
        // Raising it gives the traceback that the reason had when the signal aborted.
        let raised = signal.call_method0(intern!(py, "raise_if_aborted")).err();
        raised.map(|reason| Failure::caught(py, reason)).transpose()
    }

    /// Tells the running batch that it waits for `queued`, through `load`. This comes before the
    /// item is admitted, since another thread may start its batch at once and ask who waits for it.
    #[inline]
    pub fn announce(&self, load: &Bound<'py, Load>, queued: &Bound<'py, Load>) -> PyResult<()> {
        let Some(batch) = &self.batch else { return Ok(()) };
        let loads = batch.getattr(intern!(load.py(), "loads"))?.cast_into()?;
        Load::tie(load, batch, loads, queued)
    }

    /// Starts `load`'s wait for `queued`, which is now in its lane.
    #[inline]
    pub fn wait(&self, load: &Bound<'py, Load>, queued: &Bound<'py, Load>) -> PyResult<()> {
        let py = load.py();
        if let Some(signal) = &self.signal {
            let callbacks = signal.getattr(intern!(py, "_callbacks"))?.cast_into()?;
            Load::tie(load, signal, callbacks, &load.getattr(intern!(py, "_abort"))?)?;
            // An abort on another thread either finds the entry, or is seen here.
            if let Ok(reason) = signal.getattr(intern!(py, "_reason"))?.cast() {
                Load::_abort(load, reason)?;
            }
        }
        // It may have joined a due batch that can only leave in the running batch's place.
        if self.batch.is_some()
            && let Some(lane) = queued.get().lane(py)
            && lane.get().options.capped
            && lane.get().has_due()
        {
            Lane::pump(lane.bind(py))?;
        }
        Ok(())
    }

    /// Tells `leader`'s lane if the running batch now waits for a batch that has left already.
    #[inline]
    pub fn join(&self, leader: &Bound<'py, Load>) -> PyResult<()> {
        let py = leader.py();
        if let Some(batch) = &self.batch
            && let Some(lane) = leader.get().lane(py)
            && !lane.get().holds(leader)
        {
            lane.call_method1(py, intern!(py, "_waits_anew"), (batch,))?;
        }
        Ok(())
    }
}
