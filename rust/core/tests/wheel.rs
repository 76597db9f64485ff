//! The wheel against a heap.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use carpool_core::wheel::Wheel;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

#[derive(Clone, Debug)]
enum Step {
    Insert(u64),
    Remove(Index),
    Advance(u64),
}

/// Spans of every magnitude, so that every level is used.
fn span() -> impl Strategy<Value = u64> {
    prop_oneof![3 => 0..200u64, 2 => 0..300_000u64, 1 => (any::<u64>(), 0..64u32).prop_map(|(n, by)| n >> by)]
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        4 => span().prop_map(Step::Insert),
        1 => any::<Index>().prop_map(Step::Remove),
        2 => span().prop_map(Step::Advance),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn fires_what_a_heap_would_in_the_same_order(steps in prop::collection::vec(step(), 0..200)) {
        let (mut wheel, mut heap) = (Wheel::default(), BinaryHeap::new());
        let (mut now, mut ids) = (0u64, Vec::new());
        for step in steps {
            match step {
                Step::Insert(delay) => {
                    let deadline = now.saturating_add(delay);
                    heap.push(Reverse((deadline, ids.len())));
                    ids.push(wheel.insert(deadline, ids.len()));
                }
                Step::Remove(_) if ids.is_empty() => {}
                Step::Remove(which) => {
                    let (which, before) = (which.index(ids.len()), heap.len());
                    heap.retain(|&Reverse((_, timer))| timer != which);
                    prop_assert_eq!(wheel.remove(ids[which]), (heap.len() < before).then_some(which));
                }
                Step::Advance(by) => {
                    now = now.saturating_add(by);
                    while let Some(&Reverse((_, timer))) = heap.peek().filter(|next| next.0.0 <= now) {
                        prop_assert_eq!(wheel.pop_due(now), Some(timer));
                        heap.pop();
                    }
                    prop_assert_eq!(wheel.pop_due(now), None);
                    prop_assert!(wheel.next_deadline().is_none_or(|next| next > now));
                }
            }
            prop_assert_eq!(wheel.len(), heap.len());
            prop_assert_eq!(wheel.next_deadline().is_none(), heap.is_empty());
            prop_assert!(wheel.next_deadline() <= heap.peek().map(|next| next.0.0));
        }
    }

    #[test]
    fn wakes_only_at_deadlines_when_nothing_is_removed(mut deadlines in prop::collection::vec(span(), 0..100)) {
        let mut wheel = Wheel::default();
        for &deadline in &deadlines {
            wheel.insert(deadline, deadline);
        }
        deadlines.sort_unstable();
        for deadline in deadlines {
            prop_assert_eq!(wheel.next_deadline(), Some(deadline));
            prop_assert_eq!(wheel.pop_due(deadline), Some(deadline));
        }
    }
}

#[test]
fn a_deadline_in_the_past_is_due_at_once() {
    let mut wheel = Wheel::default();
    wheel.insert(5_000, "first");
    assert_eq!(wheel.pop_due(6_000), Some("first"));
    wheel.insert(10, "late");
    assert_eq!(wheel.pop_due(6_000), Some("late"));
}
