//! `max_wait="auto"`: how long a new batch waits for company. Time enters as nanoseconds.
//!
//! An idle batcher sends at once. While a batch runs the next one fills, until the running one ends
//! or for as long as a call usually takes.

const REMEMBERED: usize = 8;
/// What a call is taken to last until one has ended.
const FIRST_GUESS: u64 = 50_000_000;
/// A selector cannot wait for less.
const SHORTEST: u64 = 1_000_000;

/// How long the last few calls took.
#[derive(Default)]
pub struct Calls {
    durations: [u64; REMEMBERED],
    count: usize,
}

impl Calls {
    pub fn record(&mut self, duration: u64) {
        self.durations[self.count % REMEMBERED] = duration;
        self.count += 1;
    }

    /// The lower median, so that a slow call does not lengthen the wait behind the next slow one.
    pub fn usual(&self) -> u64 {
        let mut durations = self.durations;
        let known = &mut durations[..self.count.min(REMEMBERED)];
        known.sort_unstable();
        known.get(known.len().saturating_sub(1) / 2).map_or(FIRST_GUESS, |&each| each.max(SHORTEST))
    }
}

/// Which running batch the open ones wait for: only the last to have left. If the end of any batch
/// released them, two calls that once overlapped would each have successors for ever.
#[derive(Default)]
pub struct Pace {
    leader: Option<u32>,
}

impl Pace {
    /// How long a batch that opens now may wait.
    pub fn wait(&self, calls: &Calls) -> u64 {
        if self.leader.is_some() { calls.usual() } else { 0 }
    }

    pub fn left(&mut self, batch: u32) {
        self.leader = Some(batch);
    }

    /// Returns whether the open batches are to leave.
    pub fn ended(&mut self, batch: u32) -> bool {
        self.leader == Some(batch) && self.stop_waiting()
    }

    /// For when the leader may itself be waiting for an open batch. Returns whether there was one.
    pub fn stop_waiting(&mut self) -> bool {
        self.leader.take().is_some()
    }
}
