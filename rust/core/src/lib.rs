//! The algorithms behind carpool. Nothing here knows Python or reads a clock.
#![forbid(unsafe_code)]
