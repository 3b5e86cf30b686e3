//! Shapes, and orders of axes.

/// The size of each axis, outermost first.
pub type Shape = Vec<usize>;

/// The shape that NumPy's rules broadcast `a` and `b` to, if there is one.
pub fn broadcast_shapes(a: &[usize], b: &[usize]) -> Option<Shape> {
    let rank = a.len().max(b.len());
    let size = |shape: &[usize], axis: usize| {
        (axis + shape.len()).checked_sub(rank).map_or(1, |own_axis| shape[own_axis])
    };
    let common = |axis| match (size(a, axis), size(b, axis)) {
        (1, size) | (size, 1) => Some(size),
        (x, y) => (x == y).then_some(x),
    };
    (0..rank).map(common).collect()
}

/// The order of axes that undoes `order`.
pub fn inverse_permutation(order: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; order.len()];
    for (position, &axis) in order.iter().enumerate() {
        inverse[axis] = position;
    }
    inverse
}
