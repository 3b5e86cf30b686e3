//! Rearrangements, which change only how a value is indexed.

use crate::tensor::{Shape, View};

/// A rearrangement that computes nothing.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Move {
    Reshape(Shape),
    /// Axis `i` of the result is axis `order[i]` of the input.
    Permute(Vec<usize>),
    /// Repeats axes of size one. The rank stays.
    Expand(Shape),
    Slice {
        axis: usize,
        start: usize,
        step: isize,
        size: usize,
    },
}

impl Move {
    /// `view` after this move, or `None` for a reshape that strides cannot express.
    pub fn apply(&self, view: &View) -> Option<View> {
        match *self {
            Self::Reshape(ref shape) => view.reshape(shape),
            Self::Permute(ref order) => Some(view.permute(order)),
            Self::Expand(ref shape) => Some(view.expand(shape)),
            Self::Slice { axis, start, step, size } => Some(view.slice(axis, start, step, size)),
        }
    }
}
