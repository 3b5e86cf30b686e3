//! Operators that rearrange, cut, join, repeat or pad.

use super::elementwise::floored_remainder;
use super::row::{Operator, many, one};
use crate::graph::Value;
use crate::model::onnx::checks;
use crate::model::onnx::error::{Result, fault, require};
use crate::model::onnx::node::Node;
use crate::tensor::{DType, Shape};

pub const OPERATORS: &[Operator] = &[
    one("Reshape", 5, reshape),
    one("Flatten", 1, flatten),
    one("Squeeze", 1, squeeze),
    one("Unsqueeze", 1, unsqueeze),
    one("Transpose", 1, transpose),
    one("Expand", 8, expand),
    one("Tile", 6, tile),
    one("Slice", 1, slice),
    many("Split", 2, split),
    one("Concat", 4, concat),
    one("Pad", 2, pad),
    one("CenterCropPad", 18, centre_crop_pad),
    one("Trilu", 14, triangle),
    one("DepthToSpace", 1, depth_to_space),
    one("SpaceToDepth", 1, space_to_depth),
];

fn reshape<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let x = node.input(0)?;
    let asked = node.constant_ints(1)?;
    let copies_zeros = !node.flag_or("allowzero", false)?;
    let free = asked.iter().position(|&size| size == -1);
    let size = |(axis, &size): (usize, &i64)| match size {
        0 if copies_zeros && axis < x.rank() => x.size(axis) as i64,
        _ if Some(axis) == free => 1,
        _ => size,
    };
    let mut shape = checks::shape(&asked.iter().enumerate().map(size).collect::<Vec<_>>())?;
    if let Some(axis) = free {
        shape[axis] = x.elements().checked_div(shape.iter().product()).unwrap_or(0);
    }
    let fits = shape.iter().product::<usize>() == x.elements();
    require!(fits, "{:?} cannot be reshaped to {asked:?}", x.shape());
    Ok(x.reshape(&shape))
}

fn flatten<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let x = node.input(0)?;
    let axis = node.int_or("axis", 1)?;
    Ok(as_matrix(x, if axis == x.rank() as i64 { x.rank() } else { checks::axis(axis, x.rank())? }))
}

/// The axes before `axis` as rows, and the rest as columns.
pub fn as_matrix(x: Value, axis: usize) -> Value {
    let shape = x.shape();
    x.reshape(&[shape[..axis].iter().product(), shape[axis..].iter().product()])
}

fn squeeze<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let x = node.input(0)?;
    let axes = match node.list("axes", 1)? {
        Some(listed) => checks::axes(&listed, x.rank())?,
        None => (0..x.rank()).filter(|&axis| x.size(axis) == 1).collect(),
    };
    require!(axes.iter().all(|&axis| x.size(axis) == 1), "the axes {axes:?} must have size 1");
    let kept = (0..x.rank()).filter(|axis| !axes.contains(axis));
    Ok(x.reshape(&kept.map(|axis| x.size(axis)).collect::<Shape>()))
}

fn unsqueeze<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let x = node.input(0)?;
    let listed = required_list(node, "axes", 1)?;
    let rank = checks::sized(vec![1; x.rank() + listed.len()])?.len();
    let mut axes = checks::axes(&listed, rank)?;
    axes.sort_unstable();
    let mut shape = x.shape();
    axes.into_iter().for_each(|axis| shape.insert(axis, 1));
    Ok(x.reshape(&shape))
}

fn required_list(node: &Node, name: &str, index: usize) -> Result<Vec<i64>> {
    node.list(name, index)?.ok_or_else(|| fault!("`{name}` is missing"))
}

fn transpose<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let x = node.input(0)?;
    let reversed = || Ok((0..x.rank()).rev().collect());
    let order = node.ints("perm")?.map_or_else(reversed, |order| checks::axes(order, x.rank()))?;
    require!(order.len() == x.rank(), "`perm` must list every axis");
    Ok(x.permute(&order))
}

fn expand<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let x = node.input(0)?;
    let asked = checks::shape(&node.constant_ints(1)?)?;
    Ok(x.expand(&checks::common_shape(&x.shape(), &asked)?))
}

