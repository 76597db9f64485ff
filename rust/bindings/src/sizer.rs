//! The size estimator behind a lock. Python checks the options and keeps the metrics' names.

use carpool_core::sizer::{self, Metric, Sample, Suspects, Target};
use pyo3::prelude::*;

use crate::cpython::lock::Lock;

/// `(overhead, caution, [(count, share), ...])`
type MetricState = (f64, f64, Vec<(u64, f64)>);
/// `(size, limiting, singles, [(items, cap), ...], metrics)`
type State = (u64, Option<usize>, u64, Vec<(u64, u64)>, Vec<MetricState>);

/// Only plain Rust values cross the lock, so no Python code runs while it is held.
#[pyclass(frozen, module = "carpool._native")]
pub struct Sizer(Lock<sizer::Sizer>);

#[pymethods]
impl Sizer {
    /// A `target` of `None` is the automatic one.
    #[new]
    fn new(metrics: u16, initial: u64, target: Option<f64>, max_size: u64) -> Self {
        let target = target.map_or(Target::Auto, Target::Fixed);
        let sizer = sizer::Sizer::new(metrics.into(), initial, target, max_size);
        Self(Lock::new(sizer))
    }

    #[getter]
    fn size(&self) -> u64 {
        self.0.locked().size
    }

    #[getter]
    fn limiting(&self) -> Option<usize> {
        self.0.locked().limiting
    }

    fn record(&self, count: u64, shares: Vec<Option<f64>>) -> u64 {
        self.0.locked().record(count, &shares)
    }

    fn record_failure(&self, count: u64, metric: Option<usize>) -> Option<u64> {
        self.0.locked().record_failure(count, metric)
    }

    fn dump(&self) -> State {
        let sizer = self.0.locked();
        let suspects = sizer.suspects.iter().map(|s| (s.items, s.cap)).collect();
        let metrics = sizer.metrics.iter().map(|metric| {
            let history = metric.history.iter().map(|s| (s.count, s.share));
            (metric.overhead, metric.caution, history.collect())
        });
        let metrics = metrics.collect();
        (sizer.size, sizer.limiting, sizer.singles, suspects, metrics)
    }

    fn load(&self, state: State) {
        let (size, limiting, singles, suspects, metrics) = state;
        let suspects = suspects.into_iter().map(|(items, cap)| Suspects { items, cap });
        let metrics = metrics.into_iter().map(|(overhead, caution, history)| {
            let history = history.into_iter().map(|(count, share)| Sample { count, share });
            Metric { overhead, caution, history: history.collect() }
        });
        let mut sizer = self.0.locked();
        (sizer.size, sizer.limiting, sizer.singles) = (size, limiting, singles);
        (sizer.suspects, sizer.metrics) = (suspects.collect(), metrics.collect());
    }
}
