//! The batches that have not left yet: the state machine behind both batchers.
//!
//! A partition is a list of batches, a batch a list of slots, and a slot a list of waiters. None
//! of them is ever empty. A batch is *due* once it is full or its time is up; due batches leave in
//! the order they became due, and a partition's last batch keeps filling until it leaves.
//!
//! The partition keys `P`, items `T` and waiters `W` are opaque. They are never compared or
//! dropped here: whatever leaves the queue is handed back.

use crate::caps::{Caps, Fill};
use crate::list::{self, Arena, Id, Index, List};
use crate::slots::SlotMap;

struct Partition<P> {
    key: P,
    batches: List,
}

struct Batch {
    serial: u32,
    partition: Index,
    slots: List,
    fill: Fill,
    /// Whether its heaviest item may have gone since `fill` was counted.
    lightened: bool,
    timer: Option<Id>,
    due: bool,
    /// Its place in the line of due batches, or else in that of open ones.
    place: Index,
}

struct Slot<T> {
    item: T,
    weight: f64,
    batch: Index,
    waiters: List,
}

struct Waiter<W> {
    waiter: W,
    slot: Index,
}

pub struct Added {
    /// Names the waiter until it is withdrawn or leaves.
    pub ticket: Index,
    /// The batch that this item opened, if it is not due yet and so needs a deadline.
    pub opened: Option<Id>,
    /// Whether this item made a batch due.
    pub made_due: bool,
}

/// A batch that has left.
pub struct Departure<P, T, W> {
    /// Each item with its weight.
    pub items: Vec<(T, f64)>,
    /// Each waiter after the position of its item, in the order of `items`.
    pub waiters: Vec<(usize, W)>,
    pub partition: Origin<P>,
}

/// The partition that a batch left.
pub enum Origin<P> {
    /// It has more batches, and [`Queue::partition_key`] has its key.
    Remains(Index),
    Emptied(P),
}

pub struct Queue<P, T, W> {
    partitions: SlotMap<Partition<P>>,
    partition_order: List,
    batches: Arena<Batch>,
    slots: SlotMap<Slot<T>>,
    waiters: Arena<Waiter<W>>,
    places: Arena<Index>,
    open_order: List,
    due_order: List,
    serial: u32,
    spent_timers: Vec<Id>,
}

impl<P, T, W> Default for Queue<P, T, W> {
    fn default() -> Self {
        Self {
            partitions: SlotMap::default(),
            partition_order: List::default(),
            batches: Arena::default(),
            slots: SlotMap::default(),
            waiters: Arena::default(),
            places: Arena::default(),
            open_order: List::default(),
            due_order: List::default(),
            serial: 0,
            spent_timers: Vec::new(),
        }
    }
}

/// One table serves all partitions. This is a bijection in `partition`, so equal keys of two
/// partitions do not collide.
#[inline]
fn within(partition: Index, hash: u64) -> u64 {
    hash.wrapping_add(u64::from(partition).wrapping_mul(0xd6e8_feb8_6659_fd93))
}

impl<P, T, W> Queue<P, T, W> {
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    pub fn has_due(&self) -> bool {
        !self.due_order.is_empty()
    }

    pub fn partition_keys(&self) -> impl Iterator<Item = &P> {
        self.partitions.values().map(|partition| &partition.key)
    }

    pub fn partition_key(&self, partition: Index) -> &P {
        &self.partitions[partition].key
    }

    /// The batches that are not due, oldest first.
    pub fn open_batches(&self) -> impl Iterator<Item = Id> {
        self.places.walk(self.open_order).map(|&index| list::id(index, self.batches[index].serial))
    }

    pub fn item(&self, slot: Index) -> &T {
        &self.slots[slot].item
    }

    pub fn items(&self) -> impl Iterator<Item = &T> {
        self.slots.values().map(|slot| &slot.item)
    }

    /// Each waiter, with the item it waits for.
    pub fn waiters(&self) -> impl Iterator<Item = (&T, &W)> {
        self.waiters.iter().map(|(_, each)| (&self.slots[each.slot].item, &each.waiter))
    }

    /// Whoever holds this ticket now. Tickets are reused, so check before withdrawing one.
    pub fn waiter(&self, ticket: Index) -> Option<&W> {
        self.waiters.get(ticket).map(|each| &each.waiter)
    }