fn tile<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let x = node.input(0)?;
    let repeats = checks::shape(&node.constant_ints(1)?)?;
    require!(repeats.len() == x.rank(), "it needs a count of repeats for each axis");
    let pairs = || repeats.iter().copied().zip(x.shape());
    let tiled = checks::sized(pairs().map(|(count, size)| count.saturating_mul(size)).collect())?;
    checks::sized(pairs().map(|(count, size)| count.max(1).saturating_mul(size.max(1))).collect())?;
    let single: Shape = pairs().flat_map(|(_, size)| [1, size]).collect();
    let repeated: Shape = pairs().flat_map(<[usize; 2]>::from).collect();
    Ok(x.reshape(&single).expand(&repeated).reshape(&tiled))
}

fn slice<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let mut x = node.input(0)?;
    let (starts, ends) = (required_list(node, "starts", 1)?, required_list(node, "ends", 2)?);
    let axes = node.list("axes", 3)?.unwrap_or_else(|| (0..starts.len() as i64).collect());
    let steps = node.optional(4, Node::constant_ints)?.unwrap_or_else(|| vec![1; starts.len()]);
    let alike = [&ends, &axes, &steps].iter().all(|list| list.len() == starts.len());
    require!(alike, "its starts, ends, axes and steps must be equally many");
    for (i, axis) in checks::axes(&axes, x.rank())?.into_iter().enumerate() {
        let size = x.size(axis) as i64;
        let step = steps[i];
        require!(step != 0, "a step is zero");
        if size == 0 {
            continue;
        }
        let place = |index: i64| if index < 0 { index + size } else { index };
        let (start, end) = match step {
            1.. => (place(starts[i]).clamp(0, size), place(ends[i]).clamp(0, size)),
            _ => (place(starts[i]).clamp(0, size - 1), place(ends[i]).clamp(-1, size - 1)),
        };
        let span = ((end - start) * step.signum()).max(0) as u64;
        let count = span.div_ceil(step.unsigned_abs()) as usize;
        x = x.slice_by(axis, start as usize, if count > 1 { step as isize } else { 1 }, count);
    }
    Ok(x)
}

fn split<'g>(node: &Node<'g>) -> Result<Vec<Value<'g>>> {
    let x = node.input(0)?;
    let count = node.output_count;
    let axis = node.axis_or(0, x.rank())?;
    let declared = node.int_or("num_outputs", count as i64)?;
    require!(count > 0 && declared == count as i64, "`num_outputs` must count its outputs");
    let sizes = node.list("split", 1)?.unwrap_or_else(|| {
        let total = x.size(axis) as i64;
        let each = x.size(axis).div_ceil(count) as i64;
        (0..count as i64).map(|part| (total - part * each).clamp(0, each)).collect()
    });
    require!(sizes.len() == count, "it has {count} outputs for {} parts", sizes.len());
    parts(x, axis, &sizes)
}

/// Consecutive slices of these sizes, which must add up.
pub fn parts<'g>(x: Value<'g>, axis: usize, sizes: &[i64]) -> Result<Vec<Value<'g>>> {
    require!(sizes.len() <= checks::PARTS, "{} parts are too many", sizes.len());
    let sizes: Vec<_> = sizes.iter().map(|&size| checks::size(size)).collect::<Result<_>>()?;
    let total: usize = sizes.iter().sum();
    require!(total == x.size(axis), "its parts add up to {total}, not to the size of axis {axis}");
    let next = |end: &mut usize, size| {
        *end += size;
        Some(x.slice(axis, *end - size..*end))
    };
    Ok(sizes.into_iter().scan(0, next).collect())
}

fn concat<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let parts = node.all(Node::input)?;
    checks::concat(&parts, checks::axis(node.required_int("axis")?, parts[0].rank())?)
}

fn pad<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let mut x = node.input(0)?;
    let pads = required_list(node, "pads", 1)?;
    let mode = node.choice("mode", &["constant", "edge", "reflect", "wrap"])?;
    let fill = match node.has(2) {
        true => node.single(2, x)?,
        false => node.graph.scalar(node.float_or("value", 0.0)?).cast(x.dtype()),
    };
    let axes = listed_axes(node.optional(3, Node::constant_ints)?.as_deref(), x)?;
    require!(pads.len() == 2 * axes.len(), "it needs two pads for each of {} axes", axes.len());
    for (i, &axis) in axes.iter().enumerate() {
        x = pad_axis(x, axis, [pads[i], pads[axes.len() + i]], mode, fill)?;
    }
    Ok(x)
}

pub fn listed_axes(listed: Option<&[i64]>, x: Value) -> Result<Vec<usize>> {
    listed.map_or(Ok((0..x.rank()).collect()), |listed| checks::axes(listed, x.rank()))
}

