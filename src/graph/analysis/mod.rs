//! Facts about a graph that passes and planners ask for. An analysis does not change what a graph
//! computes.

mod batch_axis;

pub use batch_axis::Rows;
