//! Stops gradients at the blocks that PyTorch ran under `torch.no_grad()`.
//!
//! A `torch.autocast` block leaves the same marks in the file. So where a gradient would pass
//! through a block, and neither the job nor the block itself shows its kind, the import fails.

use rustc_hash::FxHashSet;

use crate::graph::{Op, Unary, Value, needing_gradients};

/// What an import has seen of the blocks, each of which is named by the position of its first node.
#[derive(Default)]
pub struct Blocks<'g> {
    /// The values that left a block, detached.
    exits: Vec<BlockValue<'g>>,
    /// The values that a block stored in a buffer.
    stored: Vec<BlockValue<'g>>,
}

struct BlockValue<'g> {
    block: usize,
    value: Value<'g>,
}

impl<'g> Blocks<'g> {
    /// Detaches `value`, which `block` computed, for a reader outside that block.
    pub fn leave(&mut self, block: usize, value: Value<'g>) -> Value<'g> {
        let value = value.detach();
        self.exits.push(BlockValue { block, value });
        value
    }

    pub fn note_stored(&mut self, block: usize, value: Value<'g>) {
        self.stored.push(BlockValue { block, value });
    }

    /// The first block that could be of either kind, where the kind changes the gradient of
    /// `output`.
    pub fn first_in_doubt(
        &self,
        output: Value<'g>,
        is_trained: impl Fn(Value) -> bool,
    ) -> Option<usize> {
        if self.exits.is_empty() {
            return None;
        }
        let roots = self.stored.iter().map(|stored| stored.value).chain([output]);
        let has_gradient = needing_gradients(&Value::ancestors(roots), is_trained);
        let stops = |x: Value| {
            !x.dtype().is_float()
                || matches!(x.op(), Op::Detach | Op::Unary(Unary::Floor | Unary::Round))
        };
        let reached = FxHashSet::from_iter(Value::ancestors_until([output], stops));
        // A buffer cannot keep a gradient from one step to the next, so such a block is `no_grad`.
        let settled = self.stored.iter().filter(|stored| has_gradient.contains(&stored.value));
        let settled: FxHashSet<_> = settled.map(|stored| stored.block).collect();
        let is_in_doubt = |exit: &&BlockValue<'g>| {
            reached.contains(&exit.value)
                && has_gradient.contains(&exit.value.input(0))
                && !settled.contains(&exit.block)
        };
        self.exits.iter().find(is_in_doubt).map(|exit| exit.block)
    }
}
