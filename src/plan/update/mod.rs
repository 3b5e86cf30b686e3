//! What the stages do between the passes of one step and the next.

mod ring;
mod routines;

pub use ring::{CAPACITY, Exchange, Ring, Transfer, estimated_bytes, estimated_memory_bytes};
pub use routines::{Routine, links};
