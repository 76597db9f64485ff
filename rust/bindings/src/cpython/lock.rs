//! The one rule for every lock in the bindings: while it is held, no Python code runs.
//!
//! That rules out calling Python, allocating a Python object (which may collect garbage) and
//! dropping one (which may finalize it). In return a lock is never held when the interpreter
//! switches threads, forks or collects, so user code may call back in from anywhere, and
//! `__traverse__` may lock.
//!
//! It also means that where there is a GIL, the GIL alone keeps other threads out. A load takes
//! some twenty locks in its life, and their atomic instructions would be a sixth of its cost.

#[cfg(not(Py_GIL_DISABLED))]
use std::cell::{RefCell as Inner, RefMut};
#[cfg(Py_GIL_DISABLED)]
use std::sync::{Mutex as Inner, MutexGuard, PoisonError};

#[cfg(not(Py_GIL_DISABLED))]
pub type Guard<'a, T> = RefMut<'a, T>;
#[cfg(Py_GIL_DISABLED)]
pub type Guard<'a, T> = MutexGuard<'a, T>;

#[derive(Default)]
pub struct Lock<T>(Inner<T>);

// SAFETY: the bindings start no thread and never detach, so whoever reaches a lock was called by
// Python and holds the GIL, and by the rule above keeps it until the guard is dropped.
#[cfg(not(Py_GIL_DISABLED))]
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    #[inline(always)]
    pub const fn new(value: T) -> Self {
        Self(Inner::new(value))
    }

    #[inline(always)]
    pub fn locked(&self) -> Guard<'_, T> {
        #[cfg(not(Py_GIL_DISABLED))]
        return self.0.borrow_mut();
        #[cfg(Py_GIL_DISABLED)]
        return self.0.lock().unwrap_or_else(PoisonError::into_inner);
    }

    /// Empties the lock, so that its contents are dropped after it is unlocked.
    pub fn taken(&self) -> T
    where
        T: Default,
    {
        std::mem::take(&mut *self.locked())
    }
}
