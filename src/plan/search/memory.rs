//! Estimates what a chunk must tile, recompute and offload to fit. The remedies come in the order in
//! which `fitting` tries them, and the weights' sizes are those of the stages' segments.

use crate::plan::cost::{LayerCosts, Load};
use crate::plan::memory::OffloadKind;
use crate::plan::settings::{Offload, Recompute};

/// A pass holds windows for about so many layers: the one at work, and those on their way.
const LAYERS_IN_WINDOWS: f64 = 2.5;

/// A chunk, and the ways in which it is run.
pub struct ChunkDemand<'a> {
    pub layer_costs: &'a LayerCosts,
    pub load: &'a Load,
    pub rows: f64,
    pub slots: f64,
    pub versions: f64,
    /// The share of the load's moments that this stage keeps.
    pub moment_share: f64,
    /// What no remedy frees, such as transfer buffers.
    pub fixed_bytes: f64,
}

#[derive(Default)]
pub struct Fit {
    /// The share of its blocks that the chunk recomputes.
    pub recomputed: f64,
    /// The share of each [`OffloadKind`] that lies on the host, and its bytes.
    pub offloaded: [f64; OffloadKind::ALL.len()],
    pub offloaded_bytes: [f64; OffloadKind::ALL.len()],
    /// What it needs beyond its budget, after all that.
    pub excess_bytes: f64,
}

impl ChunkDemand<'_> {
    pub fn fit(&self, budget_bytes: f64, recompute: Recompute, offload: Offload) -> Fit {
        let Self { layer_costs: costs, load, rows, slots, versions, .. } = *self;
        let held = load.footprint;
        let logits = load.tileable_row_bytes * rows;
        let tile = logits.min(costs.cheapest_tile_bytes);
        let mut saved = load.kept_row_bytes * rows * slots;
        let weights = held.frozen + versions * held.compute;
        let optimizer = versions * held.master + self.moment_share * held.moments;
        let gradients = versions * held.gradients;
        // Scratch memory serves the head and the blocks in turn.
        let mut head_scratch = 0.0;
        let mut block_scratch = costs.scratch_row_bytes * rows;
        let lasting = self.fixed_bytes + held.tables + weights + optimizer + gradients;
        let mut excess = lasting + saved + block_scratch - budget_bytes;

        // The share of a remedy that is taken, given what it frees and the scratch that it adds.
        let mut take = |is_forced: bool, freed: f64, for_head: f64, for_block: f64| {
            let (head, block) = (head_scratch + for_head, block_scratch + for_block);
            let added = head.max(block) - head_scratch.max(block_scratch);
            if !is_forced && (excess <= 0.0 || freed <= added) {
                return 0.0;
            }
            let share = if is_forced { 1.0 } else { ((excess + added) / freed).min(1.0) };
            (head_scratch, block_scratch) = (head, block);
            excess += added - share * freed;
            share
        };
        let mut fit = Fit::default();
        if logits >= 2.0 * tile {
            saved -= logits * slots * take(false, logits * slots, tile, 0.0);
        }
        if recompute != Recompute::Never {
            let freeable = load.freeable_row_bytes * rows * slots;
            let block = costs.recompute_row_bytes * rows;
            fit.recomputed = take(recompute == Recompute::Always, freeable, 0.0, block);
            saved -= fit.recomputed * freeable;
        }
        for kind in OffloadKind::ALL.into_iter().filter(|_| offload != Offload::Never) {
            let largest = costs.largest_weight;
            let (bytes, for_head) = match kind {
                OffloadKind::Tables => (held.tables, None),
                OffloadKind::Activations => (saved, Some(0.0)),
                OffloadKind::Optimizer => (optimizer, None),
                OffloadKind::Weights => (weights, Some(largest.frozen + largest.compute)),
                OffloadKind::Gradients => (gradients, Some(largest.gradients)),
                // The two above count it, with its windows.
                OffloadKind::Largest => (0.0, None),
            };
            let layer = for_head.map_or(0.0, |_| bytes / load.blocks.max(LAYERS_IN_WINDOWS));
            let for_head = for_head.unwrap_or(0.0).min(bytes) + layer;
            let share =
                take(offload == Offload::Always, bytes, for_head, LAYERS_IN_WINDOWS * layer);
            fit.offloaded[kind as usize] = share;
            fit.offloaded_bytes[kind as usize] = share * bytes;
        }
        Fit { excess_bytes: excess, ..fit }
    }
}
