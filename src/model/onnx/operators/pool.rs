//! Pools over windows. The global ones are reductions.

use super::reduction::root;
use super::row::{Operator, many, one};
use super::windows::{Sliding, image, spatial_sizes};
use crate::graph::{Pooling, Side, Slide, Value, Windows};
use crate::model::onnx::checks;
use crate::model::onnx::error::{Result, require};
use crate::model::onnx::node::Node;
use crate::tensor::{DType, Encoding, Shape};

pub const OPERATORS: &[Operator] = &[
    many("MaxPool", 1, max_pool).only("floats; 1 to 3 spatial axes"),
    one("AveragePool", 1, average_pool)
        .only("1 to 3 spatial axes; not `ceil_mode`, `count_include_pad` and `dilations` together"),
    one("LpPool", 2, lp_pool).only("1 to 3 spatial axes"),
    one("MaxUnpool", 9, max_unpool).only("1 to 3 spatial axes"),
];

/// The most taps of a window. The index of its maximum is a float, which holds every integer up to
/// this.
const MOST_TAPS: usize = 1 << 24;

/// The input with its channels last, its windows, and the padding after each axis.
fn windowed<'g>(node: &Node<'g>) -> Result<(Value<'g>, Windows, Shape)> {
    let x = image(node, 0)?;
    let (windows, after) =
        Sliding::read(node, x, None)?.over(x, node.flag_or("ceil_mode", false)?)?;
    require!(windows.count(Side::Filter) <= MOST_TAPS, "its windows are too large");
    Ok((x, windows, after))
}

fn max_pool<'g>(node: &Node<'g>) -> Result<Vec<Value<'g>>> {
    let (x, windows, _) = windowed(node)?;
    let (y, winners) = x.max_pool(&windows);
    let mut taps = winners.channels_first().cast(DType::I64);
    let sizes = spatial_sizes(x);
    let is_column_major = node.flag_or("storage_order", false)?;
    let plane = taps.index_along(0) * taps.size(1) as i64 + taps.index_along(1);
    let mut indices = plane * windows.count(Side::Input) as i64;
    for (axis, slide) in windows.0.iter().enumerate().rev() {
        let outer = taps / slide.taps as i64;
        let start = taps.index_along(2 + axis) * slide.stride as i64 - slide.padding as i64;
        let position = start + (taps - outer * slide.taps as i64) * slide.dilation as i64;
        let inner = if is_column_major { &sizes[..axis] } else { &sizes[axis + 1..] };
        (indices, taps) = (indices + position * inner.iter().product::<usize>() as i64, outer);
    }
    Ok(vec![y.channels_first(), node.produce(indices, Encoding::I64)])
}

fn average_pool<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let (x, windows, after) = windowed(node)?;
    let counts_padding = node.flag_or("count_include_pad", false)?;
    let is_dilated = windows.0.iter().any(|slide| slide.dilation > 1);
    require!(
        !(counts_padding && is_dilated && node.flag_or("ceil_mode", false)?),
        "runtimes disagree on what `ceil_mode`, `count_include_pad` and `dilations` mean together"
    );
    let mut count = node.graph.scalar(1);
    for (axis, (slide, after)) in (1..).zip(windows.0.iter().zip(after)) {
        let end = slide.padding + slide.positions;
        let counted = if counts_padding { 0..end + after } else { slide.padding..end };
        let mut shape = vec![1; x.rank()];
        shape[axis] = slide.places;
        count = count * taps_within(x, slide, counted).reshape(&shape);
    }
    Ok((x.pool(&windows, Pooling::Sum, None) / count.cast(DType::F32)).channels_first())
}

/// How many taps of each window lie in this `range` of the padded axis.
fn taps_within<'g>(like: Value<'g>, slide: &Slide, range: std::ops::Range<usize>) -> Value<'g> {
    let graph = like.graph();
    let taps = slide.taps as i64;
    let dilation = slide.dilation as i64;
    if range.start == 0 && (slide.places - 1) * slide.stride + slide.reach() <= range.end {
        return graph.full(&[slide.places], taps);
    }
    let starts = graph.iota(slide.places) * slide.stride as i64;
    let before = |limit: usize| {
        ((-starts + limit as i64 + (dilation - 1)) / dilation).maximum(0).minimum(taps)
    };
    before(range.end) - before(range.start)
}

fn lp_pool<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let (x, windows, _) = windowed(node)?;
    let p = node.int_or("p", 2)?;
    require!(p >= 1, "`p` must be 1 or more");
    let powers = x.abs().pow(p as f64);
    Ok(root(powers.pool(&windows, Pooling::Sum, None), p as f64).channels_first())
}

fn max_unpool<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let x = node.float(0)?;
    let pooled = image(node, 0)?;
    let indices = checks::shaped(node.integer(1)?, &x.shape())?;
    let windows = Sliding::read(node, pooled, None)?.transposed(&[0; 3], None)?;
    let shape = match node.optional(2, Node::constant_ints)? {
        Some(wanted) => checks::shape(&wanted)?,
        None => checks::sized([&x.shape()[..2], &windows.sizes(Side::Input)].concat())?,
    };
    let scattered = |x: Value<'g>| x.scatter_add(indices, shape.iter().product()).reshape(&shape);
    // Windows that overlap can have their maximum at the same place.
    Ok(scattered(x) / scattered(x.full_like(1)).maximum(1.0))
}
