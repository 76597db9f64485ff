//! What the recent batches say about one metric.

use super::Target;

const HISTORY: usize = 16;
const FIT: usize = 8;
const LARGEST_SHARE: f64 = 1e30;
const AUTO_LOW: f64 = 0.5;
const AUTO_HIGH: f64 = 0.9;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sample {
    pub count: f64,
    pub share: f64,
}

impl Sample {
    pub(super) fn new(count: u64, share: f64) -> Self {
        Self { count: count as f64, share: share.min(LARGEST_SHARE) }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metric {
    pub overhead: f64,
    pub history: Vec<Sample>,
}

impl Metric {
    pub(super) fn observe(&mut self, sample: Sample, target: Target) {
        self.remember(sample);
        let aim = match target {
            Target::Fixed(share) => share,
            Target::Auto => AUTO_LOW,
        };
        let recent = &self.history[self.history.len().saturating_sub(FIT)..];
        if let Some((intercept, margin)) = intercept(recent) {
            if intercept - margin > 0.7 * aim {
                self.overhead = recent.iter().fold(intercept, |least, s| least.min(s.share));
            } else if intercept + margin < self.overhead {
                self.overhead = 0.0;
            }
        }
        self.overhead = self.overhead.min(sample.share);
    }

    pub(super) fn crossed(&mut self, count: u64) {
        self.overhead = 0.0;
        self.remember(Sample::new(count, 1.0));
    }

    pub(super) fn scale(&self, target: Target) -> f64 {
        let Some(last) = self.history.last() else {
            return f64::INFINITY;
        };
        if self.overhead >= 1.0 {
            return (1.5 * self.overhead / last.share).min(1.0);
        }
        let aim = match target {
            Target::Fixed(share) => share,
            Target::Auto => self.safe_target(last),
        };
        let scale = aim * (1.0 - self.overhead) / (last.share - self.overhead);
        scale.min((aim / last.share).max(1.5 + 0.5 / last.count))
    }

    fn safe_target(&self, last: &Sample) -> f64 {
        let rate = |s: &Sample| (s.share - self.overhead).max(0.0) / s.count;
        let mut rates: Vec<f64> = self.history.iter().map(rate).collect();
        if rates.len() < 3 {
            return AUTO_LOW;
        }
        rates.sort_by(f64::total_cmp);
        let high = rates[rates.len() * 4 / 5];
        (0.92 * rate(last) / high).max(AUTO_LOW).min(AUTO_HIGH)
    }

    fn remember(&mut self, sample: Sample) {
        self.history.push(sample);
        self.history.drain(..self.history.len().saturating_sub(HISTORY));
    }
}

fn intercept(samples: &[Sample]) -> Option<(f64, f64)> {
    let n = samples.len() as f64;
    let sum = |term: &dyn Fn(&Sample) -> f64| samples.iter().map(term).sum::<f64>();
    let (count, share) = (sum(&|s| s.count) / n, sum(&|s| s.share) / n);
    let leverage = sum(&|s| (s.count - count).powi(2));
    let slope = sum(&|s| (s.count - count) * (s.share - share)) / leverage;
    let misfit = sum(&|s| (s.share - share - slope * (s.count - count)).powi(2));
    let noise = (misfit / (n - 2.0).max(1.0)).sqrt().max(0.01 * share);
    let margin = 2.5 * noise * (1.0 / n + count * count / leverage).sqrt();
    (leverage > 0.0).then_some((share - slope.max(0.0) * count, margin))
}
