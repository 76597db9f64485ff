//! The automatic target: as high as the spread of the recent batches allows.

use super::Sample;

pub(super) const LOWEST: f64 = 0.5;
const HIGHEST: f64 = 0.9;

/// What a failure adds to the cost of an item that is allowed for. It fades with each batch.
pub(super) const CAUTION: f64 = 0.08;

/// A batch under this share says little of full ones: most of its cost may be the round trip.
const TELLING: f64 = 0.2;

/// Items this many times dearer than the latest belong to a stretch that has been left behind.
const UNRELATED: f64 = 8.0;

/// The share at which a dear batch should land, short of the limit for what 16 batches cannot show.
const FULL: f64 = 0.92;

/// The target for scaling the last batch of `history`, such that the next one fits even if its
/// items are among the dearest of late. Allowing for the very dearest would cost more attempts, in
/// small batches, than the failures that it saves.
pub(super) fn safe_target(history: &[Sample], overhead: f64, caution: f64) -> f64 {
    let item_cost = |sample: &Sample| (sample.share - overhead).max(0.0) / sample.count as f64;
    let [.., before, last] = history else {
        return LOWEST;
    };
    let (before, last) = (item_cost(before), item_cost(last));
    let telling = history.iter().filter(|sample| sample.share >= TELLING);
    let mut costs: Vec<_> = telling.map(item_cost).filter(|c| *c < UNRELATED * last).collect();
    if costs.len() < 3 {
        return LOWEST;
    }
    costs.sort_by(f64::total_cmp);
    let mut dear = costs[costs.len() * 6 / 7];
    if last >= dear {
        // A new high is a fluke or a climb, so allow for half of the last rise again.
        dear = last * (last / before).max(1.0).sqrt();
    }
    (FULL * last / dear / (1.0 + caution)).clamp(LOWEST, HIGHEST)
}
