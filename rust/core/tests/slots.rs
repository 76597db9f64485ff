//! The slot map against a hash map.

use std::collections::HashMap;

use carpool_core::list::List;
use carpool_core::slots::SlotMap;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    /// Each step adds its key if it is absent, and otherwise may remove it.
    #[test]
    fn finds_what_a_hash_map_would_and_keeps_the_order(
        steps in prop::collection::vec((0..60u64, any::<bool>()), 0..300),
        distinct_hashes in 1..100u64,
    ) {
        let (mut slots, mut list) = (SlotMap::default(), List::default());
        let (mut model, mut order) = (HashMap::new(), Vec::new());
        for (key, remove) in steps {
            let hash = key % distinct_hashes;
            let found = slots.candidates(hash).find(|&(_, &other)| other == key).map(|(at, _)| at);
            prop_assert_eq!(found, model.get(&key).copied());
            match found {
                None => {
                    model.insert(key, slots.push(&mut list, Some(hash), key));
                    order.push(key);
                }
                Some(index) if remove => {
                    prop_assert_eq!(slots.remove(&mut list, index), key);
                    model.remove(&key);
                    order.retain(|&other| other != key);
                }
                Some(_) => {}
            }
        }
        let drained: Vec<_> = std::iter::from_fn(|| list.first().map(|at| slots.remove(&mut list, at))).collect();
        prop_assert_eq!(drained, order);
        prop_assert!(slots.is_empty());
    }
}

#[test]
fn a_slot_without_a_hash_is_never_a_candidate() {
    let (mut slots, mut list) = (SlotMap::default(), List::default());
    slots.push(&mut list, None, "unkeyed");
    let keyed = slots.push(&mut list, Some(0), "keyed");
    assert_eq!(slots.candidates(0).collect::<Vec<_>>(), [(keyed, &"keyed")]);
}
