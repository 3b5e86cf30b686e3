//! Each kind of loss: its name in a job, what it takes as a target, and its formula. A new kind needs
//! only this file.

use std::fmt;

use serde::de::{self, IntoDeserializer};
use serde::{Deserialize, Serialize};

use super::figures::Terms;
use super::pair::{IGNORED, Pair, Requirement};
use super::probabilities::log_odds;
use crate::graph::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    CrossEntropy,
    /// Cross-entropy of each position against the next one's label.
    CausalLm,
    Mse,
    BceWithLogits,
    /// The model computes its own loss.
    Output,
}

/// What a loss compares the model's output with. The checks of a job's data go by this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Classes,
    NextTokens,
    Probabilities,
    Numbers,
}

impl Kind {
    /// The names that `loss.kind` takes, as a phrase.
    pub fn names() -> String {
        let Err(VariantNames(names)) = Self::deserialize("".into_deserializer()) else {
            unreachable!("no kind has an empty name")
        };
        let (last, others) = names.split_last().expect("there are kinds");
        format!("{} or {last}", others.join(", "))
    }

    /// `None` if the model computes its own loss.
    pub fn target(self) -> Option<Target> {
        match self {
            Self::CrossEntropy => Some(Target::Classes),
            Self::CausalLm => Some(Target::NextTokens),
            Self::BceWithLogits => Some(Target::Probabilities),
            Self::Mse => Some(Target::Numbers),
            Self::Output => None,
        }
    }

    pub fn has_accuracy(self) -> bool {
        matches!(self.target(), Some(Target::Classes | Target::Probabilities))
    }

    pub fn takes_smoothing(self) -> bool {
        matches!(self.target(), Some(Target::Classes | Target::NextTokens))
    }

    /// The loss of each target. A formula needs no gradient and no kernel: both are derived from it.
    pub(super) fn terms(self, pair: Pair, smoothing: f64) -> Result<Terms, Requirement> {
        match self {
            Self::CrossEntropy => {
                let (scores, labels) = pair.classes(Ok)?;
                let last = scores.rank() - 1;
                let correct = Some(scores.argmax(last).squeeze(last).equal(labels));
                Ok(Terms { correct, ..cross_entropy(scores, labels, smoothing) })
            }
            Self::CausalLm => {
                let (scores, labels) = pair.classes(next_labels)?;
                Ok(cross_entropy(scores, labels, smoothing))
            }
            Self::Mse => {
                let (x, y) = pair.elements()?;
                Ok(Terms::of_real(pair.is_real(), (x - y) * (x - y), None))
            }
            Self::BceWithLogits => {
                let (x, y) = pair.elements()?;
                let (is_real, x) = (pair.is_real(), log_odds(x));
                let losses = x.softplus() - x * y;
                Ok(Terms::of_real(is_real, losses, Some(x.greater(0.0).equal(y.greater(0.5)))))
            }
            Self::Output => unreachable!("a model's own loss has no target"),
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

/// An error that keeps only the list of an enum's variants, which serde gives for an unknown one.
#[derive(Debug, thiserror::Error)]
#[error("expected one of {0:?}")]
struct VariantNames(&'static [&'static str]);

impl de::Error for VariantNames {
    fn custom<T: fmt::Display>(_: T) -> Self {
        Self(&[])
    }

    fn unknown_variant(_: &str, names: &'static [&'static str]) -> Self {
        Self(names)
    }
}

fn cross_entropy<'g>(scores: Value<'g>, labels: Value<'g>, smoothing: f64) -> Terms<'g> {
    let targets = labels.is_counted(Some(IGNORED));
    let loss = scores.smoothed_cross_entropy(labels, Some(IGNORED), smoothing);
    Terms { loss, targets, correct: None }
}

/// Each position's next label.
fn next_labels(labels: Value) -> Result<Value, Requirement> {
    let positions = (1..labels.rank()).rfind(|&axis| labels.size(axis) > 1);
    let axis = positions.ok_or("the target must be [rows, positions], with several positions")?;
    Ok(labels.slice(axis, 1..labels.size(axis)).pad(axis, 0, 1, IGNORED))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_names_are_those_of_the_job_file() {
        assert!(Kind::names().starts_with("cross_entropy, causal_lm, mse, "));
    }
}
