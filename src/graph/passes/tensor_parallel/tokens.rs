//! Divides the tokens among the ranks between their layers: sequence parallelism (Korthikanti et al.,
//! 2022).
//!
//! ```text
//! partial sums ─► reduce-scatter ─► dropout, residual, norm ─► all-gather ─► the next layer
//!                                   (a rank's own rows)
//! ```
//!
//! That sends what an all-reduce would, but no rank repeats the work in between, or saves or sends on
//! the whole of its values. A weight that is read there gets its gradient from an all-reduce.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::graph::passes::tile::{is_by_rows, on_rows, row_axes};
use crate::graph::{
    Collective, CollectiveKind, Graph, MeshAxis, Move, Op, Port, Reduction, StepInput, Value,
};

/// `divided` is the graph of one of so many `ranks`, with all-reduces. `is_piece` tells which weights
/// differ between the ranks.
pub fn with_divided_tokens(
    divided: &Graph,
    ranks: usize,
    is_piece: impl Fn(&str) -> bool,
) -> Graph {
    let graph = divided.empty_like();
    let mut tokens = TokenGraph {
        graph: &graph,
        ranks,
        copies: FxHashMap::default(),
        own: FxHashMap::default(),
    };
    // The values that differ between the ranks, or whose gradients do.
    let mut varying = FxHashSet::default();
    for old in divided.live() {
        let varies = match old.op() {
            Op::Collective(_) => false,
            Op::Replicated(_) => true,
            Op::Weight(leaf) => is_piece(leaf.name()),
            Op::Input(leaf) => leaf.port == Port::Step(StepInput::TensorRank),
            _ => old.inputs().iter().any(|x| varying.contains(x)),
        };
        varying.extend(varies.then_some(old));
        graph.resume_at(old);
        tokens.copy(old, varies);
    }
    for (port, old) in divided.outputs() {
        graph.resume_at(old);
        graph.set_output(port, tokens.whole(old));
    }
    graph
}

/// The new graph, as far as it has been built. Its methods take the old graph's values.
struct TokenGraph<'o, 'n> {
    graph: &'n Graph,
    ranks: usize,
    /// The values that the rank has as it had them before.
    copies: FxHashMap<Value<'o>, Value<'n>>,
    /// Those of which it computes its own rows: all the rows' number, and its own along one axis.
    own: FxHashMap<Value<'o>, (usize, Value<'n>)>,
}

impl<'o, 'n> TokenGraph<'o, 'n> {
    fn copy(&mut self, old: Value<'o>, varies: bool) {
        let inputs = old.inputs();
        let divided = inputs.iter().find_map(|x| self.own.get(x)).copied();
        let copy = match (old.op(), divided) {
            // As a pair, these two have a reduce-scatter for their gradient.
            (op @ Op::Replicated(_), Some((_, own))) => {
                self.collective(CollectiveKind::AllGather, own).then(op).reshape(&old.shape())
            }
            (op, Some((rows, _)))
                if !varies
                    && !matches!(op, Op::MatMul | Op::Collective(_))
                    && is_by_rows(old, rows) =>
            {
                let inputs = Vec::from_iter(inputs.into_iter().map(|x| self.own_rows(x, rows)));
                let own = on_rows(old, &inputs, rows, rows / self.ranks);
                self.own.insert(old, (rows, own));
                return;
            }
            (op, _) => self.graph.apply(op, &Vec::from_iter(inputs.iter().map(|&x| self.whole(x)))),
        };
        self.copies.insert(old, copy);
        // Whichever of the two collectives nothing reads is left out.
        if let Some(rows) = layer_rows(old).filter(|rows| rows.is_multiple_of(self.ranks)) {
            let parts = [self.ranks, rows / self.ranks, old.elements() / rows];
            let partial = self.whole(inputs[0]).reshape(&parts);
            self.own.insert(old, (rows, self.collective(CollectiveKind::ReduceScatter, partial)));
        }
    }

    /// A value is gathered where it is read, so that a cut sends only the rank's own rows.
    fn whole(&self, old: Value<'o>) -> Value<'n> {
        match (self.copies.get(&old), old.as_move()) {
            (Some(&copy), _) => copy,
            (None, Some((_, source))) => self.whole(source).then(old.op()),
            (None, None) => {
                self.collective(CollectiveKind::AllGather, self.own[&old].1).reshape(&old.shape())
            }
        }
    }

    /// The rank's own share of the `rows` of a value that is the same on all ranks. Broadcasts, masks and
    /// dropout's indices are made at that size, so their wholes never exist.
    fn own_rows(&self, old: Value<'o>, rows: usize) -> Value<'n> {
        if let Some(&(_, own)) = self.own.get(&old).filter(|(all, _)| *all == rows) {
            return own;
        }
        let (count, leading) = (rows / self.ranks, row_axes(old, rows).expect("it has rows"));
        let shape = [&[count], &old.shape()[leading..]].concat();
        let rank = self.graph.step_input(StepInput::TensorRank);
        let replicated = |x: Value<'n>| match old.dtype().is_float() && old.reads_weight() {
            true => x.then(Op::Replicated(self.ranks)),
            false => x,
        };
        let picked = |whole: Value<'n>| {
            let parts = [&[self.ranks, count], &whole.shape()[leading..]].concat();
            replicated(whole.reshape(&parts)).gather(0, rank)
        };
        match old.op() {
            Op::Move(Move::Expand(_)) => {
                let source = self.whole(old.input(0));
                let row = &source.shape()[leading..];
                match source.shape()[..leading].iter().all(|&size| size == 1) {
                    true => replicated(source.reshape(row)).expand(&shape),
                    false => picked(source.expand(&[&old.shape()[..leading], row].concat()))
                        .expand(&shape),
                }
            }
            _ if matches!(old.unreshaped().op(), Op::Iota(_)) => {
                let elements = old.elements() / self.ranks;
                (self.graph.iota(elements) + rank * elements as i64).reshape(&shape)
            }
            op if (op.is_elementwise() || matches!(op, Op::Move(_)))
                && !old.reads_weight()
                && is_by_rows(old, rows) =>
            {
                let inputs =
                    Vec::from_iter(old.inputs().into_iter().map(|x| self.own_rows(x, rows)));
                on_rows(old, &inputs, rows, count)
            }
            _ => picked(self.whole(old)),
        }
    }

    fn collective(&self, kind: CollectiveKind, input: Value<'n>) -> Value<'n> {
        input.then(Op::Collective(Collective { kind, axis: MeshAxis::Tensor, ranks: self.ranks }))
    }
}

/// The number of rows of `value`, if it is the all-reduce that ends a layer or a lookup.
fn layer_rows(value: Value) -> Option<usize> {
    let Op::Collective(Collective { kind: CollectiveKind::AllReduce(Reduction::Sum), .. }) =
        value.op()
    else {
        return None;
    };
    let is_layer = matches!(value.input(0).op(), Op::MatMul | Op::Select) && value.reads_input();
    (is_layer && value.rank() > 1).then(|| value.elements() / value.size(value.rank() - 1))
}
