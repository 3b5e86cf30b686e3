//! Facts about a graph that passes and planners ask for. An analysis does not change what a graph
//! computes.

mod batch_axis;
mod linear;

pub use batch_axis::Rows;
pub use linear::{Linear, is_layer, weight_of_layer};
