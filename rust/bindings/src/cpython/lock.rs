//! The one rule for every mutex in the bindings: while it is held, no Python code runs.
//!
//! That rules out calling Python, allocating a Python object (which may collect garbage) and
//! dropping one (which may finalize it). In return a lock is never held when the interpreter
//! switches threads, forks or collects, so user code may call back in from anywhere, and
//! `__traverse__` may lock.

use std::sync::{Mutex, MutexGuard, PoisonError};

pub trait Lock<T> {
    fn locked(&self) -> MutexGuard<'_, T>;

    /// Empties the mutex, so that its contents are dropped after it is unlocked.
    fn taken(&self) -> T
    where
        T: Default,
    {
        std::mem::take(&mut *self.locked())
    }
}

impl<T> Lock<T> for Mutex<T> {
    #[inline]
    fn locked(&self) -> MutexGuard<'_, T> {
        self.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
