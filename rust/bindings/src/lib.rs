//! `carpool._native`: PyO3 classes over `carpool-core`.

mod admission;
mod batch;
mod batcher;
mod caller;
mod context;
mod entry;
mod few;
mod future;
mod gathering;
mod keys;
mod lane;
mod load;
mod lock;
mod outcome;
mod running;
mod shortcuts;
mod sizer;
mod timers;
mod wake;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        batch::Batch, batcher::BatcherCore, caller::wire, entry::identity, lane::Lane, load::Load,
        load::sharing::follow, load::sharing::gather, running::running_loop, sizer::Sizer,
        timers::Timers,
    };

    #[pymodule_init]
    fn init(py: pyo3::Python<'_>) {
        crate::shortcuts::install_send(py);
    }
}
