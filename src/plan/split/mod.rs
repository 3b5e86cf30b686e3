//! Where a graph can be cut, and the chunks that cutting gives.

mod chunks;
mod cuts;

pub use chunks::{Chunks, is_work};
pub use cuts::{Cuts, enclosing};
