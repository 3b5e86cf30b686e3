//! Bounds a value by its form alone, with interval arithmetic.

use rustc_hash::FxHashMap;

use crate::graph::{Binary, Op, Pooling, Reduction, Side, Unary, Value};

/// Constants are rounded to f32, so a sum of shares may pass 1 by about this much.
const ROUNDING: f64 = 1e-5;

/// The range in which every element of a value must lie.
#[derive(Clone, Copy)]
pub struct Interval {
    least: f64,
    most: f64,
    /// Whether it is probabilities times their shares of a blend, as in a mixture or an interpolation.
    /// Such terms are taken to add up to a probability again.
    is_blended: bool,
}

impl Interval {
    const ANY: Self = Self::new(f64::NEG_INFINITY, f64::INFINITY);
    const UNIT: Self = Self::new(0.0, 1.0);
    const BLENDED: Self = Self { is_blended: true, ..Self::UNIT };

    const fn new(least: f64, most: f64) -> Self {
        Self { least, most, is_blended: false }
    }

    pub fn of(output: Value) -> Self {
        let is_layer = |x: Value| matches!(x.op(), Op::MatMul | Op::Convolution(_) | Op::Part(_));
        let mut known = FxHashMap::<Value, Self>::default();
        for value in Value::ancestors_until([output], is_layer) {
            let range = match is_layer(value) || !value.dtype().is_float() {
                true => Self::ANY,
                false => Self::given(value, &|x| known[&x]),
            };
            let is_ordered = range.least <= range.most;
            known.insert(value, if is_ordered { range } else { Self::ANY });
        }
        known[&output]
    }

    pub fn is_probability(self) -> bool {
        self.is_within_unit() && self.least < self.most
    }

    fn is_within_unit(self) -> bool {
        self.least >= -ROUNDING && self.most <= 1.0 + ROUNDING
    }

    pub fn is_log_probability(self) -> bool {
        self.most <= ROUNDING && self.least < self.most
    }

    /// That of `value`, given the `range` of each of its inputs.
    fn given<'g>(value: Value<'g>, range: &dyn Fn(Value<'g>) -> Self) -> Self {
        let input = |index| range(value.input(index));
        match value.op() {
            Op::Scalar(x) => Self::new(x.as_f64(), x.as_f64()),
            Op::Constant(stored) => {
                let points = stored.floats().mapv(|x| Self::new(x.into(), x.into()));
                points.into_iter().reduce(Self::union).unwrap_or(Self::ANY)
            }
            Op::Softmax(_) | Op::Unary(Unary::Sigmoid) => Self::UNIT,
            Op::Unary(Unary::Neg) => Self::new(-input(0).most, -input(0).least),
            Op::Unary(Unary::Exp) => input(0).through(f64::exp),
            Op::Unary(Unary::Log) => input(0).through(|x| x.max(0.0).ln()),
            Op::Unary(Unary::Tanh) => input(0).through(f64::tanh),
            Op::Move(_) | Op::Gather | Op::Detach | Op::Reduce(Reduction::Max, _) => input(0),
            Op::Concat(_) => value.inputs().into_iter().map(range).fold(input(0), Self::union),
            Op::Reduce(Reduction::Sum, _) => {
                input(0).summed(value.input(0).elements() / value.elements())
            }
            Op::Pool(pool) if pool.kind == Pooling::Sum => {
                // A max pool adds up only each window's winner.
                let has_winners = value.inputs().len() > 1;
                input(0).summed(if has_winners { 1 } else { pool.windows.count(Side::Filter) })
            }
            Op::Select => Self::selected(value, range),
            Op::Binary(op) => Self::binary(op, value.input(0), value.input(1), range),
            _ => Self::ANY,
        }
    }

    fn binary<'g>(
        op: Binary,
        a: Value<'g>,
        b: Value<'g>,
        range: &dyn Fn(Value<'g>) -> Self,
    ) -> Self {
        let [x, y] = [a, b].map(range);
        let is_varied = |x: Value| x.as_scalar().is_none();
        let under_log = |log: Value<'g>| log.unexpanded().as_unary(Unary::Log);
        match op {
            Binary::Add if x.is_blended && y.is_blended => Self::BLENDED,
            Binary::Add => Self::new(x.least + y.least, x.most + y.most),
            // A log-softmax.
            Binary::Sub if under_log(b).is_some_and(|sum| is_sum_of(sum, a.exp())) => {
                Self::new(f64::NEG_INFINITY, 0.0)
            }
            Binary::Sub => Self::new(x.least - y.most, x.most - y.least),
            Binary::Mul
                if x.is_within_unit() && y.is_within_unit() && is_varied(a) && is_varied(b) =>
            {
                Self::BLENDED
            }
            Binary::Mul => x.times(y),
            Binary::Div if x.least >= 0.0 && is_sum_of(b, a) => Self::UNIT,
            Binary::Div if y.least > 0.0 => x.times(Self::new(1.0 / y.most, 1.0 / y.least)),
            Binary::Max => Self::new(x.least.max(y.least), x.most.max(y.most)),
            Binary::Min => Self::new(x.least.min(y.least), x.most.min(y.most)),
            _ => Self::ANY,
        }
    }

    /// Clipping and its kin choose between a bound and a value by comparing the two.
    fn selected<'g>(value: Value<'g>, range: &dyn Fn(Value<'g>) -> Self) -> Self {
        let [condition, bound, other] = [0, 1, 2].map(|index| value.input(index));
        let compared =
            condition.as_binary(Binary::Less).or(condition.as_binary(Binary::LessOrEqual));
        let is_other =
            |x: Value<'g>| x == other || (other.op() == Op::Select && x == other.input(2));
        match compared {
            Some((low, high)) if high == bound && is_other(low) => {
                Self::binary(Binary::Max, bound, other, range)
            }
            Some((low, high)) if low == bound && is_other(high) => {
                Self::binary(Binary::Min, bound, other, range)
            }
            _ => range(bound).union(range(other)),
        }
    }

    /// Its image under a function that never falls.
    fn through(self, function: fn(f64) -> f64) -> Self {
        Self::new(function(self.least), function(self.most))
    }

    fn union(self, other: Self) -> Self {
        Self::new(self.least.min(other.least), self.most.max(other.most))
    }

    fn summed(self, terms: usize) -> Self {
        if self.is_blended { self } else { self.scaled(terms as f64) }
    }

    fn times(self, other: Self) -> Self {
        self.scaled(other.least).union(self.scaled(other.most))
    }

    fn scaled(self, factor: f64) -> Self {
        // Every element is finite, so an infinite bound times zero is zero.
        let product = |x: f64| if x == 0.0 || factor == 0.0 { 0.0 } else { x * factor };
        let [a, b] = [self.least, self.most].map(product);
        Self::new(a.min(b), a.max(b))
    }
}

/// Whether `total` is `terms`, or their magnitudes, summed along some axes.
fn is_sum_of<'g>(total: Value<'g>, terms: Value<'g>) -> bool {
    let sum = total.unexpanded().unreshaped();
    matches!(sum.op(), Op::Reduce(Reduction::Sum, _))
        && [terms, terms.abs()].contains(&sum.input(0))
}
