//! What any run of the model's points would cost as a chunk, at any micro-batch size.
//!
//! It is read from the whole model, compiled once: each task and each saved buffer is charged to the
//! point that it comes from. The planner searches with these figures, and then checks its choice
//! against the chunks' own buffer plans.

use std::collections::BTreeMap;
use std::ops::Range;

use super::rates::{CostModel, Processor};
use crate::compile::{Arena, Compiled, Pass};
use crate::graph::{Graph, Op};
use crate::plan::memory::{Role, Store};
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
    pub frozen_bytes: f64,
    pub trained_elements: f64,
}

impl LayerCosts {
    /// `whole` is the model as one chunk, for `rows` rows; `compiled` and `store` are its own.
    pub fn new(
        (whole, compiled, store): (&Graph, &Compiled, &Store),
        rows: usize,
        cuts: &Cuts,
        (cost_model, on): (&CostModel, Processor),
    ) -> Self {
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
        for &(position, bytes) in &compiled.kept {
            loads[cuts.point_at(position)].kept_row_bytes += bytes as f64 / rows;
        }

        let mut largest_block = 0.0f64;
        for block in cuts.blocks() {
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
        for (name, points) in readers(whole, cuts) {
            let load = match store.block(&name) {
                block if block.role == Role::Frozen => {
                    Load { frozen_bytes: block.place().bytes as f64, ..Load::default() }
                }
                block => Load { trained_elements: block.span.len() as f64, ..Load::default() },
            };
            loads[points[0]] = loads[points[0]].plus(load, 1.0);
            repeated.extend((points.len() > 1).then_some((points, load)));
        }

        let mut before = vec![Load::default()];
        loads.into_iter().for_each(|load| before.push(before[before.len() - 1].plus(load, 1.0)));
        let scratch_row_bytes = compiled.bytes_used(Arena::Scratch) as f64 / rows;
        Self { before, repeated, scratch_row_bytes, recompute_row_bytes: largest_block }
    }

    /// The load of these points, and the trained elements that they borrow from earlier ones.
    pub fn between(&self, points: Range<usize>) -> (Load, f64) {
        let (mut load, mut borrowed) =
            (self.before[points.end].plus(self.before[points.start], -1.0), 0.0);
        for (readers, weight) in &self.repeated {
            if readers[0] < points.start && readers.iter().any(|reader| points.contains(reader)) {
                (load, borrowed) = (load.plus(*weight, 1.0), borrowed + weight.trained_elements);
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
        Self {
            fixed_seconds: add(self.fixed_seconds, other.fixed_seconds, factor),
            row_seconds: add(self.row_seconds, other.row_seconds, factor),
            kept_row_bytes: self.kept_row_bytes + factor * other.kept_row_bytes,
            freeable_row_bytes: self.freeable_row_bytes + factor * other.freeable_row_bytes,
            frozen_bytes: self.frozen_bytes + factor * other.frozen_bytes,
            trained_elements: self.trained_elements + factor * other.trained_elements,
        }
    }
}
