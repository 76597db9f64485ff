//! What the bindings need of CPython and PyO3 does not give. All `unsafe` code is here, and it
//! uses only the documented C API.

pub mod asyncio;
pub mod context;
pub mod free_list;
pub mod handling;
pub mod lock;
pub mod loop_ref;
pub mod slots;
pub mod trash;
