//! One caller's future. Nothing here knows of queues or batches.

pub mod future;
pub mod outcome;
pub mod sharing;
pub mod state;
pub mod stream;
pub mod ties;
pub mod waits;
pub mod wake;
