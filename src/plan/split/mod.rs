//! Where a graph can be cut, and the chunks that cutting gives.

mod chunks;
mod cuts;

pub use chunks::{Chunks, GRADIENT, gradient_name, is_work};
pub use cuts::{Cuts, enclosing};
