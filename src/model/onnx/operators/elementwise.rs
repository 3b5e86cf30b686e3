//! Arithmetic, trigonometry, comparison, logic and casts.

use super::row::{Operator, one};
use crate::graph::{Binary, Unary, Value};
use crate::model::onnx::error::{Result, require};
use crate::model::onnx::node::{Accessor, Node, integer_range};
use crate::model::onnx::{checks, tensors};
use crate::tensor::{DType, Encoding};

pub const OPERATORS: &[Operator] = &[
    one("Identity", 1, |node| node.input(0)).only("of a tensor"),
    one("Add", 7, |node| arithmetic(node, Binary::Add)),
    one("Sub", 7, |node| arithmetic(node, Binary::Sub)),
    one("Mul", 7, |node| arithmetic(node, Binary::Mul)),
    one("Div", 7, |node| arithmetic(node, Binary::Div)),
    one("Mod", 10, modulo),
    one("Pow", 7, power),
    one("Sum", 6, |node| fold(node, Node::float, Binary::Add)),
    one("Mean", 6, |node| {
        Ok(fold(node, Node::float, Binary::Add)? / node.all(Node::float)?.len() as f64)
    }),
    one("Max", 6, |node| fold(node, Node::number, Binary::Max)),
    one("Min", 6, |node| fold(node, Node::number, Binary::Min)),
    one("Neg", 6, |node| node.number(0).map(|x| node.wrap(-x))),
    one("Abs", 6, |node| node.number(0).map(|x| node.wrap(x.abs()))),
    one("Sign", 9, |node| node.number(0).map(Value::sign)),
    one("Clip", 6, clip),
    one("Floor", 6, |node| unary(node, Unary::Floor)),
    one("Ceil", 6, |node| node.float(0).map(|x| -(-x).unary(Unary::Floor))),
    one("Round", 11, |node| unary(node, Unary::Round)),
    one("Reciprocal", 6, |node| node.float(0).map(|x| 1.0 / x)),
    one("Sqrt", 6, |node| unary(node, Unary::Sqrt)),
    one("Exp", 6, |node| unary(node, Unary::Exp)),
    one("Expm1", 29, |node| unary(node, Unary::Expm1)),
    one("Log", 6, |node| unary(node, Unary::Log)),
    one("Log1p", 29, |node| unary(node, Unary::Log1p)),
    one("Erf", 9, |node| unary(node, Unary::Erf)),
    // Trigonometry.
    one("Sin", 7, |node| unary(node, Unary::Sin)),
    one("Cos", 7, |node| unary(node, Unary::Cos)),
    one("Tan", 7, |node| node.float(0).map(|x| x.unary(Unary::Sin) / x.unary(Unary::Cos))),
    one("Asin", 7, |node| node.float(0).map(|x| atan(x / ((1.0 - x) * (1.0 + x)).sqrt()))),
    one("Acos", 7, |node| node.float(0).map(|x| atan(((1.0 - x) / (1.0 + x)).sqrt()) * 2.0)),
    one("Atan", 7, |node| node.float(0).map(atan)),
    one("Sinh", 9, |node| node.float(0).map(|x| (expm1(x) - expm1(-x)) * 0.5)),
    one("Cosh", 9, |node| node.float(0).map(|x| (x.exp() + (-x).exp()) * 0.5)),
    one("Tanh", 6, |node| unary(node, Unary::Tanh)),
    one("Asinh", 9, |node| node.float(0).map(asinh)),
    one("Acosh", 9, |node| node.float(0).map(acosh)),
    one("Atanh", 9, |node| node.float(0).map(|x| (log1p(x) - log1p(-x)) * 0.5)),
    // Comparison and logic.
    one("Equal", 7, |node| pair(node, Node::input).map(|[a, b]| a.equal(b))),
    one("Less", 7, |node| pair(node, Node::number).map(|[a, b]| a.less(b))),
    one("LessOrEqual", 12, |node| pair(node, Node::number).map(|[a, b]| a.less_or_equal(b))),
    one("Greater", 7, |node| pair(node, Node::number).map(|[a, b]| b.less(a))),
    one("GreaterOrEqual", 12, |node| pair(node, Node::number).map(|[a, b]| b.less_or_equal(a))),
    one("IsNaN", 9, |node| node.float(0).map(Value::is_nan)),
    one("IsInf", 10, is_infinite),
    one("Not", 1, |node| node.boolean(0).map(|x| !x)),
    one("And", 7, |node| pair(node, Node::boolean).map(|[a, b]| a & b)),
    one("Or", 7, |node| pair(node, Node::boolean).map(|[a, b]| a | b)),
    one("Xor", 7, |node| pair(node, Node::boolean).map(|[a, b]| a ^ b)),
    one("BitwiseNot", 18, |node| node.integer(0).map(|x| node.wrap(!x))),
    one("BitwiseAnd", 18, |node| pair(node, Node::integer).map(|[a, b]| a & b)),
    one("BitwiseOr", 18, |node| pair(node, Node::integer).map(|[a, b]| a | b)),
    one("BitwiseXor", 18, |node| pair(node, Node::integer).map(|[a, b]| a ^ b)),
    one("BitShift", 11, shift),
    one("Where", 9, select),
    // Types.
    one("Cast", 6, |node| cast(node, tensors::encoding(node.required_int("to")?)?))
        .only("no strings, 8-bit floats or types narrower than a byte"),
    one("CastLike", 15, |node| cast(node, node.typed(1)?.encoding)).only("as Cast"),
];

