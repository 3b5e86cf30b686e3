//! What a checkpoint holds beside its tensors: how far the run has come, and on which files.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::loss_scale::LossScale;
use crate::model::{Adapters, Model, ModelError};
use crate::run;
use crate::tensor::QuantizedWeight;

/// A checkpoint's `state`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    pub position: Position,
    pub fingerprints: Fingerprints,
}

/// How far a run has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Position {
    pub step: u64,
    /// The updates that the optimizer's state has seen. A skipped step makes none.
    pub updates: u64,
    /// The updates before its state last began at zero, as when the run took up another optimizer.
    #[serde(default)]
    pub earlier_updates: u64,
    /// The rows read from the stream of epochs.
    pub rows: u64,
    /// The latest steps that were not finite, with no sound one since.
    #[serde(default)]
    pub bad_steps: u32,
    /// Only in f16.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub loss_scale: Option<LossScale>,
}

impl Position {
    /// Whether the last step had numbers that are not finite.
    pub(crate) fn is_in_doubt(self) -> bool {
        self.bad_steps > 0 || self.loss_scale.is_some_and(|scale| scale.clean_steps == 0)
    }

    /// How far the learning rate's schedule has come.
    pub fn all_updates(self) -> u64 {
        self.earlier_updates + self.updates
    }
}

/// Hashes of the files that a run reads. Frozen weights are not saved, since `model` pins them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fingerprints {
    pub model: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adapters: Option<Adapters>,
    /// The frozen weights that were quantised, which every reader of the checkpoint quantises again.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub quantized: BTreeMap<String, QuantizedWeight>,
    /// By the job's key, such as `data.train`.
    pub data: BTreeMap<String, String>,
}

/// Differs whenever the model's graph or first values do.
pub fn model_fingerprint(model: &Model) -> Result<String, ModelError> {
    let files = run::fingerprint_of(model.contents());
    model.require_unchanged()?;
    let drawn = model.random_seed().map(|seed| format!(", drawn from seed {seed}"));
    Ok(files + &drawn.unwrap_or_default() + &model.alterations())
}
