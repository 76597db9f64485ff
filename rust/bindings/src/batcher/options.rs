//! A batcher's options, and what they make of an item before it is queued.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use carpool_core::pace::Calls;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyString;
use pyo3::{PyTraverseError, PyVisit};

use crate::cpython::lock::Lock;

/// Returns its argument. As `key=identity` it is recognised, and never called.
#[pyfunction]
#[pyo3(signature = (item, /))]
pub fn identity(item: Py<PyAny>) -> Py<PyAny> {
    item
}

#[inline]
pub fn is_identity(function: &Bound<'_, PyAny>) -> PyResult<bool> {
    static IDENTITY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    Ok(IDENTITY.import(function.py(), "carpool._native", "identity")?.is(function))
}

/// Read once from the attributes of the Python object that checked them.
#[derive(FromPyObject)]
pub struct Settings {
    pub name: Py<PyString>,
    pub max_size: usize,
    /// `None` is `"auto"`.
    pub max_wait: Option<f64>,
    pub max_weight: Option<f64>,
    pub max_pending: Option<usize>,
    pub max_queue_time: Option<f64>,
    pub padded: bool,
    pub adaptive: bool,
    /// Whether a due batch may have to wait for a running one.
    pub queues: bool,
    /// Whether loads are to keep their time.
    pub timed: bool,
    pub results: bool,
    /// Whether a batch runs in the context of the load that opened it.
    pub follows_opener: bool,
    /// Whether any load may turn out to be the first of such a batch, as batches are cut later.
    pub keeps_origins: bool,
    pub cancel_abandoned: bool,
    item_is_key: bool,
    key: Option<Py<PyAny>>,
    weight: Option<Py<PyAny>>,
    partition: Option<Py<PyAny>>,
}

#[pyclass(frozen, module = "carpool._native")]
pub struct Options {
    pub settings: Settings,
    /// Kept here, since an idle lane is freed.
    pub calls: Lock<Calls>,
    last_batch: AtomicUsize,
}

/// An idle lane is freed, so most batches start in a new one. Told what to expect, it need not
/// grow its queue step by step. Drop-in loaders of one name share their options, and so this.
impl Options {
    /// One huge batch must not make the next lane costly.
    const MOST_EXPECTED: usize = 4096;

    pub fn note_batch(&self, items: usize) {
        self.last_batch.store(items.min(Self::MOST_EXPECTED), Relaxed);
    }

    pub fn expected_items(&self) -> usize {
        self.last_batch.load(Relaxed)
    }
}

#[pymethods]
impl Options {
    #[new]
    #[pyo3(signature = (settings, /))]
    fn new(settings: Settings) -> Self {
        Self { settings, calls: Lock::default(), last_batch: AtomicUsize::new(0) }
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        let Settings { key, weight, partition, .. } = &self.settings;
        [key, weight, partition].into_iter().try_for_each(|each| visit.call(each))
    }
}

pub struct Item {
    pub value: Py<PyAny>,
    /// `None` where the item is its own key, or has none.
    pub key: Option<Py<PyAny>>,
}

impl Item {
    pub fn clone_ref(&self, py: Python<'_>) -> Self {
        Self {
            value: self.value.clone_ref(py),
            key: self.key.as_ref().map(|key| key.clone_ref(py)),
        }
    }

    #[inline]
    pub fn key(&self) -> &Py<PyAny> {
        self.key.as_ref().unwrap_or(&self.value)
    }
}

/// An item with all that user code has to say about it.
pub struct Entry {
    pub item: Item,
    pub hash: Option<u64>,
    pub weight: f64,
    pub partition: Option<(Py<PyAny>, u64)>,
    /// A write is merged only with an equal item, and not with any of an equal key.
    pub is_write: bool,
}

#[inline]
fn hashed(key: &Bound<'_, PyAny>) -> PyResult<u64> {
    key.hash().map(|hash| hash as u64)
}

fn weigh(weight: Bound<'_, PyAny>) -> PyResult<f64> {
    match weight.extract::<f64>() {
        Ok(number) if (0.0..f64::INFINITY).contains(&number) => Ok(number),
        _ => Err(PyValueError::new_err(format!(
            "weight must return a finite number of zero or more, not {:.80}",
            weight.repr()?.to_string_lossy()
        ))),
    }
}

impl Settings {
    #[inline(always)]
    pub fn entry(&self, item: Bound<'_, PyAny>) -> PyResult<Entry> {
        let call = |function: &Py<PyAny>| function.bind(item.py()).call1((&item,));
        let (key, hash) = match &self.key {
            None => (None, None),
            Some(_) if self.item_is_key => (None, Some(hashed(&item)?)),
            Some(function) => {
                let key = call(function)?;
                let hash = hashed(&key)?;
                (Some(key.unbind()), Some(hash))
            }
        };
        let weight = match &self.weight {
            None => 0.0,
            Some(function) => weigh(call(function)?)?,
        };
        let partition = match &self.partition {
            None => None,
            Some(function) => {
                let key = call(function)?;
                let hash = hashed(&key)?;
                Some((key.unbind(), hash))
            }
        };
        Ok(Entry {
            item: Item { value: item.unbind(), key },
            hash,
            weight,
            partition,
            is_write: !self.results,
        })
    }

    /// The entry of an item that has been in a batch, with no second call of `key` and its kin.
    pub fn entry_again(
        &self,
        py: Python<'_>,
        (item, weight): (Item, f64),
        partition: Option<&Py<PyAny>>,
    ) -> PyResult<Entry> {
        let hash = self.key.as_ref().map(|_| hashed(item.key().bind(py))).transpose()?;
        let partition =
            partition.map(|key| PyResult::Ok((key.clone_ref(py), hashed(key.bind(py))?)));
        Ok(Entry { item, hash, weight, partition: partition.transpose()?, is_write: !self.results })
    }
}
