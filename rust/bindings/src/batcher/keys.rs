//! Finds an equal key, as a `dict` would, without calling `__eq__` under a lock.
//!
//! A search that meets keys it has not compared reports them. The caller unlocks, compares, and
//! searches again, since `__eq__` or another thread may have changed the queue meanwhile.

use std::collections::BTreeMap;

use carpool_core::list::Index;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use smallvec::SmallVec;

/// Keys with the right hash, still to be compared.
pub struct Undecided(SmallVec<[Py<PyAny>; 1]>);

/// What is known about one wanted key. It holds the keys it compared, so their addresses stay theirs.
#[derive(Default)]
pub struct Search {
    equal: Option<Py<PyAny>>,
    /// `true` for a key that was equal but had gone by the next search.
    compared: Option<BTreeMap<usize, (Py<PyAny>, bool)>>,
}

impl Search {
    #[inline]
    pub fn find<'a>(
        &self,
        wanted: &Bound<'_, PyAny>,
        candidates: impl Iterator<Item = (Index, &'a Py<PyAny>)>,
    ) -> Result<Option<Index>, Undecided> {
        let mut undecided = SmallVec::new();
        let mut found = None;
        for (index, key) in candidates {
            match self.verdict(wanted, key) {
                Some(true) => found = Some(index),
                Some(false) => {}
                None => undecided.push(key.clone_ref(wanted.py())),
            }
        }
        // The queue still holds each of `undecided`, so dropping it here finalizes nothing.
        if found.is_some() || undecided.is_empty() { Ok(found) } else { Err(Undecided(undecided)) }
    }

    pub fn compare(&mut self, wanted: &Bound<'_, PyAny>, keys: Undecided) -> PyResult<()> {
        if let Some(gone) = self.equal.take() {
            self.remember(gone, true);
        }
        for key in keys.0.iter() {
            let key = key.bind(wanted.py()).clone();
            if key.eq(wanted)? {
                self.equal = Some(key.unbind());
                break;
            }
            self.remember(key.unbind(), false);
        }
        Ok(())
    }

    /// `compare`, for items. Those that cannot be compared, as arrays cannot, are taken to differ.
    pub fn compare_items(&mut self, wanted: &Bound<'_, PyAny>, items: Undecided) -> PyResult<()> {
        let py = wanted.py();
        let compared: Vec<_> = items.0.iter().map(|item| item.clone_ref(py)).collect();
        match self.compare(wanted, items) {
            Err(error) if error.is_instance_of::<PyException>(py) => {
                compared.into_iter().for_each(|item| self.remember(item, false));
                Ok(())
            }
            other => other,
        }
    }

    fn remember(&mut self, key: Py<PyAny>, equal: bool) {
        self.compared.get_or_insert_default().insert(key.as_ptr().addr(), (key, equal));
    }

    #[inline]
    fn verdict(&self, wanted: &Bound<'_, PyAny>, key: &Py<PyAny>) -> Option<bool> {
        if key.is(wanted) || self.equal.as_ref().is_some_and(|equal| equal.is(key)) {
            return Some(true);
        }
        self.compared.as_ref()?.get(&key.as_ptr().addr()).map(|&(_, equal)| equal)
    }
}
