//! FP8: the three products of each large linear layer take their operands in a byte each.
//!
//! | operand | format | one scale for |
//! | --- | --- | --- |
//! | the layer's input | E4M3 | each row |
//! | its output's gradient | E5M2 | each row |
//! | its weight | E4M3 | the matrix |
//!
//! A scale is a power of two, taken from the very values that it scales. So there is no state, nothing
//! saturates, and no row's codes depend on the rest of its micro-batch. The kernel that makes a row
//! also finds its scale and writes its codes.
//!
//! A row's scale commutes out of the two products with the weight, and whoever reads their results
//! applies it. The weight's gradient sums over rows, so there both scales go into the gradient's
//! codes as those are transposed. That only shifts their exponents, of which E5M2 has thirty.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashSet;

use crate::graph::{Graph, Op, Unary, Value};
use crate::tensor::DType;

/// A weight gains from FP8 if its `rows · columns / (rows + columns)` is at least this. Products cost
/// by the first, and converting their operands by the second.
const LEAST_INTENSITY: usize = 400;
/// A row with nothing larger is scaled as if it had this. Two scales' product is then a normal f32.
const LEAST_MAGNITUDE: f64 = 1.0 / (1u64 << 48) as f64;

impl Graph {
    /// The weights whose products are in FP8. A head's is not: its input's gradient is a small difference
    /// of large terms, and rounding those costs more loss than all the other layers do.
    pub fn fp8_weights(&self) -> BTreeSet<String> {
        let layers = self.live().into_iter().filter(|&x| weight_of(x).is_some());
        let before_a_layer = Value::ancestors(layers.map(|product| product.input(0)));
        let inner = before_a_layer.into_iter().filter_map(weight_of).map(|(name, _)| name);
        &inner.collect() & &self.weights_faster_in_fp8()
    }

    /// One that several products read is left out, since their gradients are joined in a way that
    /// depends on the micro-batch.
    pub fn weights_faster_in_fp8(&self) -> BTreeSet<String> {
        let mut products = BTreeMap::<_, Vec<_>>::new();
        for (name, weight) in self.live().into_iter().filter_map(weight_of) {
            products.entry(name).or_default().push(weight);
        }
        let gains = |weight: Value| {
            let sides = weight.shape();
            sides.iter().all(|side| side.is_multiple_of(Op::FP8_ALIGNMENT))
                && weight.elements() >= LEAST_INTENSITY * sides.iter().sum::<usize>()
        };
        products.retain(|_, uses| matches!(uses[..], [weight] if gains(weight)));
        products.into_keys().collect()
    }

    /// A differentiated graph, with [`Op::Fp8Operand`] on the rows that the products of these
    /// `weights` read. The marks outlast recomputing and tiling, which would hide what is a gradient.
    pub fn with_fp8_operands(&self, weights: &BTreeSet<String>) -> Graph {
        let forward = self.forward_values();
        let is_chosen = |x: Value| weight_of(x).is_some_and(|(name, _)| weights.contains(&name));
        let layers = forward.iter().filter(|&&x| is_chosen(x));
        let layers = FxHashSet::from_iter(layers.map(|x| (x.input(0), x.input(1).shape())));
        self.rebuild(|graph, old, inputs| {
            let mut inputs = inputs.to_vec();
            let is_forward = forward.contains(&old);
            if is_chosen(old) {
                let format = if is_forward { DType::E4m3 } else { DType::E5m2 };
                inputs[0] = inputs[0].then(Op::Fp8Operand(format));
            } else if old.op() == Op::MatMul
                && !is_forward
                && old.input(1).reads_input()
                && layers.contains(&(old.input(0).transpose(), old.shape()))
            {
                inputs[0] = inputs[0].transpose().then(Op::Fp8Operand(DType::E4m3)).transpose();
                inputs[1] = inputs[1].then(Op::Fp8Operand(DType::E5m2));
            }
            graph.apply(old.op(), &inputs)
        })
    }

    /// The graph in which the products of marked operands are [`Op::Fp8MatMul`]s.
    pub fn with_fp8_products(self) -> Graph {
        if !self.live().iter().any(|x| matches!(x.op(), Op::Fp8Operand(_))) {
            return self;
        }
        let forward = self.forward_values();
        self.rebuild(|graph, old, inputs| {
            let in_fp8 = match (old.op(), inputs) {
                (Op::MatMul, &[a, b]) if b.reads_input() => over_rows(a.transpose(), b),
                (Op::MatMul, &[a, b]) => by_weight(a, b, forward.contains(&old)),
                _ => None,
            };
            in_fp8.unwrap_or_else(|| graph.apply(old.op(), inputs))
        })
    }

