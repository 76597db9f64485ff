//! From `load()` to a slot in a queue, and from a batch's results back to its callers.

mod admission;
pub mod batch;
pub mod cache;
pub mod caller;
mod keys;
pub mod lane;
mod lane_methods;
pub mod methods;
pub mod nesting;
pub mod options;
pub mod results;
pub mod shared;
