//! The automatic wait, step by step and against a sorted list.

use carpool_core::pace::{Calls, Pace};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const MS: u64 = 1_000_000;

#[test]
fn only_the_last_batch_to_leave_is_waited_for() {
    let (mut pace, mut calls) = (Pace::default(), Calls::default());
    assert_eq!(pace.wait(&calls), 0);
    pace.left(0);
    assert_eq!(pace.wait(&calls), 50 * MS);
    calls.record(5 * MS);
    pace.left(1);
    pace.left(2);
    assert!(!pace.ended(1));
    assert_eq!(pace.wait(&calls), 5 * MS);
    assert!(pace.ended(2));
    assert_eq!(pace.wait(&calls), 0, "batch 0 is stuck, and holds nobody up");
    assert!(!pace.ended(0));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_usual_call_is_the_median_of_the_last_eight(all in prop::collection::vec(0..20 * MS, 1..40)) {
        let mut calls = Calls::default();
        all.iter().for_each(|&each| calls.record(each));
        let mut last: Vec<_> = all.into_iter().rev().take(8).collect();
        last.sort_unstable();
        prop_assert_eq!(calls.usual(), last[(last.len() - 1) / 2].max(MS));
    }
}
