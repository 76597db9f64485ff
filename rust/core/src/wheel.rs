//! A hierarchical timer wheel over integer ticks.
//!
//! Read a tick as base-64 digits. A timer sits at the level of the highest digit in which its
//! deadline differs from `now`, in the bucket of that digit. So the first occupied bucket of the
//! lowest occupied level holds the earliest timer, and no level wraps around.

use crate::list::{self, Arena, Id, List};

const DIGIT_BITS: u32 = 6;
const BUCKETS: usize = 1 << DIGIT_BITS;
const LEVELS: usize = u64::BITS.div_ceil(DIGIT_BITS) as usize;

#[derive(Clone, Copy, Default)]
struct Bucket {
    timers: List,
    /// No timer here is due sooner. Cancelling does not raise it, which would take a scan.
    earliest: u64,
}

struct Level {
    occupied: u64,
    buckets: [Bucket; BUCKETS],
}

impl Level {
    /// The list that a timer with this deadline is about to join.
    fn admit(&mut self, digit: usize, deadline: u64) -> &mut List {
        let bucket = &mut self.buckets[digit];
        if bucket.timers.is_empty() || deadline < bucket.earliest {
            bucket.earliest = deadline;
        }
        self.occupied |= 1 << digit;
        &mut bucket.timers
    }
}

struct Timer<T> {
    deadline: u64,
    serial: u32,
    value: T,
}

pub struct Wheel<T> {
    now: u64,
    serial: u32,
    timers: Arena<Timer<T>>,
    levels: Box<[Level; LEVELS]>,
}

impl<T> Default for Wheel<T> {
    fn default() -> Self {
        let level = |_| Level { occupied: 0, buckets: [Bucket::default(); BUCKETS] };
        Self {
            now: 0,
            serial: 0,
            timers: Arena::default(),
            levels: Box::new(std::array::from_fn(level)),
        }
    }
}

impl<T> Wheel<T> {
    pub fn len(&self) -> usize {
        self.timers.len()
    }

    pub fn is_empty(&self) -> bool {
        self.timers.is_empty()
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.timers.iter().map(|(_, timer)| &timer.value)
    }

    /// Adds a timer. A deadline in the past is due at once.
    pub fn insert(&mut self, deadline: u64, value: T) -> Id {
        let deadline = deadline.max(self.now);
        let (level, digit) = self.place(deadline);
        self.serial = self.serial.wrapping_add(1);
        let timer = Timer { deadline, serial: self.serial, value };
        let index = self.timers.push(self.levels[level].admit(digit, deadline), timer);
        list::id(index, self.serial)
    }

    /// Removes a timer, unless it has already fired or been removed.
    pub fn remove(&mut self, id: Id) -> Option<T> {
        let (index, serial) = list::split(id);
        let timer = self.timers.get(index).filter(|timer| timer.serial == serial)?;
        let (level, digit) = self.place(timer.deadline);
        let level = &mut self.levels[level];
        let timers = &mut level.buckets[digit].timers;
        let timer = self.timers.remove(timers, index);
        if timers.is_empty() {
            level.occupied &= !(1 << digit);
        }
        Some(timer.value)
    }

    /// When to call [`Self::pop_due`] next: the earliest deadline, or sooner after a removal.
    pub fn next_deadline(&self) -> Option<u64> {
        let (level, digit) = self.first_bucket()?;
        Some(self.levels[level].buckets[digit].earliest)
    }

    /// Takes the earliest timer that is due by `now`. Ties come in the order they were inserted.
    pub fn pop_due(&mut self, now: u64) -> Option<T> {
        while let Some((level, digit)) = self.first_bucket() {
            let Bucket { mut timers, earliest } = self.levels[level].buckets[digit];
            if earliest > now {
                break;
            }
            debug_assert!(earliest >= self.now, "time never passes a timer");
            self.now = earliest;
            if level == 0 {
                let index = timers.first()?;
                return self.remove(list::id(index, self.timers[index].serial));
            }
            // `now` has entered this bucket, so each of its timers belongs on a lower level.
            self.levels[level].buckets[digit] = Bucket::default();
            self.levels[level].occupied &= !(1 << digit);
            while let Some(index) = timers.first() {
                let deadline = self.timers[index].deadline;
                let (lower, digit) = self.place(deadline);
                debug_assert!(lower < level);
                self.timers.transfer(&mut timers, self.levels[lower].admit(digit, deadline), index);
            }
        }
        None
    }

    fn place(&self, deadline: u64) -> (usize, usize) {
        let level = ((deadline ^ self.now) | 1).ilog2() / DIGIT_BITS;
        (level as usize, (deadline >> (level * DIGIT_BITS)) as usize % BUCKETS)
    }

    fn first_bucket(&self) -> Option<(usize, usize)> {
        let level = self.levels.iter().position(|level| level.occupied != 0)?;
        Some((level, self.levels[level].occupied.trailing_zeros() as usize))
    }
}
