//! Matrix products.

use super::einsum;
use super::row::{Operator, one};
use crate::graph::Value;
use crate::model::onnx::checks;
use crate::model::onnx::error::Result;
use crate::model::onnx::node::Node;

pub const OPERATORS: &[Operator] = &[
    one("MatMul", 1, |node| Ok(node.wrap(multiply_any(node.number(0)?, node.number(1)?)?))),
    one("Gemm", 7, gemm).only("floats"),
    one("Einsum", 12, einsum::einsum),
];

/// NumPy's `matmul`: a vector is a row on the left and a column on the right, and the result lacks
/// that axis.
fn multiply_any<'g>(a: Value<'g>, b: Value<'g>) -> Result<Value<'g>> {
    let as_matrix = |x: Value<'g>, axis| if x.rank() == 1 { x.unsqueeze(axis) } else { x };
    let y = checks::matmul(as_matrix(a, 0), as_matrix(b, 1))?;
    let y = if a.rank() == 1 { y.squeeze(y.rank() - 2) } else { y };
    Ok(if b.rank() == 1 { y.squeeze(y.rank() - 1) } else { y })
}

fn gemm<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let operand = |index, flag| -> Result<Value<'g>> {
        let x = node.float(index)?;
        Ok(if node.flag_or(flag, false)? && x.rank() > 1 { x.transpose() } else { x })
    };
    let (a, b) = (operand(0, "transA")?, operand(1, "transB")?);
    checks::sizes::<2>(b)?;
    let y = multiply_any(a, b)? * node.float_or("alpha", 1.0)?;
    let beta = node.float_or("beta", 1.0)?;
    Ok(match node.optional(2, Node::float)? {
        Some(bias) if beta != 0.0 => y + checks::fitting(bias, &y.shape())? * beta,
        _ => y,
    })
}
