//! Tensor parallelism (Shoeybi et al., 2019): the ranks of a group run one graph, each on its own
//! pieces of the large weights.
//!
//! ```text
//!           ┌─ columns of W₁ ─► activation ─► rows of W₂ ─┐
//! x, whole ─┤                                             ├─ all-reduce ─► y, whole
//!           └─ columns of W₁ ─► activation ─► rows of W₂ ─┘
//! ```
//!
//! Nothing here knows of MLPs or heads. `rules` says along which axes each operation can be divided.
//! `regions` follows a layer's columns through those rules, and divides the weights that it meets if
//! that ends in all-reduces alone. `rewrite` then gives any graph of the model that form, and gathers
//! whatever it cannot carry on in pieces. So the choice decides speed and memory, and never the result.
//! Last, `tokens` turns each all-reduce between two layers into a reduce-scatter and an all-gather.
//!
//! A whole value is the same on all ranks, and so is its gradient. Whole weights therefore take equal
//! updates with no exchange.

mod regions;
mod rewrite;
mod rules;
mod tokens;

use std::collections::BTreeMap;

pub use rewrite::LayerOutputs;

use crate::graph::{Graph, Move, Op, Value};
use crate::tensor::Division;

/// How a model's weights are divided among the ranks of a tensor group. It is chosen from one graph
/// and applied to the model's others, because they all share the same weights in memory.
pub struct TensorSplit {
    ranks: usize,
    /// Of the weights' padded shapes. Every rank has the other weights whole.
    divisions: BTreeMap<String, Division>,
}

impl TensorSplit {
    pub fn choose(graph: &Graph, ranks: usize) -> Self {
        let divided = || regions::divided_weights(&graph.rewrite(in_padded_table), ranks);
        Self { ranks, divisions: if ranks > 1 { divided() } else { BTreeMap::new() } }
    }

    pub fn division(&self, weight: &str) -> Option<Division> {
        self.divisions.get(weight).copied()
    }

    /// The graph that each rank runs. Its inputs and outputs are whole.
    pub fn apply(&self, graph: &Graph, outputs: LayerOutputs) -> Graph {
        if self.divisions.is_empty() {
            return graph.clone();
        }
        let divided =
            rewrite::divided(&graph.rewrite(in_padded_table), &self.divisions, self.ranks, outputs);
        match outputs {
            LayerOutputs::Whole => divided,
            LayerOutputs::MayBeDivided => tokens::with_divided_tokens(&divided, self.ranks, |x| {
                self.divisions.contains_key(x)
            }),
        }
    }
}

/// A lookup in the first rows of a table, as one in the whole table. A vocabulary such as 50,257 has
/// equal pieces only with its padding.
fn in_padded_table(value: Value) -> Option<Value> {
    let (Op::Gather, &[rows, indices]) = (value.op(), &value.inputs()[..]) else { return None };
    let (Move::Slice { axis: 0, start: 0, step: 1, size }, table) = rows.as_move()? else {
        return None;
    };
    (table.reads_weight() && !table.reads_input()).then(|| {
        let size = size as i64;
        let row = indices.less(0).select(indices + size, indices);
        let is_in_range = row.greater_or_equal(0) & row.less(size);
        table.gather(0, is_in_range.select(row, table.size(0) as i64))
    })
}
