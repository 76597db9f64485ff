//! Finds the part of a metric that does not depend on the batch's size.

use super::{Sample, Target};

/// The latest batches, which are asked first: they follow a change soonest.
const RECENT: usize = 8;

/// Overhead under this part of the target is left alone. Plain scaling copes with it.
const MATTERS: f64 = 0.7;

/// Standard errors by which a line must show that overhead is there, or has gone.
const CONFIDENCE: f64 = 2.5;

/// The noise assumed of a share at least, since any two points lie on a line.
const LEAST_NOISE: f64 = 0.01;

/// The overhead, given the earlier estimate. That stands while the batches say nothing either way,
/// as they do once the size has settled. `short` is whether the last batch was under the size.
pub(super) fn revise(earlier: f64, history: &[Sample], short: bool, target: Target) -> f64 {
    let [.., before, last] = history else {
        return earlier;
    };
    if refutes(before, last) {
        return 0.0;
    }
    // Batches that were cut short at some usage look flat whatever the cause.
    if short || in_step(before, last) {
        return earlier;
    }
    // What came before a refutation would only mislead again.
    let refuted = history.windows(2).rposition(|pair| refutes(&pair[0], &pair[1]));
    let history = &history[refuted.unwrap_or(0)..];
    // While the size only grows, plain scaling is getting somewhere, unless that goes on and on.
    if history.len() < RECENT && history.is_sorted_by_key(|sample| sample.count) {
        return earlier;
    }
    for samples in [&history[history.len().saturating_sub(RECENT)..], history] {
        let Some((intercept, error)) = intercept(samples) else {
            continue;
        };
        // Two batches show overhead only if they are flat, not just because a line joins them.
        let telling = samples.len() > 2 || intercept > 0.9 * samples[0].share;
        if telling && intercept - CONFIDENCE * error > MATTERS * target.lowest() {
            // Every batch paid it, so none used less.
            return samples.iter().fold(intercept, |least, sample| least.min(sample.share));
        }
        if intercept + CONFIDENCE * error < earlier {
            return 0.0;
        }
    }
    earlier
}

/// Whether two batches differ clearly in count, and nearly as much in share.
fn in_step(before: &Sample, after: &Sample) -> bool {
    let change = (after.count as f64 / before.count as f64).ln();
    change.abs() > 0.2 && (after.share / before.share).ln() / change > 0.8
}

/// Overhead predicts that a larger batch costs little more.
fn refutes(before: &Sample, after: &Sample) -> bool {
    after.count > before.count && in_step(before, after)
}

/// Where the least-squares line of share against count meets a count of zero, and the standard
/// error of that. `None` if all counts are equal.
fn intercept(samples: &[Sample]) -> Option<(f64, f64)> {
    let n = samples.len() as f64;
    let count = samples.iter().map(|sample| sample.count as f64).sum::<f64>() / n;
    let share = samples.iter().map(|sample| sample.share).sum::<f64>() / n;
    let sum = |term: &dyn Fn(f64, f64) -> f64| -> f64 {
        samples.iter().map(|sample| term(sample.count as f64 - count, sample.share - share)).sum()
    };
    let leverage = sum(&|x, _| x * x);
    // Items never cost less than nothing, so a falling line is a flat one with more noise.
    let slope = (sum(&|x, y| x * y) / leverage).max(0.0);
    let misfit = sum(&|x, y| (y - slope * x).powi(2));
    let noise = (misfit / (n - 2.0).max(1.0)).sqrt().max(LEAST_NOISE * share);
    let error = noise * (1.0 / n + count * count / leverage).sqrt();
    (leverage > 0.0).then_some((share - slope * count, error))
}
