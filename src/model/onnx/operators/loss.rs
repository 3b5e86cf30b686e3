//! Losses that a model computes itself.
//!
//! A mean is one total over another, so that a trainer can find the count of targets and make it
//! the whole batch's.

use super::row::{Operator, many, one};
use crate::graph::Value;
use crate::model::onnx::checks;
use crate::model::onnx::error::{Result, require};
use crate::model::onnx::node::Node;
use crate::tensor::DType;

pub const OPERATORS: &[Operator] = &[
    many("SoftmaxCrossEntropyLoss", 12, cross_entropy),
    one("NegativeLogLikelihoodLoss", 12, |node| {
        loss(node, |x, labels, ignored| -x.pick(labels, ignored))
    }),
];

fn cross_entropy<'g>(node: &Node<'g>) -> Result<Vec<Value<'g>>> {
    let loss = loss(node, Value::cross_entropy)?;
    let logits = node.float(0)?;
    Ok([loss].into_iter().chain((node.output_count > 1).then(|| logits.log_softmax(1))).collect())
}

/// `each` gives every label's loss, from scores whose classes are on the last axis.
fn loss<'g>(
    node: &Node<'g>,
    each: fn(Value<'g>, Value<'g>, Option<i64>) -> Value<'g>,
) -> Result<Value<'g>> {
    let scores = checks::at_least(2, node.float(0)?)?;
    let classes = scores.size(1);
    let last = scores.rank() - 1;
    require!(classes > 0, "there are no classes");
    let scores = scores.move_axis(1, last);
    let labels = checks::shaped(node.integer(1)?, &scores.shape()[..last])?;
    let ignored = node.int("ignore_index")?;
    let counted = labels.is_counted(ignored);
    let mut losses = each(scores, labels, ignored);
    let mut shares = counted.cast(DType::F32);
    let weights =
        node.optional(2, Node::float)?.map(|x| checks::shaped(x, &[classes])).transpose()?;
    if let Some(weights) = weights {
        shares = shares * weights.gather(0, counted.select(labels, 0));
        losses = losses * shares;
    }
    let smoothing = node.record.map_or(0.0, |record| record.label_smoothing);
    if smoothing > 0.0 {
        // As in PyTorch, each class's part has that class's weight, and the divisor stays the
        // labels'.
        let surprises = -scores.log_softmax(last);
        let spread = weights.map_or(surprises, |weights| surprises * weights).mean(&[last]);
        losses = losses * (1.0 - smoothing) + counted.select(spread.squeeze(last), 0.0) * smoothing;
    }
    Ok(match node.choice("reduction", &["mean", "sum", "none"])? {
        "mean" => losses.total() / shares.total(),
        "sum" => losses.total(),
        _ => losses,
    })
}