    /// What the forward pass computes: not the gradients, nor anything that follows a barrier.
    fn forward_values(&self) -> FxHashSet<Value<'_>> {
        let results = self.outputs().into_iter().filter(|(port, _)| !port.is_backward());
        let mut forward = FxHashSet::default();
        for value in Value::ancestors(results.map(|(_, value)| value)) {
            let is_early = value.inputs().iter().all(|x| forward.contains(x));
            forward.extend((is_early && value.op() != Op::RecomputeBarrier).then_some(value));
        }
        forward
    }
}

/// If `product` is of rows and one whole weight in bf16: that weight's name, and the weight as it lies.
fn weight_of(product: Value) -> Option<(String, Value)> {
    if product.op() != Op::MatMul || product.rank() != 2 || product.dtype() != DType::Bf16 {
        return None;
    }
    let (rows, factor) = (product.input(0), product.input(1));
    let held = factor.unmoved();
    let leaf = if let Op::Cast(_) = held.op() { held.input(0) } else { held };
    let is_whole = factor == held || factor.transpose() == held;
    Some((leaf.weight_name()?, held)).filter(|_| is_whole && rows.reads_input())
}

/// `rows · factor`, where `factor` is a weight or its transpose.
fn by_weight<'g>(rows: Value<'g>, factor: Value<'g>, is_forward: bool) -> Option<Value<'g>> {
    let rows = ScaledRows::of(rows)?;
    let held = factor.unmoved();
    let scale = scale_for(held.abs().largest(&[0, 1]), DType::E4m3);
    // Each pass converts the weight for itself, so that no micro-batch saves a copy.
    let weight = if is_forward { held } else { held.then(Op::RecomputeBarrier) };
    let codes = match factor == held {
        true => transposed(weight, Some(1.0 / scale), DType::E4m3),
        false => (weight * (1.0 / scale)).cast(DType::E4m3),
    };
    Some(rows.codes.graph().apply(Op::Fp8MatMul, &[rows.codes, codes, scale]) * rows.scale())
}

/// `inputsᵀ · gradients`.
fn over_rows<'g>(inputs: Value<'g>, gradients: Value<'g>) -> Option<Value<'g>> {
    let (inputs, gradients) = (ScaledRows::of(inputs)?, ScaledRows::of(gradients)?);
    let scales = inputs.scale() * gradients.scale();
    let largest = scales.largest(&[0, 1]);
    let operands = [
        transposed(inputs.codes, None, DType::E4m3),
        transposed(gradients.codes, Some(scales / largest), DType::E5m2),
        largest,
    ];
    Some(largest.graph().apply(Op::Fp8MatMul, &operands))
}

fn transposed<'g>(matrix: Value<'g>, factors: Option<Value<'g>>, format: DType) -> Value<'g> {
    let factors = factors.map(|x| x.expand(&[matrix.size(0), 1]));
    let inputs = Vec::from_iter([matrix].into_iter().chain(factors));
    matrix.graph().apply(Op::Fp8Transpose(format), &inputs)
}

/// The scale that puts this `largest` magnitude in the last full binade of `format`.
fn scale_for(largest: Value, format: DType) -> Value {
    let binade = if format == DType::E4m3 { 128.0 } else { 16384.0 };
    largest.maximum(LEAST_MAGNITUDE).unary(Unary::Binade) * (1.0 / binade)
}

/// A matrix as `codes · scales`, both in its shape.
#[derive(Clone, Copy)]
struct ScaledRows<'g> {
    codes: Value<'g>,
    scales: Value<'g>,
}

impl<'g> ScaledRows<'g> {
    /// `None` unless `value` is a marked operand, or a tile of one.
    fn of(value: Value<'g>) -> Option<Self> {
        match value.op() {
            Op::Fp8Operand(format) => Some(Self::encode(value.input(0), format)),
            op @ (Op::Move(_) | Op::RecomputeBarrier) => {
                let Self { codes, scales } = Self::of(value.input(0))?;
                Some(Self { codes: codes.then(op.clone()), scales: scales.then(op) })
            }
            _ => None,
        }
    }

    fn encode(matrix: Value<'g>, format: DType) -> Self {
        // One kernel makes equal parts, such as the gradients of a gate and an up projection. They
        // stay in its registers only if they are joined after they are converted.
        let is_even = || matrix.inputs().iter().all(|part| part.size(1) == matrix.input(0).size(1));
        let is_joined = matrix.op() == Op::Concat(1) && is_even();
        let parts = if is_joined { matrix.inputs() } else { vec![matrix] };
        let magnitudes = parts.iter().map(|part| part.abs()).reduce(Value::maximum);
        let scale = scale_for(magnitudes.expect("there is a part").largest(&[1]), format);
        let codes = parts.iter().map(|&part| (part * (1.0 / scale)).cast(format));
        let codes = Value::concat(&Vec::from_iter(codes), 1);
        Self { codes, scales: scale.expand(&matrix.shape()) }
    }

    /// Each row's, as a column.
    fn scale(self) -> Value<'g> {
        self.scales.slice(1, 0..1)
    }
}
