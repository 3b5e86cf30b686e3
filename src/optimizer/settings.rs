//! `[optimizer]`: its keys, their defaults, and why they may be refused.

use miette::Diagnostic;
use serde::{Deserialize, Serialize};
use thiserror::Error;

use super::muon::Adjustment;

/// `[optimizer]`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub kind: OptimizerKind,
    pub lr: Option<f64>,
    /// The most that the L2 norm of all gradients together may be; 0 is no limit.
    pub clip_norm: Option<f64>,
    pub weight_decay: Option<f64>,
    pub betas: Option<[f64; 2]>,
    pub eps: Option<f64>,
    pub momentum: Option<f64>,
    pub nesterov: Option<bool>,
    pub adjust_lr_fn: Option<Adjustment>,
    pub lr_schedule: RateCurve,
    /// A number of steps or, below 1, a share of the run.
    pub warmup_steps: f64,
    /// A number of steps or, below 1, a share of the run.
    pub decay_steps: Option<f64>,
    pub power: Option<f64>,
    pub min_lr: f64,
    pub state: StateFormat,
    pub master: MasterFormat,
    #[serde(rename = "group", skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<GroupSettings>,
}

/// `[[optimizer.group]]`. A weight is in the first group that matches it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GroupSettings {
    #[serde(rename = "match")]
    pub globs: Vec<String>,
    pub lr: Option<f64>,
    pub weight_decay: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OptimizerKind {
    #[default]
    AdamW,
    Adam,
    Lamb,
    Muon,
    Sgd,
}

/// How the moments are held.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum StateFormat {
    #[default]
    #[serde(rename = "f32")]
    F32,
    #[serde(rename = "8bit")]
    EightBit,
}

/// The type of the weights that the optimizer updates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MasterFormat {
    #[default]
    F32,
    Bf16,
}

/// The shape of the learning rate's schedule after the warm-up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RateCurve {
    #[default]
    Constant,
    Linear,
    Cosine,
    Polynomial,
    /// Warm-up, a stable rate, and a short decay.
    Wsd,
}

/// How Adam and its relatives average the gradient and its square.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct AdamMoments {
    pub betas: [f64; 2],
    pub eps: f64,
}

/// The momentum of SGD and Muon.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Momentum {
    /// The share of the velocity that a step keeps.
    pub share: f64,
    pub nesterov: bool,
}

#[derive(Debug, Error, Diagnostic)]
pub enum SettingsError {
    #[error("`optimizer.lr` is required")]
    #[diagnostic(help(
        "with adamw, try 1e-3 for a small model from scratch, 3e-4 for a large one, 2e-5 to \
         fine-tune, and 2e-4 with LoRA; with sgd, try 0.01 to 0.1; with lamb, 2e-3; with muon, 0.02"
    ))]
    NoRate,
    #[error("`optimizer.{0}` must be {1}")]
    OutOfRange(&'static str, &'static str),
    #[error("`optimizer.{key}` belongs to {owner}, and this optimizer would ignore it")]
    #[diagnostic(help("remove it, or set `optimizer.{choice} = \"{owner}\"`"))]
    Ignored { key: &'static str, choice: &'static str, owner: &'static str },
}

/// Fails unless the condition `holds`, saying that `key` must be in `range`.
pub(super) fn require(
    holds: bool,
    key: &'static str,
    range: &'static str,
) -> Result<(), SettingsError> {
    holds.then_some(()).ok_or(SettingsError::OutOfRange(key, range))
}

impl Settings {
    /// Fails if a key is set that this kind of optimizer does not read.
    pub(super) fn refuse_ignored(&self) -> Result<(), SettingsError> {
        let is_sgd = self.kind == OptimizerKind::Sgd;
        let has_momentum = is_sgd || self.kind == OptimizerKind::Muon;
        let ignored = [
            ("betas", self.betas.is_some() && is_sgd, "adamw"),
            ("eps", self.eps.is_some() && is_sgd, "adamw"),
            ("momentum", self.momentum.is_some() && !has_momentum, "sgd"),
            ("nesterov", self.nesterov.is_some() && !has_momentum, "sgd"),
            (
                "adjust_lr_fn",
                self.adjust_lr_fn.is_some() && self.kind != OptimizerKind::Muon,
                "muon",
            ),
        ];
        let found = ignored.into_iter().find(|(_, is_ignored, _)| *is_ignored);
        found.map_or(Ok(()), |(key, _, owner)| {
            Err(SettingsError::Ignored { key, choice: "kind", owner })
        })
    }

    /// The same settings, with the default in place of each key that they leave out and that this
    /// kind of optimizer reads. A run stores these, so that a later default cannot change it.
    pub fn with_defaults(self) -> Self {
        let moments = (self.kind != OptimizerKind::Sgd).then(|| self.moments());
        let momentum =
            matches!(self.kind, OptimizerKind::Sgd | OptimizerKind::Muon).then(|| self.momentum());
        Self {
            clip_norm: Some(self.clip_norm.unwrap_or_default()),
            weight_decay: Some(self.weight_decay()),
            betas: moments.map(|moments| moments.betas),
            eps: moments.map(|moments| moments.eps),
            momentum: momentum.map(|momentum| momentum.share),
            nesterov: momentum.map(|momentum| momentum.nesterov),
            adjust_lr_fn: (self.kind == OptimizerKind::Muon)
                .then(|| self.adjust_lr_fn.unwrap_or_default()),
            power: self.power(),
            decay_steps: self.decay_steps(),
            ..self
        }
    }

    pub(super) fn weight_decay(&self) -> f64 {
        self.weight_decay.unwrap_or(match self.kind {
            OptimizerKind::AdamW => 0.01,
            OptimizerKind::Muon => 0.1,
            OptimizerKind::Adam | OptimizerKind::Lamb | OptimizerKind::Sgd => 0.0,
        })
    }

    pub(super) fn moments(&self) -> AdamMoments {
        let eps = self.eps.unwrap_or(if self.kind == OptimizerKind::Lamb { 1e-6 } else { 1e-8 });
        AdamMoments { betas: self.betas.unwrap_or([0.9, 0.999]), eps }
    }

    pub(super) fn momentum(&self) -> Momentum {
        let is_muon = self.kind == OptimizerKind::Muon;
        let share = self.momentum.unwrap_or(if is_muon { 0.95 } else { 0.0 });
        Momentum { share, nesterov: self.nesterov.unwrap_or(is_muon && share > 0.0) }
    }

    /// The power of the polynomial schedule; `None` for any other.
    pub(super) fn power(&self) -> Option<f64> {
        (self.lr_schedule == RateCurve::Polynomial).then(|| self.power.unwrap_or(1.0))
    }

    /// The length of the `wsd` schedule's decay; `None` for any other.
    pub(super) fn decay_steps(&self) -> Option<f64> {
        (self.lr_schedule == RateCurve::Wsd).then(|| self.decay_steps.unwrap_or(0.1))
    }
}

impl AdamMoments {
    pub(super) fn checked(self) -> Result<Self, SettingsError> {
        let Self { betas, eps } = self;
        require(betas.iter().all(|x| (0.0..1.0).contains(x)), "betas", "at least 0 and below 1")?;
        require((eps as f32).is_normal() && eps > 0.0, "eps", "a positive number")?;
        Ok(self)
    }
}

impl Momentum {
    pub(super) fn checked(self) -> Result<Self, SettingsError> {
        let Self { share, nesterov } = self;
        require((0.0..1.0).contains(&share), "momentum", "at least 0 and below 1")?;
        require(!nesterov || share > 0.0, "momentum", "above 0 for `nesterov`")?;
        Ok(self)
    }
}
