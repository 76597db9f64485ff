use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;

use super::*;

#[derive(Clone, Debug)]
enum Event {
    Finished(u64, Vec<Option<f64>>),
    Failed(u64),
}

fn counts() -> impl Strategy<Value = u64> {
    prop_oneof![0..4u64, 0..5000u64, any::<u64>()]
}

fn shares() -> impl Strategy<Value = f64> {
    prop_oneof![0.0..1.2, 0.55..0.56, proptest::num::f64::ANY]
}

fn targets() -> impl Strategy<Value = Target> {
    prop_oneof![Just(Target::Auto), (0.01..=1.0).prop_map(Target::Fixed)]
}

fn events() -> impl Strategy<Value = Vec<Event>> {
    let finished = (counts(), vec(option::of(shares()), 0..4));
    let finished = finished.prop_map(|(count, shares)| Event::Finished(count, shares));
    vec(prop_oneof![4 => finished, 1 => counts().prop_map(Event::Failed)], 0..60)
}

fn metrics() -> impl Strategy<Value = Vec<Metric>> {
    let sample = (counts(), shares()).prop_map(|(count, share)| Sample { count, share });
    let metric = (shares(), shares(), vec(sample, 0..20));
    vec(metric.prop_map(|(overhead, caution, history)| Metric { overhead, caution, history }), 0..3)
}

/// Records one full batch, whose share is `overhead` plus `each` for an item, and returns that.
fn run_batch(sizer: &mut Sizer, overhead: f64, each: f64) -> f64 {
    let share = overhead + each * sizer.size as f64;
    sizer.record(sizer.size, &[Some(share)]);
    share
}

proptest! {
    #[test]
    fn the_rules_hold_from_any_state(
        metrics in metrics(), target in targets(), max_size in 1..u64::MAX, events in events(),
    ) {
        let mut sizer = Sizer { metrics, ..Sizer::new(0, 100, target, max_size) };
        for event in events {
            let before = sizer.size;
            match event {
                Event::Finished(count, shares) => {
                    prop_assert_eq!(sizer.record(count, &shares), sizer.size);
                    prop_assert!(count >= before || sizer.size <= before);
                }
                Event::Failed(count) => {
                    let half = (count > 1).then(|| (count / 2).min(max_size).min(MAX_SIZE));
                    prop_assert_eq!(sizer.record_failure(count, None), half);
                    prop_assert_eq!(sizer.size, half.unwrap_or(before));
                }
            }
            prop_assert!((1..=max_size.min(MAX_SIZE)).contains(&sizer.size));
            prop_assert!(sizer.suspects.len() <= 2);
        }
    }

    #[test]
    fn a_first_batch_scales_as_integers_do(count in 1..100_000u64, used in 1..100_000u64) {
        let mut sizer = Sizer::new(1, count, Target::Fixed(0.5), MAX_SIZE);
        let size = sizer.record(count, &[Some(used as f64 / 30_000.0)]);
        prop_assert_eq!(size, (count * 15_000 / used).max(1));
    }

    #[test]
    fn the_size_stays_down_for_exactly_the_failed_items(
        half in 1..10_000u64, steps in vec(1..10_000u64, 40), target in targets(),
    ) {
        let mut sizer = Sizer::new(1, 2 * half, target, MAX_SIZE);
        sizer.record_failure(2 * half, Some(0));
        let mut passed = 0;
        for count in steps.into_iter().chain([half, half]).map(|step| step.min(half)) {
            let size = sizer.record(count, &[Some(1e-12)]);
            passed += count;
            if passed >= 2 * half {
                break;
            }
            prop_assert_eq!(size, half);
        }
        let size = sizer.record(sizer.size, &[Some(1e-12)]);
        prop_assert!(size > 1_000_000 * half);
    }

    #[test]
    fn the_target_applies_to_the_room_above_overhead(
        overhead in 0.51..0.95, each in 1e-6..1e-4, initial in 1..300u64,
    ) {
        let mut sizer = Sizer::new(1, initial, Target::Fixed(0.5), MAX_SIZE);
        let shares: Vec<_> = (0..60).map(|_| run_batch(&mut sizer, overhead, each)).collect();
        prop_assert!(shares.iter().all(|share| *share < 1.0));
        prop_assert!((shares[59] - (1.0 + overhead) / 2.0).abs() < 0.01, "{:?}", shares);
    }

    #[test]
    fn auto_climbs_from_half_to_nine_tenths_on_steady_items(each in 1e-7..1e-3) {
        let mut sizer = Sizer::new(1, 100, Target::Auto, MAX_SIZE);
        let shares: Vec<_> = (0..30).map(|_| run_batch(&mut sizer, 0.0, each)).collect();
        prop_assert!((shares[1] - 0.5).abs() < 0.002);
        prop_assert!((shares[29] - 0.9).abs() < 0.002);
        prop_assert!(shares.iter().all(|share| *share < 0.900_001));
    }
}
