//! Frees a chain of objects, each held by the next, with a stack of bounded depth.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;

const DEEPEST: usize = 32;

thread_local! {
    static TRASH: Trash = const {
        Trash { depth: Cell::new(0), deferred: ManuallyDrop::new(RefCell::new(Vec::new())) }
    };
}

struct Trash {
    depth: Cell<usize>,
    /// Empty between drops. With no destructor, it can be used while its thread is ending.
    deferred: ManuallyDrop<RefCell<Vec<Box<dyn Any>>>>,
}

/// Drops `value` now or, deep inside other such drops, when the outermost of them ends.
#[inline]
pub fn discard<T: 'static>(value: T) {
    TRASH.with(|Trash { depth, deferred }| {
        let outer = depth.get();
        if outer >= DEEPEST {
            return deferred.borrow_mut().push(Box::new(value));
        }
        depth.set(outer + 1);
        drop(value);
        while outer == 0 && !deferred.borrow().is_empty() {
            drop(deferred.take());
        }
        depth.set(outer);
    });
}