/// Pads `x` along one axis. A negative pad crops.
fn pad_axis<'g>(
    x: Value<'g>,
    axis: usize,
    pads: [i64; 2],
    mode: &str,
    fill: Value<'g>,
) -> Result<Value<'g>> {
    let [head, tail] = pads.map(|pad| pad.min(0).unsigned_abs() as usize);
    if head.saturating_add(tail) > x.size(axis) {
        // What is left is padding alone.
        let left = pads[0].saturating_add(pads[1]).saturating_add(x.size(axis) as i64);
        require!(left >= 0 && mode == "constant", "it crops more than axis {axis} has");
        return pad_axis(x.slice(axis, 0..0), axis, [left, 0], mode, fill);
    }
    let x = x.slice(axis, head..x.size(axis) - tail);
    let (before, after) = (checks::size(pads[0].max(0))?, checks::size(pads[1].max(0))?);
    let mut padded = x.shape();
    let size = x.size(axis) as i64;
    padded[axis] += before + after;
    let padded = checks::sized(padded)?;
    if mode == "constant" || before + after == 0 {
        return Ok(x.pad(axis, before, after, fill));
    }
    require!(size > 0, "axis {axis} is empty, so it has nothing to repeat");
    let place = x.graph().iota(padded[axis]) - before as i64;
    let within = |period: i64| floored_remainder(place, x.graph().scalar(period.max(1)));
    let source = match mode {
        "edge" => place.maximum(0).minimum(size - 1),
        "wrap" => within(size),
        _ => -(within(2 * (size - 1)) - (size - 1)).abs() + (size - 1),
    };
    Ok(x.gather(axis, source))
}

fn centre_crop_pad<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let mut x = node.input(0)?;
    let sizes = checks::shape(&node.constant_ints(1)?)?;
    let axes = listed_axes(node.ints("axes")?, x)?;
    require!(sizes.len() == axes.len(), "it needs a size for each of {} axes", axes.len());
    for (axis, size) in axes.into_iter().zip(sizes) {
        let growth = size as i64 - x.size(axis) as i64;
        let zero = node.graph.scalar(0);
        x = pad_axis(x, axis, [growth / 2, growth - growth / 2], "constant", zero.cast(x.dtype()))?;
    }
    Ok(x)
}

fn triangle<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let x = checks::at_least(2, node.input(0)?)?;
    let zero = node.graph.scalar(0);
    let offset = if node.has(1) { node.single(1, zero)? } else { zero };
    let diagonal = x.index_along(x.rank() - 1) - x.index_along(x.rank() - 2);
    let kept = match node.flag_or("upper", true)? {
        true => diagonal.greater_or_equal(offset),
        false => diagonal.less_or_equal(offset),
    };
    Ok(if x.dtype() == DType::Bool { kept & x } else { kept.select(x, 0) })
}

/// The block's side, and whether a channel's pixels lie together in depth.
fn block(node: &Node) -> Result<(usize, bool)> {
    let side = node.required_int("blocksize")?;
    require!((1..1 << 16).contains(&side), "`blocksize` cannot be {side}");
    Ok((side as usize, node.choice("mode", &["DCR", "CRD"])? == "CRD"))
}

fn depth_to_space<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let x = node.input(0)?;
    let (side, is_by_channel) = block(node)?;
    let [n, depth, h, w] = checks::sizes(x)?;
    require!(depth.is_multiple_of(side * side), "{depth} channels do not fill the blocks");
    let c = depth / (side * side);
    let spread = checks::sized(vec![n, c, h * side, w * side])?;
    let blocks = match is_by_channel {
        true => x.reshape(&[n, c, side, side, h, w]).permute(&[0, 1, 4, 2, 5, 3]),
        false => x.reshape(&[n, side, side, c, h, w]).permute(&[0, 3, 4, 1, 5, 2]),
    };
    Ok(blocks.reshape(&spread))
}

fn space_to_depth<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let x = node.input(0)?;
    let (side, is_by_channel) = block(node)?;
    let [n, c, h, w] = checks::sizes(x)?;
    require!(h.is_multiple_of(side) && w.is_multiple_of(side), "the blocks do not tile the image");
    let blocks = checks::sized(vec![n, c, h / side, side, w / side, side])?;
    let order = if is_by_channel { [0, 1, 3, 5, 2, 4] } else { [0, 3, 5, 1, 2, 4] };
    Ok(x.reshape(&blocks).permute(&order).reshape(&[n, c * side * side, h / side, w / side]))
}
