//! A look inside a step: each stage gathers what its taps read and how far its weights moved, and
//! the coordinator makes one record of that.

use std::collections::BTreeMap;

use super::executor::Executor;
use crate::compile::{Arena, Pass};
use crate::device::Result;
use crate::plan::{StagePlan, Taps, WeightSlot, overlap};
use crate::run::{Inspection, LayerRecord, Statistics, WeightRecord};
use crate::runtime::protocol::Turn;

/// What one stage has seen of one step.
#[derive(Default, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Inspector {
    /// By the pass that reads a tap, and the tap's index.
    summaries: [BTreeMap<usize, Summary>; 2],
    /// Each weight's values and its gradient's squares, between the start of its update and the end.
    before: Vec<(Vec<f32>, f64)>,
    /// The sums of squares of each weight, of its gradient and of its update, within the shard.
    squares: BTreeMap<String, [f64; 3]>,
}

/// Of the micro-batches so far.
#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
struct Summary {
    /// As [`crate::plan::Readings`] has them.
    counts: [u64; 5],
    moments: [f64; 4],
    first: Vec<f32>,
}

impl Inspector {
    /// After a pass. Waits for the device.
    pub fn read(&mut self, executor: &mut Executor, taps: &Taps, turn: Turn) -> Result<()> {
        let pass = turn.action.pass;
        for (index, tap) in taps.0.iter().enumerate().filter(|_| pass != Pass::WeightGradient) {
            let readings = tap.readings(pass);
            let Some(counts) = executor.output(&readings.counts, turn)? else { continue };
            let moments: Vec<f32> = executor.output(&readings.moments, turn)?.unwrap_or_default();
            let summary = Summary {
                counts: std::array::from_fn(|i| counts[i]),
                moments: std::array::from_fn(|i| moments[i].into()),
                first: moments[4..].into(),
            };
            self.add(pass as usize, index, summary);
        }
        Ok(())
    }

    /// An update may overwrite the gradients.
    pub fn before_update(
        &mut self,
        executor: &mut Executor,
        plan: &StagePlan,
        step: u64,
    ) -> Result<()> {
        for slot in plan.store.parameters() {
            let weights = values(executor, plan, Arena::LatestWeights, slot, step)?;
            let gradient = values(executor, plan, Arena::Gradients, slot, step)?;
            self.before.push((weights, squares(&gradient)));
        }
        Ok(())
    }

    pub fn after_update(
        &mut self,
        executor: &mut Executor,
        plan: &StagePlan,
        step: u64,
    ) -> Result<()> {
        for (slot, (before, gradient)) in
            plan.store.parameters().zip(std::mem::take(&mut self.before))
        {
            let mut update = values(executor, plan, Arena::Weights, slot, step)?;
            update.iter_mut().zip(&before).for_each(|(after, before)| *after -= before);
            self.squares.insert(slot.name.clone(), [squares(&before), gradient, squares(&update)]);
        }
        Ok(())
    }

    /// From every stage's findings, for a step whose gradients were `unit` times those of the mean loss.
    pub fn record(
        all: impl Iterator<Item = Self>,
        taps: &Taps,
        step: u64,
        unit: f64,
    ) -> Inspection {
        let mut whole = Self::default();
        for stage in all {
            for (pass, summaries) in stage.summaries.into_iter().enumerate() {
                summaries.into_iter().for_each(|(index, summary)| whole.add(pass, index, summary));
            }
            for (name, more) in stage.squares {
                let sums = whole.squares.entry(name).or_default();
                sums.iter_mut().zip(more).for_each(|(sum, more)| *sum += more);
            }
        }
        let [outputs, gradients] = &whole.summaries;
        let layers = taps.0.iter().enumerate().filter_map(|(index, tap)| {
            Some(LayerRecord {
                layer: tap.layer.clone(),
                shape: tap.shape.clone(),
                dtype: tap.dtype.to_string(),
                output: outputs.get(&index)?.divided_by(1.0),
                gradient: gradients.get(&index).map(|x| x.divided_by(unit)),
            })
        });
        let weights = whole.squares.into_iter().map(|(name, squares)| {
            let [weight, gradient, update] = squares.map(f64::sqrt);
            let [norm, grad_norm, update_norm, update_ratio] =
                [weight, gradient / unit, update, update / weight].map(finite);
            WeightRecord { name, norm, grad_norm, update_norm, update_ratio }
        });
        Inspection { step, layers: layers.collect(), weights: weights.collect() }
    }

    fn add(&mut self, pass: usize, index: usize, summary: Summary) {
        self.summaries[pass].entry(index).and_modify(|x| x.add(&summary)).or_insert(summary);
    }
}

impl Summary {
    fn finite(&self) -> f64 {
        self.counts[2..].iter().sum::<u64>() as f64
    }

    /// Pools the variances as Chan, Golub and LeVeque do.
    fn add(&mut self, other: &Self) {
        let ([least, greatest, mean, squares], theirs) = (self.moments, other.moments);
        let share = other.finite() / (self.finite() + other.finite()).max(1.0);
        let gap = theirs[2] - mean;
        let squares = squares + theirs[3] + gap * gap * self.finite() * share;
        self.moments = [least.min(theirs[0]), greatest.max(theirs[1]), mean + gap * share, squares];
        self.counts.iter_mut().zip(other.counts).for_each(|(count, more)| *count += more);
    }

    fn divided_by(&self, divisor: f64) -> Statistics {
        let ([least, greatest, mean, squares], count) = (self.moments, self.finite());
        let scaled = |x: f64| finite(x / divisor);
        let [min, max, mean, std] = [least, greatest, mean, (squares / (count - 1.0)).sqrt()]
            .map(|x| scaled(x).filter(|_| count > 0.0));
        let [nan, infinite, negative, positive, zero] = self.counts;
        let first = self.first.iter().map(|&x| scaled(x.into()).map(|x| x as f32)).collect();
        let size = self.counts.iter().sum();
        Statistics { size, min, max, mean, std, nan, infinite, negative, positive, zero, first }
    }
}

fn squares(values: &[f32]) -> f64 {
    values.iter().map(|&x| f64::from(x).powi(2)).sum()
}

fn finite(x: f64) -> Option<f64> {
    x.is_finite().then_some(x)
}

fn values(
    executor: &mut Executor,
    plan: &StagePlan,
    arena: Arena,
    slot: &WeightSlot,
    step: u64,
) -> Result<Vec<f32>> {
    executor
        .read(plan.store.place(arena, &overlap(&slot.span, &plan.store.shard)), Turn::ending(step))
}
