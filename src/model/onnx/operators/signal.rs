//! Fourier transforms, as products with a matrix of sines, and their windows. A last axis of two
//! holds the real and imaginary parts.

use std::f64::consts::TAU;

use super::row::{Operator, one};
use crate::graph::{Unary, Value};
use crate::model::onnx::error::{Result, require};
use crate::model::onnx::node::Node;
use crate::model::onnx::{checks, tensors};
use crate::tensor::DType;

const LIMITS: &str = "at most 8,192 points, at a cost of their square";
const POINTS: usize = 1 << 13;

pub const OPERATORS: &[Operator] = &[
    one("DFT", 17, dft).only(LIMITS),
    one("STFT", 17, short_time).only(LIMITS),
    one("HannWindow", 17, |node| window(node, &[0.5, -0.5])),
    one("HammingWindow", 17, hamming),
    one("BlackmanWindow", 17, |node| window(node, &[0.42, -0.5, 0.08])),
];

struct Transform {
    points: usize,
    is_inverse: bool,
    /// Whether the signal is real, so that half of its spectrum implies the rest.
    is_one_sided: bool,
}

impl Transform {
    /// Transforms `x` along its last axis but one, which is cut or padded with zeros to fit.
    fn of<'g>(self, x: Value<'g>) -> Result<Value<'g>> {
        let Self { points, is_inverse, is_one_sided } = self;
        require!(
            (1..=POINTS).contains(&points),
            "it has {points} points, but may have 1 to {POINTS}"
        );
        let axis = x.rank() - 2;
        let half = points / 2 + 1;
        let parts = x.size(x.rank() - 1);
        require!((1..=2).contains(&parts), "the last axis must have a size of 1 or 2");
        let (given, result) = match (is_one_sided, is_inverse) {
            (false, _) => (points, [points, 2]),
            (true, false) => (points, [half, 2]),
            (true, true) => (half, [points, 1]),
        };
        let given = given.min(x.size(axis));

        let grid = x.graph().full(&[given, parts, result[0], result[1]], 0);
        let [from, from_part, to, to_part] = [0, 1, 2, 3].map(|axis| grid.index_along(axis));
        // In whole quarters of a point, so that no angle is large enough to lose digits.
        let points = points as i64;
        let sign = if is_inverse { 4 } else { -4 };
        let quarters = (from * to * sign + (from_part - to_part) * points) % (4 * points);
        let mut waves = cosine(quarters.cast(DType::F32) / (4 * points));
        if is_inverse {
            let has_mirror_image = !(from * 2 % points).equal(0) & is_one_sided;
            waves = waves * has_mirror_image.select(2.0, 1.0) / points;
        }
        let leading = &x.shape()[..axis];
        let rows = x.slice(axis, 0..given).reshape(&[leading, &[1, given * parts]].concat());
        let y = checks::matmul(rows, waves.reshape(&[given * parts, result[0] * result[1]]))?;
        Ok(y.reshape(&[leading, &result].concat()))
    }
}

fn cosine(turns: Value) -> Value {
    (turns * TAU).unary(Unary::Cos)
}

fn dft<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let x = checks::at_least(2, node.float(0)?)?;
    let axis = match node.opset {
        ..20 => node.int_or("axis", 1)?,
        _ => node.optional(2, Node::constant_int)?.unwrap_or(-2),
    };
    let axis = checks::axis(axis, x.rank())?;
    let signal_axis = x.rank() - 2;
    require!(axis <= signal_axis, "the last axis holds the parts of complex numbers");
    let is_inverse = node.flag_or("inverse", false)?;
    let is_one_sided = node.flag_or("onesided", false)?;
    let size = x.size(axis) as i64;
    let implied = if is_inverse && is_one_sided { 2 * (size - 1) } else { size };
    let points = checks::size(node.optional(1, Node::constant_int)?.unwrap_or(implied))?;
    let y = Transform { points, is_inverse, is_one_sided }.of(x.move_axis(axis, signal_axis))?;
    Ok(y.move_axis(signal_axis, axis))
}

fn short_time<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    // PyTorch leaves the last axis off a real signal.
    let x = node.float(0).map(|x| if x.rank() == 2 { x.unsqueeze(2) } else { x })?;
    let [batch, length, parts] = checks::sizes(x)?;
    let window = node.optional(2, Node::float)?;
    let points = match node.optional(3, Node::constant_int)? {
        Some(points) => checks::size(points)?,
        None => window.map_or(length, Value::elements),
    };
    let hop = checks::size(node.constant_int(1)?)?;
    require!(hop > 0 && points <= length, "frames of {points}, {hop} apart, do not fit the signal");
    let count = (length - points) / hop + 1;
    checks::sized(vec![batch, count, points, parts])?;
    let starts = node.graph.iota(count).unsqueeze(1) * hop as i64;
    let mut frames = x.gather(1, starts + node.graph.iota(points));
    if let Some(window) = window {
        frames = frames * checks::shaped(window, &[points])?.unsqueeze(1);
    }
    Transform { points, is_inverse: false, is_one_sided: node.flag_or("onesided", true)? }
        .of(frames)
}

fn hamming<'g>(node: &Node<'g>) -> Result<Value<'g>> {
    let alpha = if node.opset < 29 { 25.0 / 46.0 } else { 0.54 };
    window(node, &[node.float_or("alpha", alpha)?, -node.float_or("beta", 1.0 - alpha)?])
}

/// The sum of the first harmonics, with these amplitudes.
fn window<'g>(node: &Node<'g>, amplitudes: &[f64]) -> Result<Value<'g>> {
    let size = node.constant_int(0)?;
    let places = node.graph.iota(checks::size(size)?).cast(DType::F32);
    let turns = places / (size - i64::from(!node.flag_or("periodic", true)?)).max(1);
    let harmonics = (0i64..).zip(amplitudes).map(|(order, &a)| cosine(turns * order) * a);
    let sum = harmonics.fold(places.full_like(0.0), |a, b| a + b);
    Ok(node.produce(sum, tensors::encoding(node.int_or("output_datatype", 1)?)?))
}
