//! What the stages do between the passes of one step and the next.

mod actions;
mod builder;
mod ring;
mod routines;

pub use actions::{StepEnd, UpdateAction};
pub use ring::{CAPACITY, Exchange, Ring, estimated_bytes, estimated_memory_bytes};
pub use routines::{Routine, links};
