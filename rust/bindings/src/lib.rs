//! `carpool._native`: PyO3 classes over `carpool-core`.

use pyo3::prelude::*;

#[pymodule]
mod _native {}
