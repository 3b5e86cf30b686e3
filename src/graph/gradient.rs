//! Reverse-mode differentiation. Rules build graph and touch no numbers.

use std::collections::BTreeMap;
use std::f64::consts::{FRAC_2_SQRT_PI, LN_2};

use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    Bias, Binary, Collective, CollectiveKind, Convolution, MeshAxis, Move, Op, Pool, Pooling,
    Reduction, Side, StepInput, Unary, Value,
};
use crate::tensor::DType;
use crate::tensor::inverse_permutation;

/// The gradient of each `wanted` value that has one, given the gradients of some results. They flow
/// only as far as the wanted leaves.
pub fn gradients<'g>(
    seeds: &[(Value<'g>, Value<'g>)],
    wanted: impl Fn(Value) -> bool,
) -> BTreeMap<Value<'g>, Value<'g>> {
    let values = Value::ancestors(seeds.iter().map(|(result, _)| *result));
    let needed = needing_gradients(&values, &wanted);
    let mut sums: FxHashMap<Value, GradientSum> = FxHashMap::default();
    for &(result, gradient) in seeds.iter().filter(|(result, _)| needed.contains(result)) {
        sums.entry(result).or_default().whole.push(gradient);
    }
    let mut found = BTreeMap::new();
    for &y in values.iter().rev() {
        let Some(sum) = sums.remove(&y) else { continue };
        y.graph().resume_at(y);
        let dy = sum.total(y);
        found.extend(wanted(y).then_some((y, dy)));
        match y.op() {
            Op::Input(_) | Op::Weight(_) => {}
            Op::Move(Move::Slice { axis, start, step, .. }) => {
                let (start, span) = spread(dy, axis, start, step);
                sums.entry(y.input(0)).or_default().spans.push(SliceGradient { axis, start, span });
            }
            _ => {
                for (x, dx) in rule(y, dy).into_iter().filter(|(x, _)| needed.contains(x)) {
                    sums.entry(x).or_default().whole.push(dx);
                }
            }
        }
    }
    found
}

/// The members of `values`, which are in graph order, through which a gradient can reach a `wanted`
/// leaf.
pub fn needing_gradients<'g>(
    values: &[Value<'g>],
    wanted: impl Fn(Value) -> bool,
) -> FxHashSet<Value<'g>> {
    let mut needed = FxHashSet::default();
    for &value in values.iter().filter(|value| value.dtype().is_float()) {
        let is_needed = match value.op() {
            Op::Input(_) | Op::Weight(_) => wanted(value),
            Op::Detach | Op::Unary(Unary::Floor | Unary::Round | Unary::Binade) => false,
            Op::Pool(pool) if pool.kind == Pooling::Winner => false,
            _ => value.inputs().iter().any(|x| needed.contains(x)),
        };
        if is_needed {
            needed.insert(value);
        }
    }
    needed
}

/// The contributions to one value's gradient.
#[derive(Default)]
struct GradientSum<'g> {
    whole: Vec<Value<'g>>,
    spans: Vec<SliceGradient<'g>>,
}

/// A contribution that covers only part of one axis. These sort by axis, then by start.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SliceGradient<'g> {
    axis: usize,
    start: usize,
    span: Value<'g>,
}

