//! The queue against plain vectors that are searched and summed anew at every step.

use carpool_core::caps::Caps;
use carpool_core::list::{Id, Index};
use carpool_core::queue::{Departure, Queue};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

type Key = u8;
type Waiter = usize;
/// Each item's key with its waiters.
type Sent = Vec<(Key, Vec<Waiter>)>;

#[derive(Clone, Debug)]
enum Step {
    Load { partition: u8, key: Key, weight: u8 },
    Withdraw(usize),
    Expire(usize),
    Flush,
    Take,
    TakeFor(usize),
    Resize(usize),
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        8 => (0..3u8, 0..12u8, 0..8u8)
            .prop_map(|(partition, key, weight)| Step::Load { partition, key, weight }),
        3 => any::<usize>().prop_map(Step::Withdraw),
        1 => any::<usize>().prop_map(Step::Expire),
        1 => Just(Step::Flush),
        2 => Just(Step::Take),
        1 => any::<usize>().prop_map(Step::TakeFor),
        1 => (1..6usize).prop_map(Step::Resize),
    ]
}

struct Slot {
    key: Key,
    weight: f64,
    waiters: Vec<Waiter>,
}

struct Batch {
    /// The waiter that opened it.
    name: Waiter,
    partition: u8,
    slots: Vec<Slot>,
}

#[derive(Default)]
struct Model {
    batches: Vec<Batch>,
    due: Vec<Waiter>,
}

fn weigh(slots: &[Slot], extra: Option<f64>, caps: Caps) -> f64 {
    let weights: Vec<_> = slots.iter().map(|slot| slot.weight).chain(extra).collect();
    let heaviest = weights.iter().copied().fold(0.0, f64::max);
    if caps.padded { heaviest * weights.len() as f64 } else { weights.iter().sum() }
}

fn fits(slots: &[Slot], weight: f64, caps: Caps) -> bool {
    slots.is_empty() || (slots.len() < caps.size && weigh(slots, Some(weight), caps) <= caps.weight)
}

impl Model {
    fn load(&mut self, partition: u8, key: Key, weight: f64, waiter: Waiter, caps: Caps) {
        let own = self.batches.iter_mut().filter(|batch| batch.partition == partition);
        if let Some(slot) = own.flat_map(|batch| &mut batch.slots).find(|slot| slot.key == key) {
            return slot.waiters.push(waiter);
        }
        let last = self.batches.iter().rposition(|batch| batch.partition == partition);
        let at = last.filter(|&at| fits(&self.batches[at].slots, weight, caps));
        let at = at.unwrap_or_else(|| {
            last.into_iter().for_each(|at| self.make_due(self.batches[at].name));
            self.batches.push(Batch { name: waiter, partition, slots: Vec::new() });
            self.batches.len() - 1
        });
        let Batch { name, slots, .. } = &mut self.batches[at];
        slots.push(Slot { key, weight, waiters: vec![waiter] });
        if weigh(slots, None, caps) >= caps.weight || !fits(slots, 0.0, caps) {
            let name = *name;
            self.make_due(name);
        }
    }

    fn make_due(&mut self, name: Waiter) {
        if self.is_open(name) {
            self.due.push(name);
        }
    }

    fn is_open(&self, name: Waiter) -> bool {
        self.batches.iter().any(|batch| batch.name == name) && !self.due.contains(&name)
    }

    fn withdraw(&mut self, waiter: Waiter) {
        for slot in self.batches.iter_mut().flat_map(|batch| &mut batch.slots) {
            slot.waiters.retain(|&other| other != waiter);
        }
        self.tidy();
    }

    fn tidy(&mut self) {
        self.batches.iter_mut().for_each(|batch| batch.slots.retain(|s| !s.waiters.is_empty()));
        self.batches.retain(|batch| !batch.slots.is_empty());
        self.due.retain(|&name| self.batches.iter().any(|batch| batch.name == name));
    }

    /// Each waiter, with the name of its batch.
    fn waiting(&self) -> Vec<(Waiter, Waiter)> {
        let mut all = Vec::new();
        for batch in &self.batches {
            all.extend(batch.slots.iter().flat_map(|s| &s.waiters).map(|&each| (each, batch.name)));
        }
        all
    }

