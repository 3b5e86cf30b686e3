//! Tells whether a model's output holds probabilities rather than scores, and recovers the scores.
//!
//! An output holds probabilities if its form keeps it between 0 and 1, whatever the weights and the
//! data, and their logarithms if its form keeps it below 0.

use rustc_hash::FxHashMap;

use super::interval::Interval;
use crate::graph::{Binary, Op, Unary, Value};

/// A probability whose logarithm has no exact form counts as at least this.
const LEAST_PROBABILITY: f64 = 1e-12;

/// Scores whose softmax gives the classes the shares that `output` gives them.
pub fn logits(output: Value) -> Value {
    before_activation(output, |op| matches!(op, Op::Softmax(_) | Op::Unary(Unary::Sigmoid)))
        .or_else(|| Interval::of(output).is_probability().then(|| Logs::of(output).yes))
        .unwrap_or(output)
}

/// Scores whose sigmoid is the probability that `output` stands for.
pub fn log_odds(output: Value) -> Value {
    if let Some(scores) = before_activation(output, |op| *op == Op::Unary(Unary::Sigmoid)) {
        return scores;
    }
    let Logs { yes, no } = match Interval::of(output) {
        range if range.is_probability() => Logs::of(output),
        range if range.is_log_probability() => Logs::of(output.exp()),
        _ => return output,
    };
    yes - no
}

/// The same view of the activation's input, if `output` is a view of such an activation.
fn before_activation(output: Value, is_activation: fn(&Op) -> bool) -> Option<Value> {
    match output.op() {
        op if is_activation(&op) => Some(output.input(0)),
        op @ Op::Move(_) => Some(before_activation(output.input(0), is_activation)?.then(op)),
        _ => None,
    }
}

/// `log p` and `log(1 − p)`, in forms that keep their gradients where `p` rounds to 0 or 1.
#[derive(Clone, Copy)]
struct Logs<'g> {
    yes: Value<'g>,
    no: Value<'g>,
}

impl<'g> Logs<'g> {
    fn of(probabilities: Value<'g>) -> Self {
        let mut known = FxHashMap::<Value, Self>::default();
        for p in Value::ancestors_until([probabilities], |p| !rearranges(p) && !complements(p)) {
            let logs = match p.op() {
                _ if !p.dtype().is_float() => continue,
                _ if complements(p) => {
                    let Self { yes, no } = known[&p.input(1)];
                    Self { yes: no, no: yes }
                }
                op if rearranges(p) => {
                    let rearranged = |side: fn(&Self) -> Value<'g>| {
                        let input = |x: Value<'g>| known.get(&x).map_or(x, side);
                        let inputs = Vec::from_iter(p.inputs().into_iter().map(input));
                        p.graph().apply(op.clone(), &inputs)
                    };
                    Self { yes: rearranged(|logs| logs.yes), no: rearranged(|logs| logs.no) }
                }
                Op::Unary(Unary::Sigmoid) => Self::of_sigmoid(p.input(0)),
                Op::Softmax(_) => Self::of_softmax(p.input(0)),
                Op::Unary(Unary::Exp) => Self::of_logarithm(p.input(0)),
                _ => Self { yes: bounded_log(p), no: bounded_log(1.0 - p) },
            };
            known.insert(p, logs);
        }
        known[&probabilities]
    }

    fn of_sigmoid(x: Value<'g>) -> Self {
        Self { yes: -(-x).softplus(), no: -x.softplus() }
    }

    /// Only the likeliest class can be near 1, and its complement is the sum of the others.
    fn of_softmax(x: Value<'g>) -> Self {
        let last = x.rank() - 1;
        let yes = x.log_softmax(last);
        let is_likeliest = x.index_along(last).equal(x.argmax(last));
        let others = is_likeliest.select(f64::NEG_INFINITY, yes);
        let no =
            is_likeliest.select(others.log_sum_exp(&[last]), (-others.exp()).unary(Unary::Log1p));
        Self { yes, no }
    }

    fn of_logarithm(yes: Value<'g>) -> Self {
        if let Some((movement, inner)) = yes.as_move() {
            let Self { yes, no } = Self::of_logarithm(inner);
            let [yes, no] = [yes, no].map(|x| x.then(Op::Move(movement.clone())));
            return Self { yes, no };
        }
        match yes.as_unary(Unary::Log) {
            Some(p) if matches!(p.unmoved().op(), Op::Softmax(_) | Op::Unary(Unary::Sigmoid)) => {
                Self::of(p)
            }
            _ => Self { yes, no: bounded_log(-yes.unary(Unary::Expm1)) },
        }
    }
}

fn bounded_log(p: Value) -> Value {
    p.maximum(LEAST_PROBABILITY).log()
}

fn rearranges(value: Value) -> bool {
    matches!(value.op(), Op::Move(_) | Op::Concat(_) | Op::Gather)
}

fn complements(value: Value) -> bool {
    value.as_binary(Binary::Sub).is_some_and(|(one, _)| one.is(1.0))
}