impl<'g> GradientSum<'g> {
    /// Adds up the gradient of the value `of`. Spans that do not overlap are laid side by side, so
    /// a split's gradient is one concat.
    fn total(mut self, of: Value<'g>) -> Value<'g> {
        self.spans.sort();
        while let Some(&SliceGradient { axis, .. }) = self.spans.first() {
            let zeros = |size| of.full_like(0).slice(axis, 0..size);
            let mut parts = Vec::new();
            let mut end = 0;
            self.spans.retain(|&SliceGradient { axis: along, start, span }| {
                let fits = along == axis && start >= end;
                if fits {
                    parts.extend([zeros(start - end), span]);
                    end = start + span.size(axis);
                }
                !fits
            });
            parts.push(zeros(of.size(axis) - end));
            self.whole.push(Value::concat(&parts, axis));
        }
        if !of.reads_input() {
            self.merge_thin_products();
        }
        self.whole.into_iter().reduce(|a, b| a + b).expect("a sum has a contribution")
    }

    /// Rewrites `Σ aᵢ·bᵢ` as one product of the factors joined. Where the factors are smaller than
    /// their products, as for a weight that each step of a recurrent layer reads, that keeps less
    /// in memory.
    fn merge_thin_products(&mut self) {
        let is_thin = |x: &Value| {
            let is_product = x.op() == Op::MatMul && x.rank() == 2;
            is_product && x.input(0).elements() + x.input(1).elements() < x.elements()
        };
        let (mut thin, rest): (Vec<_>, _) = self.whole.iter().partition(|x| is_thin(x));
        if thin.len() > 1 {
            thin.reverse();
            let stack = |side: fn(Value<'g>) -> Value<'g>| {
                Value::concat(&Vec::from_iter(thin.iter().copied().map(side)), 0)
            };
            let factors = [stack(|x| x.input(0).transpose()).transpose(), stack(|x| x.input(1))];
            self.whole = [rest, vec![factors[0].graph().apply(Op::MatMul, &factors)]].concat();
        }
    }
}

/// Where a slice's gradient starts in the sliced value, and that gradient with its gaps filled.
fn spread(dy: Value, axis: usize, start: usize, step: isize) -> (usize, Value) {
    let size = dy.size(axis);
    let stride = step.unsigned_abs();
    if size == 1 {
        return (start, dy);
    }
    let reach = (size - 1) * stride;
    let (start, dy) = if step < 0 { (start - reach, dy.flip(axis)) } else { (start, dy) };
    let mut shape = dy.shape();
    shape[axis] *= stride;
    let spaced = dy.unsqueeze(axis + 1).pad(axis + 1, 0, stride - 1, 0.0).reshape(&shape);
    (start, spaced.slice(axis, 0..reach + 1))
}

/// The sum of the ranks' `x`. If each has filled only its own part, that is an all-gather.
fn summed_over_ranks(x: Value, ranks: usize) -> Value {
    if x.op() != Op::ScatterAdd(ranks) || x.input(0) != x.graph().step_input(StepInput::TensorRank)
    {
        return x.all_reduce(Reduction::Sum, ranks);
    }
    let gather = Collective { kind: CollectiveKind::AllGather, axis: MeshAxis::Tensor, ranks };
    x.input(1).then(Op::Collective(gather))
}

/// The rank's part of `x`, along its first axis. That of an all-reduce is a reduce-scatter.
fn own_part(x: Value) -> Value {
    let as_sum = |x: Value| match x.op() {
        Op::Collective(all) if all.kind == CollectiveKind::AllReduce(Reduction::Sum) => Some(all),
        _ => None,
    };
    match (as_sum(x), x.as_binary(Binary::Add)) {
        (Some(all), _) => x
            .input(0)
            .then(Op::Collective(Collective { kind: CollectiveKind::ReduceScatter, ..all })),
        (None, Some((a, b))) if as_sum(a).or(as_sum(b)).is_some() => own_part(a) + own_part(b),
        _ => x.gather(0, x.graph().step_input(StepInput::TensorRank)),
    }
}

/// Each input that `y` depends on smoothly, with its gradient given `dy`.
/// Rules prefer `y` to its inputs: the next layer usually saves `y` anyway.
fn rule<'g>(y: Value<'g>, dy: Value<'g>) -> Vec<(Value<'g>, Value<'g>)> {
    let inputs = y.inputs();
    let x = inputs[0];
    match y.op() {
        Op::Unary(op) => vec![(x, unary(op, x, y, dy))],
        Op::Binary(op) => inputs.iter().copied().zip(binary(op, x, inputs[1], y, dy)).collect(),
        Op::Select if is_rectified_sum(y) => {
            vec![(inputs[2], y.less_or_equal(0.0).select(0.0, dy))]
        }
        Op::Select => vec![(inputs[1], x.select(dy, 0.0)), (inputs[2], x.select(0.0, dy))],
        Op::Cast(_) | Op::RecomputeBarrier | Op::Within(_) => vec![(x, dy)],
        Op::Move(Move::Reshape(_)) => vec![(x, dy.reshape(&x.shape()))],
        Op::Move(Move::Permute(order)) => vec![(x, dy.permute(&inverse_permutation(&order)))],
        Op::Move(Move::Expand(_)) => {
            let repeated: Vec<_> = (0..x.rank()).filter(|&axis| x.size(axis) == 1).collect();
            vec![(x, dy.sum(&repeated))]
        }
        Op::Concat(axis) => {
            let part = |end: &mut usize, x: Value<'g>| {
                *end += x.size(axis);
                Some((x, dy.slice(axis, *end - x.size(axis)..*end)))
            };
            inputs.into_iter().scan(0, part).collect()
        }
        Op::Reduce(Reduction::Sum, _) => vec![(x, dy.expand(&x.shape()))],
        Op::Reduce(Reduction::Max, axes) => {
            let is_largest = x.equal(y);
            vec![(x, is_largest.select(dy / is_largest.select(1.0, 0.0).sum(&axes), 0.0))]
        }
        Op::CumulativeSum => {
            let last = x.rank() - 1;
            vec![(x, dy.flip(last).cumulative_sum(last).flip(last))]
        }
        Op::Gather => vec![(x, dy.scatter_add(inputs[1], x.size(0)))],
        Op::ScatterAdd(_) => vec![(inputs[1], dy.gather(0, x))],
        Op::MatMul => matmul(x, inputs[1], dy),
        Op::Convolution(settings) => settings.gradients(y, dy),
        Op::Pool(settings) => vec![(x, settings.gradient(y, dy))],
        Op::Softmax(_) => vec![(x, y * (dy - (dy * y).sum(&[x.rank() - 1])))],
        Op::Replicated(ranks) => vec![(x, summed_over_ranks(dy, ranks))],
        Op::Collective(collective) => match collective.kind {
            // All ranks have the same `y`, and so the same `dy`.
            CollectiveKind::AllReduce(Reduction::Sum) => vec![(x, dy)],
            CollectiveKind::AllGather => vec![(x, own_part(dy))],
            CollectiveKind::ReduceScatter => {
                let gather = Collective { kind: CollectiveKind::AllGather, ..collective };
                vec![(x, dy.cast(y.dtype()).then(Op::Collective(gather)))]
            }
            CollectiveKind::AllReduce(Reduction::Max) => unreachable!("no gradient arrives here"),
        },
        Op::Part(_) => attention(x, y, dy),
        Op::Input(_) | Op::Weight(_) | Op::Move(Move::Slice { .. }) => unreachable!("the caller's"),
        Op::Scalar(_) | Op::Constant(_) | Op::Iota(_) | Op::Detach | Op::Attention(_) => {
            unreachable!("no gradient arrives here")
        }
        Op::Dropout(_)
        | Op::AttentionGradient(_)
        | Op::Fp8Operand(_)
        | Op::UpdatedMatMul(_)
        | Op::Fp8MatMul
        | Op::Fp8Transpose(_) => panic!("cannot differentiate {:?}", y.op()),
    }
}

