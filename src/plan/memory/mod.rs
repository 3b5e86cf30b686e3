//! Where a stage keeps what outlives a pass.

mod store;

pub use store::{GRANULE, HeldWeight, Role, STATISTICS, Store, added_to, at, overlap};
