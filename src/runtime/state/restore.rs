//! The values that the stages start from.

use super::position::{Position, Saved};
use super::tensors::{EARLIER_WEIGHTS, WEIGHTS, part_name, tensor_name, weight_named};
use crate::model::Model;
use crate::plan::HeldWeight;
use crate::run::{self, Checkpoint};
use crate::runtime::error::TrainError;
use crate::tensor::file::Tensors;
use crate::tensor::{Encoding, Stored};

/// Where a trainer starts: a checkpoint's tensors if there is one, and otherwise the model's own.
#[derive(Clone, Default)]
pub struct Start {
    pub checkpoint: Option<Checkpoint>,
    pub position: Position,
    /// Values that take the place of the model's own, by weight.
    pub(crate) weights: Tensors,
}

impl Start {
    pub fn at(checkpoint: &Checkpoint) -> run::Result<Self> {
        Ok(Self {
            checkpoint: Some(checkpoint.clone()),
            position: checkpoint.state::<Saved>()?.position,
            weights: Tensors::new(),
        })
    }

    /// A start at step 0, with the checkpoint's weights and nothing else of it.
    pub fn with_weights_of(checkpoint: &Checkpoint) -> Self {
        let checkpoint = checkpoint.only(|name| weight_named(name).is_some());
        Self { checkpoint: Some(checkpoint), ..Self::default() }
    }

    /// This start, with the position that follows from the job's optimizer and precision.
    pub(crate) fn fitted_to(self, optimizer_state: &[&str], scales_loss: bool) -> Self {
        let mut position = self.position;
        // Adam's bias corrections count from when its moments were zero.
        if optimizer_state.first().is_some_and(|kind| !self.holds(kind)) {
            (position.earlier_updates, position.updates) = (position.all_updates(), 0);
        }
        position.loss_scale = scales_loss.then(|| position.loss_scale.unwrap_or_default());
        Self { position, ..self }
    }

    /// Whether the checkpoint has this kind of tensor for any weight.
    fn holds(&self, kind: &str) -> bool {
        let mut names = self.checkpoint.iter().flat_map(Checkpoint::names);
        names.any(|name| name.split(['/', '+']).next() == Some(kind))
    }

    /// One kind of tensor for a weight. `None` is optimizer state that starts at zero.
    pub(crate) fn tensor(
        &self,
        kind: &str,
        slot: &HeldWeight,
        model: &Model,
    ) -> Result<Option<Stored>, TrainError> {
        let name = tensor_name(kind, &slot.name);
        let has_it =
            |x: &&Checkpoint| x.contains(&name) || x.contains(&part_name(kind, 0, &slot.name));
        let Some(checkpoint) = self.checkpoint.as_ref().filter(has_it) else {
            if kind == EARLIER_WEIGHTS {
                return self.tensor(WEIGHTS, slot, model);
            }
            let own = || {
                self.weights.get(&slot.name).cloned().unwrap_or_else(|| model.weight(&slot.name))
            };
            return Ok((kind == WEIGHTS).then(own));
        };
        let values = match checkpoint.contains(&name) {
            true => checkpoint.tensor(&name)?,
            false => joined(checkpoint, kind, slot)?,
        };
        if (values.encoding(), values.shape()) != (Encoding::F32, &slot.shape) {
            let (found, needed) = (format!("{values:?}"), format!("f32{:?}", slot.shape));
            return Err(TrainError::Misfit {
                checkpoint: checkpoint.path().into(),
                name,
                found,
                needed,
            });
        }
        Ok(Some(values))
    }
}

/// A tensor from its parts, in the weight's shape if they fill that, and otherwise flat.
fn joined(checkpoint: &Checkpoint, kind: &str, slot: &HeldWeight) -> run::Result<Stored> {
    let mut bytes = Vec::new();
    while let name = part_name(kind, bytes.len() / 4, &slot.name)
        && checkpoint.contains(&name)
        && let part = checkpoint.tensor(&name)?
        && part.encoding() == Encoding::F32
        && !part.bytes().is_empty()
    {
        bytes.extend_from_slice(part.bytes());
    }
    let count = bytes.len() / 4;
    let shape = if count == slot.shape.iter().product::<usize>() {
        slot.shape.clone()
    } else {
        vec![count]
    };
    Ok(Stored::new(Encoding::F32, shape, bytes.into()).expect("the sizes agree"))
}
