//! The size estimator: how many items the next batch should hold.
//!
//! Usage enters as a *share*: what a batch used of a metric, over that metric's limit. The
//! next size is the last count, scaled so that the tightest metric lands on the target. `overhead`
//! takes out the part of a share that no size changes, `spread` picks the automatic target, and
//! `Suspects` holds the size down while the items of a failed batch go by.

mod metric;
mod overhead;
mod spread;
#[cfg(test)]
mod tests;

pub use metric::{Metric, Sample};

/// The largest size. Floats, and so JSON, hold every integer up to it.
pub const MAX_SIZE: u64 = 1 << 53;

/// Lifts a result that is whole on paper over the rounding error that would floor it to one less.
const ROUNDING: f64 = 1.0 + 1e-13;

/// Batches of one item before the first try at two.
const FIRST_PROBE: u64 = 8;

/// The share of its limit at which the tightest metric should land.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    Fixed(f64),
    Auto,
}

impl Target {
    fn lowest(self) -> f64 {
        match self {
            Self::Fixed(share) => share,
            Self::Auto => spread::LOWEST,
        }
    }
}

/// The items of a failed batch that no batch has passed yet, and the most to take while any remain.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Suspects {
    pub items: u64,
    pub cap: u64,
}

/// The fields are the whole state. No values of them make a method panic.
#[derive(Clone, Debug, PartialEq)]
pub struct Sizer {
    pub target: Target,
    pub max_size: u64,
    pub size: u64,
    /// An index into `metrics`.
    pub limiting: Option<usize>,
    pub metrics: Vec<Metric>,
    /// At most two: the first failure of a stretch, and the latest within it.
    pub suspects: Vec<Suspects>,
    /// Batches of one item since a batch of more than two.
    pub singles: u64,
}

impl Sizer {
    pub fn new(metrics: usize, initial: u64, target: Target, max_size: u64) -> Self {
        let mut sizer = Self {
            target,
            max_size,
            size: 1,
            limiting: None,
            metrics: vec![Metric::default(); metrics],
            suspects: Vec::new(),
            singles: 0,
        };
        sizer.resize(initial);
        sizer
    }

    /// Takes a finished batch and returns the next size. `shares` is in the order of `metrics`,
    /// with `None` for one that was not reported and NaN for one that could not be measured.
    pub fn record(&mut self, count: u64, shares: &[Option<f64>]) -> u64 {
        let mut reported = shares.iter().flatten().peekable();
        let unmeasured = reported.peek().is_some() && reported.all(|share| share.is_nan());
        self.suspects.retain_mut(|suspects| {
            suspects.items = suspects.items.saturating_sub(count);
            suspects.items > 0
        });
        if count == 0 || unmeasured {
            return self.size;
        }

        self.limiting = None;
        let short = count < self.size;
        let (mut scale, mut highest, mut over_target) = (f64::INFINITY, 0.0, false);
        for (index, (metric, share)) in self.metrics.iter_mut().zip(shares).enumerate() {
            let Some(share) = share.filter(|share| *share > 0.0) else {
                continue;
            };
            let allowed = metric.observe(count, share, short, self.target) * ROUNDING;
            scale = scale.min(allowed);
            over_target |= allowed < 1.0;
            if share > highest {
                (highest, self.limiting) = (share, Some(index));
            }
        }

        let mut next = match highest {
            0.0 => self.size.saturating_mul(2),
            _ => (count as f64 * scale) as u64,
        };
        if short {
            // It says nothing of a full batch, unless it was already too much. A try at two items
            // stays open until there are two.
            let probing = self.size == 2 && self.singles >= FIRST_PROBE;
            return self.resize(if over_target && !probing { next } else { self.size });
        }
        if self.probe_is_due(count) && highest < 1.0 {
            next = next.max(2);
        }
        let cap = self.suspects.iter().map(|suspects| suspects.cap).min();
        self.resize(next.min(cap.unwrap_or(MAX_SIZE)))
    }

    /// Takes a failed batch and returns the next size, or `None` if it cannot be halved.
    pub fn record_failure(&mut self, count: u64, metric: Option<usize>) -> Option<u64> {
        self.limiting = metric;
        let half = count / 2;
        if half == 0 {
            return None;
        }
        if self.suspects.is_empty() {
            // Further failures among the same items are the same surprise.
            for (index, each) in self.metrics.iter_mut().enumerate() {
                if metric.is_none_or(|crossed| crossed == index) {
                    each.caution += spread::CAUTION;
                }
            }
        }
        self.suspects.truncate(1);
        self.suspects.push(Suspects { items: half * 2, cap: half });
        Some(self.resize(half))
    }

    /// Batches of one item cannot tell overhead from heavy items, so now and then two are tried.
    /// The gaps double, so items that really are heavy cost few failures.
    fn probe_is_due(&mut self, count: u64) -> bool {
        match count {
            1 => self.singles = self.singles.saturating_add(1),
            2 => {}
            _ => self.singles = 0,
        }
        count == 1 && self.singles >= FIRST_PROBE && self.singles.is_power_of_two()
    }

    fn resize(&mut self, size: u64) -> u64 {
        self.size = size.min(self.max_size).clamp(1, MAX_SIZE);
        self.size
    }
}
