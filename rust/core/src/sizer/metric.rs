//! One metric: its recent batches, and how far they let the next one grow.

use super::{Target, overhead, spread};

/// How many batches are remembered.
const HISTORY: usize = 16;

/// Keeps sums of squares finite, and any count still scales to 1.
const LARGEST_SHARE: f64 = 1e30;

/// A batch's items, and the share of the limit that they used.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sample {
    pub count: u64,
    pub share: f64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metric {
    /// The share that a batch uses whatever its size. Zero unless the batches have shown it.
    pub overhead: f64,
    /// How much the automatic target holds back for recent failures, which `history` lacks.
    pub caution: f64,
    /// Oldest first.
    pub history: Vec<Sample>,
}

impl Metric {
    /// Takes a finished batch, and returns the factor by which this metric would scale its count.
    pub(super) fn observe(&mut self, count: u64, share: f64, short: bool, target: Target) -> f64 {
        let share = share.min(LARGEST_SHARE);
        let growth = self.history.last().map_or(1.0, |last| count as f64 / last.count as f64);
        self.history.push(Sample { count, share });
        self.history.drain(..self.history.len().saturating_sub(HISTORY));
        self.caution *= 1.0 - 1.0 / HISTORY as f64;
        self.overhead = overhead::revise(self.overhead, &self.history, short, target).min(share);
        self.scale(count, share, growth, target)
    }

    /// `growth` is the last batch's count over that of the one before.
    fn scale(&self, count: u64, share: f64, growth: f64, target: Target) -> f64 {
        if self.overhead >= 1.0 {
            // No size fits. Smaller batches would only add round trips, until the items matter too.
            return (1.5 * self.overhead / share).min(1.0);
        }
        let target = match target {
            Target::Fixed(target) => target,
            Target::Auto => spread::safe_target(&self.history, self.overhead, self.caution),
        };
        let room = target * (1.0 - self.overhead);
        // Items that get heavier as the batches shrink look just like overhead. So the first step
        // up is one that is safe without any, and the steps lengthen only as they succeed.
        let safe = (self.overhead + room) / share;
        let bold = (growth * growth).min(2.0).max(1.0 + 1.0 / count as f64);
        (room / (share - self.overhead)).min(safe.max(bold))
    }
}
