//! Reductions and running totals.

use super::row::{Operator, many, one};
use crate::graph::Value;
use crate::model::onnx::checks;
use crate::model::onnx::error::{Result, require};
use crate::model::onnx::node::{Accessor, Node, integer_range};
use crate::tensor::{DType, Encoding, Shape};

pub const OPERATORS: &[Operator] = &[
    one("ReduceSum", 1, |node| reduce(node, Node::number, Value::sum)),
    one("ReduceMean", 1, |node| reduce(node, Node::number, Value::mean)),
    one("ReduceMax", 1, |node| reduce(node, comparable, largest)),
    one("ReduceMin", 1, |node| {
        reduce(node, comparable, |x, axes| reversed(largest(reversed(x), axes)))
    }),
    one("ReduceProd", 1, |node| reduce(node, Node::number, product)),
    one("ReduceL1", 1, |node| reduce(node, Node::number, |x, axes| x.abs().sum(axes))),
    one("ReduceL2", 1, |node| {
        reduce(node, Node::number, |x, axes| in_floats(x, |x| length(x, axes)))
    }),
    one("ReduceSumSquare", 1, |node| reduce(node, Node::number, |x, axes| (x * x).sum(axes))),
    one("ReduceLogSum", 1, |node| reduce(node, Node::float, |x, axes| x.sum(axes).log())),
    one("ReduceLogSumExp", 1, |node| reduce(node, Node::float, Value::log_sum_exp)),
    one("ArgMax", 1, |node| arg_max(node, node.number(0)?)),
    one("ArgMin", 1, |node| arg_max(node, reversed(node.number(0)?))),
    many("TopK", 1, top).only("a constant k of at most 4,096, at the cost of k passes"),
    one("GlobalAveragePool", 1, |node| spatial(node).map(|(x, axes)| x.mean(&axes))),
    one("GlobalMaxPool", 1, |node| spatial(node).map(|(x, axes)| x.largest(&axes))),
    one("GlobalLpPool", 2, |node| spatial(node).and_then(|(x, axes)| norm(node, x, &axes))),
    one("CumSum", 11, |node| scan(node, 0.0, |x, axis| x.cumulative_sum(axis))),
    one("CumProd", 26, |node| scan(node, 1.0, |x, axis| running(x, axis, 1.0, |a, b| a * b))),
    one("LogCumSumExp", 29, log_cumulative_sum_exp),
];

fn reduce<'g>(
    node: &Node<'g>,
    read: Accessor<'g>,
    formula: impl Fn(Value<'g>, &[usize]) -> Value<'g>,
) -> Result<Value<'g>> {
    let x = read(node, 0)?;
    let mut axes = checks::axes(&node.list("axes", 1)?.unwrap_or_default(), x.rank())?;
    if !node.flag_or("noop_with_empty_axes", false)? && axes.is_empty() {
        axes.extend(0..x.rank());
    }
    dropping(node, node.wrap(formula(x, &axes)), &axes)
}

/// Removes the reduced axes, unless `keepdims` is set.
fn dropping<'g>(node: &Node<'g>, x: Value<'g>, axes: &[usize]) -> Result<Value<'g>> {
    let keeps = node.flag_or("keepdims", true)?;
    let kept = (0..x.rank()).filter(|axis| keeps || !axes.contains(axis));
    Ok(x.reshape(&kept.map(|axis| x.size(axis)).collect::<Shape>()))
}

/// An input of which the extremes can be found.
fn comparable<'g>(node: &Node<'g>, index: usize) -> Result<Value<'g>> {
    let x = node.typed(index)?;
    let is_narrow = integer_range(x.encoding).is_some() || x.encoding == Encoding::U64;
    require!(x.value.elements() > 0 || !is_narrow, "an empty tensor of this type is not supported");
    Ok(x.value)
}

fn largest<'g>(x: Value<'g>, axes: &[usize]) -> Value<'g> {
    match x.dtype() {
        DType::Bool => x.cast(DType::I64).largest(axes).greater(0),
        _ => x.largest(axes),
    }
}

/// Reverses the order of values, and is its own inverse. Negating an integer could overflow.
pub fn reversed(x: Value) -> Value {
    if x.dtype().is_float() { -x } else { !x }
}

fn in_floats<'g>(x: Value<'g>, formula: impl Fn(Value<'g>) -> Value<'g>) -> Value<'g> {
    formula(x.cast(DType::F32)).cast(x.dtype())
}

/// A tree of multiplications, whose gradient is exact even where a factor is zero.
pub fn product<'g>(x: Value<'g>, axes: &[usize]) -> Value<'g> {
    axes.iter().fold(x, |mut x, &axis| {
        while x.size(axis) != 1 {
            let half = x.size(axis).div_ceil(2).max(1);
            let even = x.pad(axis, 0, 2 * half - x.size(axis), 1);
            x = even.slice(axis, 0..half) * even.slice(axis, half..2 * half);
        }
        x
    })
}