    pub fn reserve(&mut self, items: usize) {
        self.slots.reserve(items);
        self.waiters.reserve(items);
    }

    /// For a queue that is not partitioned, this is the only one.
    #[inline]
    pub fn first_partition(&self) -> Option<Index> {
        self.partition_order.first()
    }

    pub fn partition_candidates(&self, hash: u64) -> impl Iterator<Item = (Index, &P)> {
        self.partitions.candidates(hash).map(|(index, partition)| (index, &partition.key))
    }

    #[inline]
    pub fn slot_candidates(
        &self,
        partition: Index,
        hash: u64,
    ) -> impl Iterator<Item = (Index, &T)> {
        self.slots
            .candidates(within(partition, hash))
            .filter(move |(_, slot)| self.batches[slot.batch].partition == partition)
            .map(|(index, slot)| (index, &slot.item))
    }

    /// Makes a partition. The next call must [`Self::add`] its first item.
    pub fn open_partition(&mut self, hash: Option<u64>, key: P) -> Index {
        let partition = Partition { key, batches: List::default() };
        self.partitions.push(&mut self.partition_order, hash, partition)
    }

    /// Lets no more waiters find this slot, since a later one is to have its key.
    pub fn supersede(&mut self, slot: Index) {
        self.slots.forget_key(slot);
    }

    /// Adds a waiter to a slot, and returns its ticket.
    #[inline(always)]
    pub fn join(&mut self, slot: Index, waiter: W) -> Index {
        self.waiters.push(&mut self.slots[slot].waiters, Waiter { waiter, slot })
    }

    /// Gives an item a new slot, in the partition's last batch or in a new one.
    #[inline(always)]
    pub fn add(
        &mut self,
        partition: Index,
        hash: Option<u64>,
        (item, weight): (T, f64),
        waiter: W,
        caps: Caps,
    ) -> Added {
        let mut made_due = false;
        let last = self.partitions[partition].batches.last();
        let roomy = last.filter(|&last| caps.has_room(self.fill(last, caps), weight));
        let index = roomy.unwrap_or_else(|| {
            made_due = last.is_some_and(|last| self.make_due(last));
            self.open_batch(partition)
        });
        let batch = &mut self.batches[index];
        let slot = Slot { item, weight, batch: index, waiters: List::default() };
        let slot =
            self.slots.push(&mut batch.slots, hash.map(|hash| within(partition, hash)), slot);
        batch.fill = batch.fill.with(weight);
        let full = caps.is_full(batch.fill);
        let opened = (batch.fill.size == 1 && !full).then(|| list::id(index, batch.serial));
        made_due |= full && self.make_due(index);
        Added { ticket: self.join(slot, waiter), opened, made_due }
    }

    /// Removes a waiter. The last one takes its slot along, the last slot its batch, and so on.
    pub fn withdraw(&mut self, ticket: Index) -> (W, Option<T>, Option<P>) {
        let index = self.waiters[ticket].slot;
        let waiters = &mut self.slots[index].waiters;
        let Waiter { waiter, .. } = self.waiters.remove(waiters, ticket);
        if !waiters.is_empty() {
            return (waiter, None, None);
        }
        let slot = self.remove_slot(index);
        let emptied = self.batches[slot.batch].slots.is_empty();
        let partition = if emptied { self.remove_batch(slot.batch) } else { None };
        (waiter, Some(slot.item), partition)
    }

    /// Whether this batch is still here and not yet due.
    pub fn is_open(&self, id: Id) -> bool {
        let (index, serial) = list::split(id);
        self.batches.get(index).is_some_and(|batch| batch.serial == serial && !batch.due)
    }

    /// Notes the timer that holds a batch's deadline, to be handed back when it is not needed.
    pub fn set_timer(&mut self, id: Id, timer: Id) {
        if self.is_open(id) {
            self.batches[list::split(id).0].timer = Some(timer);
        } else {
            self.spent_timers.push(timer);
        }
    }

    /// The timers of batches that have become due or gone since the last call.
    #[inline]
    pub fn spent_timers(&mut self) -> Vec<Id> {
        std::mem::take(&mut self.spent_timers)
    }

    /// A batch's time is up. Returns whether that made it due.
    pub fn expire(&mut self, id: Id) -> bool {
        self.is_open(id) && self.make_due(list::split(id).0)
    }

