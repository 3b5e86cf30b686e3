//! A head that scores only the tokens that have a target.
//!
//! Prompts and padding have none. Shapes are static, so the head gets a fixed number of rows, its
//! *capacity*: the tokens with targets, and then filler.

use rustc_hash::FxHashMap;

use crate::graph::{Move, Op, Value};
use crate::tensor::DType;

/// The scores and labels of the tokens whose label is not `ignored`, of which there must be at most
/// `capacity`. `None` unless the scores come from a product that widens each token.
pub fn targets_only<'g>(
    scores: Value<'g>,
    labels: Value<'g>,
    ignored: i64,
    capacity: usize,
) -> Option<(Value<'g>, Value<'g>)> {
    let graph = labels.graph();
    let tokens = labels.elements();
    let labels = labels.reshape(&[tokens]);
    let is_target = labels.is_counted(Some(ignored));
    let seen = is_target.cast(DType::I64).cumulative_sum(0);
    let rows = is_target.select(seen - 1, capacity as i64);
    let chosen = graph.iota(tokens).scatter_add(rows, capacity + 1).slice(0, 0..capacity);
    let is_filled = graph.iota(capacity).less(seen.slice(0, tokens - 1..tokens));
    let labels = is_filled.select(labels.gather(0, chosen), ignored);

    let scores = Selection { tokens, chosen, known: FxHashMap::default() }.of(scores)?;
    graph.resume_at(labels);
    Some((scores, labels))
}

/// Moves the choice of tokens back through the head, to where they are still narrow.
struct Selection<'g> {
    tokens: usize,
    chosen: Value<'g>,
    known: FxHashMap<Value<'g>, Value<'g>>,
}

impl<'g> Selection<'g> {
    /// The chosen rows of `value`, as a matrix.
    fn of(&mut self, value: Value<'g>) -> Option<Value<'g>> {
        if let Some(&known) = self.known.get(&value) {
            return Some(known);
        }
        let graph = value.graph();
        let last = value.rank().checked_sub(1)?;
        let width = value.size(last);
        if value.elements() != self.tokens * width {
            return None;
        }
        let op = match value.op() {
            Op::MatMul if last == 1 && !value.input(1).reads_input() => {
                let (x, weight) = (value.input(0), value.input(1));
                graph.resume_at(value);
                return (width >= 2 * x.size(1)).then(|| x.gather(0, self.chosen).matmul(weight));
            }
            Op::Move(Move::Expand(_)) => {
                let row = value.input(0);
                let is_row = row.elements() == row.size(last);
                let shape = [self.chosen.elements(), width];
                return is_row.then(|| row.reshape(&[row.elements()]).expand(&shape));
            }
            Op::Move(Move::Reshape(_)) => return self.of(value.input(0)),
            Op::Move(Move::Slice { axis, start, step, size }) if axis == last => {
                Op::Move(Move::Slice { axis: 1, start, step, size })
            }
            Op::Concat(axis) if axis == last => Op::Concat(1),
            op if op.is_elementwise() => op,
            _ => return None,
        };
        let inputs: Option<Vec<_>> = value.inputs().into_iter().map(|x| self.of(x)).collect();
        graph.resume_at(value);
        let rows = graph.apply(op, &inputs?);
        self.known.insert(value, rows);
        Some(rows)
    }
}
