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
    /// The scratch memory for one row, and what recomputing the largest block adds to it.
    pub scratch_bytes: [f64; 2],
}

#[derive(Clone, Copy, Default)]
pub struct Load {
    /// By pass, as if the weights' gradients were always apart.
    pub fixed_seconds: [f64; 3],
    pub row_seconds: [f64; 3],
    /// What one row keeps for its backward pass, and the part of it that recomputation would free.
    pub row_bytes: [f64; 2],
    /// The bytes of its frozen weights, and the elements of its trained ones.
    pub weights: [f64; 2],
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
            loads[cuts.point_at(position)].row_bytes[0] += bytes as f64 / rows;
        }

        let mut largest_block = 0.0f64;
        for block in cuts.blocks() {
            let kept: f64 = loads[block.clone()].iter().map(|load| load.row_bytes[0]).sum();
            let freed = (kept
                - cuts.crossing_bytes.get(block.end).map_or(0.0, |&x| x as f64) / rows)
                .max(0.0);
            loads[block]
                .iter_mut()
                .for_each(|x| x.row_bytes[1] = x.row_bytes[0] * freed / kept.max(1.0));
            largest_block = largest_block.max(freed);
        }

        let mut repeated = Vec::new();
        for (name, points) in readers(whole, cuts) {
            let weights = match store.block(&name) {
                block if block.role == Role::Frozen => [block.place().bytes as f64, 0.0],
                block => [0.0, block.span.len() as f64],
            };
            let load = Load { weights, ..Load::default() };
            loads[points[0]] = loads[points[0]].plus(load, 1.0);
            repeated.extend((points.len() > 1).then_some((points, load)));
        }

        let mut before = vec![Load::default()];
        loads.into_iter().for_each(|load| before.push(before[before.len() - 1].plus(load, 1.0)));
        let scratch_bytes = [compiled.bytes_used(Arena::Scratch) as f64 / rows, largest_block];
        Self { before, repeated, scratch_bytes }
    }

    /// The load of these points, and the trained elements that they borrow from earlier ones.
    pub fn between(&self, points: Range<usize>) -> (Load, f64) {
        let (mut load, mut borrowed) =
            (self.before[points.end].plus(self.before[points.start], -1.0), 0.0);
        for (readers, weight) in &self.repeated {
            if readers[0] < points.start && readers.iter().any(|reader| points.contains(reader)) {
                (load, borrowed) = (load.plus(*weight, 1.0), borrowed + weight.weights[1]);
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
            row_bytes: add(self.row_bytes, other.row_bytes, factor),
            weights: add(self.weights, other.weights, factor),
        }
    }
}
