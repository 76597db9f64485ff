//! `carpool._native`: PyO3 classes over `carpool-core`.
//!
//! No module is in an import cycle. Where a class's methods need modules that need the class, its
//! data has one file and its `#[pymethods]` another.
#![deny(unsafe_code)]

mod arrays;
mod batcher;
#[allow(unsafe_code)]
mod cpython;
mod load;
mod mysql;
mod pages;
mod sizer;
mod sizes;
mod timers;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::batcher::{
        batch::Batch, cache::answer_hits, caller::observe, caller::wire, lane::Lane,
        methods::load_cached, nesting::blockers, options::Options, options::identity,
        results::reordered, results::samples, shared::BatcherCore,
    };
    #[pymodule_export]
    use crate::load::{
        future::error_of, sharing::gather, state::Load, stream::Inbox, waits::Waits,
    };
    #[pymodule_export]
    use crate::pages::{as_dict, keep_patch, patch_columns, same_values};
    #[pymodule_export]
    use crate::{arrays::json_array, arrays::postgres_array, mysql::mysql_row, mysql::mysql_rows};
    #[pymodule_export]
    use crate::{cpython::asyncio::running_loop, sizer::Sizer, sizes::total_size, timers::Timers};

    #[pymodule_init]
    fn init(py: pyo3::Python<'_>) {
        crate::cpython::slots::install::<Load>(py);
        crate::cpython::free_list::install::<Load>(py);
    }
}
