//! Measures how far an update moves each of a stage's weights.

use std::collections::BTreeMap;

use super::executor::Executor;
use crate::compile::Arena;
use crate::device::Result;
use crate::plan::{Store, WeightSlot, overlap};
use crate::runtime::protocol::WeightSquares;

/// The state before an update, by parameter.
pub struct WeightMeter(Vec<Before>);

struct Before {
    weight: Vec<f32>,
    gradient_squares: f64,
}

impl WeightMeter {
    /// Before the update of `step`, which may overwrite the gradients.
    pub fn start(executor: &mut Executor, store: &Store, step: u64) -> Result<Self> {
        let before = |slot| {
            let weight = own_part(executor, store, Arena::LatestWeights, slot, step)?;
            let gradient = own_part(executor, store, Arena::Gradients, slot, step)?;
            Ok(Before { weight, gradient_squares: squares(&gradient) })
        };
        store.parameters().map(before).collect::<Result<_>>().map(Self)
    }

    /// After that update.
    pub fn finish(
        self,
        executor: &mut Executor,
        store: &Store,
        step: u64,
    ) -> Result<BTreeMap<String, WeightSquares>> {
        let measure = |(slot, before): (&WeightSlot, Before)| {
            let mut update = own_part(executor, store, Arena::Weights, slot, step)?;
            update.iter_mut().zip(&before.weight).for_each(|(after, before)| *after -= before);
            let found = WeightSquares {
                weight: squares(&before.weight),
                gradient: before.gradient_squares,
                update: squares(&update),
            };
            Ok((slot.name.clone(), found))
        };
        store.parameters().zip(self.0).map(measure).collect()
    }
}

fn squares(values: &[f32]) -> f64 {
    values.iter().map(|&x| f64::from(x).powi(2)).sum()
}

/// The values of `slot` that lie in the stage's shard.
fn own_part(
    executor: &mut Executor,
    store: &Store,
    arena: Arena,
    slot: &WeightSlot,
    step: u64,
) -> Result<Vec<f32>> {
    executor.read_shared(store.place(arena, &overlap(&slot.span, &store.shard)), step)
}