    fn take(&mut self, name: Option<Waiter>, caps: Caps) -> Option<Sent> {
        let mut name = name.filter(|name| self.due.contains(name))?;
        let mut taken = Vec::new();
        loop {
            let batch = self.batches.iter_mut().find(|batch| batch.name == name)?;
            while batch.slots.first().is_some_and(|slot| fits(&taken, slot.weight, caps)) {
                taken.push(batch.slots.remove(0));
            }
            let (partition, goes_on) = (batch.partition, caps.adaptive && batch.slots.is_empty());
            self.tidy();
            match self.batches.iter().find(|batch| batch.partition == partition) {
                Some(next) if goes_on && self.due.contains(&next.name) => name = next.name,
                _ => return Some(taken.into_iter().map(|s| (s.key, s.waiters)).collect()),
            }
        }
    }
}

fn sent(departure: Departure<u8, Key, Waiter>) -> Sent {
    let mut sent: Sent = departure.items.iter().map(|&(key, _)| (key, Vec::new())).collect();
    departure.waiters.into_iter().for_each(|(at, waiter)| sent[at].1.push(waiter));
    sent
}

fn pick<T: Copy>(from: &[T], number: usize) -> Option<T> {
    from.get(number.checked_rem(from.len())?).copied()
}

/// Loads as the bindings do, with hashes that collide. Returns the ticket and any new batch.
fn load(
    queue: &mut Queue<u8, Key, Waiter>,
    (name, key, weight): (u8, Key, f64),
    waiter: Waiter,
    caps: Caps,
) -> (Index, Option<Id>) {
    let (name_hash, hash) = (u64::from(name % 2), u64::from(key % 5));
    let known = queue.partition_candidates(name_hash).find(|&(_, &other)| other == name);
    let known = known.map(|(partition, _)| partition);
    let slot = known.and_then(|at| queue.slot_candidates(at, hash).find(|&(_, &k)| k == key));
    if let Some(slot) = slot.map(|(slot, _)| slot) {
        return (queue.join(slot, waiter), None);
    }
    let partition = known.unwrap_or_else(|| queue.open_partition(Some(name_hash), name));
    let added = queue.add(partition, Some(hash), (key, weight), waiter, caps);
    (added.ticket, added.opened)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn sends_what_the_model_sends_and_hands_every_timer_back(
        steps in prop::collection::vec(step(), 0..150),
        size in 1..6usize,
        weight in prop_oneof![Just(12.0), Just(f64::INFINITY)],
        padded: bool,
        adaptive: bool,
    ) {
        let mut caps = Caps { size, weight, padded, adaptive };
        let (mut queue, mut model) = (Queue::default(), Model::default());
        let (mut tickets, mut opened, mut timers) = (Vec::new(), Vec::new(), Vec::new());
        for step in steps {
            match step {
                Step::Load { partition, key, weight } => {
                    let (waiter, weight) = (tickets.len(), f64::from(weight));
                    model.load(partition, key, weight, waiter, caps);
                    let (ticket, batch) = load(&mut queue, (partition, key, weight), waiter, caps);
                    tickets.push(ticket);
                    if let Some(batch) = batch {
                        queue.set_timer(batch, waiter as Id);
                        opened.push((waiter, batch));
                        timers.push(waiter);
                    }
                }
                Step::Withdraw(number) => {
                    let Some((waiter, _)) = pick(&model.waiting(), number) else { continue };
                    model.withdraw(waiter);
                    prop_assert_eq!(queue.withdraw(tickets[waiter]).0, waiter);
                }
                Step::Expire(number) => {
                    let Some((name, batch)) = pick(&opened, number) else { continue };
                    prop_assert_eq!(queue.expire(batch), model.is_open(name));
                    model.make_due(name);
                }
                Step::Flush => {
                    queue.flush();
                    model.waiting().into_iter().for_each(|(_, name)| model.make_due(name));
                }
                Step::Take => {
                    let wanted = model.take(model.due.first().copied(), caps);
                    prop_assert_eq!(queue.take(caps).map(sent), wanted);
                }
                Step::TakeFor(number) => {
                    let Some((waiter, name)) = pick(&model.waiting(), number) else { continue };
                    let wanted = model.take(Some(name), caps);
                    prop_assert_eq!(queue.take_for(tickets[waiter], caps).map(sent), wanted);
                }
                Step::Resize(size) => caps.size = size,
            }
            let spent = queue.spent_timers();
            timers.retain(|&name| !spent.contains(&(name as Id)));
            let open = model.batches.iter().map(|batch| batch.name).filter(|&n| model.is_open(n));
            prop_assert_eq!(&timers, &open.collect::<Vec<_>>());
            let ids = opened.iter().filter(|(name, _)| timers.contains(name)).map(|&(_, id)| id);
            prop_assert!(queue.open_batches().eq(ids));
            prop_assert_eq!(queue.has_due(), !model.due.is_empty());
            prop_assert_eq!(queue.waiters().count(), model.waiting().len());
        }
    }
}