    /// Makes every batch due, oldest first.
    pub fn flush(&mut self) {
        while let Some(place) = self.open_order.first() {
            self.make_due(self.places[place]);
        }
    }

    /// Takes the batch that has been due the longest.
    pub fn take(&mut self, caps: Caps) -> Option<Departure<P, T, W>> {
        let index = self.places[self.due_order.first()?];
        Some(self.depart(index, caps))
    }

    /// Takes this waiter's batch out of turn, if it is due.
    pub fn take_for(&mut self, ticket: Index, caps: Caps) -> Option<Departure<P, T, W>> {
        let index = self.slots[self.waiters[ticket].slot].batch;
        self.batches[index].due.then(|| self.depart(index, caps))
    }

    /// Cuts by the caps of this moment. What no longer fits stays behind, and is still due.
    fn depart(&mut self, mut index: Index, caps: Caps) -> Departure<P, T, W> {
        let Batch { fill: Fill { size, .. }, partition, .. } = self.batches[index];
        let leaving = size.min(caps.size);
        let (items, waiters) = (Vec::with_capacity(leaving), Vec::with_capacity(leaving));
        let mut left = Departure { items, waiters, partition: Origin::Remains(partition) };
        if self.batches.len() == 1 && size <= caps.size {
            self.slots.forget_keys();
        }
        let mut fill = Fill::default();
        loop {
            while let Some(first) = self.batches[index].slots.first() {
                if !caps.has_room(fill, self.slots[first].weight) {
                    return left;
                }
                let mut slot = self.remove_slot(first);
                while let Some(Waiter { waiter, .. }) = self.waiters.pop(&mut slot.waiters) {
                    left.waiters.push((left.items.len(), waiter));
                }
                fill = fill.with(slot.weight);
                left.items.push((slot.item, slot.weight));
            }
            if let Some(key) = self.remove_batch(index) {
                return Departure { partition: Origin::Emptied(key), ..left };
            }
            match self.partitions[partition].batches.first() {
                Some(next) if caps.adaptive && self.batches[next].due => index = next,
                _ => return left,
            }
        }
    }

    /// Only padding depends on the heaviest item, so only then is it looked for again.
    #[inline(always)]
    fn fill(&mut self, index: Index, caps: Caps) -> Fill {
        let batch = &mut self.batches[index];
        if caps.padded && std::mem::take(&mut batch.lightened) {
            batch.fill = self.slots.walk(batch.slots).map(|slot| slot.weight).collect();
        }
        batch.fill
    }

    fn open_batch(&mut self, partition: Index) -> Index {
        self.serial = self.serial.wrapping_add(1);
        let place = self.places.push(&mut self.open_order, 0);
        let batch = Batch {
            serial: self.serial,
            partition,
            slots: List::default(),
            fill: Fill::default(),
            lightened: false,
            timer: None,
            due: false,
            place,
        };
        let index = self.batches.push(&mut self.partitions[partition].batches, batch);
        self.places[place] = index;
        index
    }

    fn make_due(&mut self, index: Index) -> bool {
        let batch = &mut self.batches[index];
        if std::mem::replace(&mut batch.due, true) {
            return false;
        }
        self.places.transfer(&mut self.open_order, &mut self.due_order, batch.place);
        self.spent_timers.extend(batch.timer.take());
        true
    }

    #[inline(always)]
    fn remove_slot(&mut self, index: Index) -> Slot<T> {
        let batch = &mut self.batches[self.slots[index].batch];
        let slot = self.slots.remove(&mut batch.slots, index);
        batch.lightened |= batch.fill.is_heaviest(slot.weight);
        batch.fill = batch.fill.without(slot.weight);
        slot
    }

    /// Returns the partition's key if this was its last batch.
    fn remove_batch(&mut self, index: Index) -> Option<P> {
        let partition = self.batches[index].partition;
        let batches = &mut self.partitions[partition].batches;
        let batch = self.batches.remove(batches, index);
        debug_assert!(batch.slots.is_empty());
        self.spent_timers.extend(batch.timer);
        let line = if batch.due { &mut self.due_order } else { &mut self.open_order };
        self.places.remove(line, batch.place);
        let emptied = batches.is_empty();
        emptied.then(|| self.partitions.remove(&mut self.partition_order, partition).key)
    }
}
