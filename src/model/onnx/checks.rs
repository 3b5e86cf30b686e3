//! The conditions that the graph builder asserts, as errors; and the limits that keep a file from
//! asking for absurd sizes.

use super::error::{Result, fault, require};
use crate::graph::{Array, Op, Side, Value};
use crate::tensor::{Shape, broadcast_shapes};

/// The most axes of one tensor.
const RANK: usize = 32;
/// The most elements of one tensor, which keeps byte counts and strides far from overflow.
const ELEMENTS: usize = 1 << 40;
/// The most elements that may be computed, over all steps, to learn one constant.
const EVALUATED_ELEMENTS: usize = 1 << 21;
/// The most tensors of one sequence, or results of one node.
pub const PARTS: usize = 1 << 16;

/// `shape`, if a tensor may have it.
pub fn sized(shape: Shape) -> Result<Shape> {
    require!(shape.len() <= RANK, "a tensor would have {} axes; the limit is {RANK}", shape.len());
    let elements = shape.iter().fold(1usize, |n, &size| n.saturating_mul(size.max(1)));
    require!(elements <= ELEMENTS, "a tensor of shape {shape:?} is too large");
    Ok(shape)
}

pub fn size(size: i64) -> Result<usize> {
    let fits = usize::try_from(size).ok().filter(|&size| size <= ELEMENTS);
    fits.ok_or_else(|| fault!("{size} cannot be a size"))
}

pub fn shape(sizes: &[i64]) -> Result<Shape> {
    sized(sizes.iter().map(|&n| size(n)).collect::<Result<_>>()?)
}

/// `axis`, if it is one of `rank` axes. A negative axis counts from the end.
pub fn axis(axis: i64, rank: usize) -> Result<usize> {
    let rank = rank as i64;
    require!((-rank..rank).contains(&axis), "there is no axis {axis} among {rank}");
    Ok(axis.rem_euclid(rank) as usize)
}

/// Distinct axes, in the order given.
pub fn axes(listed: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut found = Vec::new();
    for &index in listed {
        let index = axis(index, rank)?;
        require!(!found.contains(&index), "axis {index} is listed twice");
        found.push(index);
    }
    Ok(found)
}

pub fn common_shape(a: &[usize], b: &[usize]) -> Result<Shape> {
    sized(broadcast_shapes(a, b).ok_or_else(|| fault!("{a:?} and {b:?} do not broadcast"))?)
}

/// The shape that the values broadcast to together.
pub fn broadcast(values: &[Value]) -> Result<Shape> {
    values.iter().try_fold(Vec::new(), |shape, x| common_shape(&shape, &x.shape()))
}

/// `x`, if it broadcasts to exactly `shape`.
pub fn fitting<'g>(x: Value<'g>, shape: &[usize]) -> Result<Value<'g>> {
    let fits = broadcast_shapes(&x.shape(), shape).is_some_and(|common| common == shape);
    require!(fits, "{:?} does not broadcast to {shape:?}", x.shape());
    Ok(x)
}

/// `x`, if it has exactly this shape.
pub fn shaped<'g>(x: Value<'g>, shape: &[usize]) -> Result<Value<'g>> {
    require!(x.shape() == shape, "an input has shape {:?} where {shape:?} is needed", x.shape());
    Ok(x)
}

/// The sizes of a tensor that must have `N` axes.
pub fn sizes<const N: usize>(x: Value) -> Result<[usize; N]> {
    x.shape().try_into().map_err(|shape| fault!("an input of shape {shape:?} must have {N} axes"))
}

/// `x`, if it has this many axes or more.
pub fn at_least(rank: usize, x: Value) -> Result<Value> {
    require!(x.rank() >= rank, "an input of shape {:?} must have {rank} or more axes", x.shape());
    Ok(x)
}

pub fn same_type(values: &[Value]) -> Result<()> {
    let alike = values.windows(2).all(|pair| pair[0].dtype() == pair[1].dtype());
    require!(alike, "its inputs must have the same element type");
    Ok(())
}

/// [`Value::concat`], if the parts fit together.
pub fn concat<'g>(parts: &[Value<'g>], axis: usize) -> Result<Value<'g>> {
    same_type(parts)?;
    let mut joined = parts[0].shape();
    for part in &parts[1..] {
        let agrees = |i| i == axis || part.size(i) == joined[i];
        let fits = part.rank() == joined.len() && (0..joined.len()).all(agrees);
        require!(fits, "{:?} cannot join {:?} along axis {axis}", part.shape(), parts[0].shape());
        joined[axis] = joined[axis].saturating_add(part.size(axis));
    }
    sized(joined)?;
    Ok(Value::concat(parts, axis))
}

/// [`Value::matmul`], checked, and for integers too.
pub fn matmul<'g>(a: Value<'g>, b: Value<'g>) -> Result<Value<'g>> {
    same_type(&[a, b])?;
    let (left, right) = (at_least(2, a)?.shape(), at_least(2, b)?.shape());
    let (a_batch, a_matrix) = left.split_at(left.len() - 2);
    let (b_batch, b_matrix) = right.split_at(right.len() - 2);
    require!(a_matrix[1] == b_matrix[0], "{left:?} cannot be multiplied by {right:?}");
    let batch = common_shape(a_batch, b_batch)?;
    for matrix in [a_matrix, b_matrix, &[a_matrix[0], b_matrix[1]]] {
        sized([&batch, matrix].concat())?;
    }
    if a.dtype().is_float() {
        return Ok(a.matmul(b));
    }
    let a = a.unsqueeze(a.rank());
    let b = b.unsqueeze(b.rank() - 2);
    let inner = batch.len() + 1;
    broadcast(&[a, b])?;
    Ok((a * b).sum(&[inner]).squeeze(inner))
}

/// The values of `x`, if they depend on no input and no weight, and are cheap to compute.
pub fn known(x: Value) -> Option<Array> {
    if x.reads_input() || x.reads_weight() {
        return None;
    }
    let work = |step: &Value| match step.op() {
        Op::MatMul => step.elements().saturating_mul(step.input(0).elements()),
        Op::Convolution(_) => {
            step.inputs().iter().fold(step.elements(), |n, x| n.saturating_mul(x.elements()))
        }
        Op::Pool(pool) => step.elements().saturating_mul(pool.windows.count(Side::Filter)),
        _ => step.shape().iter().map(|&size| size.max(1)).product(),
    };
    let total = Value::ancestors([x]).iter().map(work).fold(0, usize::saturating_add);
    (total <= EVALUATED_ELEMENTS).then(|| x.to_constant())?
}
