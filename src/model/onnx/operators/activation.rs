//! Activation functions and dropout. At a kink, each has the gradient that PyTorch gives it.

use super::elementwise::{expm1, pair};
use super::row::{Operator, many, one};
use crate::graph::{Gelu, Value};
use crate::model::onnx::checks;
use crate::model::onnx::error::{Result, require};
use crate::model::onnx::node::Node;

pub const OPERATORS: &[Operator] = &[
    one("Relu", 6, |node| node.number(0).map(Value::relu)),
    one("LeakyRelu", 6, |node| {
        Ok(leaky(node.float(0)?, node.graph.scalar(node.float_or("alpha", 0.01)?)))
    }),
    one("PRelu", 7, parametric_relu),
    one("ThresholdedRelu", 1, thresholded_relu),
    one("Shrink", 9, shrink),
    one("Elu", 6, |node| Ok(elu(node.float(0)?, node.float_or("alpha", 1.0)?, 1.0))),
    one("Celu", 12, celu),
    one("Selu", 6, selu),
    one("Gelu", 20, |node| gelu(node, node.float(0)?)),
    one("GeGLU", 29, |node| pair(node, Node::float).and_then(|[a, b]| Ok(gelu(node, a)? * b))),
    one("Sigmoid", 6, |node| node.float(0).map(Value::sigmoid)),
    one("HardSigmoid", 6, hard_sigmoid),
    one("Swish", 24, |node| swish(node, node.float(0)?)),
    one("SwiGLU", 28, |node| pair(node, Node::float).and_then(|[a, b]| Ok(swish(node, a)? * b))),
    one("HardSwish", 14, |node| node.float(0).map(|x| x * saturate(x / 6.0 + 0.5))),
    one("Softplus", 1, |node| node.float(0).map(Value::softplus)),
    one("Softsign", 1, |node| node.float(0).map(softsign)),
    one("Mish", 18, |node| node.float(0).map(|x| x * x.softplus().tanh())),
    many("Dropout", 7, dropout)
        .only("a constant ratio; on in training unless `training_mode` is false"),
];

pub fn softsign(x: Value) -> Value {
    x / (x.abs() + 1.0)
}

pub fn leaky<'g>(x: Value<'g>, slope: Value<'g>) -> Value<'g> {
    x.greater(0).select(x, x * slope)
}

fn parametric_relu<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let [x, slope] = pair(node, Node::number)?;
    Ok(node.wrap(leaky(x, checks::fitting(slope, &x.shape())?)))
}

fn thresholded_relu<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let x = node.float(0)?;
    Ok(x.greater(node.float_or("alpha", 1.0)?).select(x, 0.0))
}

fn shrink<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let x = node.float(0)?;
    let bias = node.float_or("bias", 0.0)?;
    let limit = node.float_or("lambd", 0.5)?;
    Ok(x.less(-limit).select(x + bias, x.greater(limit).select(x - bias, 0.0)))
}

/// `x` where it is positive, else `alpha · (exp(x / width) − 1)`.
pub fn elu(x: Value, alpha: f64, width: f64) -> Value {
    let positive = x.greater(0.0);
    // Keep large inputs out of `exp`: the unused side's gradient would be 0 · ∞, which is NaN.
    positive.select(x, expm1(positive.select(0.0, x) / width) * alpha)
}

fn celu<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let alpha = node.float_or("alpha", 1.0)?;
    Ok(elu(node.float(0)?, alpha, alpha))
}

fn selu<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let alpha = node.float_or("alpha", 1.673_263_192_176_818_8)?;
    Ok(elu(node.float(0)?, alpha, 1.0) * node.float_or("gamma", 1.050_701_022_148_132_3)?)
}

fn gelu<'g>(node: &Node<'g>, x: Value<'g>) -> Result<Value<'g>> {
    let is_exact = node.choice("approximate", &["none", "tanh"])? == "none";
    let form = if is_exact { Gelu::Exact } else { Gelu::Tanh };
    // This is `Value::gelu` with `erf` built first. The order of the nodes decides the order in
    // which the gradient of `x` is summed, and so the last bits of a result.
    let erf = form.erf(x);
    Ok(x * 0.5 * (erf + 1.0))
}

fn swish<'g>(node: &Node<'g>, x: Value<'g>) -> Result<Value<'g>> {
    Ok(x.swish(node.float_or("alpha", 1.0)?))
}

fn hard_sigmoid<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    Ok(saturate(node.float(0)? * node.float_or("alpha", 0.2)? + node.float_or("beta", 0.5)?))
}

/// Clips to [0, 1], with no gradient at either end.
pub fn saturate(x: Value) -> Value {
    x.less_or_equal(0.0).select(0.0, x.greater_or_equal(1.0).select(1.0, x))
}

/// By the standard, a Dropout with no `training_mode` does nothing. But that is how PyTorch writes
/// attention's dropout in training mode, and in evaluation mode it writes none.
fn dropout<'g>(node: &Node<'g>) -> Result<Vec<Value<'g>>> {
    // The job's seed decides the masks.
    node.ignore(&["seed"]);
    let x = node.float(0)?;
    let ratio = match node.optional(1, Node::constant)? {
        Some(ratio) => ratio.as_f64(),
        None => node.float_or("ratio", 0.5)?,
    };
    require!((0.0..1.0).contains(&ratio), "its ratio is {ratio}, but must be from 0 to below 1");
    let is_off = node.optional(2, Node::boolean)?.is_some_and(|training| training.is(0.0));
    let site = node.dropout_site.filter(|_| !is_off);
    let drop = |x: Value<'g>| site.map_or(x, |site| x.dropout(ratio, site));
    let mask = (node.output_count > 1).then(|| drop(x.full_like(1.0)).greater(0.0));
    let mask = mask.map(|mask| if node.opset < 10 { mask.cast(x.dtype()) } else { mask });
    Ok([drop(x)].into_iter().chain(mask).collect())
}