/// The Euclidean norm.
fn length<'g>(x: Value<'g>, axes: &[usize]) -> Value<'g> {
    root((x * x).sum(axes), 2.0)
}

/// The `p`th root, with a gradient of zero at zero rather than an infinite one.
pub fn root(x: Value, p: f64) -> Value {
    let is_zero = x.equal(0.0);
    is_zero.select(0.0, is_zero.select(1.0, x).pow(1.0 / p))
}

/// The norm that the attribute `p` names.
pub fn norm<'g>(node: &Node<'g>, x: Value<'g>, axes: &[usize]) -> Result<Value<'g>> {
    let p = node.int_or("p", 2)?;
    require!(p >= 1, "`p` must be 1 or more");
    Ok(root(x.abs().pow(p).sum(axes), p as f64))
}

fn arg_max<'g>(node: &Node<'g>, x: Value<'g>) -> Result<Value<'g>> {
    let axis = node.axis_or(0, x.rank())?;
    require!(x.size(axis) > 0, "axis {axis} is empty");
    let index = match node.flag_or("select_last_index", false)? {
        true => -x.flip(axis).argmax(axis) + (x.size(axis) as i64 - 1),
        false => x.argmax(axis),
    };
    dropping(node, node.produce(index, Encoding::I64), &[axis])
}

/// Each round finds the best element that comes after the last round's. NaN is the largest.
fn top<'g>(node: &Node<'g>) -> Result<Vec<Value<'g>>> {
    const ROUNDS: usize = 1 << 12;
    // The result is sorted either way.
    node.ignore(&["sorted"]);
    let x = node.number(0)?;
    let axis = node.axis_or(-1, x.rank())?;
    let k = if node.opset < 10 { node.required_int("k")? } else { node.constant_int(1)? };
    let k = checks::size(k)?;
    let most = x.size(axis).min(ROUNDS);
    require!(k <= most, "k is {k}, but may be at most {most}");
    let key = if x.dtype().is_float() { x.is_nan().select(f64::INFINITY, x) } else { x };
    let key = if node.flag_or("largest", true)? { key } else { reversed(key) };

    let place = x.index_along(axis);
    let mut is_left = node.graph.scalar(true);
    let mut found = vec![x.slice(axis, 0..0).cast(DType::I64)];
    for _ in 0..k {
        let best = is_left.select(key, f64::NEG_INFINITY).largest(&[axis]);
        let first = -(is_left & key.equal(best)).select(-place, i64::MIN).largest(&[axis]);
        is_left = key.less(best) | (key.equal(best) & place.greater(first));
        found.push(first);
    }
    let indices = Value::concat(&found, axis);
    let chosen = indices.unsqueeze(axis + 1);
    let all = x.unsqueeze(axis);
    checks::broadcast(&[chosen, all])?;
    let values = all.index_along(axis + 1).equal(chosen).select(all, 0).sum(&[axis + 1]);
    Ok(vec![values.squeeze(axis + 1), indices])
}

/// The input, and its axes after the batch and the channels.
pub fn spatial<'g>(node: &Node<'g>) -> Result<(Value<'g>, Vec<usize>)> {
    let x = checks::at_least(2, node.float(0)?)?;
    Ok((x, (2..x.rank()).collect()))
}

fn scan<'g>(
    node: &Node<'g>,
    identity: f64,
    inclusive: fn(Value<'g>, usize) -> Value<'g>,
) -> Result<Value<'g>> {
    let x = node.number(0)?;
    let axis = checks::axis(node.constant_int(1)?, x.rank())?;
    let delay = node.flag_or("exclusive", false)?.into();
    let is_reversed = node.flag_or("reverse", false)?;
    let turn = |x: Value<'g>| if is_reversed { x.flip(axis) } else { x };
    Ok(node.wrap(turn(inclusive(delayed(turn(x), axis, delay, identity), axis))))
}

/// Each element moved `steps` further along `axis`, with `fill` coming in behind.
fn delayed(x: Value, axis: usize, steps: usize, fill: f64) -> Value {
    let steps = steps.min(x.size(axis));
    x.slice(axis, 0..x.size(axis) - steps).pad(axis, steps, 0, fill)
}

/// Each element combined with all before it. Each round doubles the run that an element covers.
fn running<'g>(
    x: Value<'g>,
    axis: usize,
    identity: f64,
    combine: fn(Value<'g>, Value<'g>) -> Value<'g>,
) -> Value<'g> {
    let runs = (0..).map(|round| 1 << round).take_while(|&run| run < x.size(axis));
    runs.fold(x, |x, run| combine(x, delayed(x, axis, run, identity)))
}

fn log_cumulative_sum_exp<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let x = node.float(0)?;
    Ok(running(x, node.axis_or(-1, x.rank())?, f64::NEG_INFINITY, |a, b| {
        Value::concat(&[a.unsqueeze(0), b.unsqueeze(0)], 0).log_sum_exp(&[0]).squeeze(0)
    }))
}
