//! The algorithms behind carpool. Nothing here knows Python or reads a clock.
#![forbid(unsafe_code)]

pub mod caps;
pub mod list;
pub mod pace;
pub mod queue;
pub mod sizer;
pub mod slots;
pub mod wheel;
