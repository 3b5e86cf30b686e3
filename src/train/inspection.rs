//! Makes one record of an inspected step from what each stage read and measured.

use std::collections::BTreeMap;

use crate::graph::ReadingId;
use crate::plan::{Summary, Taps};
use crate::run::{Inspection, LayerRecord, Statistics, WeightRecord};
use crate::runtime::{Reading, StepReport, WeightSquares};

/// The summaries in the stages' reports on a step, each pooled over its micro-batches.
pub fn summaries(reports: &[StepReport]) -> BTreeMap<ReadingId, Summary> {
    let mut pooled = BTreeMap::<_, Summary>::new();
    for Reading { id, integers, floats } in reports.iter().flat_map(|x| &x.outputs.readings) {
        let summary = Summary::read(integers, floats);
        pooled.entry(*id).and_modify(|earlier| earlier.add(&summary)).or_insert(summary);
    }
    pooled
}

/// `weights` are by stage. The step's gradients were `gradient_divisor` times those of the mean loss.
pub fn record(
    step: u64,
    taps: &Taps,
    summaries: &BTreeMap<ReadingId, Summary>,
    weights: Vec<BTreeMap<String, WeightSquares>>,
    gradient_divisor: f64,
) -> Inspection {
    let layers = taps.0.iter().filter_map(|tap| {
        Some(LayerRecord {
            layer: tap.layer.clone(),
            shape: tap.shape.clone(),
            dtype: tap.dtype.to_string(),
            output: statistics(summaries.get(&tap.output())?, 1.0),
            gradient: summaries.get(&tap.gradient()).map(|x| statistics(x, gradient_divisor)),
        })
    });
    let mut whole = BTreeMap::<String, WeightSquares>::new();
    for (name, shard) in weights.into_iter().flatten() {
        let sums = whole.entry(name).or_default();
        sums.weight += shard.weight;
        sums.gradient += shard.gradient;
        sums.update += shard.update;
    }
    let weights = whole.into_iter().map(|(name, squares)| WeightRecord {
        name,
        norm: finite(squares.weight.sqrt()),
        grad_norm: finite(squares.gradient.sqrt() / gradient_divisor),
        update_norm: finite(squares.update.sqrt()),
        update_ratio: finite(squares.update.sqrt() / squares.weight.sqrt()),
    });
    Inspection { step, layers: layers.collect(), weights: weights.collect() }
}

fn statistics(summary: &Summary, divisor: f64) -> Statistics {
    let counts = summary.counts;
    let scaled = |x: f64| finite(x / divisor);
    let of_finite = |x: f64| scaled(x).filter(|_| counts.finite() > 0);
    Statistics {
        size: counts.nan + counts.infinite() + counts.finite(),
        min: of_finite(summary.least),
        max: of_finite(summary.greatest),
        mean: of_finite(summary.mean),
        std: of_finite((summary.squares / (counts.finite() as f64 - 1.0)).sqrt()),
        nan: counts.nan,
        infinite: counts.infinite(),
        negative: counts.negative,
        positive: counts.positive,
        zero: counts.zero,
        first: summary.first.iter().map(|&x| scaled(x.into()).map(|x| x as f32)).collect(),
    }
}

fn finite(x: f64) -> Option<f64> {
    x.is_finite().then_some(x)
}
