//! The padded shape in which a stage holds a weight, and how to see through that padding.

use super::{Move, Value};
use crate::tensor::Shape;

/// Matmul libraries run several times slower on long rows that are not a multiple of this.
pub const ALIGNED: usize = 8;
/// A padded axis is rounded up to a multiple of this.
const PADDED_TO: usize = 64;
/// Shorter axes are never padded.
const SHORTEST_PADDED: usize = 256;

/// The shape in which a stage holds a weight. Padding gets no gradient, and so stays zero.
pub fn padded_shape(shape: &[usize]) -> Shape {
    let is_awkward = |size: usize| size >= SHORTEST_PADDED && !size.is_multiple_of(ALIGNED);
    let pad = |&size| {
        if shape.len() == 2 && is_awkward(size) { size.next_multiple_of(PADDED_TO) } else { size }
    };
    shape.iter().map(pad).collect()
}

impl<'g> Value<'g> {
    /// The padded value, if this one is that with the padding sliced off its last axis.
    pub fn as_unpadded(self) -> Option<Self> {
        let (Move::Slice { axis, start: 0, step: 1, size }, wide) = self.as_move()? else {
            return None;
        };
        let is_padding =
            size >= SHORTEST_PADDED && wide.size(axis) == size.next_multiple_of(PADDED_TO);
        (axis + 1 == self.rank() && is_padding).then_some(wide)
    }
}
