//! Attention and rotary positions.
//!
//! Attention is written in its plain eager form, from which the same rewrite recovers the fused
//! operation as from any exporter's pattern.

use super::gather::take;
use super::row::{Operator, many, one};
use crate::graph::{MaskedRow, Op, Value};
use crate::model::onnx::checks;
use crate::model::onnx::error::{Result, fault, require};
use crate::model::onnx::node::Node;
use crate::tensor::DType;

pub const OPERATORS: &[Operator] =
    &[many("Attention", 23, attention), one("RotaryEmbedding", 23, rotary_embedding)];

fn attention<'g>(node: &Node<'g>) -> Result<Vec<Value<'g>>> {
    node.ignore(&["softmax_precision"]);
    let q = heads(node, 0, "q_num_heads")?;
    let new_keys = heads(node, 1, "kv_num_heads")?;
    let cached = |index, x| match node.optional(index, Node::float)? {
        Some(past) => checks::sizes::<4>(past).and_then(|_| checks::concat(&[past, x], 2)),
        None => Ok(x),
    };
    let (k, v) = (cached(4, new_keys)?, cached(5, heads(node, 2, "kv_num_heads")?)?);
    let alike = k.shape()[..3] == v.shape()[..3] && k.size(0) == q.size(0);
    require!(alike, "the queries, keys and values do not belong together");

    let scale = node.float_or("scale", (q.size(3) as f64).sqrt().recip())?;
    let scores = checks::matmul(q, repeated(k, q.size(1))?.transpose())? * scale;
    let cap = node.float_or("softcap", 0.0)?;
    let capped = if cap == 0.0 { scores } else { (scores / cap).tanh() * cap };
    let (bias, masked_row) = bias(node, capped, k.size(2) - new_keys.size(2))?;
    let probabilities = (capped + bias).then(Op::Softmax(masked_row));
    let y = checks::matmul(probabilities, repeated(v, q.size(1))?)?;

    let steps = [scores, capped, capped + bias, probabilities];
    let shown = steps.get(node.int_or("qk_matmul_output_mode", 0)? as usize);
    let shown = shown.ok_or(fault!("`qk_matmul_output_mode` must be from 0 to 3"))?;
    Ok(vec![like_input(node, y)?, k, v, *shown])
}

/// An input as `[batch, heads, positions, size]`. With three axes, `attribute` counts its heads.
fn heads<'g>(node: &Node<'g>, index: usize, attribute: &str) -> Result<Value<'g>> {
    let x = node.float(index)?;
    let count = node.int_or(attribute, 0)?;
    if x.rank() == 4 {
        return Ok(x);
    }
    let [batch, positions, width] = checks::sizes(x)?;
    let count = checks::size(count)?;
    let divides = (1..=width).contains(&count) && width.is_multiple_of(count);
    require!(divides, "`{attribute}` must divide the last axis of input {index}");
    Ok(x.reshape(&[batch, positions, count, width / count]).move_axis(2, 1))
}

/// Joins the heads again, if the first input had them joined.
fn like_input<'g>(node: &Node<'g>, y: Value<'g>) -> Result<Value<'g>> {
    let [batch, heads, positions, size] = checks::sizes(y)?;
    let joined = || y.move_axis(1, 2).reshape(&[batch, positions, heads * size]);
    Ok(if node.input(0)?.rank() == 4 { y } else { joined() })
}

/// Repeats each head of the keys or values for its group of queries.
fn repeated(x: Value, heads: usize) -> Result<Value> {
    let [batch, own, positions, size] = checks::sizes(x)?;
    require!(own > 0 && heads.is_multiple_of(own), "{heads} query heads cannot share {own}");
    let groups = checks::sized(vec![batch, own, heads / own, positions, size])?;
    Ok(x.unsqueeze(2).expand(&groups).reshape(&[batch, heads, positions, size]))
}

