//! Spares `asyncio.gather` a call and a copy of the context for each of its loads.
//!
//! It gives all its futures one callback, which uses no context variable. For a load that has a
//! value, that callback adds one to a count, and finishes the gather if the count is complete. So
//! for several such loads in a row, it is enough to add to the count and call it for the last.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;

use crate::load::Load;
use crate::shortcuts::has_code;

/// The last Python whose `gather` has been read, and does as described above.
const NEWEST: (u8, u8) = (3, 15);

struct Known {
    code: Py<PyAny>,
    /// Where the count is in the callback's closure.
    count_at: usize,
}

/// None on a later Python, or if the program has replaced `gather`.
#[inline]
fn known(py: Python<'_>) -> Option<&'static Known> {
    static KNOWN: PyOnceLock<Option<Known>> = PyOnceLock::new();
    KNOWN.get_or_init(py, || find(py).ok().flatten()).as_ref()
}

#[cold]
fn find(py: Python<'_>) -> PyResult<Option<Known>> {
    let version = py.version_info();
    if (version.major, version.minor) > NEWEST {
        return Ok(None);
    }
    let gather = py.import("asyncio.tasks")?.getattr("gather")?;
    for code in gather.getattr("__code__")?.getattr("co_consts")?.try_iter()? {
        let code = code?;
        if let Some(name) = code.getattr_opt("co_qualname")?
            && name.eq("gather.<locals>._done_callback")?
        {
            let count_at = code.getattr("co_freevars")?.cast::<PyTuple>()?.index("nfinished")?;
            return Ok(Some(Known { code: code.unbind(), count_at }));
        }
    }
    Ok(None)
}

#[inline]
pub fn is_callback(function: &Bound<'_, PyAny>) -> bool {
    known(function.py()).is_some_and(|known| has_code(function, &known.code))
}

/// Loads in a row that have values, and whose gather has yet to hear of them.
pub struct Streak<'py> {
    pub callback: Bound<'py, PyAny>,
    pub last: Bound<'py, Load>,
    pub before_last: usize,
}

impl Streak<'_> {
    pub fn tell(&self) -> PyResult<()> {
        let py = self.callback.py();
        if let Some(known) = known(py).filter(|_| self.before_last > 0) {
            let contents = intern!(py, "cell_contents");
            let closure = self.callback.getattr(intern!(py, "__closure__"))?;
            let count = closure.get_item(known.count_at)?;
            count.setattr(contents, count.getattr(contents)?.add(self.before_last)?)?;
        }
        self.callback.call1((&self.last,)).map(drop)
    }
}