/// Whether `y` is the ReLU that ends a residual block. Its gradient is read off `y`, or else the sum
/// would have to be saved as well.
fn is_rectified_sum(y: Value) -> bool {
    let [condition, zero, x] = [0, 1, 2].map(|index| y.input(index));
    let is_whole = |term: Value| term.unexpanded() == term;
    condition.as_binary(Binary::LessOrEqual) == Some((x, zero))
        && zero.is(0.0)
        && x.as_binary(Binary::Add).is_some_and(|(a, b)| is_whole(a) && is_whole(b))
}

fn unary<'g>(op: Unary, x: Value<'g>, y: Value<'g>, dy: Value<'g>) -> Value<'g> {
    match op {
        Unary::Neg => -dy,
        Unary::Abs => dy * x.sign(),
        Unary::Exp => dy * y,
        Unary::Expm1 => dy * (y + 1.0),
        Unary::Log => dy / x,
        Unary::Log1p => dy / (x + 1.0),
        // A norm of zeros has a zero gradient, as in PyTorch, where 0 / 0 would lose the step.
        Unary::Sqrt => y.equal(0.0).select(0.0, dy * 0.5 / y),
        Unary::Sin => dy * x.unary(Unary::Cos),
        Unary::Cos => -dy * x.unary(Unary::Sin),
        Unary::Atan => dy / (1.0 + x * x),
        Unary::Tanh => dy * (1.0 - y * y),
        Unary::Sigmoid => dy * y * (1.0 - y),
        Unary::Erf => dy * (-(x * x)).exp() * FRAC_2_SQRT_PI,
        Unary::Floor | Unary::Round | Unary::Binade => unreachable!("no gradient arrives here"),
    }
}

