//! Frees a chain of objects, each held by the next, with a stack of bounded depth.

use std::any::Any;
use std::cell::{Cell, RefCell};

const DEEPEST: usize = 32;

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static DEFERRED: RefCell<Vec<Box<dyn Any>>> = const { RefCell::new(Vec::new()) };
}

/// Drops `value` now or, deep inside other such drops, when the outermost of them ends.
#[inline]
pub fn discard<T: 'static>(value: T) {
    let depth = DEPTH.get();
    if depth >= DEEPEST {
        // A thread that is ending has no list any more, and the value is dropped here.
        let _ = DEFERRED.try_with(|deferred| deferred.borrow_mut().push(Box::new(value)));
        return;
    }
    DEPTH.set(depth + 1);
    drop(value);
    if depth == 0 {
        while let Ok(Some(next)) = DEFERRED.try_with(|deferred| deferred.borrow_mut().pop()) {
            drop(next);
        }
    }
    DEPTH.set(depth);
}
