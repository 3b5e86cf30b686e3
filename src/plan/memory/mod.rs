//! Where a stage keeps what outlives a pass.

mod store;

pub use store::{GRANULE, Role, STATISTICS, Store, WeightSlot, added_to, at, overlap};