fn binary<'g>(
    op: Binary,
    a: Value<'g>,
    b: Value<'g>,
    y: Value<'g>,
    dy: Value<'g>,
) -> [Value<'g>; 2] {
    let to_winner = |wins: Value<'g>| wins.select(dy, a.equal(b).select(dy * 0.5, 0.0));
    match op {
        Binary::Add => [dy, dy],
        Binary::Sub => [dy, -dy],
        Binary::Mul => [dy * b, dy * a],
        Binary::Div => [dy / b, -dy * y / b],
        Binary::Rem => [dy, dy * ((y - a) / b).unary(Unary::Round)],
        Binary::Pow => [
            b.equal(0.0).select(0.0, dy * b * a.pow(b - 1.0)),
            a.equal(0.0).select(0.0, dy * y * a.log()),
        ],
        Binary::Max => [to_winner(a.greater(b)), to_winner(b.greater(a))],
        Binary::Min => [to_winner(a.less(b)), to_winner(b.less(a))],
        Binary::Less
        | Binary::LessOrEqual
        | Binary::Equal
        | Binary::And
        | Binary::Or
        | Binary::Xor
        | Binary::Random
        | Binary::RoundToBf16 => unreachable!("no gradient arrives here"),
    }
}

/// The gradients of `a·b`. The weight's comes first, so that the input's is followed at once by its
/// readers.
fn matmul<'g>(a: Value<'g>, b: Value<'g>, dy: Value<'g>) -> Vec<(Value<'g>, Value<'g>)> {
    let product = |a, b| dy.graph().apply(Op::MatMul, &[a, b]);
    vec![(b, product(a.transpose(), dy)), (a, product(dy, b.transpose()))]
}

fn attention<'g>(node: Value<'g>, y: Value<'g>, dy: Value<'g>) -> Vec<(Value<'g>, Value<'g>)> {
    let Op::Attention(settings) = node.op() else { panic!("cannot differentiate twice") };
    let mut inputs = node.inputs();
    inputs.extend([y, node.then(Op::Part(1)), dy.cast(y.dtype())]);
    let all = y.graph().apply(Op::AttentionGradient(settings), &inputs);
    let count = if settings.bias == Bias::Learned { 4 } else { 3 };
    let sinks = settings.sinks_input().map(|index| {
        let sinks = inputs[index];
        let log_total = node.then(Op::Part(1)) * LN_2;
        let weight = (sinks.unsqueeze(2) - log_total).exp();
        let delta = (dy.cast(DType::F32) * y).sum(&[3]).squeeze(3).transpose();
        (sinks, -(weight * delta).sum(&[0, 2]).squeeze(2))
    });
    (0..count).map(|index| (inputs[index], all.then(Op::Part(index)))).chain(sinks).collect()
}

impl Convolution {
    fn gradients<'g>(&self, y: Value<'g>, dy: Value<'g>) -> Vec<(Value<'g>, Value<'g>)> {
        let sides = self.sides([y.input(0), y.input(1)], dy.cast(y.dtype()));
        let gradient = |result: Side| {
            let [a, b] = result.others().map(|side| sides[side as usize]);
            (sides[result as usize], Self { result, ..self.clone() }.of(a, b))
        };
        // The filter's comes first, so that the image's is followed at once by its readers.
        let sides = [Side::Filter, Side::Input, Side::Output].into_iter();
        sides.filter(|&side| side != self.result).map(gradient).collect()
    }
}

impl Pool {
    fn gradient<'g>(&self, y: Value<'g>, dy: Value<'g>) -> Value<'g> {
        let kind = if self.kind == Pooling::Sum { Pooling::Spread } else { Pooling::Sum };
        dy.pool(&self.windows, kind, y.inputs().get(1).copied())
    }
}
