//! What any run of the model's points would cost as a chunk, at any micro-batch size.
//!
//! It is read from the whole model, compiled once: each task and each saved buffer is charged to the
//! point that it comes from. The planner searches with these figures, and then checks its choice
//! against the chunks' own buffer plans.

use std::collections::BTreeMap;
use std::ops::Range;

use super::rates::{CostModel, Processor};
use crate::compile::{Arena, Compiled, Pass, Residence, SavedBuffer};
use crate::graph::{Graph, Op, Widest};
use crate::plan::memory::{Footprint, Store};
use crate::plan::split::{Cuts, is_work};

pub struct LayerCosts {
    /// For each point, and for the end: the sum over the points before it.
    before: Vec<Load>,
    /// The weights that several points read: those points, and the load of holding the weight.
    repeated: Vec<(Vec<usize>, Load)>,
    /// The scratch memory for one row.
    pub scratch_row_bytes: f64,
    /// What recomputing the largest block adds to that.
    pub recompute_row_bytes: f64,
    /// The size of the smallest tile of the head that costs little time.
    pub cheapest_tile_bytes: f64,
    /// That of the largest weight that a pass reads whole.
    pub largest_weight: Footprint,
}

/// The model as one chunk, for micro-batches of `rows`.
pub struct WholeModel<'a> {
    pub graph: &'a Graph,
    pub compiled: &'a Compiled,
    pub store: &'a Store,
    pub cuts: &'a Cuts,
    pub rows: usize,
    pub widest: Widest,
    pub cheapest_tile_rows: usize,
}

/// The time and the memory that some points of the model take.
#[derive(Clone, Copy, Default)]
pub struct Load {
    /// By pass, as if the weights' gradients were always apart.
    pub fixed_seconds: [f64; 3],
    pub row_seconds: [f64; 3],
    /// What one row keeps for its backward pass.
    pub kept_row_bytes: f64,
    /// The part of that which recomputation would free.
    pub freeable_row_bytes: f64,
    /// The part which tiling would free.
    pub tileable_row_bytes: f64,
    /// How many blocks start there.
    pub blocks: f64,
    pub footprint: Footprint,
}

impl LayerCosts {
    pub fn new(model: &WholeModel, cost_model: &CostModel, on: Processor) -> Self {
        let &WholeModel { graph: whole, compiled, store, cuts, rows, widest, .. } = model;
        let (rows, mut loads) = (rows as f64, vec![Load::default(); cuts.positions.len()]);
        for pass in Pass::ALL {
            for task in &compiled.program(pass).tasks {
                let (load, [fixed, rest]) =
                    (&mut loads[cuts.point_at(task.position)], cost_model.task(on, task));
                let pass =
                    if task.adds_weight_gradient() { Pass::WeightGradient } else { pass } as usize;
                load.fixed_seconds[pass] += fixed;
                load.row_seconds[pass] += rest / rows;
            }
        }
        for &SavedBuffer { position, bytes } in &compiled.saved {
            loads[cuts.point_at(position)].kept_row_bytes += bytes as f64 / rows;
        }

        // The widest value is a head's logits if it leaves its block, as an MLP's never does.
        let blocks = cuts.blocks();
        let head = cuts.point_at(widest.position);
        let is_head = |x: &Range<usize>| cuts.crossing_bytes.get(x.end) >= Some(&widest.bytes);
        if blocks.iter().find(|block| block.contains(&head)).is_none_or(is_head) {
            loads[head].tileable_row_bytes =
                (widest.bytes as f64 / rows).min(loads[head].kept_row_bytes);
        }

        let mut largest_block = 0.0f64;
        for block in blocks {
            loads[block.start].blocks = 1.0;
            let kept: f64 = loads[block.clone()].iter().map(|load| load.kept_row_bytes).sum();
            let freed = (kept
                - cuts.crossing_bytes.get(block.end).map_or(0.0, |&x| x as f64) / rows)
                .max(0.0);
            loads[block]
                .iter_mut()
                .for_each(|x| x.freeable_row_bytes = x.kept_row_bytes * freed / kept.max(1.0));
            largest_block = largest_block.max(freed);
        }

        let mut repeated = Vec::new();
        let mut largest_weight = Footprint::default();
        for (name, points) in readers(whole, cuts) {
            let footprint = store.footprint(&name);
            let read = |x: Footprint| x.frozen + x.compute;
            if read(footprint) > read(largest_weight) {
                largest_weight = footprint;
            }
            let load = Load { footprint, ..Load::default() };
            loads[points[0]] = loads[points[0]].plus(load, 1.0);
            repeated.extend((points.len() > 1).then_some((points, load)));
        }

        let mut before = vec![Load::default()];
        loads.into_iter().for_each(|load| before.push(before[before.len() - 1].plus(load, 1.0)));
        let scratch_row_bytes =
            compiled.bytes_used(Arena::Scratch, Residence::Device) as f64 / rows;
        Self {
            before,
            repeated,
            scratch_row_bytes,
            recompute_row_bytes: largest_block,
            cheapest_tile_bytes: (widest.bytes / widest.rows.max(1) * model.cheapest_tile_rows)
                as f64,
            largest_weight,
        }
    }

    /// The load of these points, and the bytes of the gradients that they send to earlier ones.
    pub fn between(&self, points: Range<usize>) -> (Load, f64) {
        let (mut load, mut borrowed) =
            (self.before[points.end].plus(self.before[points.start], -1.0), 0.0);
        for (readers, weight) in &self.repeated {
            if readers[0] < points.start && readers.iter().any(|reader| points.contains(reader)) {
                (load, borrowed) = (load.plus(*weight, 1.0), borrowed + weight.footprint.gradients);
            }
        }
        (load, borrowed)
    }
}

/// For each weight, the points whose work reads it, in order.
fn readers(whole: &Graph, cuts: &Cuts) -> BTreeMap<String, Vec<usize>> {
    let mut readers = BTreeMap::<_, Vec<_>>::new();
    for value in whole.live().into_iter().filter(|&x| is_work(x)) {
        for input in value.inputs().into_iter().map(|x| x.unmoved()) {
            let stored = if let Op::Cast(_) = input.op() { input.input(0) } else { input };
            let Op::Weight(leaf) = stored.op() else { continue };
            readers
                .entry(leaf.name().to_owned())
                .or_default()
                .push(cuts.point_at(value.position()));
        }
    }
    for points in readers.values_mut() {
        points.sort_unstable();
        points.dedup();
    }
    readers
}

impl Load {
    fn plus(self, other: Self, factor: f64) -> Self {
        fn add<const N: usize>(a: [f64; N], b: [f64; N], factor: f64) -> [f64; N] {
            std::array::from_fn(|i| a[i] + factor * b[i])
        }
        let (a, b) = (self.footprint, other.footprint);
        Self {
            fixed_seconds: add(self.fixed_seconds, other.fixed_seconds, factor),
            row_seconds: add(self.row_seconds, other.row_seconds, factor),
            kept_row_bytes: self.kept_row_bytes + factor * other.kept_row_bytes,
            freeable_row_bytes: self.freeable_row_bytes + factor * other.freeable_row_bytes,
            tileable_row_bytes: self.tileable_row_bytes + factor * other.tileable_row_bytes,
            blocks: self.blocks + factor * other.blocks,
            footprint: Footprint {
                tables: a.tables + factor * b.tables,
                frozen: a.frozen + factor * b.frozen,
                compute: a.compute + factor * b.compute,
                master: a.master + factor * b.master,
                gradients: a.gradients + factor * b.gradients,
                moments: a.moments + factor * b.moments,
            },
        }
    }
}