fn unary<'g>(node: &Node<'g>, op: Unary) -> Result<Value<'g>> {
    Ok(node.float(0)?.unary(op))
}

/// The first two inputs, which have one type and broadcast together.
pub fn pair<'g>(node: &Node<'g>, read: Accessor<'g>) -> Result<[Value<'g>; 2]> {
    let operands = [read(node, 0)?, read(node, 1)?];
    checks::same_type(&operands)?;
    checks::broadcast(&operands)?;
    Ok(operands)
}

fn arithmetic<'g>(node: &Node<'g>, op: Binary) -> Result<Value<'g>> {
    pair(node, Node::number).map(|[a, b]| node.wrap(a.binary(op, b)))
}

fn fold<'g>(node: &Node<'g>, read: Accessor<'g>, op: Binary) -> Result<Value<'g>> {
    let operands = node.all(read)?;
    checks::same_type(&operands)?;
    checks::broadcast(&operands)?;
    Ok(operands[1..].iter().fold(operands[0], |a, &b| a.binary(op, b)))
}

fn modulo<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let [a, b] = pair(node, Node::number)?;
    Ok(if node.flag_or("fmod", false)? { a % b } else { floored_remainder(a, b) })
}

/// The remainder with the sign of the divisor.
pub fn floored_remainder<'g>(a: Value<'g>, b: Value<'g>) -> Value<'g> {
    let rest = a % b;
    (!rest.equal(0) & (rest.less(0) ^ b.less(0))).select(rest + b, rest)
}

/// The result has the base's type, whatever the exponent's.
fn power<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let base = node.number(0)?;
    let exponent = node.number(1)?;
    checks::broadcast(&[base, exponent])?;
    let common = if base.dtype() == exponent.dtype() { base.dtype() } else { DType::F32 };
    Ok(node.wrap(base.cast(common).pow(exponent.cast(common)).cast(base.dtype())))
}

/// An element at a bound keeps its whole gradient, as in PyTorch.
fn clip<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let x = node.number(0)?;
    let bound = |index, name, default: f32| match node.opset {
        ..11 => Ok(Some(node.graph.scalar(node.float_or(name, default.into())?).cast(x.dtype()))),
        _ => node.has(index).then(|| node.single(index, x)).transpose(),
    };
    let x = bound(1, "min", f32::MIN)?.map_or(x, |least| x.less(least).select(least, x));
    Ok(bound(2, "max", f32::MAX)?.map_or(x, |most| x.greater(most).select(most, x)))
}

fn atan(x: Value) -> Value {
    x.unary(Unary::Atan)
}

pub fn expm1(x: Value) -> Value {
    x.unary(Unary::Expm1)
}

fn log1p(x: Value) -> Value {
    x.unary(Unary::Log1p)
}

/// `log(a + √(a² + 1))` for `a = |x|`, in a form that keeps its digits near zero.
fn asinh(x: Value) -> Value {
    // Unlike `abs`, multiplying by the sign has a gradient at zero.
    let sign = x.less(0.0).select(-1.0, 1.0);
    let a = x * sign;
    // The ratio is 1 long before the square overflows.
    let capped = a.minimum(1e9);
    let ratio = capped / (1.0 + (1.0 + capped * capped).sqrt());
    log1p(a * (1.0 + ratio)) * sign
}

fn acosh(x: Value) -> Value {
    log1p(x - 1.0 + (x - 1.0).sqrt() * (x + 1.0).sqrt())
}

fn is_infinite<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let x = node.float(0)?;
    let negative = x.equal(f64::NEG_INFINITY) & node.flag_or("detect_negative", true)?;
    Ok(negative | (x.equal(f64::INFINITY) & node.flag_or("detect_positive", true)?))
}

fn shift<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let [x, count] = pair(node, Node::integer)?;
    let encoding = node.typed(0)?.encoding;
    require!(node.text("direction")?.is_some(), "the attribute `direction` is missing");
    let in_range = count.greater_or_equal(0) & count.less(8 * encoding.bytes() as i64);
    let two_to = |count: Value<'g>| node.graph.scalar(2).pow(count.maximum(0).minimum(63));
    if node.choice("direction", &["LEFT", "RIGHT"])? == "LEFT" {
        return Ok(in_range.select(node.wrap(x * two_to(count)), 0));
    }
    // Division shifts only what is not negative, so a set top bit is shifted by way of `!x`.
    let shifted = |x| in_range.select(x / two_to(count), 0);
    let mut from_top = !shifted(!x);
    if encoding == Encoding::U64 {
        let kept = count.equal(0).select(node.graph.scalar(-1), two_to(-count + 64) - 1);
        from_top = from_top & in_range.select(kept, 0);
    }
    Ok(x.less(0).select(from_top, shifted(x)))
}

fn select<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let condition = node.boolean(0)?;
    let a = node.input(1)?;
    let b = node.input(2)?;
    checks::same_type(&[a, b])?;
    checks::broadcast(&[condition, a, b])?;
    Ok(condition.select(a, b))
}

fn cast<'g>(node: &Node<'g>, to: Encoding) -> Result<Value<'g>> {
    // These two attributes concern only 8-bit floats.
    node.ignore(&["saturate", "round_mode"]);
    let x = node.typed(0)?;
    let fits = match (integer_range(x.encoding), integer_range(to)) {
        (Some(from), Some(to)) => to.0 <= from.0 && from.1 <= to.1,
        _ => x.encoding == Encoding::Bool,
    };
    let converted = node.produce(x.value, to);
    Ok(if fits { converted } else { node.wrap(converted) })
}
