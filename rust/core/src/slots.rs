//! The slot map: values kept in lists, in order of arrival, and found again by hash.
//!
//! It never compares keys. [`SlotMap::candidates`] gives the slots that share a hash and the caller
//! picks one, so a comparison that runs foreign code can be made with no lock held.

use hashbrown::HashTable;

use crate::list::{Arena, Index, List};

struct Slot<T> {
    /// Zero for a slot that has no key, and so is not in the table.
    hash: u64,
    value: T,
}

pub struct SlotMap<T> {
    slots: Arena<Slot<T>>,
    table: HashTable<Index>,
}

impl<T> Default for SlotMap<T> {
    fn default() -> Self {
        Self { slots: Arena::default(), table: HashTable::new() }
    }
}

/// Python hashes small integers to themselves, and the table needs entropy in its top bits too.
#[inline]
fn spread(hash: u64) -> u64 {
    let product = u128::from(hash) * 0x9e37_79b9_7f4a_7c15;
    ((product >> 64) as u64 ^ product as u64).max(1)
}

impl<T> SlotMap<T> {
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.slots.iter().map(|(_, slot)| &slot.value)
    }

    /// The values of one list, in order.
    pub fn walk(&self, list: List) -> impl Iterator<Item = &T> {
        self.slots.walk(list).map(|slot| &slot.value)
    }

    pub fn reserve(&mut self, additional: usize) {
        self.slots.reserve(additional);
        self.table.reserve(additional, |&index| self.slots[index].hash);
    }

    #[inline]
    pub fn candidates(&self, hash: u64) -> impl Iterator<Item = (Index, &T)> {
        let hash = spread(hash);
        self.table.iter_hash(hash).filter_map(move |&index| {
            let slot = &self.slots[index];
            (slot.hash == hash).then_some((index, &slot.value))
        })
    }

    /// Adds a slot at the back of `list`. One with no hash is never a candidate.
    #[inline]
    pub fn push(&mut self, list: &mut List, hash: Option<u64>, value: T) -> Index {
        let hash = hash.map_or(0, spread);
        let index = self.slots.push(list, Slot { hash, value });
        if hash != 0 {
            self.table.insert_unique(hash, index, |&index| self.slots[index].hash);
        }
        index
    }

    /// Stops every slot from being a candidate, if that is cheaper than removing each key.
    pub fn forget_keys(&mut self) {
        if self.table.len() >= self.table.capacity() / 16 {
            self.table.clear();
        }
    }

    /// Stops one slot from being a candidate.
    pub fn forget_key(&mut self, index: Index) {
        let hash = std::mem::take(&mut self.slots[index].hash);
        if let Ok(entry) = self.table.find_entry(hash, |&other| other == index) {
            entry.remove();
        }
    }

    /// Removes a slot, which must be in `list`.
    #[inline(always)]
    pub fn remove(&mut self, list: &mut List, index: Index) -> T {
        let Slot { hash, value } = self.slots.remove(list, index);
        if hash != 0
            && !self.table.is_empty()
            && let Ok(entry) = self.table.find_entry(hash, |&other| other == index)
        {
            entry.remove();
        }
        value
    }
}

impl<T> std::ops::Index<Index> for SlotMap<T> {
    type Output = T;

    fn index(&self, index: Index) -> &T {
        &self.slots[index].value
    }
}

impl<T> std::ops::IndexMut<Index> for SlotMap<T> {
    fn index_mut(&mut self, index: Index) -> &mut T {
        &mut self.slots[index].value
    }
}
