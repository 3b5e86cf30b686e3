//! What one checkpoint records of the evaluations up to its step.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What evaluations are compared by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Figure {
    #[default]
    Loss,
    Accuracy,
    Perplexity,
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

/// What a checkpoint holds of the evaluations up to its step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Standing {
    /// Rises whenever the evaluation data or the loss changes. Figures are compared only within one
    /// set.
    pub(super) evaluation_set: u32,
    pub(super) evaluated_step: Option<u64>,
    loss: ScoreHistory,
    /// The accuracy is negated, so that lower is better.
    accuracy: ScoreHistory,
}

/// The history of one figure, where lower is better. It is in f32, since JSON may change an f64's
/// last bit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct ScoreHistory {
    pub(super) last: Option<f32>,
    least: Option<f32>,
    pub(super) evaluations_without_gain: u64,
}

impl Standing {
    /// The standing of a run that goes on with another evaluation set, and so has no figures to
    /// beat.
    pub fn on_another_set(self) -> Self {
        Self { evaluation_set: self.evaluation_set.wrapping_add(1), ..Self::default() }
    }

    pub(super) fn add(&mut self, step: u64, loss: f64, accuracy: Option<f64>) {
        let loss = Some(loss as f32).filter(|loss| loss.is_finite());
        self.evaluated_step = Some(step);
        self.loss.add(loss);
        self.accuracy.add(loss.and(accuracy).map(|accuracy| -accuracy as f32));
    }

    pub(super) fn scores(&self, figure: Figure) -> ScoreHistory {
        match figure {
            Figure::Loss | Figure::Perplexity => self.loss,
            Figure::Accuracy => self.accuracy,
        }
    }
}

impl ScoreHistory {
    fn add(&mut self, score: Option<f32>) {
        self.last = score;
        if score.is_some_and(|score| self.least.is_none_or(|least| score < least)) {
            self.least = score;
            self.evaluations_without_gain = 0;
        } else {
            self.evaluations_without_gain += 1;
        }
    }
}