/// What to add to the scores, whose first `past` keys are cached; and whether that may hide a
/// whole row.
fn bias<'g>(node: &Node<'g>, scores: Value<'g>, past: usize) -> Result<(Value<'g>, MaskedRow)> {
    let [batch, _, queries, keys] = checks::sizes(scores)?;
    let key = scores.index_along(3);
    let mut query = scores.index_along(2) + past as i64;
    let mut allowed = node.graph.scalar(true);
    let mut added = node.graph.scalar(0.0);
    if let Some(mask) = node.optional(3, Node::input)? {
        require!(mask.dtype() != DType::I64, "the mask must hold booleans or floats");
        let last = checks::at_least(1, mask)?.rank() - 1;
        let is_boolean = mask.dtype() == DType::Bool;
        let missing = if mask.size(last) == 1 { 0 } else { keys.saturating_sub(mask.size(last)) };
        checks::fitting(mask.slice(last, 0..mask.size(last).min(1)), &scores.shape())?;
        let mask = mask.pad(last, 0, missing, if is_boolean { 0.0 } else { f64::NEG_INFINITY });
        *(if is_boolean { &mut allowed } else { &mut added }) =
            checks::fitting(mask, &scores.shape())?;
    }
    if let Some(lengths) = node.optional(6, Node::integer)? {
        require!(!node.has(4), "it cannot have both past keys and key lengths");
        let lengths = checks::shaped(lengths, &[batch])?.reshape(&[batch, 1, 1, 1]);
        (allowed, query) = (allowed & key.less(lengths), query + lengths - queries as i64);
    }
    if node.flag_or("is_causal", false)? {
        allowed = allowed & key.less_or_equal(query);
    }
    let (left, right) =
        (node.int_or("left_window_size", -1)?, node.int_or("right_window_size", -1)?);
    for (reach, distance) in [(left, query - key), (right, key - query)] {
        if reach >= 0 {
            allowed = allowed & distance.less_or_equal(reach);
        }
    }
    let may_hide_rows = node.has(3) || node.has(6) || left >= 0;
    let masked_row = if may_hide_rows { MaskedRow::Zeros } else { MaskedRow::Nan };
    Ok((added + allowed.select(0.0, f64::NEG_INFINITY), masked_row))
}

fn rotary_embedding<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let x = heads(node, 0, "num_heads")?;
    let [batch, _, positions, size] = checks::sizes(x)?;
    let turned = match checks::size(node.int_or("rotary_embedding_dim", 0)?)? {
        0 => size,
        turned => turned,
    };
    require!(
        turned <= size && turned.is_multiple_of(2),
        "it cannot rotate {turned} of {size} features"
    );
    let half = turned / 2;
    let ids = node.optional(3, Node::integer)?;
    let table = |index| -> Result<Value<'g>> {
        let table = checks::at_least(2, node.float(index)?)?;
        let rows = ids.map_or(Ok(table), |ids| take(table, 0, ids))?;
        require!(checks::sizes::<3>(rows)?[2] >= half, "input {index} has too few angles");
        Ok(checks::fitting(rows.slice(2, 0..half), &[batch, positions, half])?.unsqueeze(1))
    };
    let (cos, sin) = (table(1)?, table(2)?);
    let rotate = |a: Value<'g>, b: Value<'g>| [a * cos - b * sin, b * cos + a * sin];
    let rotated = if node.flag_or("interleaved", false)? {
        let pairs = rotate(x.slice_by(3, 0, 2, half), x.slice_by(3, 1, 2, half));
        Value::concat(&pairs.map(|x| x.unsqueeze(4)), 4).reshape(&[
            batch,
            x.size(1),
            positions,
            turned,
        ])
    } else {
        Value::concat(&rotate(x.slice(3, 0..half), x.slice(3, half..turned)), 3)
    };
    like_input(node, Value::concat(&[rotated, x.slice(3, turned..size)], 3))
}
