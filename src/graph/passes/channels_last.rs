//! Keeps images channels-last from one convolution to the next.
//!
//! Files have channels first, so an importer permutes on either side of each convolution, pool and
//! batch norm. Carrying each permutation down past whatever does not care makes them cancel.

use crate::graph::{Graph, Move, Op, Value};

impl Graph {
    /// The graph with those permutations cancelled. A graph without images stays as it is: there,
    /// such a permutation is a transposed matrix.
    pub fn with_channels_last(self) -> Graph {
        let slides = |x: &Value| matches!(x.op(), Op::Convolution(_) | Op::Pool(_));
        let has_images = self.live().iter().any(slides) || !self.running().is_empty();
        if has_images { self.rewrite(permuted_later) } else { self }
    }
}

impl Value<'_> {
    fn was_channels_last(self) -> bool {
        let Op::Move(Move::Permute(order)) = self.unexpanded().op() else { return false };
        let last = order.len() - 1;
        order.into_iter().eq([0, last].into_iter().chain(1..last))
    }
}

fn permuted_later(value: Value) -> Option<Value> {
    let inputs = value.inputs();
    inputs.iter().find(|x| x.was_channels_last())?;
    let moved = |axis: usize| match axis {
        0 => 0,
        1 => value.rank() - 1,
        _ => axis - 1,
    };
    let op = match value.op() {
        Op::Concat(axis) => Op::Concat(moved(axis)),
        Op::Move(Move::Slice { axis, start, step, size }) => {
            Op::Move(Move::Slice { axis: moved(axis), start, step, size })
        }
        Op::Reduce(reduction, axes) => {
            let axes = Vec::from_iter(axes.into_iter().map(moved));
            return Some(inputs[0].channels_last().reduce(reduction, &axes).channels_first());
        }
        op if op.is_elementwise() || op == Op::Detach => op,
        _ => return None,
    };
    let inputs = Vec::from_iter(inputs.into_iter().map(Value::channels_last));
    Some(value.graph().apply(op, &inputs).channels_first())
}
