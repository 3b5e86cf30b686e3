//! Sampling at places that are themselves computed, and so have gradients.

use super::elementwise::floored_remainder;
use super::row::{Operator, one};
use crate::graph::{Unary, Value};
use crate::model::onnx::checks;
use crate::model::onnx::error::{Result, require};
use crate::model::onnx::node::Node;
use crate::tensor::DType;

pub const OPERATORS: &[Operator] = &[
    one("GridSample", 16, grid_sample).only("floats, with 1 to 3 spatial axes"),
    one("AffineGrid", 20, affine_grid),
];

/// A neighbour's index, and its share of the result.
type Tap<'g> = (Value<'g>, Value<'g>);

fn grid_sample<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let x = checks::at_least(3, node.float(0)?)?;
    let grid = node.float(1)?;
    let shape = x.shape();
    let last = x.rank() - 1;
    let fits = grid.rank() == x.rank() && grid.size(0) == shape[0] && grid.size(last) == last - 1;
    require!(fits, "the grid needs the input's rows, and a place on each of its spatial axes");
    require!(last <= 4 && x.elements() > 0, "the input must have 1 to 3 spatial axes, none empty");
    checks::sized([&grid.shape()[..last], &[shape[1]]].concat())?;
    let mode = node.choice("mode", &["linear", "bilinear", "nearest", "cubic", "bicubic"])?;
    let padding = node.choice("padding_mode", &["zeros", "border", "reflection"])?;
    let aligns_corners = node.flag_or("align_corners", false)?;

    // The grid lists a place's coordinates from the last axis to the first.
    let coordinate = |axis: usize| grid.slice(last, last - axis..last - axis + 1).squeeze(last);
    let mut corners = vec![(coordinate(2).index_along(0), node.graph.scalar(1.0))];
    for (axis, &size) in shape.iter().enumerate().skip(2) {
        let span = (size - usize::from(aligns_corners)) as f64;
        let place = (coordinate(axis) * span + (size - 1) as f64) * 0.5;
        let taps = neighbours(place, mode).into_iter();
        let taps: Vec<_> =
            taps.map(|tap| confined(tap, size as i64, padding, aligns_corners)).collect();
        let extended = |&(row, product): &Tap<'g>| {
            taps.iter().map(move |&(index, share)| (row * size as i64 + index, product * share))
        };
        corners = corners.iter().flat_map(extended).collect();
    }
    let pixels = x.move_axis(1, last).reshape(&[x.elements() / shape[1], shape[1]]);
    let term =
        |(row, share): Tap<'g>| pixels.gather(0, row) * share.expand(&row.shape()).unsqueeze(last);
    let sum = corners.into_iter().map(term).reduce(|a, b| a + b).expect("a place has a neighbour");
    Ok(sum.move_axis(last, 1))
}

fn neighbours<'g>(place: Value<'g>, mode: &str) -> Vec<Tap<'g>> {
    /// The slope at a distance of one, in Keys's cubic.
    const A: f64 = -0.75;
    let floor = place.unary(Unary::Floor);
    let index = floor.cast(DType::I64);
    let t = place - floor;
    let near = |d: Value<'g>| (d * (A + 2.0) - (A + 3.0)) * d * d + 1.0;
    let far = |d: Value<'g>| (d - 1.0) * (d - 2.0) * (d - 2.0) * A;
    match mode {
        "nearest" => vec![(place.unary(Unary::Round).cast(DType::I64), place.full_like(1.0))],
        "linear" | "bilinear" => vec![(index, 1.0 - t), (index + 1, t)],
        _ => (-1..3)
            .map(|at| index + at)
            .zip([far(t + 1.0), near(t), near(1.0 - t), far(2.0 - t)])
            .collect(),
    }
}

/// The tap within an axis of `size` that stands for this one, which may lie outside it.
fn confined<'g>((index, share): Tap<'g>, size: i64, padding: &str, aligned: bool) -> Tap<'g> {
    let clamped = index.maximum(0).minimum(size - 1);
    match padding {
        "zeros" => (clamped, clamped.equal(index).select(share, 0.0)),
        "border" => (clamped, share),
        _ => {
            // The mirror stands on the last element's centre, or at its outer edge.
            let (period, turn) = if aligned { (2 * size - 2, 0) } else { (2 * size, 1) };
            let index = floored_remainder(index, index.graph().scalar(period.max(1)));
            (index.minimum(-index + (period - turn)), share)
        }
    }
}

fn affine_grid<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let shape = checks::shape(&node.constant_ints(1)?)?;
    require!((4..=5).contains(&shape.len()), "its size must have 4 or 5 axes");
    let rows = shape[0];
    let sizes = &shape[2..];
    let result = checks::sized([&[rows], sizes, &[sizes.len()]].concat())?;
    let matrices = checks::shaped(node.float(0)?, &[rows, sizes.len(), sizes.len() + 1])?;
    let column = |at: usize| {
        let shape = [&[rows], &vec![1; sizes.len()][..], &[sizes.len()]].concat();
        matrices.slice(2, at..at + 1).reshape(&shape)
    };
    let aligns_corners = node.flag_or("align_corners", false)?;
    let mut grid = column(sizes.len()).expand(&result);
    for (axis, &size) in sizes.iter().enumerate() {
        let span = size.saturating_sub(aligns_corners.into()).max(1) as f64;
        let place = (grid.index_along(axis + 1).cast(DType::F32) * 2.0 + 1.0 - size as f64) / span;
        grid = grid + place * column(sizes.len() - 1 - axis);
    }
    Ok(grid)
}
