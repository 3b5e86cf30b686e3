//! Recomputation: a backward pass that makes a block's values again, rather than keeping them.
//!
//! The copies are ordinary nodes, so they draw the same dropout masks and change no state.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::tile::widens;
use crate::graph::{Binary, Graph, Id, Op, Value, is_layer};

/// Attention is *long* if an element of its result costs so many FLOPs, as in a causal row of 8,192
/// tokens. Saving that result is then much cheaper than computing it twice.
const LONG_ATTENTION_FLOPS: usize = 16_384;

/// What a recomputed block saves all the same, beside its input. Each kind includes those before it.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
#[serde(rename_all = "snake_case")]
pub enum SavedResults {
    #[default]
    Nothing,
    /// Attention's result.
    Attention,
    /// The results of linear layers that less than double their rows' width. In a transformer with
    /// grouped heads, only the MLP's first product is then computed twice.
    Projections,
}

impl SavedResults {
    fn includes(self, value: Value) -> bool {
        let whole = if let Op::Part(_) = value.op() { value.input(0) } else { value };
        (self >= Self::Attention && matches!(whole.op(), Op::Attention(_)))
            || (self >= Self::Projections && is_projection(value))
    }
}

/// Whether `value` is a product that does not widen its rows, or that with an adapter's added, or
/// summed over ranks.
fn is_projection(value: Value) -> bool {
    match value.as_binary(Binary::Add) {
        Some((layer, update)) => update.op() == Op::MatMul && is_projection(layer.unmoved()),
        None if matches!(value.op(), Op::Collective(_)) => is_layer(value.input(0).unmoved()),
        None => is_layer(value) && value.op() == Op::MatMul && !widens(&value),
    }
}

impl Graph {
    pub fn has_long_attention(&self) -> bool {
        self.live().into_iter().any(is_long_attention)
    }

    /// The graph in which nothing after the forward pass reads a value from within any of `blocks`,
    /// which are ranges of positions, but for what is `saved`.
    pub fn recomputing(&self, blocks: &[Range<usize>], saved: SavedResults) -> Graph {
        let results =
            self.outputs().into_iter().filter(|(port, _)| !port.is_backward()).map(|(_, x)| x);
        let results: Vec<_> = results.collect();
        let forward = Value::ancestors(results.iter().copied());
        let block_of =
            |value: Value| blocks.iter().position(|block| block.contains(&value.position()));

        // A value that leaves a block is the next block's input, and is saved. So is any value that
        // depends on no activation.
        let mut inner = FxHashSet::default();
        let mut activations = FxHashSet::default();
        for &value in &forward {
            let is_received = matches!(value.op(), Op::Input(_)) && value.dtype().is_float();
            let is_lookup = value.op() == Op::Gather && value.reads_weight() && value.reads_input();
            if is_received || is_lookup || value.inputs().iter().any(|x| activations.contains(x)) {
                activations.insert(value);
                inner.extend(
                    (!is_received && !is_lookup && block_of(value).is_some()).then_some(value),
                );
            }
            for input in value.inputs().into_iter().map(Value::unmoved) {
                if value.as_move().is_none() && block_of(input) != block_of(value) {
                    inner.remove(&input);
                }
            }
        }
        results.iter().for_each(|result| _ = inner.remove(&result.unmoved()));
        inner.retain(|&value| !saved.includes(value));

        let mut recomputer = Recomputer {
            inner,
            activations,
            copies: FxHashMap::default(),
            recomputed: FxHashMap::default(),
        };
        self.rebuild(|graph, old, inputs| {
            let mut inputs = inputs.to_vec();
            if forward.binary_search(&old).is_err() {
                for (new, old) in inputs.iter_mut().zip(old.inputs()) {
                    if recomputer.inner.contains(&old.unmoved()) {
                        *new = recomputer.recomputed(graph, old);
                    }
                }
                graph.resume_at(old);
            }
            let new = graph.apply(old.op(), &inputs);
            recomputer.copies.insert(old, new.id());
            new
        })
    }
}

fn is_long_attention(value: Value) -> bool {
    let Op::Attention(settings) = value.op() else { return false };
    let keys = value.input(1).size(1);
    settings.flops(1, keys) >= LONG_ATTENTION_FLOPS
}

struct Recomputer<'g> {
    /// The values that are made again.
    inner: FxHashSet<Value<'g>>,
    activations: FxHashSet<Value<'g>>,
    copies: FxHashMap<Value<'g>, Id>,
    recomputed: FxHashMap<Value<'g>, Id>,
}

impl<'g> Recomputer<'g> {
    /// The forward value `old`, as the backward pass has it in `graph`.
    fn recomputed<'n>(&mut self, graph: &'n Graph, old: Value<'g>) -> Value<'n> {
        let is_made =
            |x: Value<'g>| self.inner.contains(&x.unmoved()) && !self.recomputed.contains_key(&x);
        let missing = Value::ancestors_until([old], |x| !is_made(x));
        for value in
            missing.into_iter().filter(|x| !self.recomputed.contains_key(x)).collect::<Vec<_>>()
        {
            graph.resume_at(value);
            let saved = graph.value(self.copies[&value]);
            let new = if self.inner.contains(&value.unmoved()) {
                let inputs: Vec<_> =
                    value.inputs().iter().map(|x| graph.value(self.recomputed[x])).collect();
                graph.apply(value.op(), &inputs)
            } else if self.activations.contains(&value) {
                saved.then(Op::RecomputeBarrier)
            } else {
                saved
            };
            self.recomputed.insert(value, new.id());
        }
        graph.value(self.recomputed[&old])
    }
}
